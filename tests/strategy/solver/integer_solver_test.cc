#include "strategy/solver/integer_solver.h"

#include <hwy/targets.h>

#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "strategy/solver/portfolio/work.h"
#include "tests/support/problems.h"

namespace shardwright::solver {
namespace {

Answer Solved(
    const IntegerProblem& problem, const SearchOptions& options = {}, int threads = 1,
    const AnswerObserver& on_progress = [](const Answer&) {}) {
  ThreadPool pool(threads);
  return Must(SolveInteger(problem, options, pool, on_progress));
}

// Every answer on the way holds, with its bound, and the last is proved optimal.
void ExpectOptimal(const IntegerProblem& problem, std::optional<Exact> optimum,
                   const SearchOptions& options = {}) {
  const auto check = [&](const Answer& answer) {
    ASSERT_EQ(CheckedCost(problem, answer.assignment), answer.cost);
    ASSERT_LE(answer.lower_bound, optimum);
  };
  const Answer answer = Solved(problem, options, 1, check);
  ASSERT_EQ(answer.feasible, optimum.has_value());
  if (!optimum) return;
  ASSERT_EQ(CheckedCost(problem, answer.assignment), optimum);
  ASSERT_EQ(answer.cost, optimum);
  ASSERT_TRUE(answer.optimal());
}

TEST(IntegerSolver, EqualsExhaustiveSearch) {
  int infeasible = 0;
  int past_64_bits = 0;
  int forbidden = 0;
  for (int seed = 0; seed < 6000; ++seed) {
    Random random(seed);
    const IntegerProblem problem = RandomIntegerProblem(random);
    const std::optional<Exact> optimum = Optimum(problem);
    infeasible += optimum ? 0 : 1;
    past_64_bits += optimum > Exact{1} << 64 ? 1 : 0;
    forbidden += optimum >= kForbiddenCost ? 1 : 0;
    ASSERT_NO_FATAL_FAILURE(ExpectOptimal(problem, optimum)) << seed;
  }
  EXPECT_GT(infeasible, 100);
  EXPECT_GT(past_64_bits, 50);
  EXPECT_GT(forbidden, 500);
  EXPECT_LT(forbidden, 3000);
}

TEST(IntegerSolver, EachReductionOnOrOffKeepsTheOptimum) {
  std::vector<Reductions> variants = {Reductions::None()};
  for (bool Reductions::* const one :
       {&Reductions::oversized, &Reductions::unsupported, &Reductions::dominated, &Reductions::ties,
        &Reductions::separable_edges, &Reductions::slack_steps, &Reductions::peeling}) {
    variants.emplace_back().*one = false;
    variants.emplace_back(Reductions::None()).*one = true;
  }
  for (int seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    const IntegerProblem problem = RandomIntegerProblem(random);
    const std::optional<Exact> optimum = Optimum(problem);
    for (size_t i = seed % 2; i < variants.size(); i += 2) {
      ASSERT_NO_FATAL_FAILURE(ExpectOptimal(problem, optimum, {.reductions = variants[i]}))
          << seed << ", variant " << i;
    }
  }
}

// With a good solution at hand, a bound that is too high could pass unseen.
TEST(IntegerSolver, BranchingAloneFindsTheOptimum) {
  for (int seed = 0; seed < 3000; ++seed) {
    Random random(seed);
    const IntegerProblem problem = RandomIntegerProblem(random);
    const Reductions reductions = seed % 2 == 0 ? Reductions() : Reductions::None();
    ASSERT_NO_FATAL_FAILURE(
        ExpectOptimal(problem, Optimum(problem), {.reductions = reductions, .improve = false}))
        << seed;
  }
}

TEST(IntegerSolver, EveryInstructionSetGivesValidAnswers) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  Random random(1);
  const IntegerProblem small = Grid(random, 3, 4);
  const IntegerProblem long_lists = Grid(random, 2, 27);
  const IntegerProblem large = Grid(random, 12, 9);
  const std::array optima = {Optimum(small), Optimum(long_lists)};
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    ExpectOptimal(small, optima[0]);
    ExpectOptimal(long_lists, optima[1]);
    const Answer answer = Solved(large, {.work_budget = 0.4 * kWorkPerSecond});
    EXPECT_EQ(CheckedCost(large, answer.assignment), answer.cost);
    EXPECT_LT(answer.cost, answer.lower_bound * 110 / 100);
  }
}

TEST(IntegerSolver, ASeedAndABudgetRepeatARunOnAnyNumberOfThreads) {
  Random random(2);
  const IntegerProblem problem = Grid(random, 14, 6);
  SearchOptions options{.work_budget = 0.3 * kWorkPerSecond, .seed = 5};
  const Answer first = Solved(problem, options, 1);
  const Answer second = Solved(problem, options, 2);
  ASSERT_FALSE(first.optimal());
  EXPECT_EQ(first.assignment, second.assignment);
  EXPECT_EQ(first.lower_bound, second.lower_bound);
  EXPECT_EQ(first.work, second.work);
  options.seed = 6;
  EXPECT_NE(Solved(problem, options, 2).work, first.work);
}

TEST(IntegerSolver, StopsAtTheGapThatWasAskedFor) {
  Random random(3);
  const Answer answer = Solved(Grid(random, 14, 6), {.gap = 0.2});
  EXPECT_FALSE(answer.optimal());
  EXPECT_LE(5 * (answer.cost - answer.lower_bound), answer.cost);
}

TEST(IntegerSolver, ReportsEverBetterAnswersAndReturnsTheLastWhenStopped) {
  Random random(4);
  const IntegerProblem problem = Grid(random, 14, 6);
  std::vector<Answer> seen;
  std::atomic<bool> stop = false;
  const auto note = [&](const Answer& answer) {
    seen.push_back(answer);
    stop = stop || answer.cost < seen[0].cost;
  };
  const Answer last = Solved(problem, {.should_stop = [&] { return stop.load(); }}, 2, note);
  for (size_t i = 1; i < seen.size(); ++i) {
    EXPECT_LE(seen[i].cost, seen[i - 1].cost);
    EXPECT_GE(seen[i].lower_bound, seen[i - 1].lower_bound);
  }
  EXPECT_LT(last.cost, seen[0].cost);
  EXPECT_EQ(last.assignment, seen.back().assignment);
  EXPECT_FALSE(last.optimal());
}

TEST(IntegerSolver, AnUnavoidableForbiddenCostDoesNotBluntTheSearch) {
  Random random(5);
  IntegerProblem problem = Grid(random, 6, 4);
  const Answer plain = Solved(problem);
  // Two more nodes, each of whose strategies is forbidden by one of two edges.
  problem.lists.insert(
      problem.lists.end(),
      {{0, 0}, {0, 0, kForbiddenCost, kForbiddenCost}, {kForbiddenCost, kForbiddenCost, 0, 0}});
  const int list = static_cast<int>(problem.lists.size()) - 3;
  problem.nodes.insert(problem.nodes.end(), 2, {list, list});
  problem.edges.insert(problem.edges.end(), {{36, 37, list + 1}, {36, 37, list + 2}});
  ExpectOptimal(problem, plain.cost + kForbiddenCost, {.work_budget = 2 * plain.work});
}

// No two of twelve nodes may share one of eleven strategies, which is slow to prove impossible.
TEST(IntegerSolver, SoonAcceptsAForbiddenCostThatItCannotAvoid) {
  constexpr int kHoles = 11;
  IntegerProblem problem{
      .lists = {std::vector<int64_t>(kHoles), std::vector<int64_t>(size_t{kHoles} * kHoles)}};
  for (int s = 0; s < kHoles; ++s) problem.lists[1][s * kHoles + s] = kForbiddenCost;
  for (int n = 0; n <= kHoles; ++n) {
    problem.nodes.push_back({0, 0});
    for (int other = 0; other < n; ++other) problem.edges.push_back({other, n, 1});
  }
  EXPECT_EQ(Solved(problem, {.work_budget = kWorkPerSecond}).cost, kForbiddenCost);
}

TEST(IntegerSolver, ProvesHowManyOfIdenticalNodesMustGiveWay) {
  const IntegerProblem problem{.lists = {{0, 10}, {2, 0}},
                               .nodes = std::vector<IntegerProblem::Node>(30, {0, 1, 0, 1}),
                               .limit = 31};
  ExpectOptimal(problem, 150, {.work_budget = kWorkPerSecond});
}

TEST(IntegerSolver, RefusesAnInvalidProblem) {
  ThreadPool pool(1);
  const IntegerProblem problem{.lists = {{1, 2}}, .nodes = {{0, 0}, {0, 0}}, .edges = {{0, 1, 0}}};
  EXPECT_THAT(SolveInteger(problem, {}, pool), IsBadInput("edge 0 has 2 costs"));
}

}  // namespace
}  // namespace shardwright::solver
