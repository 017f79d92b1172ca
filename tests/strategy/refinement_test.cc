#include "strategy/refinement.h"

#include "strategy/baselines/conventional.h"
#include "strategy/search/crossover.h"
#include "strategy/space/layout_check.h"
#include "tests/support/steps.h"

namespace shardwright {
namespace {

constexpr const char* kShortGpt2 = R"({"model_type": "gpt2", "n_layer": 4})";

Sharding ListedSharding(const Workload& workload, const std::string& layout) {
  return ConventionalSharding(workload.job().model, Must(CompleteLayout(Listed(layout), workload)));
}

TEST(Crossover, TakesOneParameterOfEveryLayer) {
  const Model model = Llama8B(4, 128, 4);
  const Cluster cluster = ShortCluster("4xH100");
  const Workload workload({model, cluster});
  const Sharding own = ListedSharding(workload, "dp=4,zero=0");
  const Sharding donor = ListedSharding(workload, "dp=4,zero=3");
  EXPECT_TRUE(DifferingParts(model, own, own, Grain::kComponents).empty());
  std::set<std::vector<std::string>> taken;
  Sharding all = own;
  for (const ShardingPart& part : DifferingParts(model, own, donor, Grain::kComponents)) {
    const Sharding child = WithPart(model, own, donor, part);
    EXPECT_TRUE(Evaluate(workload.job(), child).ok());
    EXPECT_NE(HashOfLayouts(child), HashOfLayouts(own));
    EXPECT_NE(HashOfLayouts(child), HashOfLayouts(donor));
    all = WithPart(model, std::move(all), donor, part);
    std::vector<std::string> names;
    names.reserve(part.values.size());
    for (const int v : part.values) names.push_back(model.tensor(model.values[v]).name);
    taken.insert(names);
  }
  EXPECT_EQ(HashOfLayouts(all), HashOfLayouts(donor));
  EXPECT_THAT(taken, ::testing::Contains(::testing::AllOf(
                         ::testing::SizeIs(4), ::testing::Each(::testing::HasSubstr("up_proj")))));
}

// The surrogate hides the gathers that a fast network tempts it to make, and the host does not.
TEST(Refinement, LosesNothingByAFasterNetwork) {
  const Model model = LanguageModel(kShortGpt2, 16, 256);
  double slower = kInfinity;
  for (const double gbps : {100, 400}) {
    Cluster cluster = ShortCluster("2x4xL4", "runtime=shardwright");
    cluster.levels.back().link.bytes_per_second = gbps * 1e9 / 8;
    const PlannerOptions options;
    const PlannerResult result = Must(FindPlan({model, cluster, {}, 3 * kGiB}, options));
    EXPECT_LE(result.plan.evaluation.step_seconds() * (1 - options.gap), slower) << gbps;
    slower = result.plan.evaluation.step_seconds();
  }
}

TEST(Refinement, ObeysFixedChoicesOnAnyNumberOfThreads) {
  const Model model = LanguageModel(kShortGpt2, 8, 512);
  const Cluster cluster = ShortCluster("2x2xA100-40GB", "runtime=shardwright");
  const Job job{model, cluster, Optimizer::kAdamW, 0.9 * kGiB};
  const Choices fixed = Listed("zero=3,recompute=selective,pp=2,schedule=zero-bubble");
  const EvaluatedSharding one = Must(FindPlan(job, {.fixed = fixed})).plan;
  const EvaluatedSharding many = Must(FindPlan(job, {.fixed = fixed, .threads = 3})).plan;
  ASSERT_TRUE(one.evaluation.fits);
  EXPECT_EQ(HashOfLayouts(one.sharding), HashOfLayouts(many.sharding));
  const Staging& staging = one.sharding.staging;
  EXPECT_EQ(staging, many.sharding.staging);
  EXPECT_EQ(staging.recompute, RecomputeLayers(model, Recompute::kSelective));
  EXPECT_EQ(staging.pipeline.ranks, 2);
  EXPECT_EQ(staging.pipeline.schedule, Schedule::kZeroBubble);
  for (const ValueSharding& value : one.sharding.values) {
    EXPECT_EQ(value.stored.AxesIn(State::kSplit), value.optimizer.AxesIn(State::kSplit));
  }
}

}  // namespace
}  // namespace shardwright
