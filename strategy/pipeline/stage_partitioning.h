// Where to cut a sharded model into stages, and what each block recomputes and offloads.
//
// The blocks are first traced as they are. If their best cuts (cut_search.h) fit, that is all. Only
// otherwise are they traced at each level of recomputation, and with their state on the host. A
// plan that offloads is then simulated against the best that offloads less, and a tie goes to the
// latter.
#pragma once

#include "passes/folded_model.h"
#include "strategy/pipeline/cut_search.h"
#include "strategy/space/layout_spec.h"

namespace shardwright {

// For a sharding of the job's model; or, with a `folded` model, of that. Its pipeline and transfers
// stay, and its cuts are a start. What `fixed` says of recomputation holds for every layer of
// `whole`. Under the runtime of Plan.apply, state on the host must gain more than `gap`.
absl::StatusOr<StagePartition> PartitionSharding(const Job& job, const Model& whole,
                                                 const FoldedModel* folded, Sharding sharding,
                                                 const Choices& fixed,
                                                 const StopCheck& should_stop = NeverStop,
                                                 double gap = 0.005);

// The same at a fraction of the work: the cuts of `start` stay, and the choices are greedy.
absl::StatusOr<StagePartition> RoughPartition(const Job& job, const Model& whole,
                                              const FoldedModel& folded, Sharding sharding,
                                              const Staging& start, const Choices& fixed);

// Even cuts to start from: by layers if there are enough, or else by blocks.
Staging EvenStaging(const Model& model, const Pipeline& pipeline);

}  // namespace shardwright
