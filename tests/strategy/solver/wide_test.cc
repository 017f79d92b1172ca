// The parts of the wide search, each against exhaustive search.
#include <functional>

#include "strategy/solver/reduce/reduce.h"
#include "strategy/solver/wide/standing.h"
#include "strategy/solver/wide/walker.h"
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

TEST(Certificate, HoldsForEverySolutionWhateverTheMessagesAndPrices) {
  int checked = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    Random random(seed);
    const std::optional<Reduced> reduced = Plain(RandomIntegerProblem(random));
    if (!reduced) continue;
    const Network& network = reduced->network;
    const Field field(network, CostCeiling(network));
    Relaxation relaxation(field, {});
    for (int i = random.Between(0, 60); i > 0; --i) relaxation.Iterate(0.1, seed % 2 == 0);
    std::vector<float> sent = relaxation.messages().sent;
    if (seed % 3 == 0) std::ranges::generate(sent, [&] { return random.Between(0, 40); });
    const Certificate certificate =
        Certify(field, relaxation.ledger(), relaxation.step_prices(), sent);
    ForEachAssignment(network, [&](const std::vector<int>& values) {
      const Exact cost = network.Cost(values);
      for (int v = 0; cost < kNever && v < field.size(); ++v, ++checked) {
        const double bound =
            certificate.bound + certificate.surcharges[field.variables[v].offset + values[v]];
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
    const Field field(network, CostCeiling(network));
    Relaxation relaxation(field, {});
    for (int i = 0; i < 30; ++i) relaxation.Iterate(1, false);
    EXPECT_EQ(network.constant + RoundUp(relaxation.Certify().bound), Optimum(problem)) << seed;
  }
}

TEST(Walker, OneMoveOverEverythingReachesTheOptimumWithoutALimit) {
  for (int seed = 0; seed < 30; ++seed) {
    Random random(seed);
    IntegerProblem problem = Grid(random, 3, 3);
    problem.limit.reset();
    const Network network = Plain(problem).value().network;
    const Field field(network, CostCeiling(network));
    Region region;
    for (int v = 0; v < field.size(); ++v) region.Add(v, {0, 2, 1});
    for (const double max_entries : {1000, 3}) {
      Walker walker(field, Relaxation(field, {}), std::vector<int>(field.size()));
      Dice dice(seed);
      const double before = walker.cost();
      const double gain = walker.Move(region, max_entries, dice);
      EXPECT_GT(gain, 0);
      EXPECT_EQ(before - gain, field.Cost(walker.values()));
      if (max_entries > 3) {
        EXPECT_EQ(network.Cost(walker.values()), Optimum(problem)) << seed;
      }
    }
  }
}

// Under a limit, the optimum is often one that no single price finds.
TEST(Walker, LanesAndTheBeamNearlyAlwaysReachTheOptimumUnderALimit) {
  int optimal = 0;
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const IntegerProblem problem = Grid(random, 3, 3);
    const std::optional<Exact> optimum = Optimum(problem);
    if (!optimum) continue;
    const Network network = Plain(problem).value().network;
    const Field field(network, CostCeiling(network));
    Relaxation relaxation(field, {});
    for (int i = 0; i < 200; ++i) relaxation.Iterate(10, true);
    Walker walker(field, relaxation, relaxation.Decode());
    walker.SetStiffness(1000);
    Dice dice(seed);
    for (int move = 0; move < 4; ++move) {
      walker.CheckAllSteps();
      Region region;
      for (int v = 0; v < field.size(); ++v) {
        const int now = walker.values()[v];
        region.Add(v, {now, (now + 1) % 3, (now + 2) % 3});
      }
      walker.Move(region, 1000, dice);
    }
    optimal += network.Cost(walker.values()) == optimum ? 1 : 0;
  }
  EXPECT_GE(optimal, 34);
}

}  // namespace
}  // namespace shardwright::solver
