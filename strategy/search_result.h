// From the state of a search to its result: the bound that it has proved, the status, and the
// caveats.
#pragma once

#include "strategy/planner.h"
#include "strategy/search/search_state.h"

namespace shardwright {

// There must be a best plan. `exact`: the first configuration is one of MeshSearch::IsExact.
PlannerResult MakeResult(const SearchState& found, const Workload& workload,
                         const PlannerOptions& options, bool exact);

}  // namespace shardwright
