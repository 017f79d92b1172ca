// Solves a Problem, with a proven lower bound.
//
// Usage, times Lagrange multipliers, is added to the costs, and the relaxed problem is solved
// exactly by elimination, in O(variables x domain^(width + 1)) at most. Any multipliers give a
// lower bound; master_problem.h finds the best ones, splice.h turns the solutions met on the way
// into one that fits, and branching closes what gap is left. On a graph too wide for exact
// elimination, mini-buckets give a first bound and first multipliers; the search in portfolio/ then
// takes the place of elimination, and at last solutions are improved by solving exactly for all but
// the variables that mini-buckets split.
//
// The result depends on the problem and the options alone, not on the number of threads, unless
// `should_stop` ends the run.
#pragma once

#include <functional>
#include <optional>

#include "base/thread_pool.h"
#include "strategy/solver/elimination_order.h"
#include "strategy/solver/problem.h"

namespace shardwright::solver {

// A bound this close to a cost, relatively, proves it optimal: the rest is rounding.
inline constexpr double kOptimalGap = 1e-7;

struct SolveOptions {
  double gap = 0;  // Stop once (cost - bound) / cost is this small.
  // The cost of a solution known elsewhere. Stop once the bound is within the gap of it.
  double cutoff = kInfinity;
  // In units of LagrangianResult::work. Branching stops at the first, and all but the first pass at
  // the second.
  double branching_budget = kInfinity;
  double work_budget = kInfinity;
  Multipliers multipliers;  // Where to start, such as those that a similar problem ended with.
  bool splice = true;       // Without it, and with no branching, identical parts keep equal values.
  ScheduleOptions schedule;
  std::function<bool()> should_stop = [] { return false; };
};

struct SolveResult {
  std::optional<Solution> best;      // The cheapest found that fits.
  std::optional<Solution> smallest;  // The one with the lowest peak, whether or not it fits.
  double lower_bound = 0;            // Infinite if it is proved that nothing fits.
  Multipliers multipliers;           // Those that gave the bound before any branching.
  bool exact = true;                 // The graph was narrow enough for exact elimination.
  double work = 0;
};

SolveResult Solve(const Problem& problem, const SolveOptions& options, ThreadPool& pool);

}  // namespace shardwright::solver
