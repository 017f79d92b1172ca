// Solves an IntegerProblem. Every answer is evaluated again on the problem itself, in exact
// integers, and comes with a lower bound that rounding cannot make false.
#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "strategy/solver/integer_problem.h"
#include "strategy/solver/portfolio/search.h"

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

// Called from the solving thread with the first answer, and whenever its cost or bound improves.
using AnswerObserver = std::function<void(const Answer&)>;

// INVALID_ARGUMENT if the problem is not valid.
absl::StatusOr<Answer> SolveInteger(
    const IntegerProblem& problem, const SearchOptions& options, ThreadPool& pool,
    const AnswerObserver& on_progress = [](const Answer&) {});

}  // namespace shardwright::solver
