// The search for a trainer, against evaluating every layout.
#include "absl/strings/str_cat.h"
#include "strategy/allocation/allocation.h"
#include "strategy/space/layout_check.h"
#include "strategy/trainer_search/trainer_search.h"
#include "tests/support/steps.h"

namespace shardwright {
namespace {

struct TrainerCase {
  // Its memory is between what the smallest and the fastest layout need, or a little less.
  TrainerCase(int seed, const std::vector<std::string>& clusters, int64_t batch)
      : random(seed), trainer(static_cast<Trainer>(seed % 2)), job(AnyJob(clusters, batch)) {
    const auto peak = [&](double limit) {
      job.memory_limit_bytes = limit;
      return Search({}).plan.evaluation.peak.total();
    };
    const double least = peak(1);
    job.memory_limit_bytes = least * std::pow(peak(1e12) / least, random.Between(-5, 105) / 100.0);
  }

  PreparedJob AnyJob(const std::vector<std::string>& clusters, int64_t batch) {
    const bool tuned = random.OneIn(3);
    const std::string_view other = trainer == Trainer::kMegatron ? "nemo" : "automodel";
    Cluster cluster = ShortCluster(random.Pick(clusters),
                                   absl::StrCat("runtime=", tuned ? other : NameOf(trainer)));
    cluster.levels.back().link.bytes_per_second = random.Pick<double>({2e9, 5e10});
    return LanguageJob(AnyConfig(random), batch, random.Pick<int64_t>({2048, 16384}), cluster);
  }

  PlannerResult Search(PlannerOptions options) const {
    options.fixed.devices = {Choices::kAllDevices};
    return Must(FindTrainerPlan(trainer, job.job(), job.Parts(), options));
  }

  Random random;
  Trainer trainer;
  PreparedJob job;
};

double FittingSeconds(const EvaluatedSharding& plan) {
  return plan.evaluation.fits ? plan.evaluation.step_seconds() : kInfinity;
}

// Every list with one value of each key.
std::vector<std::string> Product(const std::vector<std::vector<std::string>>& keys) {
  std::vector<std::string> lists = {""};
  for (const std::vector<std::string>& values : keys) {
    std::vector<std::string> longer;
    for (const std::string& list : lists) {
      for (const std::string& value : values) longer.push_back(absl::StrCat(list, ",", value));
    }
    lists = std::move(longer);
  }
  return lists;
}

TEST(TrainerSearch, NoLayoutThatTheTrainerRunsIsFaster) {
  const std::vector<std::string> layouts =
      Product({{"dp=2", "dp=2,ep=2", "dp=2,etp=2", "tp=2", "tp=2,sp=1", "tp=2,sp=1,etp=1",
                "tp=2,sp=1,etp=1,ep=2", "cp=2", "cp=2,ep=2", "cp=2,cp_mode=ulysses", "pp=2",
                "pp=2,vpp=2", "pp=2,vpp=3", "pp=2,vpp=2,schedule=zero-bubble", "pp=2,schedule=zbv",
                "pp=2,schedule=dualpipev"},
               {"micro=1", "micro=2"},
               {"zero=0", "zero=1", "zero=3"},
               {"", "recompute=layernorm", "recompute=layernorm+mlp", "recompute=moe_act",
                "recompute=moe", "recompute=full", "recompute=full,recompute_layers=1",
                "recompute=full,recompute_layers=3", "recompute=full,recompute_every=2"}});
  const std::vector<std::string> settings =
      Product({{"overlap=none", "overlap=dp", "overlap=tp+dp", "overlap=dp+pp", "overlap=dp+ep"},
               {"", "offload=optimizer", "offload=activations", "offload=optimizer+parameters"}});
  for (int seed = 0; seed < Trials(4); ++seed) {
    TrainerCase own(seed, {"2xH100", "2x1xH100"}, 4);
    const PlannerResult result = own.Search({});
    int evaluated = 0;
    for (const std::string& keys : settings) {
      Cluster cluster = own.job.cluster;
      Listed(keys).Apply(cluster.runtime.execution);
      const Execution& execution = cluster.runtime.execution;
      const Workload workload(own.job.job().On(cluster));
      const JobFacts facts = JobFacts::Of(workload);
      const std::array models = {workload.MicroModel(2), workload.MicroModel(4)};
      for (const std::string& text : layouts) {
        const absl::StatusOr<LayoutSpec> spec = CompleteLayout(Listed(text), workload);
        if (!spec.ok() || !CheckLayout(own.trainer, facts, *spec, execution).ok()) continue;
        if (own.trainer == Trainer::kMegatron && spec->zero > 1) continue;  // Only on request.
        // An overlap that has nothing of its kind to hide is no other layout.
        if ((execution.overlap.tp && spec->tp == 1) || (execution.overlap.pp && spec->pp == 1) ||
            (execution.overlap.ep && spec->ep == 1)) {
          continue;
        }
        ++evaluated;
        ASSERT_GE(FittingSeconds(Must(EvaluateLayout(workload, *spec))),
                  result.lower_bound_seconds * (1 - 1e-6))
            << seed << ": " << text << keys << " beats " << result.plan.layout;
      }
    }
    EXPECT_GT(evaluated, 50);
    EXPECT_EQ(result.lower_bound_seconds, FittingSeconds(result.plan)) << seed;
    EXPECT_EQ(result.status,
              result.plan.evaluation.fits ? PlanStatus::kOptimal : PlanStatus::kInfeasible);
  }
}

TEST(TrainerSearch, ItsBoundsRuleOutNoWinnerAndItsPlanReplays) {
  for (int seed = 0; seed < Trials(4); ++seed) {
    TrainerCase own(seed + 100, {"2x2xH100", "4x1xH100", "4xGB200"}, 4);
    const PlannerResult result = own.Search({});
    const PlannerResult full = own.Search({.full_sweep = true});
    const std::string text = result.plan.layout + "," + ChosenSettings(result).ToString();
    SCOPED_TRACE(absl::StrCat(seed, ": ", text, " against ", full.plan.layout));
    EXPECT_EQ(FittingSeconds(result.plan), FittingSeconds(full.plan));
    EXPECT_EQ(own.Search({.threads = 3}).layouts_evaluated, result.layouts_evaluated);

    Cluster cluster = own.job.cluster;
    Listed(text).Apply(cluster.runtime.execution);
    const Workload workload(own.job.job().On(cluster));
    const LayoutSpec spec = Must(CompleteLayout(Listed(text), workload));
    EXPECT_EQ(CheckLayout(own.trainer, JobFacts::Of(workload), spec, cluster.runtime.execution),
              absl::OkStatus());
    const Evaluation replayed = Must(EvaluateLayout(workload, spec)).evaluation;
    EXPECT_EQ(replayed.step_seconds(), result.plan.evaluation.step_seconds());
    EXPECT_EQ(replayed.peak.total(), result.plan.evaluation.peak.total());
  }
}

TEST(TrainerSearch, StoppedAtItsFirstPlanItHasATrueBound) {
  const Model model = Llama8B(64, 8192, 8);
  const std::vector<ClusterPart> parts = {
      {ShortCluster("2x8xH100", "runtime=megatron"), 20 * kGiB}};
  const Job job{model, parts[0].cluster};
  const PlannerResult whole = Must(FindTrainerPlan(Trainer::kMegatron, job, parts, {}));
  bool reported = false;
  const PlannerResult first =
      Must(FindTrainerPlan(Trainer::kMegatron, job, parts,
                           {.hurried = [&] { return reported; },
                            .on_progress = [&](const Progress&) { reported = true; }}));
  EXPECT_EQ(whole.status, PlanStatus::kOptimal);
  EXPECT_EQ(first.status, PlanStatus::kFeasible);
  EXPECT_EQ(first.caveats.stopped, StopReason::kHurried);
  EXPECT_GT(first.caveats.unreached_layouts, 0);
  EXPECT_GT(first.lower_bound_seconds, 0);
  EXPECT_LE(first.lower_bound_seconds, whole.plan.evaluation.step_seconds());
}

}  // namespace
}  // namespace shardwright
