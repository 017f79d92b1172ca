// Communication beside computation: closed forms, and each kind by itself.
#include "absl/strings/str_cat.h"
#include "strategy/baselines/baselines.h"
#include "tests/support/steps.h"

namespace shardwright {
namespace {

TEST(Overlap, HidesWhatTheNeighbourLeavesRoomFor) {
  Uniform own({}, 1, 3);
  own.blocks[0].forward.gathers.in_node = 0.25;  // Nothing runs before it.
  own.blocks[1].forward.gathers.in_node = 0.5;   // Hidden.
  own.blocks[2].forward.gathers.in_node = 2;     // Half of it shows.
  own.blocks[2].backward.reductions.between_nodes = 1;
  const double slowdown = own.cluster.device.overlap_slowdown;
  EXPECT_NEAR(own.Times().exposed_seconds, 0.25 + 1 + slowdown * (0.5 + 1 + 1), 1e-12);
  EXPECT_DOUBLE_EQ(own.Times().communication_seconds, 3.75);
  // A collective that blocks takes the room on its own network, and not on the other.
  own.blocks[1].backward.blocking.between_nodes = 4;
  own.blocks[2].backward.reductions.between_nodes = 5;
  const double shared = own.Times().exposed_seconds;
  std::swap(own.blocks[1].backward.blocking.between_nodes, own.blocks[1].backward.blocking.in_node);
  EXPECT_NEAR(shared - own.Times().exposed_seconds, 3 + slowdown, 1e-12);
  own.cluster.runtime.execution.overlap = {};
  EXPECT_DOUBLE_EQ(own.Times().exposed_seconds, own.Times().communication_seconds);
}

TEST(Overlap, DoesNotSlowADeviceThatWaitsForItsHost) {
  Uniform own({}, 1, 2);
  own.blocks[0].forward.host_seconds = 10;
  own.blocks[1].forward.gathers.in_node = 5;
  EXPECT_NEAR(own.Times().exposed_seconds, own.cluster.device.overlap_slowdown * 1, 1e-12);
}

// Were each rank to start them with its own last pass, the step would lose that 16 times.
TEST(Overlap, ADeepPipelineLosesTheTimeOfItsReductionsOnce) {
  for (const int chunks : {1, 4}) {
    Uniform own({16, chunks}, 32, 2);
    for (BlockTrace& block : own.blocks) block.per_step.reductions.between_nodes = 1;
    // Only that of the very first block shows in full.
    const double hidden = 2 * chunks - 1;
    EXPECT_GE(own.Times().exposed_seconds, 1 + own.cluster.device.overlap_slowdown * hidden - 1e-9);
    EXPECT_LE(own.Times().exposed_seconds, 1 + own.cluster.device.overlap_slowdown * hidden * 2);
  }
}

TEST(Overlap, AStepsGathersRunWhileThePipelineFills) {
  Uniform own({8, 1}, 8);
  for (BlockTrace& block : own.blocks) block.per_step.gathers.between_nodes = 0.75;
  EXPECT_NEAR(own.Times().exposed_seconds, 0.75, 1e-12);
}

// Where the host sets the pace, a block takes as long either way. Only the share of that which its
// forward pass takes then changes, and with it what transfers hide behind. Likewise, tp may take
// from ep the kernels that it hides in. And with no overlap at all, Plan.apply gathers keys in
// place of a ring.
TEST(Overlap, NoKindEverMakesAStepSlower) {
  constexpr std::array kKinds = {&Overlap::tp, &Overlap::dp, &Overlap::ep, &Overlap::pp};
  std::array<int, kKinds.size()> faster = {};
  for (int seed = 0; seed < Trials(600); ++seed) {
    Random random(seed);
    PreparedJob prepared = LanguageJob(
        AnyConfig(random), 16, random.Pick<int64_t>({512, 8192}),
        WithAnySettings(random, ShortCluster(random.OneIn(2) ? "2x4xB200" : "8x1xB200")));
    Runtime& runtime = prepared.cluster.runtime;
    const bool hosted = seed % 4 == 0;
    if (!hosted) runtime.host_seconds = runtime.routing_seconds = 0;
    const Workload workload(prepared.job());
    const LayoutSpec spec = AnyLayout(random, workload);
    const auto seconds = [&] { return Timeline(TracedLayout(workload, spec).graph).Seconds(); };
    const double given = seconds();
    for (size_t i = 0; i < kKinds.size(); ++i) {
      bool& overlaps = runtime.execution.overlap.*kKinds[i];
      bool none = runtime.execution.overlap == Overlap{};
      overlaps = !overlaps;
      none |= runtime.execution.overlap == Overlap{};
      const double ratio = overlaps ? seconds() / given : given / seconds();
      overlaps = !overlaps;
      const bool starts_ring = none && spec.cp > 1 && runtime.attends_in_blocks;
      const bool competes = kKinds[i] == &Overlap::tp && runtime.execution.overlap.ep;
      EXPECT_LE(ratio, hosted || competes || starts_ring ? 1.01 : 1 + 1e-9)
          << seed << ": " << spec.ToString() << ", kind " << i;
      faster[i] += ratio < 0.999 ? 1 : 0;
    }
  }
  EXPECT_THAT(faster, ::testing::Each(::testing::Gt(3)));
}

TEST(Overlap, EachKindHidesItsOwnTrafficAtACost) {
  const Model model =
      LanguageModel(R"({"model_type": "mixtral", "num_hidden_layers": 4})", 32, 4096);
  for (const auto& [kind, layout] : {std::pair("tp", "tp=4,sp=1,micro=2"),
                                     {"dp", "zero=3,micro=4"},
                                     {"ep", "ep=4,micro=2"},
                                     {"pp", "pp=4,micro=1"}}) {
    const auto seconds = [&](const std::string& overlap, double slowdown) {
      Cluster cluster = ShortCluster("4xH100", "overlap=" + overlap);
      cluster.device.overlap_slowdown = slowdown;
      return EvaluateListed({model, cluster}, layout).step_seconds();
    };
    EXPECT_LT(seconds(kind, 0), seconds(kind, 0.2)) << kind;
    EXPECT_LT(seconds(kind, 0.2), seconds("none", 0.2)) << kind;
    EXPECT_EQ(seconds("none", 0), seconds("none", 0.2)) << kind;
    const bool staged = std::string_view(kind) == "pp";
    EXPECT_EQ(seconds(staged ? "ep" : "pp", 0.2), seconds("none", 0.2)) << kind;
  }
}

TEST(Overlap, TheExpertsRowsNeedAnotherMicroBatchAndItsMemory) {
  const Model model =
      LanguageModel(R"({"model_type": "mixtral", "num_hidden_layers": 2})", 16, 4096);
  const auto cost = [&](const std::string& overlap, const std::string& layout) {
    return EvaluateListed({model, ShortCluster("8xH100", "overlap=" + overlap)}, layout);
  };
  EXPECT_EQ(cost("ep", "ep=8,micro=2").step_seconds(), cost("none", "ep=8,micro=2").step_seconds());
  EXPECT_GT(cost("ep", "ep=8,micro=1").peak.total(), cost("none", "ep=8,micro=1").peak.total());
}

TEST(Ring, PassesKeysFromRankToRankBesideAttention) {
  const Model model = Llama8B(1, 65536, 3);
  Cluster cluster = ShortCluster("8xH100", "overlap=none");
  const Workload workload({model, cluster});
  const TracedLayout gathering(workload, "cp=8");
  cluster.runtime.ring_attention = true;
  const TracedLayout ring(workload, "cp=8");
  const double keys = 2.0 * 65536 * 1024;
  const auto sends = [&](const std::string& layout) {
    int64_t count = 0;
    for (const CollectiveCalls& calls : EvaluateListed({model, cluster}, layout).collectives) {
      EXPECT_NE(calls.collective.bytes, keys);
      if (calls.collective.kind != CollectiveKind::kSendRecv) continue;
      EXPECT_EQ(calls.collective.bytes, keys / 8);
      count += calls.count;
    }
    return count;
  };
  // Keys and values go round forward, again backward, and then their gradients.
  EXPECT_EQ(sends("cp=8"), 3 * 2 * 3 * 7);
  EXPECT_EQ(sends("cp=8,recompute=core_attn"), 3 * 2 * 4 * 7);
  const double step =
      MeshTopology(cluster, Mesh::Of({8})).Seconds({CollectiveKind::kSendRecv, 1, keys / 8});
  EXPECT_NEAR(ring.blocks[2].forward.inside.total(), 2 * 7 * step, 1e-12);
  EXPECT_EQ(gathering.blocks[2].forward.inside.total(), 0);
  EXPECT_EQ(ring.blocks[2].held, gathering.blocks[2].held);
}

// Of 8 choices among 256 experts on 4 nodes, none lies on a given node with the chance
// C(192, 8) / C(256, 8).
TEST(Dispatch, SendsATokenOnceToEachNode) {
  Cluster cluster = ShortCluster("4x8xH100");
  cluster.levels[0].link.bytes_per_second *= 10;  // So that the network sets the pace.
  const auto seconds = [&](bool once, const Routing& routing) {
    cluster.runtime.dispatches_once = once;
    return MeshTopology(cluster, Mesh::Of({32}))
        .Seconds({CollectiveKind::kAllToAll, 1, 1e18, routing});
  };
  double missed = 1;
  for (int i = 0; i < 8; ++i) missed *= (192.0 - i) / (256 - i);
  EXPECT_NEAR(seconds(true, {8, 256}) / seconds(false, {8, 256}), 4 * (1 - missed) / 8, 1e-4);
  EXPECT_NEAR(seconds(true, {1, 256}) / seconds(false, {1, 256}), 1, 1e-4);
  EXPECT_NEAR(seconds(true, {32, 32}) / seconds(false, {32, 32}), 4.0 / 32, 1e-4);
}

}  // namespace
}  // namespace shardwright
