#include "strategy/solver/lowering.h"

#include "strategy/solver/integer_solver.h"
#include "tests/support/problems.h"

namespace shardwright::solver {
namespace {

TEST(Lowering, KeepsTheOptimum) {
  ThreadPool pool(1);
  int solvable = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    Problem problem = RandomProblem(random, 1);
    const double optimum = SetLimit(problem, random);
    // Without a solution, the search would go on to find the fewest forbidden costs.
    const Answer answer =
        Must(SolveInteger(Must(Lower(problem, 10, kInfinity)),
                          {.work_budget = optimum < kInfinity ? kInfinity : 1e7}, pool));
    if (optimum == kInfinity) {
      ASSERT_TRUE(!answer.feasible || answer.cost >= kForbiddenCost) << seed;
    } else {
      ASSERT_EQ(answer.cost, static_cast<Exact>(10 * optimum)) << seed;
      ++solvable;
    }
  }
  EXPECT_GT(solvable, 700);
}

TEST(Lowering, RefusesToPassItsLimit) {
  Random random(0);
  EXPECT_TRUE(absl::IsResourceExhausted(Lower(RandomProblem(random, 1), 1, 1).status()));
}

}  // namespace
}  // namespace shardwright::solver
