#pragma once

#include "service/api.h"
#include "service/call_limits.h"

namespace shardwright {

// Api::Solve, in this process.
absl::StatusOr<v1::Solution> SolveProblem(ByteStream problem, const v1::SolveOptions& options,
                                          const CallLimits& limits,
                                          const Api::SolutionObserver& observer);

}  // namespace shardwright
