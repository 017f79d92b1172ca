// Offload by block, buckets and prefetch, worked out by hand.
#include "costmodel/step/peak_memory.h"
#include "strategy/baselines/conventional.h"
#include "tests/support/steps.h"

namespace shardwright {
namespace {

// Four blocks on one device, whose transfers slow no kernel.
struct FourBlocks : Uniform {
  FourBlocks() : Uniform({}, 1, 4) { cluster.device.overlap_slowdown = 0; }

  // The step's seconds, and its peak.
  std::pair<double, double> With(int prefetch, double joined_bytes) {
    for (BlockTrace& block : blocks) {
      block.prefetch = prefetch;
      block.joined_bytes = joined_bytes;
    }
    const double seconds = Times().step_seconds();
    return {seconds, PeakTracker(Graph(), 0).Bytes()};
  }
};

TEST(Prefetch, HidesAnUnevenBlockAndHoldsMoreWeights) {
  FourBlocks own;
  for (BlockTrace& block : own.blocks) {
    block.forward.gathered_bytes = block.forward.peak[MemoryKind::kGatheredWeights] = 10;
  }
  own.blocks[3].forward.gathers.in_node = 2.5;
  // The kernels take 12 s, and each block ahead hides 1 s of the gather. The peak is in the last
  // block that has so many ahead of it: its own 11 bytes, 10 for each of those, and 1 for each
  // before.
  EXPECT_EQ(own.With(0, 0), std::pair(14.5, 11.0 + 3));
  EXPECT_EQ(own.With(1, 0), std::pair(13.5, 11.0 + 10 + 2));
  EXPECT_EQ(own.With(2, 0), std::pair(12.5, 11.0 + 20 + 1));
  EXPECT_EQ(own.With(3, 0), std::pair(12.0, 11.0 + 30));
}

TEST(Buckets, OfSeveralBlocksStartLaterAndHoldMoreGradients) {
  FourBlocks own;
  for (BlockTrace& block : own.blocks) {
    block.backward.reductions.in_node = 1;
    block.backward.unreduced_bytes = 10;
  }
  // The last bucket has nothing to run beside, and each stays through the next.
  EXPECT_EQ(own.With(1, 0), std::pair(13.0, 10.0 + 3));
  EXPECT_EQ(own.With(1, 10), own.With(1, 0));
  EXPECT_EQ(own.With(1, 20), std::pair(14.0, 30.0 + 1));
  EXPECT_EQ(own.With(1, 40), std::pair(16.0, 30.0 + 1));
}

TEST(Buckets, OfTheWholeStepDelayItsStartAndItsEnd) {
  FourBlocks own;
  for (BlockTrace& block : own.blocks) {
    block.per_step = {.gathers = {0.5, 0}, .reductions = {1, 0}, .reduced_bytes = 10};
  }
  EXPECT_EQ(own.With(1, 0).first, 12 + 0.5 + 1);
  EXPECT_EQ(own.With(1, 20).first, 12 + 1 + 2);
  EXPECT_EQ(own.With(1, 40).first, 12 + 2 + 4);
}

TEST(Buckets, AndPrefetchKeepTheTimelinesBoundAndItsPeak) {
  const std::vector<Pipeline> pipelines = AllPipelines(3, 2);
  for (int seed = 0; seed < Trials(200); ++seed) {
    Random random(seed);
    const Pipeline pipeline = random.Pick(pipelines);
    Uniform own(pipeline, int64_t{2} * pipeline.ranks, random.Between(1, 5));
    own.Scramble(random);
    const int prefetch = random.Between(0, kMostPrefetch);
    const double joined_bytes = random.Between(0, 300);
    for (BlockTrace& block : own.blocks) {
      block.prefetch = prefetch;
      block.joined_bytes = joined_bytes;
    }
    const TaskGraph graph = own.Graph();
    const Timeline timeline(graph);
    ASSERT_LE(timeline.LeastSeconds(), timeline.Seconds() * (1 + 1e-9)) << seed;
    double peak = 0;
    for (const StepLog::Sample& sample : timeline.Log(own.model.micro_batches, 0).memory) {
      peak = std::max(peak, sample.bytes.total());
    }
    ASSERT_NEAR(PeakTracker(graph, 0).Bytes(), peak, 1e-6) << seed;
  }
}

TEST(Buckets, SaveLatencyAndLaunchesAndTheRuntimesOwnChangeNothing) {
  const Model model = Llama8B(64, 256, 4);
  const auto cost = [&](const std::string& settings) {
    const Cluster cluster = ShortCluster("8x8xH100", settings);
    return EvaluateListed({model, cluster}, "zero=3");
  };
  const Evaluation own = cost("runtime=fsdp");
  const Evaluation same = cost("runtime=fsdp,bucket=100MiB,prefetch=1");
  EXPECT_EQ(same.step_seconds(), own.step_seconds());
  EXPECT_EQ(same.peak, own.peak);
  EXPECT_GT(cost("runtime=fsdp,bucket=1MiB").communication_seconds, own.communication_seconds);
  const Evaluation large = cost("runtime=fsdp,bucket=2GiB");
  EXPECT_LT(large.communication_seconds, own.communication_seconds);
  EXPECT_GT(large.peak.total(), own.peak.total());
  EXPECT_LT(cost("runtime=shardwright").host_seconds,
            cost("runtime=shardwright,bucket=0").host_seconds);
}

TEST(Buckets, OfTheDefaultRuntimeAreLayersAndTheLastStaysGathered) {
  const Model model = Llama8B(8, 256, 4);
  const auto calls = [&](const std::string& settings, const std::string& layout) {
    const Cluster cluster = ShortCluster("8xH100", "runtime=shardwright" + settings);
    std::array<int64_t, 3> counts = {};  // By phase.
    for (const CollectiveCalls& own : EvaluateListed({model, cluster}, layout).collectives) {
      if (model.graph.tensors[own.tensor].role != Role::kParameter) continue;
      counts[static_cast<int>(own.phase)] += own.count;
    }
    return counts;
  };
  using Counts = std::array<int64_t, 3>;
  EXPECT_EQ(calls("", "zero=3"), (Counts{4, 3 + 4, 0}));
  EXPECT_EQ(calls("", "zero=1"), (Counts{0, 4, 4}));
  // A layer has 416 MiB, and the embedding 1,002.
  EXPECT_EQ(calls(",bucket=1GiB", "zero=3"), (Counts{2, 2 + 2, 0}));
  constexpr int kTensors = 4 * 9 + 3;
  EXPECT_EQ(calls(",bucket=0", "zero=3"), (Counts{kTensors, 2 * kTensors - 1, 0}));
  EXPECT_EQ(calls(",overlap=none", "zero=3"), calls(",bucket=0", "zero=3"));
}

TEST(BlockOffload, MovesOnlyWhatThatBlockHas) {
  const Model model = Llama8B(1, 2048, 4);
  Cluster cluster = ShortCluster("1xH100");
  const Job job{model, cluster, Optimizer::kAdamW, 70 * kGiB};
  const TracedLayout plain(Workload(job), "dp=1");
  const auto with = [&](const BlockOffload& second_block) {
    Sharding sharding = plain.sharding;
    sharding.staging.offload.resize(model.blocks.size());
    sharding.staging.offload[1] = second_block;
    return Must(Evaluate(job, sharding));
  };
  const Evaluation none = with({});
  const double count = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336 + 2 * 4096;

  // A tenth hides behind the next layer, and slows its kernels on the way out and on the way back.
  const Evaluation share = with({.activations = 0.1});
  const double bytes = std::round(0.1 * plain.blocks[1].held.total());
  EXPECT_EQ(share.host_bytes, bytes);
  EXPECT_EQ(none.peak.total() - share.peak.total(), bytes);
  EXPECT_NEAR(share.step_seconds() - none.step_seconds(),
              2 * cluster.device.overlap_slowdown * cluster.device.HostLinkSeconds(bytes), 1e-12);

  const Evaluation optimizer = with({.optimizer = true});
  EXPECT_EQ(optimizer.host_bytes, (12 + 2) * count);
  EXPECT_EQ(none.peak.total() - optimizer.peak.total(), 12 * count);
  const Evaluation both = with({.optimizer = true, .parameters = true});
  EXPECT_EQ(both.host_bytes, (12 + 2 + 2) * count);
  EXPECT_EQ(none.peak[MemoryKind::kParameters] - both.peak[MemoryKind::kParameters], 2 * count);

  cluster.device.host_memory_bytes = optimizer.host_bytes;
  EXPECT_TRUE(with({.optimizer = true}).fits);
  EXPECT_FALSE(with({.optimizer = true, .parameters = true}).fits);

  Listed("offload=none").Apply(cluster.runtime.execution);
  EXPECT_EQ(with({.optimizer = true}).host_bytes, 0);
}

}  // namespace
}  // namespace shardwright
