#include "strategy/mesh_search.h"

#include "base/status.h"
#include "costmodel/routes.h"
#include "strategy/arrange.h"

namespace shardwright {
namespace {

// How often the limit is lowered when the evaluator finds a higher peak than the search did.
constexpr int kMaxTightenings = 3;
constexpr double kStagedBudgetShare = 0.1;
constexpr double kWorthSplicing = 0.01;  // Of a gap.
constexpr double kWorkPerEvaluatedOp = 1e5;

absl::Status Rejected(const absl::Status& status) {
  return absl::InternalError(absl::StrCat("the evaluator rejects a plan: ", status.message()));
}

}  // namespace

std::optional<Recompute> MeshSearch::FixedRecompute() const {
  return fixed_.recompute ? std::optional(fixed_.OrDefaults().recompute) : std::nullopt;
}

bool MeshSearch::IsExact(const Regime& regime) const {
  return !workload_.job().overlap && regime.model->micro_batches == 1 &&
         regime.staging.pipeline.ranks == 1 && regime.staging.RecomputedBlocks() == 0;
}

absl::StatusOr<CostGraph> MeshSearch::Build(const Regime& regime, const MeshChoice& mesh) const {
  const Model& model = *regime.model;
  Choices fixed = fixed_;
  if (fixed.micro) fixed.dp = CeilDiv(model.Batch(), *fixed.micro);
  const Job& job = workload_.job();
  Cluster cluster = job.cluster;
  cluster.device.launch_seconds += regime.host_weight * cluster.runtime.host_seconds;
  const auto build = [&](bool skip_minor, int max_runs) {
    return BuildCostGraph({model, cluster, job.optimizer, job.memory_limit_bytes, job.overlap},
                          {model, mesh, pins_, skip_minor, max_runs, fixed}, regime.staging, pool_,
                          should_stop_);
  };
  const bool skip_minor = SkipsMinorParts(mesh.searched);
  absl::StatusOr<CostGraph> graph = build(skip_minor, kMaxMeshAxes);
  if (absl::IsResourceExhausted(graph.status()) && mesh.searched.rank() > kLeanAxes) {
    return build(skip_minor, kLeanAxes);
  }
  // A pin may ask for a minor part.
  if (!skip_minor || !absl::IsInvalidArgument(graph.status())) return graph;
  return build(false, kMaxMeshAxes);
}

absl::StatusOr<PricedSharding> MeshSearch::Arranged(const Regime& regime, Sharding sharding,
                                                    double& work) const {
  const Model& model = *regime.model;
  const auto price = [&](const Sharding& own) -> absl::StatusOr<PricedSharding> {
    work += kWorkPerEvaluatedOp * model.op_count();
    absl::StatusOr<PricedSharding> priced = workload_.Price(regime.model, own);
    return priced.ok() ? std::move(priced) : Rejected(priced.status());
  };
  const Staging& given = sharding.staging;
  if (given.pipeline.ranks == 1 && (given.RecomputedBlocks() == 0 || fixed_.recompute)) {
    SW_ASSIGN_OR_RETURN(PricedSharding priced, price(sharding));
    if (priced.evaluation.fits || fixed_.recompute || !model.training) return priced;
  }
  // Where neighbours recompute differently, the evaluator may find a little more than their traces.
  Job job = workload_.job().With(model);
  for (int round = 0;; ++round) {
    const absl::StatusOr<Arrangement> arranged =
        ArrangeSharding(job, model, nullptr, sharding, FixedRecompute(), should_stop_);
    if (!arranged.ok()) return Rejected(arranged.status());
    work += arranged->work;
    sharding.staging = arranged->staging;
    SW_ASSIGN_OR_RETURN(PricedSharding priced, price(sharding));
    if (priced.evaluation.fits || arranged->excess_bytes > 0 || round == kMaxTightenings ||
        should_stop_()) {
      return priced;
    }
    job.memory_limit_bytes -= priced.evaluation.peak.total() - workload_.job().memory_limit_bytes;
  }
}

absl::StatusOr<MeshAttempt> MeshSearch::Fastest(const Regime& regime, const MeshChoice& mesh,
                                                solver::SolveOptions options) const {
  SW_ASSIGN_OR_RETURN(CostGraph graph, Build(regime, mesh));
  MeshAttempt attempt{.few_runs = graph.few_runs, .work = graph.work};
  options.cutoff /= graph.weight;
  // An average stage cannot tell which layers lie where, so like layers had better stay alike.
  const bool staged = regime.staging.pipeline.ranks > 1;
  options.splice = !staged;
  if (staged) options.branching_budget = 0;
  if (staged) options.work_budget *= kStagedBudgetShare;
  for (int round = 0; round <= kMaxTightenings && !should_stop_(); ++round) {
    const solver::SolveResult result = solver::Solve(graph.problem, options, pool_);
    attempt.work += result.work;
    if (round == 0) {
      attempt.bound = result.lower_bound * graph.weight;
      attempt.prices = result.prices;
      attempt.exact = result.exact;
    }
    const double enough =
        result.best ? std::min(options.cutoff, result.best->cost) : options.cutoff;
    const bool open = result.lower_bound < enough * (1 - kWorthSplicing);
    const bool again = open && !std::exchange(options.splice, true);
    options.prices = result.prices;
    if (!result.best && again) continue;
    if (!result.best) break;
    const double objective = result.best->cost * graph.weight;
    if (result.best->cost >= options.cutoff) {
      attempt.objective = std::min(attempt.objective, objective);
      if (again) continue;
      break;
    }
    SW_ASSIGN_OR_RETURN(
        PricedSharding plan,
        Arranged(regime, mesh.Lift(graph.Decode(*regime.model, result.best->assignment)),
                 attempt.work));
    const double peak = plan.evaluation.peak.total();
    const bool fits = plan.evaluation.fits;
    const bool more = plan.sharding.staging.RecomputedBlocks() > regime.staging.RecomputedBlocks();
    if (fits) {
      attempt.objective = std::min(attempt.objective, objective);
      if (!attempt.plan || plan.Beats(*attempt.plan)) attempt.plan = plan;
      if (again) continue;
      if (!more || staged) break;
    }
    // It needs more recomputation than was priced, so another sharding may do better.
    double unseen = peak - result.best->peak();
    if (fits) {
      plan.sharding.staging = regime.staging;
      SW_ASSIGN_OR_RETURN(const PricedSharding priced,
                          workload_.Price(regime.model, plan.sharding));
      unseen = priced.evaluation.peak.total() - result.best->peak();
    }
    graph.problem.limit =
        std::min(workload_.job().memory_limit_bytes - unseen, result.best->peak() - 1);
  }
  return attempt;
}

absl::StatusOr<MeshAttempt> MeshSearch::Smallest(const Regime& regime, const MeshChoice& mesh,
                                                 const solver::SolveOptions& options) const {
  SW_ASSIGN_OR_RETURN(CostGraph graph, Build(regime, mesh));
  graph.problem.limit = workload_.FloorBytes();
  const solver::SolveResult result = solver::Solve(graph.problem, options, pool_);
  MeshAttempt attempt{.work = graph.work + result.work};
  if (!result.smallest) return attempt;
  SW_ASSIGN_OR_RETURN(
      attempt.plan,
      Arranged(regime, mesh.Lift(graph.Decode(*regime.model, result.smallest->assignment)),
               attempt.work));
  return attempt;
}

}  // namespace shardwright
