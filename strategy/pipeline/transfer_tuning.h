// The bucket size and the prefetch depth of a finished plan, by trying a few on the evaluator.
#pragma once

#include "strategy/space/stop_check.h"
#include "strategy/space/workload.h"

namespace shardwright {

// Returns the plan, or one that fits and is clearly faster with larger buckets or a deeper
// prefetch. It leaves what is fixed.
absl::StatusOr<EvaluatedSharding> TuneTransfers(const Workload& workload, const Choices& fixed,
                                                EvaluatedSharding plan,
                                                const StopCheck& should_stop = NeverStop);

}  // namespace shardwright
