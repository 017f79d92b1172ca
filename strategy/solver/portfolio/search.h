// A portfolio of workers, for a network whose treewidth is too high for exact elimination.
//
// LNS workers look for cheap solutions, and the branch and bound raises the bound. They work in
// turns of equal work and share what they have found only between turns, so a run depends on its
// options and not on timing, unless `should_stop` ends it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/limits.h"
#include "base/thread_pool.h"
#include "strategy/solver/lagrangian.h"
#include "strategy/solver/reduce/reduce.h"

namespace shardwright::solver {

struct SearchState {
  std::optional<std::vector<int>> best;  // It fits, and costs less than the cutoff.
  Exact cost;                            // Of `best`, or else the cutoff.
  Exact bound;                           // No solution costs less. At most `cost`.
  double work = 0;
};

struct SearchOptions {
  double gap = 0;  // Stop once (cost - bound) / cost is this small.
  double work_budget = kInfinity;
  uint64_t seed = 0;
  int workers = 2;  // One for each thread of the pool. At least two run.
  Reductions reductions;
  bool improve = true;  // Without this the branch and bound works alone, as tests of it need.
  // Called from any thread.
  std::function<bool()> should_stop = [] { return false; };
};

// Called from the searching thread whenever the cost or the bound has moved.
using StateObserver = absl::FunctionRef<void(const SearchState&)>;

// Looks only for solutions that cost less than `cutoff`. Unless it is `patient`, it gives up when a
// few epochs have found none at all.
SearchState SearchNetwork(Network network, Exact cutoff, const SearchOptions& options,
                          ThreadPool& pool, bool patient, StateObserver on_progress);

// The same for a relaxed problem that is too wide for elimination. The gap and the `cutoff` are on
// the relaxed cost less `offset`. No assignment is returned if none below the cutoff was found.
LagrangianResult SearchLagrangian(const LagrangianProblem& relaxed, double offset, double cutoff,
                                  const SearchOptions& options, ThreadPool& pool);

// Whether the cost is within a share `gap` of the bound.
bool WithinGap(Exact cost, Exact bound, double gap);

}  // namespace shardwright::solver
