// The runner-up layouts of one parameter or operator, each evaluated by a real search with a pin.
//
// The layouts other than the best are cut into cells that a pin with wildcards can state: equal to
// the best before some axis, different on it, and free after it (Murty 1968). One search finds the
// best of a cell; the best of all cells is the next runner-up, and its cell is cut in turn.
#pragma once

#include "service/api/call_limits.h"

namespace shardwright {

inline constexpr int kMaxAlternatives = 16;

// `request` is the search that gave `plan`. `count` is 3 if 0.
absl::Status AddAlternatives(const v1::Plan& plan, const v1::PlanRequest& request,
                             const std::string& subject, int count, const CallLimits& limits,
                             v1::Explanation& out);

// One search on behalf of an explanation, which is warned if the search was cut short.
absl::StatusOr<v1::PlanResponse> SearchAgain(const v1::PlanRequest& request,
                                             const CallLimits& limits, v1::Explanation& out);

}  // namespace shardwright
