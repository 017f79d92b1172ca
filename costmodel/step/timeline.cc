#include "costmodel/step/timeline.h"

#include <algorithm>
#include <map>

#include "costmodel/step/per_step_work.h"
#include "costmodel/step/rank_clock.h"
#include "costmodel/step/task_lists.h"
#include "costmodel/step/task_recorder.h"

namespace shardwright {
namespace {

// Past this many passes a step has long been periodic, and the rest is extrapolated.
constexpr int64_t kMostPasses = 1 << 18;
constexpr int64_t kFewestRounds = 8;
constexpr size_t kRememberedStages = 8;

// Adds up tasks' times by what they are spent on.
struct Tally {
  void Add(const Task& task) {
    if (task.resource < Resource::kCompute) {
      times.communication_seconds += count * task.seconds;
      return;
    }
    const bool starts_pass = task.resource == Resource::kHost && task.kind != TaskKind::kUpdate;
    times.compute_seconds += count * (task.seconds - task.contention_seconds);
    times.host_seconds += count * (starts_pass ? task.seconds : task.stall_seconds);
  }

  StepTimes times;
  double count = 1;
};

// DualPipeV runs a forward pass and a whole backward pass as one, but for the first two of its last
// rank, which the other ranks are waiting for.
bool StartsPair(const Pipeline& pipeline, absl::Span<const Pass> rest) {
  return rest.size() > 1 && rest[0].kind == PassKind::kForward &&
         rest[1].kind == PassKind::kBackward &&
         (rest[1].stage != pipeline.ranks || rest[1].micro_batch > 0);
}

}  // namespace

// Plays a step of so many micro-batches, with a sink for each rank: a RankClock or a TaskRecorder.
template <typename Sink>
class Timeline::Player {
 public:
  Player(const Timeline& timeline, int64_t played, bool bare, std::vector<Sink> sinks)
      : timeline_(timeline),
        graph_(timeline.graph_),
        played_(played),
        stages_(graph_.pipeline().stages()),
        bare_(bare),
        sinks_(std::move(sinks)),
        arrivals_(2 * played * stages_, -1),
        uplinks_free_(timeline.unlike_ == nullptr || bare ? 0 : sinks_.size()) {}

  double Run() && {
    const int ranks = graph_.pipeline().ranks;
    std::vector<std::vector<Pass>> orders;
    orders.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      orders.push_back(graph_.Order(rank, played_));
      if (bare_) continue;
      timeline_.GraphOf(rank).ListStart(rank, timeline_.ranks_[rank].work, sinks_[rank]);
      timeline_.GraphOf(rank).ListGathers(rank, sinks_[rank]);
    }
    const bool pairs = graph_.pipeline().schedule == Schedule::kDualPipeV;
    std::vector<size_t> next(ranks);
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < ranks; ++rank) {
        const absl::Span<const Pass> order = orders[rank];
        for (size_t& i = next[rank]; i < order.size(); moved = true) {
          const bool pair = pairs && StartsPair(graph_.pipeline(), order.subspan(i));
          if (!(pair ? TryPair(rank, order[i], order[i + 1]) : TryPass(rank, order[i]))) break;
          i += pair ? 2 : 1;
        }
      }
    }
    for (int rank = 0; rank < ranks; ++rank) {
      if (next[rank] < orders[rank].size()) return kInfinity;
    }
    if (!bare_) Finish();
    return std::ranges::max_element(sinks_, {}, &Sink::now)->now();
  }

 private:
  static constexpr bool kRecords = std::is_same_v<Sink, TaskRecorder>;

  // When a pass's result has arrived; negative until it has run.
  double& Arrival(int stage, int64_t micro_batch, bool backward) {
    return arrivals_[2 * (micro_batch * stages_ + stage) + (backward ? 1 : 0)];
  }

  // When all that the pass needs has arrived; negative if that is not known yet.
  double Ready(const Pass& pass) {
    const bool backward = pass.kind != PassKind::kForward;
    if (pass.kind == PassKind::kWeightGradient || pass.stage == (backward ? stages_ - 1 : 0)) {
      return 0;
    }
    return Arrival(pass.stage + (backward ? 1 : -1), pass.micro_batch, backward);
  }

  bool TryPass(int rank, const Pass& pass) {
    const double ready = Ready(pass);
    if (ready < 0) return false;
    Sink& sink = sinks_[rank];
    sink.WaitUntil(ready);
    RunPass(sink, pass);
    if (pass.kind != PassKind::kWeightGradient) Send(rank, pass, 0);
    return true;
  }

  bool TryPair(int rank, const Pass& forward, const Pass& backward) {
    if (std::min(Ready(forward), Ready(backward)) < 0) return false;
    Sink& sink = sinks_[rank];
    sink.WaitUntil(std::max(Ready(forward), Ready(backward)));
    RunPass(sink, forward);
    RunPass(sink, backward);
    Send(rank, forward, 1);
    Send(rank, backward, 0);
    return true;
  }

  // The rank has run so many passes `since`.
  [[gnu::always_inline]] void Send(int rank, const Pass& pass, [[maybe_unused]] int since) {
    Sink& sink = sinks_[rank];
    const bool backward = pass.kind != PassKind::kForward;
    const Stage& stage = timeline_.stages_[pass.stage];
    const double send = bare_ ? 0 : (backward ? stage.send_backward : stage.send_forward);
    double start = sink.now();
    if (!uplinks_free_.empty()) {
      if (const double queued = backward ? stage.queued_backward : stage.queued_forward;
          queued > 0) {
        start = std::max(start, uplinks_free_[rank]);
        uplinks_free_[rank] = start + queued;
      }
    }
    Arrival(pass.stage, pass.micro_batch, backward) = start + send;
    const Job& job = timeline_.GraphOf(rank).job();
    const bool overlaps = job.execution().overlap.pp;
    if constexpr (kRecords) sink.AddSend(send, overlaps, since);
    sink.Wait(overlaps ? job.cluster.device.overlap_slowdown * send : send);
  }

  [[gnu::always_inline]] void RunPass(Sink& sink, const Pass& pass) {
    const Stage& stage = timeline_.stages_[pass.stage];
    const bool unpaired = pass.alone && stage.pairs;
    const double start = sink.now();
    if constexpr (kRecords) {
      sink.BeginPass(pass);
    } else {
      const bool steady = !unpaired && (pass.reduction == Reduction::kNone || !timeline_.reduces_);
      if (bare_ || (steady && sink.idle())) {
        sink.Wait(stage.Of(pass.kind));
        return;
      }
      sink.BeginPass();
    }
    timeline_.GraphOfStage(pass.stage).ListPass(pass, sink);
    // The bounds take every pass to be paired. One that waits for its host might else gain a little
    // by being alone, since its all-to-all would leave the links to other transfers at other times.
    if (unpaired) sink.WaitUntil(start + stage.Of(pass.kind));
    if constexpr (kRecords) sink.EndPass();
  }

  void Finish() {
    const std::vector<Rank>& ranks = timeline_.ranks_;
    double tied_ready = 0;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      sinks_[rank].WaitForAll();
      timeline_.GraphOf(rank).ListFinish(ranks[rank].work, sinks_[rank]);
      if (ranks[rank].tied > 0) tied_ready = std::max(tied_ready, sinks_[rank].now());
    }
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (ranks[rank].tied > 0) sinks_[rank].WaitUntil(tied_ready);
      sinks_[rank].Add({TaskKind::kCollective, Resource::kPipelineLink, -1, ranks[rank].tied,
                        Turn::kBlocking, Payload::kGradients});
      timeline_.GraphOf(rank).ListUpdate(rank, ranks[rank].work, sinks_[rank]);
    }
  }

  const Timeline& timeline_;
  const TaskGraph& graph_;
  int64_t played_;
  int stages_;
  bool bare_;
  std::vector<Sink> sinks_;
  std::vector<double> arrivals_;
  std::vector<double> uplinks_free_;  // By rank, if sends may queue.
};

Timeline::Timeline(const TaskGraph& first, const UnlikeRanks* unlike)
    : graph_(first),
      unlike_(unlike),
      stages_(first.pipeline().stages()),
      ranks_(first.pipeline().ranks) {
  TimeStages();
  unlike == nullptr ? TimeSends() : TimeUnlikeSends();
  TimeTiedParameters();
  for (int index = 0; index < ranks_.size(); ++index) {
    const TaskGraph& graph = GraphOf(index);
    Rank& rank = ranks_[index];
    rank.work = graph.PerStepOf(index);
    RankClock clock(0);
    graph.ListStart(index, rank.work, clock);
    rank.start = clock.now();
    reduces_ |= graph.job().execution().overlap.dp && rank.work.reductions.total() > 0;
    graph.ListFinish(rank.work, clock);
    graph.ListUpdate(index, rank.work, clock);
    rank.end = clock.now() - rank.start;
  }
}

void Timeline::TimeStages() {
  const Job& job = graph_.job();
  RankClock clock(job.cluster.device.overlap_slowdown);
  absl::InlinedVector<int, kRememberedStages> timed;
  for (int index = 0; index < stages_.size(); ++index) {
    const TaskGraph& graph = GraphOfStage(index);
    const Traces blocks = graph.BlocksOf(index);
    Stage& stage = stages_[index];
    const auto like = std::ranges::find_if(
        timed, [&](int other) { return GraphOfStage(other).BlocksOf(other) == blocks; });
    if (like != timed.end()) {
      stage = stages_[*like];
      continue;
    }
    if (timed.size() < kRememberedStages) timed.push_back(index);
    if (unlike_ != nullptr) clock = RankClock(graph.job().cluster.device.overlap_slowdown);
    for (int kind = 0; kind < graph_.pass_kinds(); ++kind) {
      clock.Restart();
      graph.ListPass({0, index, static_cast<PassKind>(kind)}, clock);
      stage.seconds[kind] = clock.now();
    }
    stage.pairs =
        job.execution().overlap.ep && std::ranges::any_of(blocks, [](const BlockTrace* b) {
          return b->forward.paired.total() + b->backward.paired.total() > 0;
        });
  }
}

void Timeline::TimeSends() {
  const Pipeline& pipeline = graph_.pipeline();
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    std::pair<int, double> known = {kNone, 0};  // Most of what goes between two ranks has one size.
    double known_seconds = 0;
    for (int chunk = 0; chunk < pipeline.chunks; ++chunk) {
      const int stage = pipeline.StageAt(rank, chunk);
      if (stage == 0 || pipeline.RankOf(stage - 1) == rank) continue;
      const BlockTrace& first = *graph_.BlocksOf(stage).front();
      const auto send = [&](double bytes) {
        if (bytes == 0) return 0.0;
        const std::pair sent(pipeline.RankOf(stage - 1), bytes * first.sent_share());
        if (std::exchange(known, sent) != sent) {
          known_seconds =
              SendSeconds(graph_.job().cluster, pipeline.ranks, sent.first, rank, sent.second);
        }
        return known_seconds;
      };
      stages_[stage - 1].send_forward = send(first.arriving_bytes);
      stages_[stage].send_backward = send(first.returning_bytes);
    }
  }
}

void Timeline::TimeUnlikeSends() {
  const Pipeline& pipeline = graph_.pipeline();
  for (int stage = 1; stage < pipeline.stages(); ++stage) {
    const int before = pipeline.RankOf(stage - 1);
    const int after = pipeline.RankOf(stage);
    if (before == after) continue;
    const BlockTrace& left = *GraphOf(before).BlocksOf(stage).front();
    const BlockTrace& right = *GraphOf(after).BlocksOf(stage).front();
    const SendTime forward = unlike_->send(before, after, left.arriving_bytes * left.sent_share(),
                                           right.arriving_bytes * right.sent_share());
    const SendTime backward =
        unlike_->send(after, before, right.returning_bytes * right.sent_share(),
                      left.returning_bytes * left.sent_share());
    stages_[stage - 1].send_forward = forward.seconds;
    stages_[stage - 1].queued_forward = forward.queued_seconds;
    stages_[stage].send_backward = backward.seconds;
    stages_[stage].queued_backward = backward.queued_seconds;
  }
}

void Timeline::TimeTiedParameters() {
  const Pipeline& pipeline = graph_.pipeline();
  if (pipeline.ranks == 1) return;
  std::map<TensorId, std::map<int, double>> copies;  // Gradient bytes, by rank.
  for (int stage = 0; stage < pipeline.stages(); ++stage) {
    for (const BlockTrace* block : GraphOfStage(stage).BlocksOf(stage)) {
      for (const TiedParameter& tied : block->tied) {
        copies[tied.tensor][pipeline.RankOf(stage)] = tied.gradient_bytes;
      }
    }
  }
  for (const auto& [tensor, by_rank] : copies) {
    const double bytes = by_rank.begin()->second;
    if (bytes == 0 || by_rank.size() < 2) continue;
    std::vector<int> ranks;
    ranks.reserve(by_rank.size());
    for (const auto& [rank, own] : by_rank) ranks.push_back(rank);
    const double share = 1 - 1 / static_cast<double>(ranks.size());
    const double seconds = unlike_ == nullptr
                               ? TiedSeconds(graph_.job().cluster, pipeline, ranks, bytes)
                               : 2 * unlike_
                                         ->send(ranks.front(), ranks.back(), share * bytes,
                                                share * by_rank.rbegin()->second)
                                         .seconds;
    for (const int rank : ranks) ranks_[rank].tied += seconds;
  }
}

double Timeline::BackwardSeconds(int stage) const {
  const Stage& own = stages_[stage];
  const double whole = own.Of(PassKind::kBackward);
  const double parts = own.Of(PassKind::kInputGradient) + own.Of(PassKind::kWeightGradient);
  const Schedule schedule = graph_.pipeline().schedule;
  if (schedule == Schedule::kDualPipeV) return std::min(whole, parts);
  return schedule == Schedule::k1F1B ? whole : parts;
}

double Timeline::PassesSeconds(int rank) const {
  double seconds = 0;
  for (int chunk = 0; chunk < graph_.pipeline().chunks; ++chunk) {
    const int stage = graph_.pipeline().StageAt(rank, chunk);
    seconds += ForwardSeconds(stage) + BackwardSeconds(stage);
  }
  return seconds * static_cast<double>(graph_.job().model.micro_batches);
}

double Timeline::BusySeconds(int rank) const {
  return ranks_[rank].start + PassesSeconds(rank) + ranks_[rank].end;
}

// The first stage's first pass cannot end before its gathers, nor the step before the reductions
// that its last pass starts.
std::pair<double, double> Timeline::FirstStageWaits() const {
  if (!graph_.job().execution().overlap.dp) return {};
  const auto longer = [](const NetworkLoad& load) {
    return std::max(load.in_node, load.between_nodes);
  };
  const Traces blocks = graph_.BlocksOf(0);
  NetworkLoad gathers, reductions;
  for (const BlockTrace* block : blocks) {
    gathers = gathers + block->per_step.gathers;
    reductions = reductions + block->per_step.reductions;
  }
  // The first block's come last, with only the end of the pass's own to run beside.
  double last = longer(blocks[0]->per_step.reductions);
  for (const BlockTrace* block : blocks[0]->joined_bytes > 0 ? blocks : blocks.subspan(0, 2)) {
    last -= block->backward.reductions.total();
  }
  return {std::max(longer(gathers) - ForwardSeconds(0), 0.0),
          std::max({longer(reductions) - BackwardSeconds(0), last, 0.0})};
}

double Timeline::LeastSeconds() const {
  // Unless weights' gradients wait, the first rank is the last to end.
  const bool drains = graph_.pipeline().schedule == Schedule::k1F1B && graph_.job().model.training;
  const auto [gathering, reducing] = FirstStageWaits();
  double least = 0;
  double idle = ranks_[0].start + gathering;  // Before the rank can start, and after it has ended.
  if (drains) idle += reducing + ranks_[0].end;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const Stage& stage = stages_[rank];
    if (drains && rank > 0) idle += stage.send_backward;
    least = std::max({least, BusySeconds(rank), idle + PassesSeconds(rank)});
    idle += ForwardSeconds(rank) + stage.send_forward + (drains ? BackwardSeconds(rank) : 0);
  }
  return least;
}

int64_t Timeline::Played() const {
  const Pipeline& pipeline = graph_.pipeline();
  const int64_t most = pipeline.ranks == 1 ? 0 : kMostPasses / (2 * int64_t{pipeline.stages()});
  return pipeline.Shortened(graph_.job().model.micro_batches,
                            std::max(most, kFewestRounds * pipeline.ranks));
}

double Timeline::work() const {
  constexpr double kWorkPerPass = 150;
  return kWorkPerPass * 2 * static_cast<double>(Played()) * graph_.pipeline().stages();
}

double Timeline::Seconds(bool bare) const {
  const auto play = [&](int64_t played) {
    std::vector<RankClock> clocks;
    clocks.reserve(ranks_.size());
    for (int rank = 0; rank < ranks_.size(); ++rank) clocks.emplace_back(SlowdownOf(rank));
    return Player<RankClock>(*this, played, bare, std::move(clocks)).Run();
  };
  const int64_t all = graph_.job().model.micro_batches;
  const int64_t most = Played();
  const double seconds = play(most);
  if (most == all) return seconds;
  const int64_t half = graph_.pipeline().Shortened(all, most / 2);
  const double each = (seconds - play(half)) / static_cast<double>(most - half);
  return std::max(seconds + each * static_cast<double>(all - most), bare ? 0 : LeastSeconds());
}

StepLog Timeline::Log(int64_t micro_batches, int memory_rank) const {
  StepLog log;
  std::vector<TaskRecorder> recorders;
  recorders.reserve(ranks_.size());
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    recorders.emplace_back(SlowdownOf(rank), rank, rank == memory_rank, log);
  }
  log.seconds = Player<TaskRecorder>(*this, micro_batches, false, std::move(recorders)).Run();
  return log;
}

StepTimes Timeline::Times() const {
  const Pipeline& pipeline = graph_.pipeline();
  const Job& job = graph_.job();
  int busiest = 0;
  for (int rank = 1; rank < pipeline.ranks; ++rank) {
    if (BusySeconds(rank) > BusySeconds(busiest)) busiest = rank;
  }
  const Rank& rank = ranks_[busiest];
  Tally tally;
  const TaskGraph& graph = GraphOf(busiest);
  graph.ListStart(busiest, rank.work, tally);
  graph.ListFinish(rank.work, tally);
  graph.ListUpdate(busiest, rank.work, tally);
  StepTimes& times = tally.times;
  times.communication_seconds += rank.tied;
  if (job.execution().overlap.dp) {
    times.communication_seconds += (rank.work.gathers + rank.work.reductions).total();
  }
  tally.count = static_cast<double>(job.model.micro_batches);
  const bool splits =
      pipeline.schedule != Schedule::k1F1B && pipeline.schedule != Schedule::kDualPipeV;
  for (int chunk = 0; chunk < pipeline.chunks; ++chunk) {
    const int stage = pipeline.StageAt(busiest, chunk);
    const auto list = [&](PassKind kind) { graph.ListPass({0, stage, kind}, tally); };
    list(PassKind::kForward);
    if (job.model.training) list(splits ? PassKind::kInputGradient : PassKind::kBackward);
    if (job.model.training && splits) list(PassKind::kWeightGradient);
    times.communication_seconds +=
        tally.count * (stages_[stage].send_forward + stages_[stage].send_backward);
  }
  // The bubble is what would be left of the waiting if stages had only their own passes to run.
  if (pipeline.ranks > 1) {
    times.bubble_seconds = std::max(Seconds(/*bare=*/true) - PassesSeconds(busiest), 0.0);
  }
  const double rest = std::max(Seconds() - times.compute_seconds, 0.0);
  times.bubble_seconds = std::min(times.bubble_seconds, rest);
  // A rank that sends nothing still waits for what others send.
  const bool waits = times.communication_seconds > 0 || pipeline.ranks > 1;
  times.exposed_seconds = waits ? rest - times.bubble_seconds : 0;
  return times;
}

}  // namespace shardwright
