#include "strategy/intra_op/mesh_search.h"

#include "base/status.h"
#include "costmodel/collectives/resharding_cache.h"
#include "costmodel/kernels/kernels.h"
#include "strategy/baselines/conventional.h"
#include "strategy/pipeline/stage_partitioning.h"

namespace shardwright {
namespace {

// How often the limit is lowered when the evaluator finds a higher peak than the search did.
constexpr int kMaxTightenings = 3;
constexpr double kStagedBudgetShare = 0.1;
constexpr double kWorthSplicing = 0.01;  // Of a gap.

absl::Status Rejected(const absl::Status& status) {
  return absl::InternalError(absl::StrCat("the evaluator rejects a plan: ", status.message()));
}

Staging WithSavings(const Model& model, Staging staging, Savings savings) {
  if (savings == Savings::kRecomputation) {
    staging.recompute = RecomputeLayers(model, Recompute::kFull);
  } else if (savings != Savings::kAsGiven) {
    const bool state = savings == Savings::kOffloadedState;
    staging.offload.assign(model.blocks.size(), {1, state, state});
  }
  return staging;
}

}  // namespace

bool MeshSearch::IsExact(const ParallelConfig& config) const {
  const Runtime& runtime = workload_.job().cluster.runtime;
  const Execution& execution = runtime.execution;
  const bool always_rings = runtime.ring_attention && !runtime.attends_in_blocks;
  // The surrogate knows none of these savings of time or memory.
  const bool saves = execution.overlap != Overlap{} || execution.offload != Offload{} ||
                     execution.recipe != Recipe::kWide || execution.linear_loss || always_rings ||
                     runtime.fsdp2 || SumTraffic(runtime) < 1;
  return !saves && config.model->micro_batches == 1 && config.staging.pipeline.ranks == 1 &&
         config.staging.RecomputedBlocks() == 0;
}

absl::StatusOr<CostGraph> MeshSearch::Build(const ParallelConfig& config, const MeshChoice& mesh,
                                            int batch_axes) const {
  const Model& model = *config.model;
  const Bias& bias = config.bias;
  Choices fixed = fixed_.With({.tp = bias.tp,
                               .cp = bias.cp,
                               .ep = bias.ep,
                               .zero = bias.zero,
                               .replicate = bias.replicate});
  if (fixed.micro) fixed.dp = CeilDiv(model.Batch(), *fixed.micro);
  Cluster cluster = workload_.job().cluster;
  cluster.device.launch_seconds += bias.host_weight * cluster.runtime.LaunchSeconds();
  const bool in_node = mesh.searched.devices() <= cluster.Tiers().front().size;
  for (size_t i = in_node ? 0 : 1; i < cluster.levels.size(); ++i) {
    cluster.levels[i].link.bytes_per_second /= bias.link_slowness;
  }
  Job job = workload_.job().With(model).On(cluster);
  job.memory_limit_bytes *= bias.memory_share;
  const Staging staging = WithSavings(model, config.staging, bias.savings);
  const auto build = [&](bool skip_minor, int max_runs) {
    return BuildCostGraph(job, {model, mesh, pins_, skip_minor, max_runs, fixed, batch_axes},
                          staging, pool_, should_stop_, bias.hiding);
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

absl::StatusOr<EvaluatedSharding> MeshSearch::Partitioned(const ParallelConfig& config,
                                                          Sharding sharding, double& work) const {
  const Model& model = *config.model;
  const auto evaluate = [&](const Sharding& own) -> absl::StatusOr<EvaluatedSharding> {
    work += kWorkPerEvaluatedOp * model.op_count();
    absl::StatusOr<EvaluatedSharding> evaluated = workload_.EvaluateSharding(config.model, own);
    return evaluated.ok() ? std::move(evaluated) : Rejected(evaluated.status());
  };
  sharding.staging.offload.clear();
  const Staging& given = sharding.staging;
  if (given.pipeline.ranks == 1 && (given.RecomputedBlocks() == 0 || fixed_.recompute)) {
    SW_ASSIGN_OR_RETURN(EvaluatedSharding evaluated, evaluate(sharding));
    if (evaluated.evaluation.fits) return evaluated;
  }
  // Where neighbours recompute differently, the evaluator may find a little more than their traces.
  Job job = workload_.job().With(model);
  for (int round = 0;; ++round) {
    const absl::StatusOr<StagePartition> partitioned =
        PartitionSharding(job, model, nullptr, sharding, fixed_, should_stop_);
    if (!partitioned.ok()) return Rejected(partitioned.status());
    work += partitioned->work;
    sharding.staging = partitioned->staging;
    SW_ASSIGN_OR_RETURN(EvaluatedSharding evaluated, evaluate(sharding));
    if (evaluated.evaluation.fits || partitioned->excess_bytes > 0 || round == kMaxTightenings ||
        should_stop_()) {
      return evaluated;
    }
    job.memory_limit_bytes -=
        evaluated.evaluation.peak.total() - workload_.job().memory_limit_bytes;
  }
}

absl::StatusOr<MeshAttempt> MeshSearch::Fastest(const ParallelConfig& config,
                                                const MeshChoice& mesh, int batch_axes,
                                                solver::SolveOptions options) const {
  SW_ASSIGN_OR_RETURN(CostGraph graph, Build(config, mesh, batch_axes));
  MeshAttempt attempt{.few_runs = graph.few_runs, .work = graph.work};
  options.cutoff /= graph.weight;
  // An average stage cannot tell which layers lie where, so like layers had better stay alike.
  const bool staged = config.staging.pipeline.ranks > 1;
  options.splice = !staged;
  if (staged) options.branching_budget = 0;
  if (staged) options.work_budget *= kStagedBudgetShare;
  for (int round = 0; round <= kMaxTightenings && !should_stop_(); ++round) {
    const solver::SolveResult result = solver::Solve(graph.problem, options, pool_);
    attempt.work += result.work;
    if (round == 0) {
      attempt.bound = result.lower_bound * graph.weight;
      attempt.multipliers = result.multipliers;
      attempt.exact = result.exact;
    }
    const double enough =
        result.best ? std::min(options.cutoff, result.best->cost) : options.cutoff;
    const bool open = result.lower_bound < enough * (1 - kWorthSplicing);
    const bool again = open && !std::exchange(options.splice, true);
    options.multipliers = result.multipliers;
    if (!result.best && again) continue;
    if (!result.best) break;
    const double objective = result.best->cost * graph.weight;
    if (result.best->cost >= options.cutoff) {
      attempt.objective = std::min(attempt.objective, objective);
      if (again) continue;
      break;
    }
    SW_ASSIGN_OR_RETURN(
        EvaluatedSharding plan,
        Partitioned(config, mesh.Lift(graph.Decode(*config.model, result.best->assignment)),
                    attempt.work));
    const double peak = plan.evaluation.peak.total();
    const bool fits = plan.evaluation.fits;
    const bool more =
        plan.sharding.staging.RecomputedBlocks() > config.staging.RecomputedBlocks() ||
        plan.sharding.staging.offload.size() > config.staging.offload.size();
    if (fits) {
      attempt.objective = std::min(attempt.objective, objective);
      if (!attempt.plan || plan.Beats(*attempt.plan)) attempt.plan = plan;
      if (again) continue;
      if (!more || staged) break;
    }
    // It needs more recomputation than was evaluated, so another sharding may do better.
    double unseen = peak - result.best->peak();
    if (fits) {
      plan.sharding.staging = config.staging;
      SW_ASSIGN_OR_RETURN(const EvaluatedSharding evaluated,
                          workload_.EvaluateSharding(config.model, plan.sharding));
      unseen = evaluated.evaluation.peak.total() - result.best->peak();
    }
    graph.problem.limit =
        std::min(workload_.job().memory_limit_bytes - unseen, result.best->peak() - 1);
  }
  return attempt;
}

Proposal MeshSearch::Propose(const ParallelConfig& config, const MeshChoice& mesh, int batch_axes,
                             solver::SolveOptions options) const {
  const absl::StatusOr<CostGraph> graph = Build(config, mesh, batch_axes);
  if (!graph.ok()) return {.work = kWorkPerEvaluatedOp * config.model->op_count()};
  options.splice &= config.staging.pipeline.ranks == 1;
  const solver::SolveResult result = solver::Solve(graph->problem, options, pool_);
  Proposal proposal{.multipliers = result.multipliers, .work = graph->work + result.work};
  if (!result.best) return proposal;
  proposal.sharding.emplace(mesh.Lift(graph->Decode(*config.model, result.best->assignment)))
      .staging = config.staging;
  return proposal;
}

absl::StatusOr<MeshAttempt> MeshSearch::Smallest(const ParallelConfig& config,
                                                 const MeshChoice& mesh,
                                                 const solver::SolveOptions& options) const {
  SW_ASSIGN_OR_RETURN(CostGraph graph, Build(config, mesh));
  graph.problem.limit = workload_.FloorBytes({.offload = 0});
  const solver::SolveResult result = solver::Solve(graph.problem, options, pool_);
  MeshAttempt attempt{.work = graph.work + result.work};
  if (!result.smallest) return attempt;
  SW_ASSIGN_OR_RETURN(
      attempt.plan,
      Partitioned(config, mesh.Lift(graph.Decode(*config.model, result.smallest->assignment)),
                  attempt.work));
  return attempt;
}

}  // namespace shardwright
