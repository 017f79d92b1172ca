// A layout tries each level of recomputation that includes none with which it fits. In full, it
// tries the fewest layers that make it fit.
#include <algorithm>

#include "base/status.h"
#include "costmodel/step/peak_memory.h"
#include "costmodel/step/timeline.h"
#include "strategy/baselines/conventional.h"
#include "strategy/baselines/split_tracer.h"
#include "strategy/trainer_search/branch.h"

namespace shardwright {
namespace {

constexpr double kWorkPerBlock = 2e3, kWorkPerStage = 3e2, kWorkPerPeak = 1e5;
// A layout that its host cannot hold is larger than any other.
constexpr double kBeyondTheHost = 1e15;

class BranchSweep {
 public:
  BranchSweep(const Branch& branch, const StopCheck& should_stop, Findings& findings)
      : branch_(branch),
        space_(branch.space()),
        variant_(*branch.variant),
        levels_(space_.levels()),
        whole_(space_.workload().job().model),
        folded_(space_.workload().FoldedMicroModel(branch.count)),
        limit_(space_.workload().job().memory_limit_bytes),
        split_(branch.Spec()),
        bounds_(variant_, *branch.loads, branch.scale),
        should_stop_(should_stop),
        findings_(findings) {}

  absl::StatusOr<bool> Run() && {
    std::vector<Option> options;
    bool listed = false;
    std::optional<std::pair<ConventionalAxes, MeshTopology>> axes;
    for (const ZeroChoice choice : branch_.split->choices) {
      if (choice.replicate != choice_.replicate) {
        tracer_.reset();
        axes.reset();
      }
      choice_ = choice;
      traced_.assign(levels_.size(), nullptr);
      floors_.assign(levels_.size(), 0);
      mixed_sums_.reset();
      const Bound any = bounds_.OfAny(split_, choice, findings_);
      if (!findings_.Wants(any)) continue;
      if (!axes) {
        const ConventionalAxes own(Sharded());
        axes.emplace(own, MeshTopology(space_.workload().job().cluster, own.mesh));
      }
      traffic_ = variant_.whole_level.TrafficOf(split_, choice.zero, axes->first, axes->second);
      floor_seconds_ = variant_.whole_level.LinkSeconds(split_, traffic_);
      if (!findings_.Wants(any.AtLeast(floor_seconds_))) continue;
      if (!std::exchange(listed, true)) options = ListOptions();
      for (const Option& option : options) {
        if (!findings_.Wants(any.AtLeast(floor_seconds_))) break;
        if (should_stop_()) return false;
        SW_RETURN_IF_ERROR(Evaluate(option));
      }
    }
    return true;
  }

 private:
  struct Option {
    const RunnableStages* stages;
    double seconds;  // A bound, whatever is recomputed.
  };

  LayoutSpec Sharded() const {
    LayoutSpec spec = split_;
    spec.replicate = choice_.replicate;
    spec.zero = choice_.zero;
    return spec;
  }

  // The most promising first.
  std::vector<Option> ListOptions() {
    std::vector<Option> options;
    for (const RunnableStages& stages : space_.layouts().StagesOf(split_.pp, branch_.count)) {
      const Pipeline& pipeline = stages.layout->pipeline;
      if (space_.rules().ToPipeline(pipeline, branch_.count)) continue;
      findings_.work += kWorkPerStage * pipeline.stages();
      const double seconds = bounds_.FirstRank(0, stages, branch_.count).seconds[0];
      if (findings_.Wants({seconds})) options.push_back({&stages, seconds});
    }
    std::ranges::stable_sort(options, {}, &Option::seconds);
    return options;
  }

  Job JobWith(const Overlap& overlap) const {
    return variant_.jobs.With(overlap).With(folded_.model);
  }

  absl::StatusOr<const TracedLevel*> TracedAt(size_t level) {
    if (traced_[level] != nullptr) return traced_[level].get();
    if (!tracer_) {
      LayoutSpec spec = Sharded();
      spec.recompute = levels_[level];
      tracer_.emplace(JobWith(branch_.overlap), folded_, spec);
    }
    SW_ASSIGN_OR_RETURN(TracedLevel own,
                        tracer_->Trace(whole_, choice_.zero, levels_[level], findings_.work));
    traced_[level] = std::make_shared<const TracedLevel>(std::move(own));
    const TracedLevel& traced = *traced_[level];
    if (space_.Mixes(level)) return &traced;
    RankLoad load = variant_.whole_level.AverageRank(traced.sums, split_.pp, branch_.count);
    floors_[level] = AverageSeconds(level, load);
    if (level > 0) return &traced;
    load.kept_bytes = {};
    floor_seconds_ = std::max({floor_seconds_, traced.link_seconds, AverageSeconds(0, load)});
    return &traced;
  }

  double AverageSeconds(size_t level, const RankLoad& load) const {
    return bounds_.Of(level, load, split_, choice_, split_.pp == 1).seconds;
  }

  // Whether the trainer runs the current layout as estimated.
  bool Allowed() {
    const Objection objection = space_.rules().ToLayout(space_.facts(), spec_, job_->execution());
    if (!findings_.objection) findings_.objection = objection;
    return !objection;
  }

  TaskGraph GraphOf(Traces traces) {
    findings_.work += kWorkPerBlock * static_cast<double>(traces.size());
    return {*job_, traces, stages_->layout->pipeline, stages_->layout->cuts};
  }

  // It looks no further than a rank that has more than `enough`.
  double PeakBytes(const TaskGraph& graph, double enough) const {
    double peak = 0;
    bool overflows = false;
    for (int rank = 0; rank < graph.pipeline().ranks && peak <= enough; ++rank) {
      peak = std::max(peak, PeakTracker(graph, rank).Bytes());
      overflows |=
          variant_.offload != Offload{} && HostBytes(graph, rank, MostInFlight(graph, rank)) >
                                               job_->cluster.device.host_memory_bytes;
    }
    return overflows ? kBeyondTheHost + peak : peak;
  }

  void Offer(double seconds, double bytes) {
    findings_.best.Offer({{spec_, seconds, bytes}, &variant_, overlap_});
  }

  bool FirstRankFits(const TaskGraph& graph) const {
    return PeakTracker(graph, 0).Bytes() <= limit_;
  }

  // Offers the current layout if it fits, and raises `least` toward its time. Returns whether one
  // that recomputes more could be no better. The cheapest tests come first.
  bool Settles(Traces traces, double& least) {
    const TaskGraph graph = GraphOf(traces);
    const Timeline timeline(graph);
    least = std::max(least, timeline.LeastSeconds());
    if (!findings_.Wants({least})) return true;
    if (!FirstRankFits(graph)) return false;
    // Very many micro-batches take longer to simulate than the other ranks do to sum.
    if (timeline.work() > kWorkPerPeak * graph.pipeline().ranks &&
        PeakBytes(graph, limit_) > limit_) {
      return false;
    }
    findings_.work += timeline.work();
    const double seconds = timeline.Seconds();
    least = std::max(least, seconds);
    if (!findings_.Wants({seconds})) return true;
    const double bytes = PeakBytes(graph, limit_);
    if (bytes <= limit_) Offer(seconds, bytes);
    return bytes <= limit_;
  }

  absl::Status Evaluate(const Option& option) {
    if (!findings_.Wants({option.seconds})) return absl::OkStatus();
    stages_ = option.stages;
    const Pipeline& pipeline = stages_->layout->pipeline;
    spec_ = Sharded();
    spec_.vpp = pipeline.chunks;
    spec_.schedule = pipeline.schedule;
    spec_.stage_layers = stages_->layout->stage_layers;
    overlap_ = space_.Completed(branch_.overlap, spec_);
    job_ = std::make_unique<const Job>(JobWith(overlap_));
    // By level: a bound on its time and on that of all that include it; infinite once it settles.
    absl::InlinedVector<double, 8> least(levels_.size(), option.seconds);
    bool evaluated = false;
    for (size_t level = 0; level < levels_.size(); ++level) {
      const auto bits = static_cast<unsigned>(levels_[level]);
      for (size_t lighter = 0; lighter < level && findings_.aim != Aim::kEvery; ++lighter) {
        if ((static_cast<unsigned>(levels_[lighter]) & ~bits) != 0) continue;
        least[level] = std::max(least[level], least[lighter]);
      }
      least[level] = std::max(least[level], floor_seconds_);
      spec_.recompute = levels_[level];
      if (!findings_.Wants({std::max(least[level], floors_[level])}) || !Allowed()) continue;
      findings_.work += kWorkPerStage * pipeline.stages();
      const RankLoad load = bounds_.FirstRank(level, *stages_, branch_.count, traffic_);
      least[level] = std::max(least[level], load.seconds[0]);
      if (!findings_.Wants({least[level]}) || !Wants(level, load)) continue;
      // One trace without recomputation may rule out many sets of modules.
      if (!std::exchange(evaluated, true) && level > 0 && findings_.aim == Aim::kFastest) {
        SW_ASSIGN_OR_RETURN(const double seconds, LeastSecondsOfNone());
        if (!findings_.Wants({seconds})) break;
        for (double& own : least) own = std::max(own, seconds);
      }
      SW_RETURN_IF_ERROR(EvaluateLevel(level, least[level]));
    }
    if (evaluated) ++findings_.evaluated;
    return absl::OkStatus();
  }

  absl::StatusOr<double> LeastSecondsOfNone() {
    SW_ASSIGN_OR_RETURN(const TracedLevel* none, TracedAt(0));
    const RankLoad load = variant_.whole_level.FirstRank(none->sums, *stages_, branch_.count);
    const double least = std::max(load.seconds[0], none->link_seconds);
    if (!findings_.Wants({least})) return least;
    return std::max(least, Timeline(GraphOf(none->traces)).LeastSeconds());
  }

  // Raises `least`.
  absl::Status EvaluateLevel(size_t level, double& least) {
    if (findings_.aim == Aim::kSmallest) {
      SW_ASSIGN_OR_RETURN(const TracedLevel* traced, TracedAt(level));
      const TaskGraph graph = GraphOf(traced->traces);
      const double bytes = PeakBytes(graph, std::max(findings_.best.layout.bytes, limit_));
      Offer(bytes <= limit_ ? Timeline(graph).Seconds() : kInfinity, bytes);
      return absl::OkStatus();
    }
    // With few layers in full, it takes little more than with none.
    const size_t first = space_.Mixes(level) ? 0 : level;
    SW_ASSIGN_OR_RETURN(const TracedLevel* lightest, TracedAt(first));
    const RankLoad load = variant_.whole_level.FirstRank(lightest->sums, *stages_, branch_.count);
    least = std::max({least, lightest->link_seconds, load.seconds[0]});
    if (!findings_.Wants({least})) return absl::OkStatus();
    if (first == level) {
      if (Wants(level, load) && Settles(lightest->traces, least)) least = kInfinity;
      return absl::OkStatus();
    }
    SW_ASSIGN_OR_RETURN(const TracedLevel* full, TracedAt(level));
    if (!mixed_sums_) {
      mixed_sums_.emplace(whole_, folded_.representative, LevelLoads{lightest->loads, full->loads});
      floors_[level] = AverageSeconds(
          level, variant_.some_layers.AverageRank(*mixed_sums_, split_.pp, branch_.count));
    }
    const RankLoad mixed = variant_.some_layers.FirstRank(*mixed_sums_, *stages_, branch_.count);
    if (Wants(level, mixed)) EvaluateSomeLayers(*lightest, *full, mixed, least);
    return absl::OkStatus();
  }

  // Of the current layout, by the load of its first rank.
  bool Wants(size_t level, const RankLoad& load) const {
    return findings_.Wants(
        bounds_.Of(level, load, spec_, choice_, spec_.schedule == Schedule::k1F1B));
  }

  void EvaluateSomeLayers(const TracedLevel& none, const TracedLevel& full, const RankLoad& load,
                          double least) {
    const bool settled = SettlesWith(none, full, stages_->layout->most_layers - 1, [&](int i) {
      spec_.recompute_layers = i + 1;
      return std::max(least, load.busiest_seconds + (i + 1) * load.stage_layer_seconds);
    });
    spec_.recompute_layers = 0;
    const int layers = stages_->layout->rank_layers[0];
    SettlesWith(none, full, layers - 1, [&](int i) {
      spec_.recompute_every = layers - i;
      const int recomputed = layers / spec_.recompute_every;
      return std::max(least, load.own_seconds + recomputed * load.layer_seconds);
    });
    spec_.recompute_every = 1;
    if (!settled && findings_.Wants({load.seconds[1]})) Settles(full.traces, least);
  }

  // As Settles, for `count` ever leaner layouts. `choose` makes one the current layout, and returns
  // a bound on its time. The first rank is mostly the fullest, so they are bisected by it alone.
  template <typename Choose>
  bool SettlesWith(const TracedLevel& none, const TracedLevel& full, int count, Choose choose) {
    if (count < 1) return false;
    choose(0);
    if (!Allowed()) return false;
    const auto traces = [&] { return MixTraces(whole_, spec_, stages_->layout->cuts, none, full); };
    int low = 0;
    for (int high = count; low < high;) {
      if (!findings_.Wants({choose(low)})) return true;
      const int middle = (low + high) / 2;
      choose(middle);
      if (FirstRankFits(GraphOf(traces()))) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    for (int i = low; i < count; ++i) {
      double least = choose(i);
      if (!findings_.Wants({least}) || Settles(traces(), least)) return true;
      if (i == low && PeakBytes(GraphOf(full.traces), limit_) > limit_) return true;
    }
    return false;
  }

  const Branch& branch_;
  const TrainerSpace& space_;
  const TrainerSpace::Variant& variant_;
  const std::vector<Recompute>& levels_;
  const Model& whole_;
  const FoldedModel& folded_;
  const double limit_;
  const LayoutSpec split_;
  const LevelBounds bounds_;
  const StopCheck& should_stop_;
  Findings& findings_;

  // Of the current way to shard the parameters.
  ZeroChoice choice_ = {0, 0};
  Traffic traffic_;
  double floor_seconds_ = 0;    // A bound on all its layouts.
  std::vector<double> floors_;  // By level: a bound on those that fit.
  std::optional<SplitTracer> tracer_;
  std::vector<std::shared_ptr<const TracedLevel>> traced_;  // By level.
  std::optional<LoadSums> mixed_sums_;                      // Of the first level and the last.

  // Of the current layout.
  const RunnableStages* stages_ = nullptr;
  LayoutSpec spec_;
  Overlap overlap_;
  std::unique_ptr<const Job> job_;
};

}  // namespace

absl::StatusOr<bool> EvaluateBranch(const Branch& branch, const StopCheck& should_stop,
                                    Findings& findings) {
  return BranchSweep(branch, should_stop, findings).Run();
}

}  // namespace shardwright
