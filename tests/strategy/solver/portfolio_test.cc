// The parts of the portfolio search, each against exhaustive search.
#include <functional>

#include "strategy/solver/portfolio/incumbent.h"
#include "strategy/solver/portfolio/local_search.h"
#include "strategy/solver/reduce/reduce.h"
#include "tests/support/problems.h"

namespace shardwright::solver {
namespace {

void ForEachAssignment(const Network& network,
                       const std::function<void(std::vector<int>&)>& visit) {
  std::vector<int> at(network.variables.size());
  for (size_t v = 0; v < at.size();) {
    visit(at);
    for (v = 0; v < at.size() && ++at[v] == network.variables[v].size();) at[v++] = 0;
  }
}

std::optional<Reduced> Plain(const IntegerProblem& problem) {
  return Reduce(ToNetwork(problem), kNever, Reductions::None(), [] { return false; });
}

TEST(Certificate, HoldsForEverySolutionWhateverTheMessagesAndMultipliers) {
  int checked = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    Random random(seed);
    const std::optional<Reduced> reduced = Plain(RandomIntegerProblem(random));
    if (!reduced) continue;
    const Network& network = reduced->network;
    const FloatNetwork floats(network, CostCeiling(network));
    Relaxation relaxation(floats, {});
    for (int i = random.Between(0, 60); i > 0; --i) relaxation.Iterate(0.1, seed % 2 == 0);
    std::vector<float> sent = relaxation.messages().sent;
    if (seed % 3 == 0) std::ranges::generate(sent, [&] { return random.Between(0, 40); });
    const Certificate certificate =
        Certify(floats, relaxation.profile(), relaxation.step_multipliers(), sent);
    ForEachAssignment(network, [&](const std::vector<int>& values) {
      const Exact cost = network.Cost(values);
      for (int v = 0; cost < kNever && v < floats.size(); ++v, ++checked) {
        const double bound =
            certificate.bound + certificate.surcharges[floats.variables[v].offset + values[v]];
        ASSERT_LE(RoundUp(bound), cost - network.constant) << seed;
      }
    });
  }
  EXPECT_GT(checked, 100000);
}

TEST(Relaxation, IsExactOnAChain) {
  for (int seed = 0; seed < 50; ++seed) {
    Random random(seed);
    IntegerProblem problem = Grid(random, 2, 11);
    problem.edges.pop_back();
    problem.limit.reset();
    const Network network = Plain(problem).value().network;
    const FloatNetwork floats(network, CostCeiling(network));
    Relaxation relaxation(floats, {});
    for (int i = 0; i < 30; ++i) relaxation.Iterate(1, false);
    EXPECT_EQ(network.constant + RoundUp(relaxation.Certify().bound), Optimum(problem)) << seed;
  }
}

TEST(LocalSearch, OneMoveOverEverythingReachesTheOptimumWithoutALimit) {
  for (int seed = 0; seed < 30; ++seed) {
    Random random(seed);
    IntegerProblem problem = Grid(random, 3, 3);
    problem.limit.reset();
    const Network network = Plain(problem).value().network;
    const FloatNetwork floats(network, CostCeiling(network));
    Region region;
    for (int v = 0; v < floats.size(); ++v) region.Add(v, {0, 2, 1});
    for (const double max_entries : {1000, 3}) {
      LocalSearch local_search(floats, Relaxation(floats, {}), std::vector<int>(floats.size()));
      RandomGenerator random(seed);
      const double before = local_search.cost();
      const double gain = local_search.Move(region, max_entries, random);
      EXPECT_GT(gain, 0);
      EXPECT_EQ(before - gain, floats.Cost(local_search.values()));
      if (max_entries > 3) {
        EXPECT_EQ(network.Cost(local_search.values()), Optimum(problem)) << seed;
      }
    }
  }
}

// Under a limit, the optimum is often one that no single multiplier finds.
TEST(LocalSearch, LanesAndTheBeamNearlyAlwaysReachTheOptimumUnderALimit) {
  int optimal = 0;
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const IntegerProblem problem = Grid(random, 3, 3);
    const std::optional<Exact> optimum = Optimum(problem);
    if (!optimum) continue;
    const Network network = Plain(problem).value().network;
    const FloatNetwork floats(network, CostCeiling(network));
    Relaxation relaxation(floats, {});
    for (int i = 0; i < 200; ++i) relaxation.Iterate(10, true);
    LocalSearch local_search(floats, relaxation, relaxation.Decode());
    local_search.SetStiffness(1000);
    RandomGenerator generator(seed);
    for (int move = 0; move < 4; ++move) {
      local_search.CheckAllSteps();
      Region region;
      for (int v = 0; v < floats.size(); ++v) {
        const int now = local_search.values()[v];
        region.Add(v, {now, (now + 1) % 3, (now + 2) % 3});
      }
      local_search.Move(region, 1000, generator);
    }
    optimal += network.Cost(local_search.values()) == optimum ? 1 : 0;
  }
  EXPECT_GE(optimal, 34);
}

}  // namespace
}  // namespace shardwright::solver
