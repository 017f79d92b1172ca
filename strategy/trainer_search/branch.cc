#include "strategy/trainer_search/branch.h"

#include <algorithm>

#include "base/status.h"

namespace shardwright {
namespace {

constexpr double kTie = 1e-8;
constexpr double kLeastSaving = 0.005;  // That the smallest layout is sought to.
// Of the bytes that a layer keeps, at least so many are activations, which go to the host.
constexpr double kActivationShare = 0.7;
constexpr double kWorkPerBranch = 1e4;

absl::Status ListSplits(const Branch& branch, Findings& findings, std::vector<Branch>& parts) {
  const TrainerSpace& space = branch.space();
  SW_ASSIGN_OR_RETURN(const LevelLoads* loads, space.LoadsOf(*branch.group, true));
  const LevelBounds bounds(*branch.variant, *loads, 1);
  const Execution& execution = branch.variant->jobs.With({}).execution();
  Branch part{branch.variant, branch.group, Branch::kSplit};
  part.loads = loads;
  for (const TrainerSpace::Split& split : *branch.group) {
    if (space.rules().ToSettingsOfSplit(split.spec, execution)) continue;
    part.split = &split;
    for (const int64_t count : split.counts) {
      findings.work += kWorkPerBranch;
      part.count = count;
      part.scale = 1 / static_cast<double>(split.spec.dp * count);
      const LayoutSpec spec = part.Spec();
      part.bound = bounds.OfAny(spec, split.leanest, findings, part.scale);
      if (!findings.Wants(part.bound)) continue;
      for (const Overlap& overlap : space.OverlapsOf(spec)) {
        part.overlap = overlap;
        parts.push_back(part);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool Findings::Wants(const Bound& bound) const {
  if (aim == Aim::kSmallest) return bound.bytes < best.layout.bytes * (1 - kLeastSaving);
  return aim == Aim::kEvery ||
         (bound.seconds < kInfinity && bound.seconds <= best.layout.seconds * (1 + kTie));
}

LayoutSpec Branch::Spec() const {
  LayoutSpec spec = split->spec;
  space().layouts().SetCount(count, spec);
  return spec;
}

int64_t Branch::Size() const {
  return split == nullptr ? space().SizeOf(*group) : space().SizeOf(*split, count);
}

LevelBounds::LevelBounds(const TrainerSpace::Variant& variant, const LevelLoads& loads,
                         double scale)
    : variant_(variant), loads_(loads), scale_(scale), sums_(loads.size()) {
  if (!variant.offload.activations) return;
  const Workload& workload = variant.space.workload();
  const std::vector<int>& representative = workload.FoldedMicroModel(1).representative;
  double bytes = 0, last = 0;  // The last layer keeps its own.
  for (size_t b = 0; b < representative.size(); ++b) {
    if (!workload.job().model.blocks[b].layer) continue;
    bytes += std::exchange(last, std::max(loads[0][representative[b]].kept_bytes, 0.0));
  }
  copy_seconds_ =
      2 * workload.job().cluster.device.HostLinkSeconds(kActivationShare * scale * bytes);
}

const LayoutBounds& LevelBounds::BoundsAt(size_t level) const {
  return variant_.space.Mixes(level) ? variant_.some_layers : variant_.whole_level;
}

const LoadSums& LevelBounds::SumsAt(size_t level) const {
  std::optional<LoadSums>& sums = sums_[level];
  if (sums) return *sums;
  const Workload& workload = variant_.space.workload();
  return sums.emplace(workload.job().model, workload.FoldedMicroModel(1).representative,
                      variant_.space.Mixes(level) ? LevelLoads{loads_[0], loads_[level]}
                                                  : LevelLoads{loads_[level]},
                      scale_);
}

RankLoad LevelBounds::AverageRank(size_t level, const LayoutSpec& spec, double scale) const {
  return BoundsAt(level).AverageRank(SumsAt(level), spec.pp, spec.micro_batches, scale);
}

RankLoad LevelBounds::FirstRank(size_t level, const RunnableStages& stages, int64_t count,
                                const Traffic& traffic) const {
  return BoundsAt(level).FirstRank(SumsAt(level), stages, count, {}, traffic);
}

Bound LevelBounds::Of(size_t level, const RankLoad& load, const LayoutSpec& spec, ZeroChoice choice,
                      bool ends_last, double scale) const {
  RankLoad own = load;
  if (variant_.offload.activations) own.kept_bytes = {};
  const Outlook outlook = BoundsAt(level).OutlookOf(own, spec, choice);
  const double passes = std::max(std::min(outlook.seconds, outlook.every_seconds),
                                 copy_seconds_ * scale * static_cast<double>(spec.micro_batches) /
                                     static_cast<double>(spec.pp));
  const double update = variant_.host_update_seconds *
                        (load.weights.dense.gradients + load.weights.experts.gradients) *
                        static_cast<double>(choice.replicate) /
                        static_cast<double>(spec.dp * spec.cp * spec.tp);
  return {std::max(passes, (ends_last ? passes : load.own_seconds) + update), outlook.bytes};
}

Bound LevelBounds::OfAny(const LayoutSpec& spec, ZeroChoice choice, const Findings& findings,
                         double scale) const {
  Bound least = {kInfinity, kInfinity};
  for (size_t level = 0; level < sums_.size(); ++level) {
    const RankLoad load = AverageRank(level, spec, scale);
    const Bound own = Of(level, load, spec, choice, spec.pp == 1, scale);
    least = {std::min(least.seconds, own.seconds), std::min(least.bytes, own.bytes)};
    if (level > 0 || findings.aim == Aim::kSmallest) continue;
    // No other level takes less time.
    if (own.seconds < kInfinity) break;
    if (!findings.Wants({load.seconds[0]})) return {load.seconds[0]};
  }
  return least;
}

absl::Status Deepen(const Branch& branch, Findings& findings, std::vector<Branch>& parts) {
  if (branch.depth == Branch::kProfiledGroup) return ListSplits(branch, findings, parts);
  const TrainerSpace& space = branch.space();
  findings.work += kWorkPerBranch;
  Branch own = branch;
  if (branch.depth == Branch::kGroup) {
    SW_ASSIGN_OR_RETURN(const LevelLoads* loads, space.LoadsOf(*branch.group, false));
    // As if all its devices were data-parallel, and memory were no limit.
    const LayoutSpec& first = branch.group->front().spec;
    const LayoutSpec flat{.dp = first.dp * first.pp, .tp = first.tp, .cp = first.cp};
    const double scale = 1 / static_cast<double>(flat.dp);
    const LevelBounds bounds(*branch.variant, *loads, scale);
    RankLoad load = bounds.AverageRank(0, flat);
    const double bytes = load.weights.dense.gradients + load.weights.experts.gradients;
    own.bound.seconds = load.own_seconds + branch.variant->host_update_seconds * bytes /
                                               static_cast<double>(flat.dp * flat.tp * flat.cp);
    own.depth = Branch::kProfiledGroup;
  } else {
    const LayoutSpec spec = branch.Spec();
    SW_ASSIGN_OR_RETURN(const LevelLoads* loads,
                        space.LoadsOf(*branch.group, spec, branch.overlap));
    if (loads != nullptr) {
      std::tie(own.loads, own.scale) = std::pair(loads, 1);
      own.bound = LevelBounds(*branch.variant, *loads, 1)
                      .OfAny(spec, branch.split->leanest, findings)
                      .AtLeast(branch.bound.seconds);
    }
    own.depth = Branch::kProfiledSplit;
  }
  if (findings.Wants(own.bound)) parts.push_back(own);
  return absl::OkStatus();
}

}  // namespace shardwright
