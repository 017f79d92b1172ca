#include "strategy/baselines/split_tracer.h"

#include <algorithm>

#include "base/status.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {

SplitTracer::SplitTracer(const Job& job, const FoldedModel& folded, const LayoutSpec& spec)
    : folded_(folded),
      spec_(spec),
      sharding_(ConventionalSharding(folded.model, spec)),
      tracer_(job, sharding_) {}

absl::StatusOr<TracedLevel> SplitTracer::Trace(const Model& whole, int zero, Recompute level,
                                               double& work) {
  const Model& model = folded_.model;
  work += (played_ ? 0 : kWorkPerTracer) + kWorkPerTracedOp * model.op_count();
  const bool stored = std::exchange(spec_.zero, zero) == zero;
  const bool rerun = std::exchange(spec_.recompute, level) == level;
  if (!stored) {
    ChangeStorage(model, spec_, sharding_);
  } else if (!rerun) {
    sharding_.staging.recompute = RecomputeLayers(model, level);
    ChooseConventionalRegathers(model, spec_, sharding_);
  }
  const ShardingChange change = stored ? ShardingChange::kRecomputation : ShardingChange::kStorage;
  absl::StatusOr<std::vector<BlockTrace>> blocks =
      tracer_.Play(sharding_, std::exchange(played_, true) ? change : ShardingChange::kAnything);
  if (!blocks.ok()) {
    return absl::InternalError(absl::StrCat(spec_.ToString(), ": ", blocks.status().message()));
  }
  std::vector<const BlockTrace*> traces = Repeat(folded_.representative, *blocks);
  std::vector<BlockCost> loads(blocks->size());
  std::ranges::transform(*blocks, loads.begin(), BlockCost::Of);
  NetworkLoad each, once;
  for (const BlockTrace* trace : traces) {
    each = each + trace->forward.gathers + trace->backward.gathers + trace->backward.reductions;
    once = once + trace->per_step.gathers + trace->per_step.reductions;
  }
  const NetworkLoad all = each * static_cast<double>(spec_.micro_batches) + once;
  LoadSums sums(whole, folded_.representative, {loads});
  return TracedLevel{*std::move(blocks), std::move(traces), std::move(loads), std::move(sums),
                     std::max(all.in_node, all.between_nodes) / static_cast<double>(spec_.pp)};
}

std::vector<const BlockTrace*> MixTraces(const Model& whole, const LayoutSpec& spec,
                                         const std::vector<int>& cuts, const TracedLevel& none,
                                         const TracedLevel& full) {
  const std::vector<bool> named = NamedToRecompute(whole, spec, cuts);
  std::vector<const BlockTrace*> traces = none.traces;
  for (size_t b = 0; b < traces.size(); ++b) {
    if (named[b]) traces[b] = full.traces[b];
  }
  return traces;
}

}  // namespace shardwright
