// Stage cuts, recomputation and offload, against every choice evaluated by the evaluator.
#include "strategy/pipeline/stage_partitioning.h"

#include "absl/strings/str_cat.h"
#include "strategy/baselines/conventional.h"
#include "strategy/pipeline/transfer_tuning.h"
#include "strategy/space/savers.h"
#include "strategy/space/workload.h"
#include "tests/support/steps.h"

namespace shardwright {
namespace {

// Seconds and bytes of every way to cut and recompute.
std::vector<std::pair<double, double>> EvaluateAll(const Job& job, Sharding sharding) {
  const auto blocks = static_cast<int>(job.model.blocks.size());
  std::vector<std::pair<double, double>> all;
  for (unsigned cuts = 0; cuts < 1U << (blocks - 1); ++cuts) {
    if (std::popcount(cuts) + 1 != sharding.staging.pipeline.stages()) continue;
    for (int b = 0; b < blocks; ++b) {
      sharding.staging.stage_of[b] = std::popcount(cuts & ((1U << b) - 1));
    }
    for (int levels = 0; levels < std::pow(3, blocks); ++levels) {
      for (int b = 0, rest = levels; b < blocks; ++b, rest /= 3) {
        sharding.staging.recompute[b] = static_cast<Recompute>(rest % 3);
      }
      const Evaluation cost = Must(Evaluate(job, sharding));
      all.emplace_back(cost.step_seconds(), cost.peak.total());
    }
  }
  std::ranges::sort(all);
  return all;
}

Model RandomLayers(Random& random, int64_t batch) {
  if (random.OneIn(3)) {
    return LanguageModel(absl::StrCat(R"({"model_type": "llama", "hidden_size": 256,
        "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 3, "vocab_size": )",
                                      random.Pick<int>({100, 4000}), "}"),
                         batch, 1024);
  }
  std::vector<int64_t> widths(6);
  for (int64_t& width : widths) width = random.Between(1, 8) * 128 + random.Between(0, 9);
  return Perceptron(batch * 1024, widths);
}

TEST(PartitionStages, CutsAndRecomputesAsWellAsExhaustiveSearch) {
  int recomputing = 0;
  int moved = 0;
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const Pipeline pipeline = random.Pick<Pipeline>({{1, 1}, {2, 1}, {2, 1}, {3, 1}, {2, 2}});
    const int64_t count = random.Pick<int64_t>({2, 6});
    const Model whole = RandomLayers(random, 2 * count);
    const Cluster cluster =
        WithOverlap(ShortCluster(absl::StrCat(pipeline.ranks, "x2xA100-40GB")), random.OneIn(2));
    const Workload workload({whole, cluster, Optimizer::kAdamW, 0});
    const std::shared_ptr<const Model> model = workload.MicroModel(count);
    Job job = workload.job().With(*model);
    Sharding sharding = ConventionalSharding(*model, {.dp = 2, .zero = random.Between(0, 1)});
    sharding.staging = EvenStaging(*model, pipeline);
    const std::vector<std::pair<double, double>> all = EvaluateAll(job, sharding);
    for (int trial = 0; trial < 5; ++trial) {
      job.memory_limit_bytes = std::min(random.Pick(all).second, random.Pick(all).second);
      const auto best = std::ranges::find_if(
          all, [&](const auto& own) { return own.second <= job.memory_limit_bytes; });
      Sharding partitioned = sharding;
      partitioned.staging =
          Must(PartitionSharding(job, *model, nullptr, sharding, {.offload = 0})).staging;
      const Evaluation cost = Must(Evaluate(job, partitioned));
      ASSERT_TRUE(cost.fits) << seed;
      ASSERT_LE(cost.step_seconds(), 1.001 * best->first) << seed;
      recomputing += partitioned.staging.RecomputedBlocks() > 0 ? 1 : 0;
      moved += partitioned.staging.stage_of != sharding.staging.stage_of ? 1 : 0;
    }
  }
  EXPECT_GT(recomputing, 40);
  EXPECT_GT(moved, 40);
}

TEST(PartitionStages, RecomputesOnlyAsManyLayersAsMemoryDemands) {
  const Model model = Llama8B(8, 8192);
  const Cluster cluster = ShortCluster("8xH100");
  Sharding sharding = ConventionalSharding(model, {.dp = 8, .zero = 3});
  double before = 0;
  for (const double gib : {70, 55, 45, 30}) {
    const Job job{model, cluster, Optimizer::kAdamW, gib * kGiB};
    sharding.staging =
        Must(PartitionSharding(job, model, nullptr, sharding, {.offload = 0})).staging;
    const Evaluation cost = Must(Evaluate(job, sharding));
    EXPECT_TRUE(cost.fits);
    EXPECT_GT(cost.step_seconds(), std::exchange(before, cost.step_seconds()));
    EXPECT_EQ(sharding.staging.RecomputedBlocks() == 0, gib == 70);
    for (Recompute& level : sharding.staging.recompute) {
      const Recompute own = std::exchange(level, Recompute::kNone);
      EXPECT_TRUE(own == Recompute::kNone || !Must(Evaluate(job, sharding)).fits);
      level = own;
    }
  }
}

TEST(PartitionStages, GivesTheHeadsStageFewerLayers) {
  const Model whole = Llama8B(32, 4096);
  const Cluster cluster = ShortCluster("4xH200");
  const Workload workload({whole, cluster, Optimizer::kAdamW, 130 * kGiB});
  const std::shared_ptr<const Model> model = workload.MicroModel(32);
  const Job job = workload.job().With(*model);
  const Sharding even = ConventionalSharding(*model, {.pp = 4});
  const StagePartition best = Must(PartitionSharding(job, *model, nullptr, even, {}));
  EXPECT_LT(std::ranges::count(best.staging.stage_of, 3), 8 + 1);
  EXPECT_LT(best.seconds, 0.95 * Must(Evaluate(job, even)).step_seconds());
}

// Seconds and bytes of every way in which the layers recompute in full and offload, or do not.
std::vector<std::pair<double, double>> EvaluateAllSavers(const Job& job, Sharding sharding) {
  const std::vector<BlockOffload> offloads = {{}, {0.25}, {1}, {0, true}, {0, true, true}};
  const auto each = static_cast<int>(2 * offloads.size());
  Staging& staging = sharding.staging;
  staging.offload.resize(job.model.blocks.size());
  std::vector<std::pair<double, double>> all;
  for (int way = 0; way < std::pow(each, job.model.LayerCount()); ++way) {
    for (int b = 0, rest = way; b < std::ssize(job.model.blocks); ++b) {
      if (!job.model.blocks[b].layer) continue;
      staging.recompute[b] = rest % 2 == 0 ? Recompute::kNone : Recompute::kFull;
      staging.offload[b] = offloads[rest % each / 2];
      rest /= each;
    }
    const Evaluation cost = Must(Evaluate(job, sharding));
    all.emplace_back(cost.step_seconds(), cost.peak.total());
  }
  std::ranges::sort(all);
  return all;
}

TEST(PartitionStages, MixesOffloadAndRecomputationNearlyAsWellAsExhaustiveSearch) {
  int trials = 0, worse = 0, activations = 0, states = 0, recomputing = 0;
  double log_ratios = 0;
  for (int seed = 0; seed < Trials(6); ++seed) {
    Random random(seed);
    const int64_t count = random.Pick<int64_t>({2, 16});
    const Model whole =
        LanguageModel(R"({"model_type": "llama", "hidden_size": 2048, "vocab_size": 128,
        "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 3})",
                      2 * count, random.Pick<int64_t>({2048, 16384}));
    const int ranks = random.Between(1, 2);
    const Cluster cluster =
        ShortCluster(absl::StrCat(ranks, "x2x", random.Pick<std::string>({"H100", "A100-80GB"})));
    const Workload workload({whole, cluster, Optimizer::kAdamW, 0});
    const std::shared_ptr<const Model> model = workload.MicroModel(count);
    Job job = workload.job().With(*model);
    Sharding sharding =
        ConventionalSharding(*model, {.dp = 2, .zero = random.Pick<int>({0, 1, 3}), .pp = ranks});
    const std::vector<std::pair<double, double>> all = EvaluateAllSavers(job, sharding);
    for (int trial = 0; trial < 12; ++trial) {
      job.memory_limit_bytes = random.Pick(all).second;
      const auto best = std::ranges::find_if(
          all, [&](const auto& own) { return own.second <= job.memory_limit_bytes; });
      const StagePartition chosen = Must(PartitionSharding(job, *model, nullptr, sharding, {}));
      Sharding partitioned = sharding;
      partitioned.staging = chosen.staging;
      const Evaluation cost = Must(Evaluate(job, partitioned));
      ASSERT_EQ(cost.fits, chosen.excess_bytes == 0) << seed;
      ++trials;
      worse += !cost.fits || cost.step_seconds() > 1.005 * best->first ? 1 : 0;
      if (!cost.fits) continue;
      EXPECT_NEAR(cost.step_seconds(), chosen.seconds, 1e-9) << seed;
      log_ratios += std::log(cost.step_seconds() / best->first);
      const std::vector<BlockOffload>& offload = chosen.staging.offload;
      activations += std::ranges::any_of(offload, &BlockOffload::activations) ? 1 : 0;
      states += std::ranges::any_of(offload, &BlockOffload::optimizer) ? 1 : 0;
      recomputing += chosen.staging.RecomputedBlocks() > 0 ? 1 : 0;
    }
  }
  // Each limit is some plan's very peak, which few others may meet.
  EXPECT_LE(worse, trials / 10);
  EXPECT_LT(log_ratios, 0);  // It has other shares and levels too.
  EXPECT_GT(std::min({activations, states, recomputing}), 5);
}

// The least of all cuts from the stage that `cuts` has reached.
double FastestCuts(Uniform& own, size_t stage) {
  if (stage + 1 == own.cuts.size()) return Timeline(own.Graph()).Seconds();
  const int last = own.cuts.back() - static_cast<int>(own.cuts.size() - 1 - stage);
  double seconds = kInfinity;
  for (own.cuts[stage] = own.cuts[stage - 1] + 1; own.cuts[stage] <= last; ++own.cuts[stage]) {
    seconds = std::min(seconds, FastestCuts(own, stage + 1));
  }
  return seconds;
}

TEST(PartitionStages, CutsNearlyAsWellAsExhaustiveSearchUnderEverySchedule) {
  using enum Schedule;
  const std::vector<Pipeline> pipelines = {
      {4, 1, k1F1B}, {4, 1, kZeroBubble}, {2, 2, k1F1B}, {2, 2, kZeroBubble},
      {2, 2, kZbv},  {2, 2, kDualPipeV},  {3, 2, k1F1B}, {3, 2, kZeroBubble},
      {3, 2, kZbv},  {3, 2, kDualPipeV}};
  double lost = 0;
  for (int seed = 0; seed < Trials(40); ++seed) {
    Random random(seed);
    const Pipeline pipeline = pipelines[seed % pipelines.size()];
    Uniform own(pipeline, pipeline.ranks * random.Pick<int64_t>({2, 4, 8}));
    own.job.memory_limit_bytes = kInfinity;
    own.blocks.resize(pipeline.stages() > 4 ? random.Between(12, 16) : random.Between(14, 26),
                      own.blocks[0]);
    const auto scale = [](BlockTrace& block, double times) {
      block.forward.compute_seconds = block.backward.weight_gradient_seconds = times;
      block.backward.compute_seconds = 2 * times;
    };
    scale(own.blocks.front(), 0.02);
    scale(own.blocks.back(), random.Between(15, 40) / 10.0);
    own.cuts.back() = static_cast<int>(own.blocks.size());
    Staging start{pipeline};
    start.SetCuts(own.cuts);
    const StagePartition found = PartitionStages(
        own.job, RecomputeOptions(own.job, {{Recompute::kNone, Pointers(own.blocks)}}), start,
        NeverStop);
    const double ratio = found.seconds / FastestCuts(own, 1);
    EXPECT_GE(ratio, 1 - 1e-9);
    EXPECT_LE(ratio, 1.03) << seed << " " << Describe(pipeline, own.model.micro_batches);
    lost += ratio - 1;
  }
  EXPECT_LT(lost / Trials(40), 0.001);
}

TEST(PartitionStages, OffloadsNothingAndTracesOnceWithRoomToSpare) {
  const Model model = Llama8B(8, 2048);
  const Cluster cluster = ShortCluster("8xH100");
  const Sharding sharding = ConventionalSharding(model, {.dp = 8, .zero = 3});
  const Job job{model, cluster, Optimizer::kAdamW, 70 * kGiB};
  const StagePartition free = Must(PartitionSharding(job, model, nullptr, sharding, {}));
  EXPECT_EQ(free.staging, sharding.staging);
  const Choices nothing = Listed("recompute=none,offload=none");
  EXPECT_EQ(free.work, Must(PartitionSharding(job, model, nullptr, sharding, nothing)).work);
}

TEST(PartitionStages, KeepsWithinTheHostsMemory) {
  const Model model = Llama8B(2, 8192);
  Cluster cluster = ShortCluster("2xH100");
  Sharding sharding = ConventionalSharding(model, {.dp = 2, .zero = 3});
  const Job job{model, cluster, Optimizer::kAdamW, 60 * kGiB};
  double before = 0;
  for (const double gib : {200, 30, 20}) {
    cluster.device.host_memory_bytes = gib * kGiB;
    sharding.staging = Must(PartitionSharding(job, model, nullptr, sharding, {})).staging;
    const Evaluation cost = Must(Evaluate(job, sharding));
    EXPECT_TRUE(cost.fits) << gib;
    EXPECT_GT(cost.host_bytes, 0);
    EXPECT_GE(cost.step_seconds(), std::exchange(before, cost.step_seconds()));
  }
  cluster.device.host_memory_bytes = 0;
  const StagePartition none = Must(PartitionSharding(job, model, nullptr, sharding, {}));
  EXPECT_GT(none.excess_bytes, 0);
  EXPECT_TRUE(none.staging.offload.empty());
}

TEST(Savers, TheFloorLeavesOutWhatTheHostCanTake) {
  const Model model = Llama8B(1, 128, 1);
  Cluster cluster = ShortCluster("2xH100");
  const auto each = static_cast<double>(model.ParameterCount()) / 2;
  const Workload workload({model, cluster, Optimizer::kAdamW, 4 * each});
  EXPECT_EQ(workload.FloorBytes(Listed("offload=none")), 16 * each);
  EXPECT_EQ(workload.FloorBytes(), 2 * each);  // The gradients.
  EXPECT_FALSE(workload.TooLarge());
  cluster.device.host_memory_bytes = 4 * each;
  EXPECT_EQ(workload.FloorBytes(), 12 * each);
  EXPECT_EQ(workload.FloorShare(), 2);
  EXPECT_TRUE(workload.TooLarge());
}

TEST(Savers, AreThoseThatTheRuntimeHas) {
  using Recompute::kFull, Recompute::kLayerNorm, Recompute::kPerOp, Recompute::kSelective;
  Model model = Llama8B(1, 128, 1);
  const auto under = [&](const std::string& settings) {
    const Cluster cluster = ShortCluster("1xH100", settings);
    return FreeSavers({model, cluster}, {});
  };
  EXPECT_EQ(under("runtime=torchtitan").levels,
            (std::vector{Recompute::kNone, kSelective, kPerOp, kFull}));
  EXPECT_EQ(under("runtime=nemo").levels[2], kLayerNorm);
  EXPECT_EQ(under("runtime=shardwright").offload, (Offload{true, true, true}));
  EXPECT_EQ(under("offload=none").offload, Offload{});
  model.graph.plain_parameters = true;
  EXPECT_EQ(under("runtime=shardwright").levels, under("runtime=ideal").levels);
  EXPECT_EQ(under("runtime=shardwright").offload, (Offload{true, true, true}));
}

TEST(TuneTransfers, KeepsOnlyWhatIsFasterAndFitsAndIsFree) {
  const Model model = Llama8B(512, 1024, 8);
  const auto tuned = [&](const std::string& settings, double room) {
    const Cluster cluster = ShortCluster("64x8xH100", settings);
    Job job{model, cluster, Optimizer::kAdamW};
    const Sharding sharding = ConventionalSharding(model, {.dp = 512, .zero = 3});
    job.memory_limit_bytes = Must(Evaluate(job, sharding)).peak.total() + room;
    const Workload workload(job);
    const EvaluatedSharding plan =
        Must(workload.EvaluateSharding(workload.MicroModel(1), sharding));
    const EvaluatedSharding found = Must(TuneTransfers(workload, {}, plan));
    EXPECT_TRUE(found.evaluation.fits);
    EXPECT_EQ(found.Beats(plan), found.sharding.staging.transfers != Transfers{});
    return found.sharding.staging.transfers;
  };
  EXPECT_EQ(tuned("runtime=fsdp", 10 * kGiB).bucket_bytes, 400 << 20);
  EXPECT_FALSE(tuned("runtime=fsdp", 0).prefetch);
  EXPECT_EQ(tuned("runtime=fsdp,bucket=100MiB,prefetch=1", 10 * kGiB), Transfers{});
  EXPECT_EQ(tuned("runtime=shardwright", 0), Transfers{});
}

}  // namespace
}  // namespace shardwright
