#include "strategy/search/layout_climb.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/status.h"
#include "strategy/baselines/conventional.h"
#include "strategy/baselines/layout_space.h"
#include "strategy/pipeline/stage_partitioning.h"

namespace shardwright {
namespace {

constexpr int kMostMoves = 10;
constexpr size_t kMostStarts = 8, kMostSummits = 3;
constexpr double kNearTheSummit = 1.04;  // A rough partition is off by about this much.

double Distance(int64_t a, int64_t b) {
  return std::abs(std::log(static_cast<double>(a) / static_cast<double>(b)));
}

class LayoutClimb {
 public:
  LayoutClimb(const Workload& workload, const ClimbOptions& options, ThreadPool& pool)
      : workload_(workload), options_(options), pool_(pool) {}

  absl::StatusOr<std::vector<LayoutSpec>> Run(std::vector<LayoutSpec> starts) && {
    if (options_.only_if_short) {
      SW_ASSIGN_OR_RETURN(const StagePartition first, Estimate(starts[0]));
      if (first.excess_bytes == 0 && first.staging.offload.empty() &&
          (options_.fixed.recompute || first.staging.RecomputedBlocks() == 0)) {
        return std::vector<LayoutSpec>();
      }
    }
    const LayoutSpace space(workload_, options_.fixed, options_.mesh);
    for (LayoutSpec& start : starts) start = Nearest(space, start, start).value_or(start);
    SW_RETURN_IF_ERROR(Visit(starts));
    for (int move = 0; move < kMostMoves && !options_.should_stop(); ++move) {
      const auto leaders = absl::MakeSpan(met_).subspan(0, kMostSummits);
      const auto from = std::ranges::find(leaders, false, &Met::left);
      if (from == leaders.end()) break;
      from->left = true;
      SW_RETURN_IF_ERROR(Visit(Neighbours(space, from->spec)));
    }
    VLOG(1) << "climb: " << met_.size() << " layouts, up to " << met_[0].spec.ToString();
    std::vector<LayoutSpec> summits;
    for (const Met& each : absl::MakeConstSpan(met_).subspan(0, kMostSummits)) {
      if (summits.empty() ||
          (each.excess_bytes == 0 && each.seconds <= met_[0].seconds * kNearTheSummit)) {
        summits.push_back(WithEvenLayers(each.spec));
      }
    }
    return summits;
  }

 private:
  struct Met {
    LayoutSpec spec;
    double excess_bytes = kInfinity, seconds = kInfinity;
    bool left = false;  // Its neighbours have been met.
  };

  absl::StatusOr<StagePartition> Estimate(const LayoutSpec& given) const {
    const Model& whole = workload_.job().model;
    LayoutSpec spec = WithEvenLayers(given);
    if (!options_.fixed.recompute) spec.recompute = Recompute::kFull;  // As for a seed.
    const FoldedModel& folded = workload_.FoldedMicroModel(spec.micro_batches);
    Sharding sharding = ConventionalSharding(folded.model, spec);
    Staging start = EvenStaging(whole, spec.pipeline());
    if (!given.stage_layers.empty()) start.SetCuts(CutsOfLayers(whole, given.stage_layers));
    return RoughPartition(workload_.job().With(folded.model), whole, folded, std::move(sharding),
                          start, options_.fixed);
  }

  absl::Status Visit(const std::vector<LayoutSpec>& specs) {
    const size_t first = met_.size();
    for (const LayoutSpec& spec : specs) {
      if (std::ranges::count(met_, spec, &Met::spec) == 0) met_.push_back({spec});
    }
    std::vector<absl::Status> statuses(met_.size() - first);
    pool_.ParallelFor(static_cast<int>(statuses.size()), [&](int i) {
      if (options_.should_stop()) return;
      Met& own = met_[first + i];
      const absl::StatusOr<StagePartition> partition = Estimate(own.spec);
      statuses[i] = partition.status();
      if (!partition.ok()) return;
      own.excess_bytes = partition->excess_bytes;
      own.seconds = partition->seconds;
    });
    for (const absl::Status& status : statuses) SW_RETURN_IF_ERROR(status);
    std::ranges::stable_sort(met_, {},
                             [](const Met& m) { return std::pair(m.excess_bytes, m.seconds); });
    return absl::OkStatus();
  }

  // The layout with the degrees of `split` whose other keys are nearest to those of `like`.
  std::optional<LayoutSpec> Nearest(const LayoutSpace& space, LayoutSpec split,
                                    const LayoutSpec& like) const {
    const std::vector<int64_t> counts = space.CountsOf(split);
    const std::vector<ZeroChoice> choices = space.ZeroChoicesOf(split);
    if (counts.empty() || choices.empty()) return std::nullopt;
    const int64_t count = std::ranges::min(counts, {}, [&](int64_t own) {
      return Distance(CeilDiv(workload_.job().model.Batch() / own, split.dp), like.micro);
    });
    space.SetCount(count, split);
    const ZeroChoice choice = std::ranges::min(choices, {}, [&](ZeroChoice own) {
      return std::pair(std::abs(own.zero - like.zero), Distance(own.replicate, like.replicate));
    });
    const StageLayout& stages =
        *std::ranges::min(space.StagesOf(split.pp, count), {}, [&](const RunnableStages& own) {
           return std::tuple(own.layout->pipeline.schedule != like.schedule,
                             std::abs(own.layout->pipeline.chunks - like.vpp),
                             own.layout->stage_layers.empty());
         }).layout;
    split.zero = choice.zero;
    split.replicate = choice.replicate;
    split.vpp = stages.pipeline.chunks;
    split.schedule = stages.pipeline.schedule;
    split.stage_layers = stages.stage_layers;
    split.recompute = space.levels()[0];
    return split;
  }

  // The nearest split in each direction: one degree up or down, tp for cp, or the other cp_mode.
  static std::vector<LayoutSpec> NeighbouringSplits(const LayoutSpace& space,
                                                    const LayoutSpec& from) {
    const auto sign = [](int64_t a, int64_t b) {
      return static_cast<int>(a > b) - (a < b ? 1 : 0);
    };
    std::map<std::array<int, 6>, std::pair<double, const LayoutSpec*>> nearest;
    for (const std::vector<LayoutSpec>& group : space.groups()) {
      for (const LayoutSpec& to : group) {
        const bool other_mode = from.cp > 1 && to.cp > 1 && to.cp_mode != from.cp_mode;
        const std::array<int, 6> way = {
            sign(to.tp, from.tp),
            sign(to.cp, from.cp),
            sign(to.pp, from.pp),
            sign(to.ep, from.ep),
            to.etp == from.etp ? 0 : sign(to.expert_tp(), from.expert_tp()),
            other_mode ? 1 : 0};
        const auto changes = std::ssize(way) - std::ranges::count(way, 0);
        const bool trade = way[0] != 0 && to.tp * to.cp == from.tp * from.cp;
        if (changes != (trade ? 2 : 1)) continue;
        const bool usual = (to.sp || to.tp == 1) &&
                           (from.cp > 1 || to.cp == 1 || to.cp_mode == ContextMode::kUlysses);
        const double distance = Distance(to.tp, from.tp) + Distance(to.cp, from.cp) +
                                Distance(to.pp, from.pp) + Distance(to.ep, from.ep) +
                                Distance(to.expert_tp(), from.expert_tp()) + (usual ? 0 : 1e-3);
        auto& known = nearest.try_emplace(way, distance, &to).first->second;
        if (distance < known.first) known = {distance, &to};
      }
    }
    std::vector<LayoutSpec> splits;
    splits.reserve(nearest.size());
    for (const auto& [way, found] : nearest) splits.push_back(*found.second);
    return splits;
  }

  std::vector<LayoutSpec> Neighbours(const LayoutSpace& space, const LayoutSpec& from) const {
    std::vector<LayoutSpec> found;
    const auto add = [&](const LayoutSpec& split, auto change) {
      LayoutSpec like = from;
      change(like);
      if (std::optional<LayoutSpec> spec = Nearest(space, split, like)) found.push_back(*spec);
    };
    for (const LayoutSpec& split : NeighbouringSplits(space, from)) {
      add(split, [](LayoutSpec&) {});
      // And with as many tokens on a device.
      add(split, [&](LayoutSpec& s) {
        s.micro = CeilDiv(from.micro * split.tp * split.cp, from.tp * from.cp);
      });
    }
    add(from, [](LayoutSpec& s) { s.micro *= 2; });
    add(from, [](LayoutSpec& s) { s.micro = CeilDiv(s.micro, 2); });
    add(from, [](LayoutSpec& s) { ++s.zero; });
    add(from, [](LayoutSpec& s) { --s.zero; });
    add(from, [](LayoutSpec& s) { s.replicate *= 2; });
    add(from, [](LayoutSpec& s) { s.replicate = CeilDiv(s.replicate, 2); });
    add(from, [](LayoutSpec& s) { ++s.vpp; });
    add(from, [](LayoutSpec& s) { --s.vpp; });
    for (size_t i = 0; i < kScheduleNames.size(); ++i) {
      add(from, [&](LayoutSpec& s) { s.schedule = static_cast<Schedule>(i); });
    }
    return found;
  }

  const Workload& workload_;
  const ClimbOptions& options_;
  ThreadPool& pool_;
  std::vector<Met> met_;  // The best first.
};

}  // namespace

absl::StatusOr<std::vector<LayoutSpec>> ClimbLayouts(const Workload& workload,
                                                     absl::Span<const LayoutSpec> starts,
                                                     const ClimbOptions& options,
                                                     ThreadPool& pool) {
  if (starts.empty() || options.should_stop()) return std::vector<LayoutSpec>();
  starts = starts.subspan(0, kMostStarts);
  return LayoutClimb(workload, options, pool).Run({starts.begin(), starts.end()});
}

}  // namespace shardwright
