// Solves an IntegerProblem. Every answer is evaluated again on the problem itself, in exact
// integers, and comes with a lower bound that rounding cannot make false.
#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/limits.h"
#include "base/thread_pool.h"
#include "strategy/solver/integer_problem.h"
#include "strategy/solver/reduce/reduce.h"

namespace shardwright::solver {

struct Answer {
  bool optimal() const { return feasible && lower_bound == cost; }

  // False only if it is proved that nothing fits; only `least_peak` is then set.
  bool feasible = false;
  std::vector<int> assignment;  // By node, its strategy.
  Exact cost = 0;
  Exact lower_bound = 0;
  double work = 0;  // In the units of portfolio/work.h.
  Exact least_peak = 0;
};

struct IntegerOptions {
  double gap = 0;  // Stop once (cost - bound) / cost is this small.
  double work_budget = kInfinity;
  // These two and the above decide the answer, unless `should_stop` ends the run. Give a worker for
  // each thread of the pool.
  uint64_t seed = 0;
  int workers = 2;
  Reductions reductions;
  bool improve = true;  // Without this there is branch and bound alone.
  // Called from any thread.
  std::function<bool()> should_stop = [] { return false; };
  // Called from the solving thread with the first answer, and whenever its cost or bound improves.
  std::function<void(const Answer&)> on_progress = [](const Answer&) {};
};

// INVALID_ARGUMENT if the problem is not valid.
absl::StatusOr<Answer> SolveInteger(const IntegerProblem& problem, const IntegerOptions& options,
                                    ThreadPool& pool);

}  // namespace shardwright::solver
