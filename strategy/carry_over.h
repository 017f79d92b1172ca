// Carries a plan over to another graph of its model, such as the capture of a config's module.
//
// The mesh, the micro-batches, the stages, the recomputation and the parameters' layouts stay.
// Operators that have a pair (correspondence.h) keep their strategies, and the rest are completed
// (completion.h).
#pragma once

#include "strategy/space/workload.h"

namespace shardwright {

// With `recover`, a result that does not fit recomputes more, and then gathers more again, until it
// does. It may still not fit. Other parameters, or another batch, are bad input.
absl::StatusOr<EvaluatedSharding> CarryOver(const EvaluatedSharding& plan, const Workload& workload,
                                            bool recover);

// The workload's model in micro-batches like `from`, and cut into the same blocks.
absl::StatusOr<std::shared_ptr<const Model>> CarryBlocks(const Model& from,
                                                         const Workload& workload);

}  // namespace shardwright
