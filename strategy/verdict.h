// Says what a search has proved, and what it has not.
#pragma once

#include "strategy/planner.h"
#include "strategy/search_state.h"

namespace shardwright {

// There must be a best plan. `exact`: the first campaign's regime is one of MeshSearch::IsExact.
PlannerResult Conclude(const SearchState& found, const Workload& workload,
                       const PlannerOptions& options, bool exact);

}  // namespace shardwright
