// The sweep's own choices, its bounds, and the layouts that name layers.
#include "absl/strings/str_cat.h"
#include "strategy/baselines/layout_bound.h"
#include "strategy/planner.h"
#include "strategy/search/layout_climb.h"
#include "strategy/search/seeds.h"
#include "strategy/space/layout_check.h"
#include "tests/support/steps.h"

namespace shardwright {
namespace {

using ::testing::ElementsAre;

// With a loss that takes as long as several layers.
std::string DeepConfig(bool sparse) {
  return absl::StrCat(R"({"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 32000,
      "num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 10, "model_type": )",
                      sparse ? R"("mixtral"})" : R"("llama"})");
}

// On a slow or a fast network, with so little memory that some layouts must recompute.
PreparedJob TightJob(Random& random) {
  Cluster cluster =
      ShortCluster(random.Pick<std::string>({"2x2xH100", "4x1xH100", "3x2xH100"}),
                   random.Pick<std::string>({"", "runtime=megatron", "runtime=torchtitan"}));
  cluster.levels.back().link.bytes_per_second = random.Pick<double>({1e9, 5e9, 5e10});
  const bool sparse = random.OneIn(3);
  PreparedJob job = LanguageJob(DeepConfig(sparse), random.Pick<int64_t>({8, 12}), 4096, cluster);
  job.memory_limit_bytes = (random.Between(15, 50) / 10.0 + (sparse ? 2 : 0)) * kGiB;
  return job;
}

TEST(Baselines, AreThoseOfTheFullSweepAndReplay) {
  ThreadPool pool(1);
  std::string all;
  for (int seed = 0; seed < Trials(24); ++seed) {
    Random random(seed);
    const PreparedJob prepared = TightJob(random);
    const Workload workload(prepared.job());
    const Sweep sweep = Must(SweepLayouts(workload, {}, pool));
    const Sweep full = Must(SweepLayouts(workload, {.full = true}, pool));
    ASSERT_EQ(sweep.winners.size(), full.winners.size());
    for (size_t i = 0; i < full.winners.size(); ++i) {
      EXPECT_EQ(sweep.winners[i].second.ToString(), full.winners[i].second.ToString()) << seed;
    }
    for (const Baseline& own : Must(EvaluateBaselines(workload, sweep, {}, pool, NeverStop))) {
      const std::string text = own.spec.ToString();
      SCOPED_TRACE(absl::StrCat(seed, ": ", own.name, " ", text));
      Cluster cluster = prepared.cluster;
      Listed(text).Apply(cluster.runtime.execution);
      const Evaluation replayed = EvaluateListed(prepared.job().On(cluster), text);
      EXPECT_EQ(replayed.step_seconds(), own.evaluated->evaluation.step_seconds());
      EXPECT_EQ(replayed.fits, own.evaluated->evaluation.fits);
      if (own.name == "megatron") {
        EXPECT_EQ(own.spec.schedule, Schedule::k1F1B);
        EXPECT_EQ(own.spec.recompute_every, 1);
      }
      EXPECT_TRUE(own.name != "torchtitan" || own.spec.recompute_layers == 0);
      all += text;
    }
  }
  for (const char* key : {"stage_layers=", "recompute_layers=", "recompute_every=", "schedule=z",
                          "replicate=", "micro_batches="}) {
    EXPECT_THAT(all, ::testing::HasSubstr(key));
  }
}

TEST(LayoutBounds, HoldForAnyLayout) {
  for (int seed = 0; seed < Trials(300); ++seed) {
    Random random(seed);
    const PreparedJob prepared = LanguageJob(
        AnyConfig(random), random.Pick<int64_t>({16, 48}), random.Pick<int64_t>({256, 8192}),
        WithAnySettings(random, ShortCluster(random.OneIn(2) ? "2x8xB200" : "8x2xB200")));
    const Workload workload(prepared.job());
    const Job& job = workload.job();
    const LayoutSpec spec = AnyLayout(random, workload);
    SCOPED_TRACE(absl::StrCat(seed, ": ", spec.ToString()));
    const Evaluation cost = Must(EvaluateLayout(workload, spec)).evaluation;

    const LayoutSpace space(workload, Listed(spec.ToString()), std::nullopt);
    const RunnableStages& stages =
        *std::ranges::find(space.StagesOf(spec.pp, spec.micro_batches), spec.pipeline(),
                           [](const RunnableStages& own) { return own.layout->pipeline; });
    const FoldedModel& folded = workload.FoldedMicroModel(spec.micro_batches);
    const LayoutBounds bounds(job, {spec.recompute}, {});
    const ConventionalAxes axes(spec);
    const Traffic traffic = bounds.TrafficOf(spec, spec.zero, axes, {job.cluster, axes.mesh});
    EXPECT_LE(bounds.LinkSeconds(spec, traffic), cost.step_seconds());
    for (const bool whole : {false, true}) {
      double work = 0;
      const int64_t count = spec.dp * spec.micro_batches;
      const SplitProfile profile =
          Must(SplitProfile::Of(workload, job, spec, whole ? 1 : count, {spec.recompute},
                                FindExperts(folded.model), work));
      const LoadSums sums(job.model, folded.representative,
                          whole ? profile.WithIdealExperts()
                                : profile.WithExperts(folded.model, axes, {job.cluster, axes.mesh}),
                          whole ? 1 / static_cast<double>(count) : 1);
      for (const RankLoad& load :
           {bounds.AverageRank(sums, spec.pp, spec.micro_batches),
            bounds.FirstRank(sums, stages, spec.micro_batches, {}, traffic)}) {
        EXPECT_LE(load.seconds[0], cost.step_seconds() * (1 + 1e-9));
        EXPECT_LE(bounds.OutlookOf(load, spec, {spec.replicate, spec.zero}).bytes,
                  cost.peak.total());
      }
    }
  }
}

TEST(Sweep, AFreeSearchIsNoSlowerThanWithAKeyFixed) {
  constexpr double kGap = 0.005;
  ThreadPool pool(1);
  for (int seed = 0; seed < Trials(8); ++seed) {
    Random random(seed);
    const PreparedJob prepared = TightJob(random);
    const Workload workload(prepared.job());
    const auto seconds = [&](const std::string& key) {
      const Sweep sweep = Must(SweepLayouts(workload, {Listed(key)}, pool));
      const std::vector<Seed> seeds = Must(
          PartitionSeeds(workload, sweep.seeds, Listed(key), /*quick=*/false, pool, NeverStop));
      return seeds.empty() ? kInfinity : seeds[0].partition.seconds;
    };
    const double free = seconds("");
    for (const char* key : {"schedule=1f1b", "schedule=zero-bubble", "schedule=zbv",
                            "schedule=dualpipev", "replicate=2", "etp=2"}) {
      if (std::string_view(key) == "etp=2" && workload.extents().experts == 1) continue;
      EXPECT_LE(free, seconds(key) * (1 + kGap)) << seed << ": " << key;
    }
  }
}

TEST(Climb, FromAJobWithMoreMemoryComesNearTheSweepsBestSeed) {
  ThreadPool pool(1);
  double climbed = 0, swept = 0;
  for (int seed = 0; seed < Trials(6); ++seed) {
    Random random(seed);
    const PreparedJob prepared = TightJob(random);
    Job roomier = prepared.job();
    roomier.memory_limit_bytes *= 1.6;
    const Workload workload(prepared.job());
    const auto seconds = [&](const std::vector<LayoutSpec>& layouts) {
      const std::vector<Seed> seeds =
          Must(PartitionSeeds(workload, layouts, {}, /*quick=*/false, pool, NeverStop));
      return seeds.empty() ? kInfinity : seeds[0].partition.seconds;
    };
    const double best = seconds(Must(SweepLayouts(workload, {}, pool)).seeds);
    if (best == kInfinity) continue;
    const std::vector<LayoutSpec> starts = Must(SweepLayouts(Workload(roomier), {}, pool)).seeds;
    climbed += seconds(Must(ClimbLayouts(workload, starts, {.only_if_short = false}, pool))) / best;
    ++swept;
  }
  EXPECT_GT(swept, 0);
  EXPECT_LE(climbed / swept, 1.02);
}

TEST(Climb, ObeysWhatIsFixed) {
  ThreadPool pool(1);
  for (const char* key : {"tp=1", "pp=2,schedule=1f1b", "zero=1", "micro_batches=2"}) {
    Random random(1);
    const PreparedJob prepared = TightJob(random);
    const Workload workload(prepared.job());
    const Choices fixed = Listed(key);
    const std::vector<LayoutSpec> starts = Must(SweepLayouts(workload, {fixed}, pool)).seeds;
    for (const LayoutSpec& spec : Must(ClimbLayouts(workload, starts, {fixed, {}, false}, pool))) {
      EXPECT_TRUE(fixed.Admit(spec)) << key << ": " << spec.ToString();
    }
  }
}

TEST(Sweep, TheFirstReportFitsWhereDataParallelismDoesNot) {
  const Model model = Llama8B(16, 131072, 4);
  const Cluster cluster = ShortCluster("2x8xH100");
  std::vector<double> reports;
  const PlannerResult result = Must(
      FindPlan({model, cluster, Optimizer::kAdamW, 30 * kGiB},
               {.hurried = [&] { return !reports.empty(); },
                .on_progress = [&](const Progress& own) { reports.push_back(own.best_seconds); }}));
  ASSERT_FALSE(reports.empty());
  EXPECT_LT(reports[0], kInfinity);
  EXPECT_LT(result.layouts_evaluated, 50);
}

TEST(Layouts, NameTheLayersOfEachStageAndThoseThatRecompute) {
  const Model model = Llama8B(8, 128, 8);
  const Cluster cluster = ShortCluster("2xH100");
  const Workload workload({model, cluster});
  const auto staging = [&](const std::string& keys) {
    const std::string text = "dp=1,tp=1,pp=2,vpp=2,micro=1,sp=0,zero=0," + keys;
    const LayoutSpec spec = Must(CompleteLayout(Listed(text), workload));
    EXPECT_EQ(spec.ToString(), text);
    return Must(EvaluateLayout(workload, spec)).sharding.staging;
  };
  const auto recomputed = [&](const std::string& keys) {
    std::string marks;
    for (const Recompute level : staging(keys).recompute) {
      marks += level == Recompute::kNone ? '.' : 'x';
    }
    return marks;
  };
  EXPECT_THAT(staging("stage_layers=2+2x3+0").Cuts(), ElementsAre(0, 3, 6, 9, 10));
  EXPECT_EQ(recomputed("recompute=full,recompute_layers=2,stage_layers=1+2x3+1"), ".xxx.xx.x.");
  // The first rank has the layers 0, 1, 4 and 5.
  EXPECT_EQ(recomputed("recompute=full,recompute_every=3"), ".....x.x..");

  const auto complete = [&](const std::string& keys) -> absl::StatusOr<LayoutSpec> {
    const absl::StatusOr<Choices> given = Choices::Parse("pp=2,vpp=2,micro=1," + keys, "layout");
    return given.ok() ? CompleteLayout(*given, workload) : given.status();
  };
  for (const char* text : {"", "4+", "0x4", "2x2x2", "-1+9", "a", "99999999999x1"}) {
    EXPECT_THAT(complete(absl::StrCat("stage_layers=", text)), IsBadInput("7+8+8+7"));
  }
  EXPECT_THAT(complete("stage_layers=4+4"), IsBadInput("pp x vpp is 4"));
  EXPECT_THAT(complete("stage_layers=4x3"), IsBadInput("adds up to 12"));
  EXPECT_THAT(complete("stage_layers=4+0+2+2"), IsBadInput("stage 1 empty"));
  EXPECT_THAT(complete("recompute_layers=1"), IsBadInput("add recompute=full"));
  EXPECT_THAT(complete("recompute=full,recompute_layers=3"), IsBadInput("the 2 layers"));
  EXPECT_THAT(complete("recompute=full,recompute_every=5"), IsBadInput("any rank"));
  EXPECT_THAT(complete("recompute=full,recompute_layers=1,recompute_every=2"), IsBadInput("both"));
  EXPECT_THAT(FindPlan({model, cluster}, {.fixed = Listed("pp=2,stage_layers=2x4")}),
              IsBadInput("evaluate --layout"));
}

TEST(StageBalancer, TakesLayersFromTheStageWithTheLoss) {
  // The loss takes about as long as two layers.
  const Model model = Llama8B(1, 8192, 14);
  const Cluster cluster = ShortCluster("4xH100");
  const StageBalancer balancer({model, cluster});
  EXPECT_THAT(balancer.Balance({2}), ::testing::Optional(ElementsAre(8, 6)));
  EXPECT_THAT(balancer.Balance({4}), ::testing::Optional(ElementsAre(4, 4, 4, 2)));
  EXPECT_EQ(balancer.Balance({16}), std::nullopt);
}

}  // namespace
}  // namespace shardwright
