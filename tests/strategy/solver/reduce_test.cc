#include "strategy/solver/reduce/reduce.h"

#include "tests/support/problems.h"

namespace shardwright::solver {
namespace {

constexpr int64_t kNo = kForbiddenCost;

// Two nodes of two strategies, live together, and one edge.
IntegerProblem Pair(std::vector<int64_t> edge, std::vector<int64_t> costs = {0, 5},
                    std::vector<int64_t> usages = {6, 0}) {
  return {.lists = {std::move(costs), std::move(usages), std::move(edge)},
          .nodes = {{0, 1, 0, 1}, {0, 1, 0, 1}},
          .edges = {{0, 1, 2}},
          .limit = 10};
}

Network With(bool Reductions::* one, const IntegerProblem& problem) {
  Reductions reductions = Reductions::None();
  if (one != nullptr) reductions.*one = true;
  return Reduce(ToNetwork(problem), kNo / 2, reductions, [] { return false; }).value().network;
}

TEST(Reduce, EachReductionRemovesWhatItShould) {
  IntegerProblem tight = Pair({0, 1, 1, 0});
  tight.limit = 5;
  IntegerProblem roomy = tight;
  roomy.limit = 12;
  IntegerProblem free = tight;
  free.limit.reset();
  const std::vector<std::tuple<bool Reductions::*, IntegerProblem, size_t>> cases = {
      {&Reductions::oversized, tight, 0},
      {&Reductions::unsupported, Pair({kNo, kNo, 0, 1}), 1},
      {&Reductions::dominated, Pair({0, 1, 1, 0}, {0, 5}, {0, 6}), 0},
      {&Reductions::ties, Pair({kNo, 0, 0, kNo}), 1},
      {&Reductions::peeling, free, 0}};
  for (const auto& [reduction, problem, variables] : cases) {
    EXPECT_EQ(With(nullptr, problem).variables.size(), 2);
    EXPECT_EQ(With(reduction, problem).variables.size(), variables);
  }
  EXPECT_EQ(With(nullptr, Pair({1, 3, 11, 13})).edges.size(), 1);
  EXPECT_EQ(With(&Reductions::separable_edges, Pair({1, 3, 11, 13})).edges.size(), 0);
  EXPECT_EQ(With(nullptr, roomy).capacities.size(), 1);
  EXPECT_EQ(With(&Reductions::slack_steps, roomy).capacities.size(), 0);
}

TEST(Reduce, KeepsEachDistinctMatrixOnce) {
  IntegerProblem problem = Pair({0, 1, 2, 0});
  problem.lists.push_back({7, 8, 9, 7});
  problem.nodes.push_back(problem.nodes[0]);
  problem.edges.push_back({1, 2, 3});
  const Network network = With(nullptr, problem);
  EXPECT_EQ(network.edges.size(), 2);
  EXPECT_EQ(network.matrices.size(), 1);
}

// Merging each small node into its large one would make an edge of 4,000 by 4,000.
TEST(Reduce, LeavesTiesThatWouldMakeTheMatricesTooLarge) {
  for (const auto [size, variables] : {std::pair(40, 2), std::pair(4000, 4)}) {
    std::vector<int64_t> tie(2 * static_cast<size_t>(size), kNo);
    for (int s = 0; s < size; ++s) tie[2 * s + s % 2] = 0;
    const IntegerProblem problem{.lists = {std::vector<int64_t>(size), {0, 0}, tie, {0, 1, 1, 0}},
                                 .nodes = {{0, 0}, {1, 1}, {0, 0}, {1, 1}},
                                 .edges = {{0, 1, 2}, {2, 3, 2}, {1, 3, 3}}};
    EXPECT_EQ(With(&Reductions::ties, problem).variables.size(), variables);
  }
}

// Merged, each of 5,000 followers would list its usage by 4,000 values.
TEST(Reduce, LeavesTiesThatWouldMakeTheUsagesTooLarge) {
  constexpr int kSize = 4000;
  std::vector<int64_t> tie(size_t{2} * kSize, kNo);
  for (int s = 0; s < kSize; ++s) tie[2 * s + s % 2] = 0;
  IntegerProblem problem{.lists = {std::vector<int64_t>(kSize), {0, 1}, tie, {0, kNo, kNo, 0}},
                         .nodes = {{0, 0}},
                         .limit = 1};
  for (int n = 1; n <= 5000; ++n) {
    problem.nodes.push_back({1, 1, 2 * int64_t{n}, 2 * int64_t{n} + 1});
    problem.edges.push_back({n - 1, n, n == 1 ? 2 : 3});
  }
  EXPECT_EQ(With(&Reductions::ties, problem).variables.size(), 2);
}

TEST(Reduce, StopsWithinARoundWhenTold) {
  IntegerProblem problem = Pair({0, 1, 1, 0});
  problem.limit.reset();
  int asked = 0;
  const auto reduced = Reduce(ToNetwork(problem), kNo, {}, [&] { return ++asked > 1; });
  EXPECT_EQ(reduced.value().rounds.size(), 2);
  EXPECT_EQ(reduced.value().network.variables.size(), 2);
}

}  // namespace
}  // namespace shardwright::solver
