// A portfolio of workers, for a network whose treewidth is too high for exact elimination.
//
// LNS workers look for cheap solutions, and the branch and bound raises the bound. They work in
// turns of equal work and share what they have found only between turns, so a run depends on its
// options and not on timing, unless `should_stop` ends it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/limits.h"
#include "base/thread_pool.h"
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
  bool patient = true;  // If not, give up when a few epochs have found no solution at all.
  uint64_t seed = 0;
  int workers = 2;  // At least two, however many threads run them.
  Reductions reductions;
  bool improve = true;  // Without this the branch and bound works alone, as tests of it need.
  // Called from any thread.
  std::function<bool()> should_stop = [] { return false; };
  // Called from the searching thread whenever the cost or the bound has moved.
  std::function<void(const SearchState&)> on_progress = [](const SearchState&) {};
};

// Looks only for solutions that cost less than `cutoff`.
SearchState SearchNetwork(Network network, Exact cutoff, const SearchOptions& options,
                          ThreadPool& pool);

// Whether the cost is within a share `gap` of the bound.
bool WithinGap(Exact cost, Exact bound, double gap);

}  // namespace shardwright::solver
