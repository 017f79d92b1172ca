#include "strategy/solver/solver.h"

#include "tests/support/problems.h"

namespace shardwright::solver {
namespace {

void ExpectOptimal(const Problem& problem, const SolveResult& result, double optimum) {
  ASSERT_EQ(result.best.has_value(), optimum < kInfinity);
  ASSERT_LE(result.lower_bound, optimum);
  ASSERT_GE(result.lower_bound, optimum * (1 - kOptimalGap));
  if (!result.best) return;
  const Solution evaluated(problem, result.best->assignment);
  ASSERT_EQ(evaluated.cost, optimum);
  ASSERT_LE(evaluated.peak(), problem.limit);
}

TEST(Solver, EqualsExhaustiveSearch) {
  ThreadPool pool(1);
  int infeasible = 0;
  for (int seed = 0; seed < 4000; ++seed) {
    Random random(seed);
    Problem problem = RandomProblem(random, 1);
    const double optimum = SetLimit(problem, random);
    infeasible += optimum == kInfinity ? 1 : 0;
    ASSERT_NO_FATAL_FAILURE(ExpectOptimal(problem, Solve(problem, {}, pool), optimum)) << seed;
  }
  EXPECT_GT(infeasible, 200);
  EXPECT_LT(infeasible, 2500);
}

TEST(Solver, WithoutALimitTheWideSearchNeedsNoFurtherBranching) {
  ThreadPool pool(1);
  int wide = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    Problem problem = RandomProblem(random, 3);
    const double optimum = SetLimit(problem, random);
    if (problem.limit < kInfinity) continue;
    const SolveResult result =
        Solve(problem, {.branching_budget = 0, .schedule = {.max_table_entries = 1}}, pool);
    wide += result.exact ? 0 : 1;
    ASSERT_NO_FATAL_FAILURE(ExpectOptimal(problem, result, optimum)) << seed;
  }
  EXPECT_GT(wide, 30);
}

TEST(Solver, OnAGraphTooWideItsBoundHoldsAndBranchingStillEndsAtTheOptimum) {
  ThreadPool pool(1);
  int wide = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    Problem problem = RandomProblem(random, 3);
    const double optimum = SetLimit(problem, random);
    SolveOptions options{.branching_budget = 0, .schedule = {.max_table_entries = 1}};
    const SolveResult unbranched = Solve(problem, options, pool);
    wide += unbranched.exact ? 0 : 1;
    ASSERT_LE(unbranched.lower_bound, optimum) << seed;
    options.branching_budget = kInfinity;
    ASSERT_NO_FATAL_FAILURE(ExpectOptimal(problem, Solve(problem, options, pool), optimum)) << seed;
  }
  EXPECT_GT(wide, 200);
}

// Identical layers, each a triangle: fast and large, or slow and small, with a cost for changing.
Problem Layers(int count, int domain) {
  Problem problem;
  std::vector<double> cost(domain, 50);
  std::vector<double> usage(domain, 50);
  std::tie(cost[0], usage[0], cost[1], usage[1]) = std::tuple(10, 10, 13, 4);
  std::vector<double> change(static_cast<size_t>(domain) * domain, 0.25);
  for (size_t i = 0; i < domain; ++i) change[i * domain + i] = 0;
  problem.tables = {{domain, 1, cost}, {domain, 1, usage}, {domain, domain, change}};
  problem.domains.assign(2 * count + 1, domain);
  for (int v = 0; v < 2 * count; v += 2) {
    problem.terms.push_back({v + 1, kNoVariable, {Option{0, {{1, 0, 1}}}}});
    for (const auto& [a, b] : {std::pair(v, v + 1), std::pair(v + 1, v + 2), std::pair(v, v + 2)}) {
      problem.terms.push_back({a, b, {Option{2}}});
    }
  }
  return problem;
}

TEST(Solver, IdenticalLayersAreSolvedOnce) {
  ThreadPool pool(2);
  EXPECT_LT(Solve(Layers(200, 200), {}, pool).work, 2 * Solve(Layers(20, 200), {}, pool).work);
}

TEST(Solver, OnlyAsManyLayersGiveWayAsTheLimitDemands) {
  ThreadPool pool(1);
  Problem problem = Layers(100, 3);
  problem.limit = 1000 - 6 * 37;
  const SolveResult result = Solve(problem, {.gap = 0.001, .branching_budget = 0}, pool);
  EXPECT_EQ(result.best.value_or(Solution()).cost, 1000 + 3 * 37 + 0.5);
  EXPECT_NEAR(result.lower_bound, 1000 + 3 * 37, 1e-3);
}

TEST(Solver, StopsWhenTold) {
  ThreadPool pool(1);
  const SolveResult result = Solve(Layers(10, 3), {.should_stop = [] { return true; }}, pool);
  EXPECT_FALSE(result.best);
  EXPECT_EQ(result.lower_bound, 0);
}

}  // namespace
}  // namespace shardwright::solver
