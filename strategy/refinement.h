// Improves a small job's plan on the simulator, while the gap to the bound is open.
//
// The surrogate (surrogate.h) ranks plans wrongly where a step waits for its host, fills a link, or
// is short of memory. Which plan the solver then gives is partly luck, and a tighter job may be
// luckier. So here the solver only proposes, and the evaluator decides. A *site* is a count of
// pipeline ranks and of micro-batches, with a mesh. Each step has a share of the work:
//
// 1. Every site that could come near the best plan is solved under two surrogates.
// 2. The best sites are solved under each surrogate next to their best one, for as long as that
//    gains. These include the surrogates of tighter jobs.
// 3. A site's best plan takes parts of its others (crossover.h), and tries other schedules, savers
//    and transfers.
//
// The result does not depend on the threads.
#pragma once

#include "strategy/planner.h"
#include "strategy/search/search_state.h"

namespace shardwright {

// Whether its plans are quick enough to evaluate.
bool IsWorthRefining(const Model& model);

// Starts from the plans that `found` has met, and offers it a better one if there is any.
void RefineOnSimulator(const Workload& workload, const Pins& pins, const PlannerOptions& options,
                       ThreadPool& pool, SearchState& found);

}  // namespace shardwright
