// The bound from loads, held against plans with exactly as much memory as they need.
#include "strategy/bound/load_bound.h"

#include "absl/strings/str_cat.h"
#include "strategy/bound/busiest_rank.h"
#include "strategy/bound/forced_traffic.h"
#include "strategy/bound/schedule_facts.h"
#include "strategy/planner.h"
#include "strategy/space/layout_check.h"
#include "tests/support/steps.h"

namespace shardwright {
namespace {

// For the plan's own pipeline and micro-batches, as a share of its step. Unless it is `roomy`, the
// device and its host have only the memory that the plan needs.
double BoundShare(const Job& job, const EvaluatedSharding& plan, Choices fixed,
                  bool roomy = false) {
  Cluster cluster = job.cluster;
  cluster.device.host_memory_bytes = plan.evaluation.host_bytes;
  Job tight = job.On(cluster);
  tight.memory_limit_bytes = plan.evaluation.peak.total() * (roomy ? 1000 : 1);
  fixed.pp = plan.sharding.staging.pipeline.ranks;
  fixed.vpp = plan.sharding.staging.pipeline.chunks;
  fixed.micro_batches = plan.model->micro_batches;
  const Workload workload(tight);
  const double step = plan.evaluation.step_seconds();
  return RaiseBound(StepBound::Of(workload, fixed), workload, fixed, 1.001 * step).seconds / step;
}

Cluster AnyNetwork(Random& random) {
  Cluster cluster = WithAnySettings(
      random,
      ShortCluster(random.Pick<std::string>({"4xB200", "2x4xB200", "6x2xB200", "8x1xB200"})));
  cluster.levels.back().link.bytes_per_second /= random.Pick<double>({1, 1, 30});
  if (random.OneIn(2)) {  // A small model would else only wait for its launches.
    cluster.device.launch_seconds = cluster.device.attention_launch_seconds = 0;
    cluster.runtime.host_seconds = cluster.runtime.pass_seconds = 0;
  }
  cluster.device.host_link_bytes_per_second /= random.Pick<double>({1, 1, 10});
  cluster.runtime.execution.transfers = {random.Pick<std::optional<double>>({{}, {}, 0, 1e12}),
                                         random.Pick<std::optional<int>>({{}, 0, 4})};
  return cluster;
}

TEST(LoadBound, IsBelowAnyLayoutUnderAnySettings) {
  int tight = 0;
  for (int seed = 0; seed < Trials(300); ++seed) {
    Random random(seed);
    const PreparedJob prepared = LanguageJob(AnyConfig(random), random.Pick<int64_t>({24, 48, 96}),
                                             random.Pick<int64_t>({256, 4096}), AnyNetwork(random));
    const Workload workload(prepared.job());
    const LayoutSpec spec = AnyLayout(random, workload);
    Choices fixed;
    if (random.OneIn(2)) fixed.recompute = static_cast<int64_t>(spec.recompute);
    if (random.OneIn(2)) fixed.offload = 0;
    if (random.OneIn(2)) fixed.schedule = static_cast<int64_t>(spec.schedule);
    const double share =
        BoundShare(prepared.job(), Must(EvaluateLayout(workload, spec)), fixed, random.OneIn(3));
    ASSERT_LE(share, 1 + 1e-9) << seed << ": " << spec.ToString();
    tight += share > 0.8 ? 1 : 0;
  }
  EXPECT_GT(tight, 10);
}

TEST(LoadBound, IsBelowAnyLayoutOfOtherFamiliesAndTasks) {
  int tight = 0;
  for (int seed = 0; seed < Trials(150); ++seed) {
    Random random(seed);
    const auto family = random.Pick<std::string>(
        {R"("t5", "architectures": ["T5ForConditionalGeneration"], "d_model": 1024, "num_layers": 5)",
         R"("mistral", "sliding_window": 300, "hidden_size": 1024, "num_hidden_layers": 6)",
         R"("gemma2", "hidden_size": 1024, "num_hidden_layers": 6)",
         R"("gpt_oss", "hidden_size": 1024, "num_local_experts": 8, "num_hidden_layers": 6)",
         R"("bert", "architectures": ["BertForMaskedLM"], "max_position_embeddings": 4096)"});
    JobOptions options{{{random.Pick<int64_t>({24, 96}), random.Pick<int64_t>({256, 4096})}}};
    const int task = random.Between(0, 3);
    options.model.inference = task == 0;
    if (task == 1) options.model.fine_tuning.lora_rank = 8;
    if (task == 2) options.optimizer = static_cast<Optimizer>(random.Between(1, 4));
    Cluster cluster = AnyNetwork(random);
    cluster.device.nvlink_domain = random.Pick<double>({0, 0, 4});
    const PreparedJob prepared = Must(PreparedJob::From(
        LanguageGraph(absl::StrCat(R"({"vocab_size": 1602, "model_type": )", family, "}")), cluster,
        options));
    const Workload workload(prepared.job());
    LayoutSpec spec = AnyLayout(random, workload);
    if (random.OneIn(2)) spec.cp_mode = ContextMode::kUlysses;
    const double share =
        BoundShare(prepared.job(), Must(EvaluateLayout(workload, spec)), {}, random.OneIn(3));
    ASSERT_LE(share, 1 + 1e-9) << seed << ": " << spec.ToString();
    tight += share > 0.8 ? 1 : 0;
  }
  EXPECT_GT(tight, 5);
}

// Few layouts are as near to the bound as plain ones, with little but bubbles and one kind of
// traffic.
TEST(LoadBound, IsBelowDeepPipelinesAndShardedReplicas) {
  int tight = 0;
  for (int seed = 0; seed < Trials(150); ++seed) {
    Random random(seed);
    const std::string config = absl::StrCat(R"({"model_type": "llama", "hidden_size": 2048,
        "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": )",
                                            random.Between(7, 17), R"(, "vocab_size": )",
                                            random.Pick<int>({256, 16384}), "}");
    const PreparedJob prepared = LanguageJob(config, random.Pick<int64_t>({8, 24, 40, 96}),
                                             random.Pick<int64_t>({512, 4096}), AnyNetwork(random));
    const Workload workload(prepared.job());
    Choices given{.pp = random.Pick<int64_t>({1, 2, 4, workload.job().cluster.devices()}),
                  .micro = random.Between(1, 2),
                  .zero = random.Between(0, 3)};
    if (given.pp > 1) given.schedule = random.Between(0, 3);
    if (given.pp > 1 && given.schedule < 2) given.vpp = random.Between(1, 4);
    if (random.OneIn(4)) given.replicate = 2;
    const absl::StatusOr<LayoutSpec> spec = CompleteLayout(given, workload);
    if (!spec.ok()) continue;
    const double share =
        BoundShare(prepared.job(), Must(EvaluateLayout(workload, *spec)), {}, random.OneIn(3));
    ASSERT_LE(share, 1 + 1e-9) << seed << ": " << spec->ToString();
    tight += share > 0.9 ? 1 : 0;
  }
  EXPECT_GT(tight, 5);
}

TEST(LoadBound, IsBelowWhatTheSolverFindsInLittleMemory) {
  for (int seed = 0; seed < Trials(4); ++seed) {
    Random random(seed);
    const PreparedJob prepared = LanguageJob(AnyConfig(random), 8, 4096, AnyNetwork(random));
    Job job = prepared.job();
    PlannerOptions options{.fixed = {.pp = random.Pick<int64_t>({1, 1, 2})}};
    job.memory_limit_bytes = Must(FindPlan(job, {.quick = true})).plan.evaluation.peak.total() *
                             random.Pick<double>({0.3, 0.6, 1});
    ASSERT_LE(BoundShare(job, Must(FindPlan(job, options)).plan, {}), 1 + 1e-9) << seed;
  }
}

TEST(LoadBound, IsBelowTheOptimumOfAnyGraphAndOftenMeetsIt) {
  int tight = 0;
  for (int seed = 0; seed < Trials(150); ++seed) {
    Random random(seed);
    const Model model = RandomModel(random, random.Between(2, 10));
    Cluster cluster =
        ShortCluster(random.Pick<std::string>({"2xH100", "2x2xH100", "3x1xH100", "3x2xH100"}));
    if (random.OneIn(2)) cluster.runtime = random.Pick(KnownRuntimes());
    if (random.OneIn(2)) cluster.device.launch_seconds = 0;
    cluster.device.memory_bytes_per_second /= random.Pick<double>({1, 1e3, 1e5, 1e6});
    const Job job{model, cluster, Optimizer::kAdamW, kGiB};
    const PlannerResult best =
        Must(FindPlan(job, {.fixed = {.pp = 1, .micro_batches = 1}, .gap = 0}));
    const double share = BoundShare(job, best.plan, {}, !random.OneIn(3));
    ASSERT_LE(share, 1 + 1e-9) << seed;
    tight += share > 0.95 ? 1 : 0;
  }
  EXPECT_GT(tight, 30);
}

TEST(ScheduleFacts, HoldForEveryOrder) {
  Random random(0);
  for (const Pipeline& pipeline : AllPipelines(6, 4)) {
    for (const int64_t count : {1, 2, 3, 4, 5, 6, 9, 10, 12, 14, 24, 30}) {
      if (!pipeline.CanRun(count)) continue;
      SCOPED_TRACE(Describe(pipeline, count));
      const ScheduleFacts facts(pipeline.ranks, count, pipeline.chunks > 1, true);
      std::vector<double> in_flight(pipeline.stages());  // At its rank's first backward pass.
      for (int rank = 0; rank < pipeline.ranks; ++rank) {
        std::vector<std::array<double, kPassKinds>> late(pipeline.stages());
        bool returned = false;
        bool reducing = false;
        for (const Pass& pass : OrderOfRank(pipeline, rank, count, count, true)) {
          returned |= pass.kind != PassKind::kForward;
          reducing |= pass.reduction != Reduction::kNone;
          if (!returned) ++in_flight[pass.stage];
          if (!reducing) continue;
          ASSERT_NE(pass.kind, PassKind::kForward);
          ASSERT_LE(++late[pass.stage][static_cast<int>(pass.kind)], facts.last);
        }
      }
      if (pipeline.chunks > 1) ASSERT_LE(std::ranges::max(in_flight), facts.first);
      for (int trial = 0; trial < Trials(3); ++trial) {
        Uniform step(pipeline, count);
        double busy = 0;
        double idle = 0;
        double trip = 0;
        for (int stage = 0; stage < pipeline.stages(); ++stage) {
          const auto any = [&] { return trial == 0 ? 1 : random.Pick<double>({0.01, 1, 1, 5}); };
          const std::array<double, 3> seconds = {any(), any(), any()};
          const auto [forward, urgent, deferred] = seconds;
          BlockTrace& block = step.blocks[stage];
          block.forward.compute_seconds = forward;
          block.backward.compute_seconds = urgent + deferred;
          block.backward.weight_gradient_seconds = deferred;
          const double held = std::min<double>(in_flight[stage], pipeline.ranks);
          ASSERT_GE(held, std::min<int64_t>({count, pipeline.ranks, pipeline.stages() - stage}));
          busy += facts.micro_batches * (forward + urgent + deferred);
          idle += (pipeline.ranks - held) * (forward + (held < facts.micro_batches ? urgent : 0));
          trip += forward + urgent;
        }
        const double seconds = Timeline(step.Graph()).Seconds() * (1 + 1e-9);
        ASSERT_GE(seconds, (busy + facts.warm_up_share * idle) / pipeline.ranks);
        ASSERT_GE(seconds, facts.round_trips * trip);
      }
    }
  }
}

TEST(BusiestRank, IsBelowTheBestDeal) {
  for (int seed = 0; seed < Trials(100); ++seed) {
    Random random(seed);
    const int ranks = random.Between(2, 3);
    std::vector<double> sizes(random.Between(1, 7));
    for (double& size : sizes) size = random.Pick<double>({-0.1, 0, 0.3, 1, 1, 1.1, 2.5});
    double best = kInfinity;
    for (int deal = 0; deal < std::pow(ranks, sizes.size()); ++deal) {
      std::vector<double> sums(ranks);
      int rest = deal;
      for (const double size : sizes) sums[std::exchange(rest, rest / ranks) % ranks] += size;
      best = std::min(best, std::ranges::max(sums));
    }
    ASSERT_LE(BusiestRank(sizes, ranks), best + 1e-9) << seed;
  }
  std::vector<double> layers(8, 1);
  layers.push_back(0.5);
  EXPECT_DOUBLE_EQ(BusiestRank(layers, 4), 2.5);
}

// Eight devices hold a sequence each only if they recompute, and the bound sees most of that.
TEST(LoadBound, RisesWithWhatMemoryForces) {
  const Model model = Llama8B(8, 8192);
  const Cluster cluster = ShortCluster("8xH100");
  const auto bound = [&](double gib) {
    const Workload workload({model, cluster, Optimizer::kAdamW, gib * kGiB});
    const Choices fixed{.pp = 1, .micro_batches = 1, .offload = 0};
    return RaiseBound(StepBound::Of(workload, fixed), workload, fixed, 100).seconds;
  };
  const double roomy = EvaluateListed({model, cluster}, "dp=8,zero=1").step_seconds();
  EXPECT_GT(bound(1000), 0.97 * roomy);
  EXPECT_GT(bound(24), 1.1 * roomy);
  EXPECT_EQ(bound(10), 100);
}

// Megatron's layer reduces two results going forward, and two gradients going back.
TEST(ForcedTraffic, CountsEachReductionOfALayerOnce) {
  const Model model = Llama8B(1, 1024, 3);
  const std::vector<OpTraffic> traffic =
      FindForcedTraffic(model, std::vector<double>(model.rules.size(), 1),
                        std::vector<double>(model.blocks.size(), 1), {});
  const double stream = 1024 * 4096 * 2;
  double results = 0;
  double gradients = 0;
  for (OpId op = model.blocks[2].ops.begin; op < model.blocks[2].ops.end; ++op) {
    const std::string& name = model.graph.ops[op].name;
    const bool by_rows = name.ends_with("o_proj") || name.ends_with("down_proj");
    for (const ForcedTraffic& path : traffic[op].forced) {
      const bool result = path.operand >= model.rule(op).input_count;
      if (model.rule(op).traits.kernel != Kernel::kMatmul || result != by_rows) continue;
      (result ? results : gradients) += path.share * path.bytes;
    }
  }
  EXPECT_DOUBLE_EQ(results, 2 * 2 * stream);
  EXPECT_DOUBLE_EQ(gradients, 2 * 2 * stream);
}

// Every layer of a decoder reads the encoder's result, and most of them are folded into one.
TEST(ForcedTraffic, CountsOneReductionForAValueThatAllLayersRead) {
  const FoldedModel folded = FoldRepeatedLayers(Must(
      Prepare(LanguageGraph(R"({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"],
                        "num_layers": 1, "num_decoder_layers": 12})"),
              {{2, 64}})));
  const Model& model = folded.model;
  std::vector<double> repeats(model.blocks.size());
  for (const int block : folded.representative) ++repeats[block];
  ASSERT_GT(std::ranges::max(repeats), 1);
  const std::vector<OpTraffic> traffic =
      FindForcedTraffic(model, std::vector<double>(model.rules.size(), 1), repeats, {});
  const Value& encoded = *std::ranges::max_element(model.values, {}, [&](const Value& value) {
    const bool stream = value.gradient && model.tensor(value).type.shape.size() == 3;
    return stream ? value.uses.size() : 0;
  });
  double shares = 0;
  for (const Use& use : encoded.uses) {
    for (const ForcedTraffic& path : traffic[use.op].forced) {
      if (path.operand == use.index) shares += repeats[model.block_of[use.op]] * path.share;
    }
  }
  EXPECT_NEAR(shares, 1, 1e-9);
}

}  // namespace
}  // namespace shardwright
