#include "costmodel/step/timeline.h"

#include <algorithm>
#include <map>

#include "costmodel/step/per_step_work.h"
#include "costmodel/step/sharding.h"

namespace shardwright {
namespace {

// Past this many actions a step has long been periodic, and the rest is extrapolated.
constexpr int64_t kMostActions = 1 << 18;
constexpr int64_t kFewestRounds = 8;

// For how long `load` can run beside the pass.
inline double Room(const Job& job, const PassTrace& pass, const NetworkLoad& load) {
  if (!job.overlap) return 0;
  return pass.busy_seconds() - std::min(pass.blocking.in_node, load.in_node) -
         std::min(pass.blocking.between_nodes, load.between_nodes);
}

inline double Spare(const Job& job, const PassTrace& pass, const NetworkLoad& beside,
                    const NetworkLoad& queued) {
  return std::max(Room(job, pass, beside + queued) - beside.total(), 0.0);
}

}  // namespace

double PassSeconds(const Job& job, const PassTrace& pass, const NetworkLoad& beside) {
  const double hidden = std::min(beside.total(), Room(job, pass, beside));
  return pass.busy_seconds() + beside.total() - hidden * (1 - job.cluster.device.overlap_slowdown);
}

Timeline::Timeline(const Job& job, Traces traces, const Pipeline& pipeline,
                   const std::vector<int>& cuts)
    : job_(job), pipeline_(pipeline), ranks_(pipeline.ranks) {
  std::map<TensorId, std::pair<double, std::vector<int>>> copies;  // Gradient bytes, and ranks.
  std::vector<PerStepWork> per_step;
  per_step.reserve(traces.size() / pipeline.stages() + 2);
  stages_.reserve(pipeline.stages());
  for (int stage = 0; stage < pipeline.stages(); ++stage) {
    const int rank = pipeline.RankOf(stage);
    per_step.clear();
    for (int b = cuts[stage]; b < cuts[stage + 1]; ++b) {
      per_step.push_back(traces[b]->per_step);
      for (const TiedParameter& tied : traces[b]->tied) {
        auto& [bytes, ranks] = copies[tied.tensor];
        if (std::ranges::count(ranks, rank) > 0) continue;
        bytes = tied.gradient_bytes;
        ranks.push_back(rank);
        per_step.back().Add(tied.per_step);
      }
    }
    AddStage(traces, cuts[stage], per_step);
  }
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    double known_bytes = 0;  // Most of what goes between two ranks has one size.
    double known_seconds = 0;
    for (int stage = rank > 0 ? rank : pipeline.ranks; stage < pipeline.stages();
         stage += pipeline.ranks) {
      const BlockTrace& first = *traces[cuts[stage]];
      const auto send = [&](double bytes) {
        if (bytes == 0) return 0.0;
        const double sent = bytes * first.sent_share();
        if (std::exchange(known_bytes, sent) != sent) {
          known_seconds =
              SendSeconds(job.cluster, pipeline.ranks, pipeline.RankOf(stage - 1), rank, sent);
        }
        return known_seconds;
      };
      stages_[stage - 1].send_forward = send(first.arriving_bytes);
      stages_[stage].send_backward = send(first.returning_bytes);
    }
  }
  if (pipeline.ranks > 1 && job.model.graph.outputs_like_inputs) {
    for (Rank& rank : ranks_) rank.after += job.cluster.device.hand_over_seconds;
  }
  for (auto& [tensor, copy] : copies) {
    auto& [bytes, ranks] = copy;
    if (bytes == 0 || ranks.size() < 2) continue;
    std::ranges::sort(ranks);
    const double seconds = TiedSeconds(job.cluster, pipeline, ranks, bytes);
    for (const int rank : ranks) ranks_[rank].tied += seconds;
  }
}

void Timeline::AddStage(Traces traces, int begin, const std::vector<PerStepWork>& per_step) {
  const auto index = static_cast<int>(stages_.size());
  Stage& stage = stages_.emplace_back();
  Rank& rank = ranks_[pipeline_.RankOf(index)];
  const Traces own = traces.subspan(begin, per_step.size());
  PerStepWork all;
  for (const PerStepWork& each : per_step) all.Add(each);
  rank.update += all.update_seconds;
  rank.after += all.update_communication_seconds;
  stage.forward = own.front()->forward.gathers.total();
  stage.backward = own.back()->backward.gathers.total() + own.front()->backward.reductions.total();
  const double starting = job_.cluster.runtime.pass_seconds;
  stage.forward += starting;
  stage.backward += starting;
  stage.compute = stage.host = 2 * starting;
  double spare = 0;
  for (size_t b = 0; b < own.size(); ++b) {
    const NetworkLoad beside = b + 1 < own.size() ? own[b + 1]->forward.gathers : NetworkLoad{};
    stage.forward += PassSeconds(job_, own[b]->forward, beside);
    stage.gathers.seconds += per_step[b].gathers.total();
    stage.gathers.exposed = std::max(stage.gathers.exposed, stage.gathers.seconds - spare);
    spare += Spare(job_, own[b]->forward, beside, all.gathers);
  }
  for (size_t b = own.size(); b-- > 0;) {
    NetworkLoad beside = b > 0 ? own[b - 1]->backward.gathers : NetworkLoad{};
    if (b + 1 < own.size()) beside = beside + own[b + 1]->backward.reductions;
    stage.backward += PassSeconds(job_, own[b]->backward, beside);
    Queue& queue = stage.reductions;
    queue.exposed =
        std::max(queue.exposed - Spare(job_, own[b]->backward, beside, all.reductions), 0.0);
    queue.exposed += per_step[b].reductions.total();
    queue.seconds += per_step[b].reductions.total();
    for (const PassTrace* pass : {&own[b]->forward, &own[b]->backward}) {
      stage.compute += pass->compute_seconds + pass->stall_seconds();
      stage.host += pass->stall_seconds();
      stage.communication += (pass->blocking + pass->gathers + pass->reductions).total();
    }
  }
  if (RunsForwardTwice(job_.model, pipeline_)) {
    stage.forward *= 2;
    stage.compute += starting;
    stage.host += starting;
    for (const BlockTrace* trace : own) {
      stage.compute += trace->forward.compute_seconds + trace->forward.stall_seconds();
      stage.host += trace->forward.stall_seconds();
      stage.communication += (trace->forward.blocking + trace->forward.gathers).total();
    }
  }
  if (!job_.overlap) {
    rank.before += std::exchange(stage.gathers, {}).seconds;
    rank.after += std::exchange(stage.reductions, {}).seconds;
  }
}

double Timeline::PassesSeconds(int rank) const {
  double seconds = 0;
  for (int s = rank; s < stages_.size(); s += pipeline_.ranks) {
    seconds += stages_[s].forward + stages_[s].backward;
  }
  return seconds * static_cast<double>(job_.model.micro_batches);
}

double Timeline::BusySeconds(int rank) const {
  const Rank& own = ranks_[rank];
  return PassesSeconds(rank) + own.before + own.after + own.update;
}

double Timeline::LeastSeconds() const {
  double least = 0;
  // Before the rank can start, and after it has ended.
  double filling = ranks_[0].before + stages_[0].gathers.exposed + stages_[0].reductions.exposed +
                   ranks_[0].after + ranks_[0].update;
  for (int rank = 0; rank < pipeline_.ranks; ++rank) {
    const Stage& stage = stages_[rank];
    filling += rank > 0 ? stage.send_backward : 0;
    least = std::max({least, BusySeconds(rank), filling + PassesSeconds(rank)});
    filling += stage.forward + stage.backward + stage.send_forward;
  }
  return least;
}

double Timeline::Play(int64_t micro_batches, bool sends, std::vector<Span>* spans) const {
  struct Worker {
    RankOrder order;
    double clock;
    int64_t next = 0;
    double gathered = 0;  // When the network is through with the gathers so far,
    double reduced = 0;   // and with the reductions.
  };
  const double slowdown = job_.cluster.device.overlap_slowdown;
  const int last = pipeline_.stages() - 1;
  const auto note = [&](Span::Kind kind, int rank, int stage, int64_t micro_batch, double end,
                        double seconds) {
    if (spans == nullptr || (seconds <= 0 && kind > Span::kBackward)) return;
    spans->push_back({kind, rank, stage, micro_batch, end - seconds, end});
  };
  std::vector<Worker> workers;
  workers.reserve(pipeline_.ranks);
  for (int rank = 0; rank < pipeline_.ranks; ++rank) {
    workers.push_back(
        {{pipeline_, rank, job_.model.micro_batches, micro_batches, job_.model.training},
         ranks_[rank].before});
    note(Span::kGather, rank, -1, -1, ranks_[rank].before, ranks_[rank].before);
  }
  // When each action's result has arrived; negative until it has run.
  std::vector<double> arrivals(2 * micro_batches * pipeline_.stages(), -1);
  const auto arrival = [&](int stage, int64_t micro_batch, bool backward) -> double& {
    return arrivals[2 * (micro_batch * pipeline_.stages() + stage) + (backward ? 1 : 0)];
  };
  const auto advance = [&](Worker& worker) {
    const auto [index, micro_batch, backward] = worker.order[worker.next];
    const bool first = index == (backward ? last : 0);
    const double ready = first ? 0 : arrival(index + (backward ? 1 : -1), micro_batch, backward);
    if (ready < 0) return false;
    const Stage& stage = stages_[index];
    double& clock = worker.clock = std::max(worker.clock, ready);
    const int rank = pipeline_.RankOf(index);
    double start = clock;
    if (!backward && micro_batch == 0) {
      start = clock = std::max(clock, worker.gathered + stage.gathers.exposed);
      worker.gathered += stage.gathers.seconds;
      note(Span::kGather, rank, index, -1, worker.gathered, stage.gathers.seconds);
      clock += slowdown * std::max(worker.gathered - clock, 0.0);
    }
    clock += backward ? stage.backward : stage.forward;
    if (backward && micro_batch + 1 == micro_batches) {
      const auto [seconds, exposed] = stage.reductions;
      clock += slowdown * (seconds - exposed);
      worker.reduced = std::max(worker.reduced + seconds, clock + exposed);
      note(Span::kReduce, rank, index, -1, worker.reduced, seconds);
    }
    note(backward ? Span::kBackward : Span::kForward, rank, index, micro_batch, clock,
         clock - start);
    const double send = !sends ? 0 : backward ? stage.send_backward : stage.send_forward;
    arrival(index, micro_batch, backward) = clock + send;
    note(Span::kSend, rank, index, micro_batch, clock + send, send);
    if (!job_.overlap) clock += send;
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (Worker& worker : workers) {
      for (; worker.next < worker.order.size() && advance(worker); ++worker.next) moved = true;
    }
  }
  double tied_ready = 0;
  for (int rank = 0; rank < pipeline_.ranks; ++rank) {
    Worker& worker = workers[rank];
    if (worker.next < worker.order.size()) return kInfinity;
    worker.clock = std::max(worker.clock, worker.reduced) + ranks_[rank].after;
    note(Span::kReduce, rank, -1, -1, worker.clock, ranks_[rank].after);
    if (ranks_[rank].tied > 0) tied_ready = std::max(tied_ready, worker.clock);
  }
  double end = 0;
  for (int rank = 0; rank < pipeline_.ranks; ++rank) {
    const Rank& own = ranks_[rank];
    const double reduced = own.tied > 0 ? tied_ready + own.tied : workers[rank].clock;
    note(Span::kReduce, rank, -1, -1, reduced, own.tied);
    note(Span::kUpdate, rank, -1, -1, reduced + own.update, own.update);
    end = std::max(end, reduced + own.update);
  }
  return end;
}

std::vector<Span> Timeline::Spans(int64_t micro_batches) const {
  std::vector<Span> spans;
  Play(micro_batches, /*sends=*/true, &spans);
  return spans;
}

int64_t Timeline::Played() const {
  const int64_t most = pipeline_.ranks == 1 ? 0 : kMostActions / (2 * int64_t{pipeline_.stages()});
  return pipeline_.Shortened(job_.model.micro_batches,
                             std::max(most, kFewestRounds * pipeline_.ranks));
}

double Timeline::work() const {
  constexpr double kWorkPerAction = 150;
  return kWorkPerAction * 2 * static_cast<double>(Played()) * pipeline_.stages();
}

double Timeline::Seconds(bool sends) const {
  const int64_t all = job_.model.micro_batches;
  const int64_t most = Played();
  const double seconds = Play(most, sends);
  if (most == all) return seconds;
  const int64_t half = pipeline_.Shortened(all, most / 2);
  const double each = (seconds - Play(half, sends)) / static_cast<double>(most - half);
  return std::max(seconds + each * static_cast<double>(all - most), LeastSeconds());
}

StepTimes Timeline::Times() const {
  int busiest = 0;
  for (int rank = 1; rank < pipeline_.ranks; ++rank) {
    if (BusySeconds(rank) > BusySeconds(busiest)) busiest = rank;
  }
  const auto count = static_cast<double>(job_.model.micro_batches);
  const Rank& rank = ranks_[busiest];
  StepTimes times{rank.update, rank.before + rank.after + rank.tied};
  for (int s = busiest; s < stages_.size(); s += pipeline_.ranks) {
    const Stage& stage = stages_[s];
    times.compute_seconds += count * stage.compute;
    times.host_seconds += count * stage.host;
    times.communication_seconds +=
        count * (stage.communication + stage.send_forward + stage.send_backward) +
        stage.gathers.seconds + stage.reductions.seconds;
  }
  if (pipeline_.ranks > 1) {
    // The bubble is what would be left of the waiting if stages had only their own passes to run.
    Timeline bare = *this;
    for (Stage& stage : bare.stages_) stage.gathers = stage.reductions = {};
    bare.ranks_.assign(ranks_.size(), {});
    times.bubble_seconds = std::max(bare.Seconds(/*sends=*/false) - bare.BusySeconds(busiest), 0.0);
  }
  const double rest = std::max(Seconds() - times.compute_seconds, 0.0);
  times.bubble_seconds = std::min(times.bubble_seconds, rest);
  // A rank that sends nothing still waits for what others send.
  const bool waits = times.communication_seconds > 0 || pipeline_.ranks > 1;
  times.exposed_seconds = waits ? rest - times.bubble_seconds : 0;
  return times;
}

}  // namespace shardwright
