// What a graph that was captured from a trainer asks of its plans.
#include "costmodel/step/legality.h"
#include "graph/layout_text.h"
#include "strategy/baselines/conventional.h"
#include "strategy/planner.h"
#include "tests/support/models.h"

namespace shardwright {
namespace {

using ::testing::HasSubstr;

// A gated block whose two halves share one weight, which is best split by an inner factor.
Net FusedGate(int64_t batch) {
  Net net;
  net.Input("x", {batch, 4096}).Parameter("up", {4096, 32768}).Parameter("down", {16384, 4096});
  net.Op("both", "matmul", {"x", "up"});
  net.source.ops.push_back({"halves", "split", {"both"}, {"a", "b"}, {{"axis", Numbers({1})}}});
  net.Op("gated", "mul", {"a", "b"}).Op("y", "matmul", {"gated", "down"});
  return net;
}

Sharding Search(const Model& model, const Mesh& mesh) {
  const Cluster cluster = ShortCluster("4xH100");
  return Must(FindPlan({model, cluster, Optimizer::kAdamW, 64 * kGiB}, {.mesh = mesh}))
      .plan.sharding;
}

TEST(CapturedGraphs, StoreParametersByWholeDimensions) {
  Net net = FusedGate(4);
  const Mesh mesh = Mesh::Of({4});
  const Model free = Must(net.Build());
  const int up = free.value_of[TensorNamed(free, "up")];
  const Sharding by_factor = Search(free, mesh);
  EXPECT_EQ(FormatLayout(by_factor.values[up].stored, mesh), "S(1,outer=2)");

  net.source.plain_parameters = true;
  const Model plain = Must(net.Build());
  EXPECT_THAT(CheckLegal(plain, by_factor).message(), HasSubstr("split by whole dimensions"));
  const Layout stored = Search(plain, mesh).values[up].stored;
  EXPECT_TRUE(stored[0].split());
  EXPECT_EQ(stored, Plain(stored));
  EXPECT_TRUE(CheckLegal(plain, ConventionalSharding(plain, {.dp = 2, .tp = 2, .zero = 3})).ok());
}

TEST(CapturedGraphs, EndAsTheirInputsArrive) {
  const Mesh mesh = Mesh::Of({2, 2});
  for (const auto& [batch, ending] : {std::pair(1, "I,I"), {2, "S(0),I"}, {7, "S(0),S(0)"}}) {
    Net net = FusedGate(batch);
    net.Op("loss", "reduce_mean", {"y"});
    net.source.outputs = {"y", "loss"};
    net.source.outputs_like_inputs = true;
    const Sharding sharding = Search(Must(net.Build()), mesh);
    EXPECT_EQ(FormatLayout(sharding.outputs[0], mesh), ending);
    EXPECT_EQ(FormatLayout(sharding.outputs[1], mesh), "I,I");
  }
}

}  // namespace
}  // namespace shardwright
