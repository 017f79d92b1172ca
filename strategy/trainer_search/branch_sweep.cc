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

constexpr double kWorkPerBlock = 2e3, kWorkPerStage = 3e2;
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
      const Bound any = bounds_.OfAny(split_, choice, findings_);
      if (!findings_.Wants(any)) continue;
      if (!axes) {
        const ConventionalAxes own(Sharded());
        axes.emplace(own, MeshTopology(space_.workload().job().cluster, own.mesh));
      }
      traffic_ = variant_.whole_level.TrafficOf(split_, choice.zero, axes->first, axes->second);
      link_seconds_ = variant_.whole_level.LinkSeconds(split_, traffic_);
      if (!findings_.Wants(any.AtLeast(link_seconds_))) continue;
      if (!std::exchange(listed, true)) options = ListOptions();
      for (const Option& option : options) {
        if (!findings_.Wants(any.AtLeast(link_seconds_))) break;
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
    if (level == 0) link_seconds_ = std::max(link_seconds_, traced_[0]->link_seconds);
    return traced_[level].get();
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

  // The current layout is known to fit in `bytes`.
  void Time(const TaskGraph& graph, double bytes) {
    const Timeline timeline(graph);
    if (!findings_.Wants({timeline.LeastSeconds()})) return;
    findings_.work += timeline.work();
    Offer(timeline.Seconds(), bytes);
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
    // By level: a bound on its time and on that of all that include it; infinite once it fits.
    absl::InlinedVector<double, 8> least(levels_.size(), option.seconds);
    bool evaluated = false;
    for (size_t level = 0; level < levels_.size(); ++level) {
      const auto bits = static_cast<unsigned>(levels_[level]);
      for (size_t lighter = 0; lighter < level && findings_.aim != Aim::kEvery; ++lighter) {
        if ((static_cast<unsigned>(levels_[lighter]) & ~bits) != 0) continue;
        least[level] = std::max(least[level], least[lighter]);
      }
      least[level] = std::max(least[level], link_seconds_);
      spec_.recompute = levels_[level];
      if (!findings_.Wants({least[level]}) || !Allowed()) continue;
      findings_.work += kWorkPerStage * pipeline.stages();
      const RankLoad load = bounds_.FirstRank(level, *stages_, branch_.count, traffic_);
      const Bound bound =
          bounds_.Of(level, load, spec_, choice_, pipeline.schedule == Schedule::k1F1B);
      least[level] = std::max(least[level], load.seconds[0]);
      if (!findings_.Wants(bound.AtLeast(least[level]))) continue;
      evaluated = true;
      SW_RETURN_IF_ERROR(EvaluateLevel(level, least[level]));
    }
    if (evaluated && &variant_ == &space_.variants().front()) ++findings_.evaluated;
    return absl::OkStatus();
  }

  // Raises `least`.
  absl::Status EvaluateLevel(size_t level, double& least) {
    const bool smallest = findings_.aim == Aim::kSmallest;
    const bool mixes = space_.Mixes(level) && !smallest;
    // With few layers in full, it takes little more than with none.
    SW_ASSIGN_OR_RETURN(const TracedLevel* lightest, TracedAt(mixes ? 0 : level));
    const RankLoad load = variant_.whole_level.FirstRank(lightest->sums, *stages_, branch_.count);
    least = std::max({least, lightest->link_seconds, load.seconds[0]});
    if (!findings_.Wants({least})) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(const TracedLevel* traced, TracedAt(level));
    const TaskGraph graph = GraphOf(traced->traces);
    const double bytes =
        PeakBytes(graph, std::max(smallest ? findings_.best.layout.bytes : 0, limit_));
    if (bytes > limit_ && smallest) Offer(kInfinity, bytes);
    if (bytes > limit_) return absl::OkStatus();
    if (!mixes || !EvaluateSomeLayers(*lightest, *traced, least)) Time(graph, bytes);
    least = kInfinity;
    return absl::OkStatus();
  }

  // Returns whether some of them fit, or else take too long.
  bool EvaluateSomeLayers(const TracedLevel& none, const TracedLevel& full, double least) {
    const LoadSums sums(whole_, folded_.representative, {none.loads, full.loads});
    const RankLoad load = variant_.some_layers.FirstRank(sums, *stages_, branch_.count);
    const bool settled =
        TimeFirstThatFits(none, full, stages_->layout->most_layers - 1, [&](int i) {
          spec_.recompute_layers = i + 1;
          return std::max(least, load.busiest_seconds + (i + 1) * load.stage_layer_seconds);
        });
    spec_.recompute_layers = 0;
    const int layers = stages_->layout->rank_layers[0];
    TimeFirstThatFits(none, full, layers - 1, [&](int i) {
      spec_.recompute_every = layers - i;
      const int recomputed = layers / spec_.recompute_every;
      return std::max(least, load.own_seconds + recomputed * load.layer_seconds);
    });
    spec_.recompute_every = 1;
    return settled;
  }

  // Bisects `count` ever leaner layouts. `choose` makes one the current layout, and returns a bound
  // on its time. Returns whether a leaner one than all these could be no better.
  template <typename Choose>
  bool TimeFirstThatFits(const TracedLevel& none, const TracedLevel& full, int count,
                         Choose choose) {
    if (count < 1) return false;
    choose(0);
    if (!Allowed()) return false;
    const auto traces = [&] { return MixTraces(whole_, spec_, stages_->layout->cuts, none, full); };
    int low = 0;
    double peak = kInfinity;
    for (int high = count; low < high;) {
      if (!findings_.Wants({choose(low)})) return true;
      const int middle = (low + high) / 2;
      choose(middle);
      if (const double own = PeakBytes(GraphOf(traces()), limit_); own <= limit_) {
        std::tie(high, peak) = std::pair(middle, own);
      } else {
        low = middle + 1;
      }
    }
    if (low < count && findings_.Wants({choose(low)})) Time(GraphOf(traces()), peak);
    return low < count;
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
  double link_seconds_ = 0;
  std::optional<SplitTracer> tracer_;
  std::vector<std::shared_ptr<const TracedLevel>> traced_;  // By level.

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
