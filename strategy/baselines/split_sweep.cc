#include "strategy/baselines/split_sweep.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/step/peak_memory.h"
#include "costmodel/step/timeline.h"
#include "strategy/baselines/split_tracer.h"

namespace shardwright {
namespace {

constexpr double kWorkPerBlock = 1e3;
constexpr double kWorkPerStage = 1e2;

class SplitSweep {
 public:
  SplitSweep(const SweepContext& context, const LayoutSpec& spec, const StopCheck& should_stop,
             SplitResults& results)
      : context_(context),
        bounds_(context.bounds),
        levels_(context.space.levels()),
        whole_(context.job.model),
        folded_(context.workload.FoldedMicroModel(spec.micro_batches)),
        job_(context.job.With(folded_.model)),
        split_(spec),
        should_stop_(should_stop),
        results_(results),
        standings_(results.standings) {}

  absl::Status Run(const LoadSums* sums) && {
    ListOptions(sums);
    const Families families = FamiliesOfSplit(split_, context_.workload) & FamiliesOfBatch(split_);
    const std::vector<ZeroChoice> choices = context_.space.ZeroChoicesOf(split_);
    for (const ZeroChoice choice : choices) {
      if (sums == nullptr && choice.replicate != choices[0].replicate) break;
      if (choice.replicate != choice_.replicate) {
        tracer_.reset();
        axes_.reset();
      }
      link_seconds_ = 0;
      Traffic traffic;
      choice_ = choice;
      traced_ = {};
      mixed_sums_.reset();
      const Families own = families & FamiliesOfZero(split_, choice.zero);
      if (sums != nullptr) {
        if (!Wanted(own, average_, nullptr)) continue;
        traffic = TrafficOfChoice();
        link_seconds_ = bounds_.LinkSeconds(split_, traffic);
        if (!Wanted(own, average_, nullptr)) continue;
      }
      for (Option option : options_) {
        families_ = own & option.stages->families;
        if (sums != nullptr && !Wanted(families_, option.load, option.stages->layout)) continue;
        if (sums != nullptr && traffic.zero >= 2) {
          option.load = bounds_.FirstRank(*sums, *option.stages, split_.micro_batches, {}, traffic);
          if (!Wanted(families_, option.load, option.stages->layout)) continue;
        }
        if (should_stop_()) {
          ++results_.unreached;
          continue;
        }
        SW_RETURN_IF_ERROR(Evaluate(option));
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Option {
    const RunnableStages* stages;
    RankLoad load;
  };

  // The most promising first.
  void ListOptions(const LoadSums* sums) {
    const int64_t count = split_.micro_batches;
    const std::vector<RunnableStages>& all = context_.space.StagesOf(split_.pp, count);
    if (sums == nullptr) {
      options_ = {{all.data()}};
      return;
    }
    average_ = bounds_.AverageRank(*sums, split_.pp, count);
    const Families families = FamiliesOfSplit(split_, context_.workload);
    for (const RunnableStages& stages : all) {
      results_.work += kWorkPerStage * stages.layout->pipeline.stages();
      const RankLoad load = bounds_.FirstRank(*sums, stages, count);
      const double least =
          *std::min_element(load.seconds.begin(), load.seconds.begin() + std::ssize(levels_));
      if (CouldLead(families & stages.families, least, 0) || standings_.CouldSeed(least)) {
        options_.push_back({&stages, load});
      }
    }
    std::ranges::stable_sort(options_, {}, [](const Option& own) { return own.load.seconds[0]; });
  }

  bool CouldLead(Families families, double seconds, double bytes) const {
    return context_.full || standings_.CouldLead(families, seconds, bytes);
  }
  bool CouldSeed(double seconds) const {
    return standings_.CouldSeed(spec_.pipeline(), spec_.micro_batches, seconds);
  }

  Traffic TrafficOfChoice() {
    if (!axes_) {
      LayoutSpec spec = split_;
      spec.replicate = choice_.replicate;
      const ConventionalAxes axes(spec);
      axes_.emplace(axes, MeshTopology(job_.cluster, axes.mesh));
    }
    return bounds_.TrafficOf(split_, choice_.zero, axes_->first, axes_->second);
  }

  // Without a `layout`, for any stages.
  bool Wanted(Families families, const RankLoad& load, const StageLayout* layout) {
    outlook_ = bounds_.OutlookOf(load, split_, choice_);
    // Transfers are also expected to slow the kernels beside them.
    outlook_.seed_seconds += job_.cluster.device.overlap_slowdown * link_seconds_ / 2;
    for (double* seconds : {&outlook_.seconds, &outlook_.every_seconds, &outlook_.seed_seconds}) {
      *seconds = std::max(*seconds, link_seconds_);
    }
    return context_.CouldLead(standings_, families, outlook_) ||
           (layout == nullptr ? standings_.CouldSeed(outlook_.seed_seconds)
                              : standings_.CouldSeed(layout->pipeline, split_.micro_batches,
                                                     outlook_.seed_seconds));
  }

  absl::StatusOr<const TracedLevel*> TracedAt(size_t level) {
    std::optional<TracedLevel>& traced = traced_[level];
    if (traced) return &*traced;
    if (!tracer_) {
      LayoutSpec spec = split_;
      spec.replicate = choice_.replicate;
      spec.zero = choice_.zero;
      spec.recompute = levels_[level];
      tracer_.emplace(job_, folded_, spec);
    }
    SW_ASSIGN_OR_RETURN(TracedLevel own,
                        tracer_->Trace(whole_, choice_.zero, levels_[level], results_.work));
    if (waits_.empty() && split_.pp > 1) FindWaits(own.blocks);
    return &traced.emplace(std::move(own));
  }

  void FindWaits(const std::vector<BlockTrace>& blocks) {
    double bytes = kInfinity;
    for (const BlockTrace& block : absl::MakeConstSpan(blocks).subspan(1)) {
      const double back = whole_.training ? block.returning_bytes : kInfinity;
      bytes = std::min(bytes, std::min(block.arriving_bytes, back) * block.sent_share());
    }
    const auto ranks = static_cast<int>(split_.pp);
    const Cluster& cluster = job_.cluster;
    const double share = job_.execution().overlap.pp ? cluster.device.overlap_slowdown : 1;
    waits_.resize(ranks);
    for (int rank = 0; rank < ranks && bytes > 0; ++rank) {
      waits_[rank] = share * SendSeconds(cluster, ranks, rank, (rank + 1) % ranks, bytes);
    }
  }

  TaskGraph GraphOf(Traces traces) {
    results_.work += kWorkPerBlock * static_cast<double>(traces.size());
    return {job_, traces, layout_->pipeline, layout_->cuts};
  }

  double Simulate(const Timeline& timeline) {
    results_.work += timeline.work();
    return timeline.Seconds();
  }

  // The first rank is mostly the fullest. It is all that is looked at if it has more than `enough`.
  // What a host cannot hold counts as over the device's limit.
  double PeakBytes(const TaskGraph& graph, double enough) const {
    double peak = 0;
    for (int rank = 0; rank < graph.pipeline().ranks && peak <= enough; ++rank) {
      peak = std::max(peak, PeakTracker(graph, rank).Bytes());
      if (job_.execution().offload == Offload{}) continue;
      const double excess =
          HostBytes(graph, rank, MostInFlight(graph, rank)) - job_.cluster.device.host_memory_bytes;
      if (excess > 0) peak = std::max(peak, job_.memory_limit_bytes + excess);
    }
    return peak;
  }

  void Offer(Families families, double seconds, double bytes) {
    standings_.Offer(families, {spec_, seconds, bytes});
    LayoutSpec seed = spec_;
    seed.recompute = levels_[0];
    standings_.OfferSeed(seed, seconds);
  }

  absl::Status Evaluate(const Option& option) {
    ++results_.evaluated;
    layout_ = option.stages->layout;
    spec_ = split_;
    spec_.replicate = choice_.replicate;
    spec_.zero = choice_.zero;
    spec_.vpp = layout_->pipeline.chunks;
    spec_.schedule = layout_->pipeline.schedule;
    spec_.stage_layers = layout_->stage_layers;
    if (option.load.seconds[0] > 0) {
      SW_ASSIGN_OR_RETURN(const TracedLevel* traced, TracedAt(0));
      RankLoad load = option.load;
      const RankLoad own =
          bounds_.FirstRank(traced->sums, *option.stages, spec_.micro_batches, waits_);
      load.resident_bytes = own.resident_bytes;
      link_seconds_ = std::max(link_seconds_, traced->link_seconds);
      if (!Wanted(families_, load, layout_)) return absl::OkStatus();
    }
    // More recomputation takes no less time, unless it leaves fewer activations to offload.
    const bool ascends = !job_.execution().offload.activations;
    double least = 0, first_least = 0;
    bool fits = false, overflows = false;  // At the last level so far, and at the first.
    for (size_t level = 0; level < levels_.size() && !(fits && ascends); ++level) {
      if (!ascends) least = 0;
      const double bytes = outlook_.weight_bytes + option.load.kept_bytes[level];
      if (level > 0 && !CouldLead(families_, std::max(least, option.load.seconds[level]), bytes)) {
        continue;
      }
      SW_ASSIGN_OR_RETURN(fits, EvaluateLevel(option, level, least));
      if (level == 0) std::tie(overflows, first_least) = std::pair(!fits, ascends ? least : 0);
    }
    if (!overflows || !bounds_.mixes_levels()) return absl::OkStatus();
    return EvaluateMixed(*option.stages, first_least);
  }

  // Raises `least`. Returns whether it is known to fit.
  absl::StatusOr<bool> EvaluateLevel(const Option& option, size_t level, double& least) {
    SW_ASSIGN_OR_RETURN(const TracedLevel* traced, TracedAt(level));
    spec_.recompute = levels_[level];
    const double limit = job_.memory_limit_bytes;
    const auto wanted = [&] {
      return CouldLead(families_, least, 0) || (level == 0 && CouldSeed(least));
    };
    least = std::max(least, traced->link_seconds);
    if (!wanted()) return false;
    const RankLoad own =
        bounds_.FirstRank(traced->sums, *option.stages, spec_.micro_batches, waits_);
    least = std::max(least, own.seconds[0]);
    if (!wanted()) return false;
    const TaskGraph graph = GraphOf(traced->traces);
    const double first = PeakTracker(graph, 0).Bytes();
    const auto to_free = [&](double peak) {
      return level > 0 ? kInfinity
                       : bounds_.SecondsToFree(peak - limit, option.load, spec_, choice_);
    };
    if (!CouldLead(families_, least, first) && !CouldSeed(least + to_free(first))) {
      return false;
    }
    const Timeline timeline(graph);
    least = std::max(least, timeline.LeastSeconds());
    if (!CouldLead(families_, least, first) && !CouldSeed(least + to_free(first))) {
      return false;
    }
    const bool smallest = CouldLead(families_, kInfinity, first);
    const double peak = first > limit && !smallest ? first : PeakBytes(graph, kInfinity);
    if (peak <= limit) {
      Offer(families_, Simulate(timeline), peak);
      return true;
    }
    if (smallest) Offer(families_, kInfinity, peak);
    if (CouldSeed(least + to_free(peak))) {
      standings_.OfferSeed(spec_, Simulate(timeline) + to_free(peak));
    }
    return false;
  }

  // Whether a layout that fits, and takes at least so long, could lead.
  bool CouldWin(Families families, double seconds) const {
    return families.any() && CouldLead(families, seconds, job_.memory_limit_bytes);
  }

  // Of the current layout, in which the named layers recompute in full.
  std::vector<const BlockTrace*> Mix(const TracedLevel& none, const TracedLevel& full) const {
    return MixTraces(whole_, spec_, layout_->cuts, none, full);
  }

  // Finds by bisection the first of `count` ever leaner layouts that fits. `choose` makes one the
  // current layout, and returns a bound on its time.
  template <typename Choose>
  void OfferFirstThatFits(Families families, const TracedLevel& none, const TracedLevel& full,
                          int count, Choose choose) {
    const double limit = job_.memory_limit_bytes;
    int low = 0;
    double peak = kInfinity;
    for (int high = count; low < high;) {
      if (!CouldWin(families, choose(low))) return;
      const int middle = (low + high) / 2;
      choose(middle);
      const double own = PeakBytes(GraphOf(Mix(none, full)), limit);
      if (own <= limit) {
        std::tie(high, peak) = std::pair(middle, own);
      } else {
        low = middle + 1;
      }
    }
    if (low >= count || !CouldWin(families, choose(low))) return;
    const std::vector<const BlockTrace*> traces = Mix(none, full);
    const Timeline timeline(GraphOf(traces));
    if (CouldWin(families, timeline.LeastSeconds())) Offer(families, Simulate(timeline), peak);
  }

  // `least` is a bound on the time without recomputation.
  absl::Status EvaluateMixed(const RunnableStages& stages, double least) {
    const Families titan = families_ & Families().set(kTorchtitanFamily);
    const Families others = families_ & ~titan;
    const bool by_stage = CouldWin(others, std::max(least, outlook_.seconds));
    const bool by_rank = CouldWin(titan, std::max(least, outlook_.every_seconds));
    if (!by_stage && !by_rank) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(const TracedLevel* none, TracedAt(0));
    SW_ASSIGN_OR_RETURN(const TracedLevel* full, TracedAt(levels_.size() - 1));
    if (PeakTracker(GraphOf(full->traces), 0).Bytes() > job_.memory_limit_bytes) {
      return absl::OkStatus();
    }
    if (!mixed_sums_) {
      mixed_sums_.emplace(whole_, folded_.representative, LevelLoads{none->loads, full->loads});
    }
    const RankLoad load = bounds_.FirstRank(*mixed_sums_, stages, spec_.micro_batches, waits_);
    spec_.recompute = Recompute::kFull;
    if (by_stage) {
      OfferFirstThatFits(others, *none, *full, layout_->most_layers - 1, [&](int i) {
        spec_.recompute_layers = i + 1;
        return std::max(least, load.busiest_seconds + (i + 1) * load.stage_layer_seconds);
      });
    }
    spec_.recompute_layers = 0;
    if (by_rank) {
      const int layers = layout_->rank_layers[0];
      OfferFirstThatFits(titan, *none, *full, layers - 1, [&](int i) {
        spec_.recompute_every = layers - i;
        const int recomputed = layers / spec_.recompute_every;
        return std::max(least, load.own_seconds + recomputed * load.layer_seconds);
      });
    }
    return absl::OkStatus();
  }

  const SweepContext& context_;
  const LayoutBounds& bounds_;
  const std::vector<Recompute>& levels_;
  const Model& whole_;
  const FoldedModel& folded_;
  const Job job_;
  const LayoutSpec split_;
  const StopCheck& should_stop_;
  SplitResults& results_;
  Standings& standings_;
  RankLoad average_;
  std::vector<Option> options_;
  std::vector<double> waits_;

  // Of the current way to shard the parameters.
  ZeroChoice choice_ = {0, 0};
  std::optional<SplitTracer> tracer_;
  std::optional<std::pair<ConventionalAxes, MeshTopology>> axes_;
  double link_seconds_ = 0;
  std::array<std::optional<TracedLevel>, RankLoad::kLevels> traced_;
  std::optional<LoadSums> mixed_sums_;  // Of the first level and the last.

  // Of the current layout.
  LayoutSpec spec_;
  const StageLayout* layout_ = nullptr;
  Families families_;
  Outlook outlook_ = {0, 0, 0, 0};
};

}  // namespace

bool SweepContext::CouldLead(const Standings& standings, Families families,
                             const Outlook& outlook) const {
  const Families titan = families & Families().set(kTorchtitanFamily);
  return full || standings.CouldLead(families & ~titan, outlook.seconds, outlook.bytes) ||
         standings.CouldLead(titan, outlook.every_seconds, outlook.bytes);
}

absl::Status SweepSplit(const SweepContext& context, const LayoutSpec& spec, const LoadSums* sums,
                        const StopCheck& should_stop, SplitResults& results) {
  return SplitSweep(context, spec, should_stop, results).Run(sums);
}

}  // namespace shardwright
