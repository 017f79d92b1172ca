#include "service/local_api.h"

#include "base/status.h"
#include "formats/convert/plan.h"
#include "formats/convert/sharding.h"
#include "formats/iopddl/write.h"
#include "service/export.h"
#include "service/inspect.h"
#include "service/prepared_job.h"
#include "service/solve.h"
#include "strategy/conventional.h"
#include "strategy/planner.h"
#include "strategy/solver/lowering.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

absl::StatusOr<PlannerOptions> PlannerOptionsFor(const v1::PlanRequest& request, int64_t devices,
                                                 const CallLimits& limits,
                                                 const Api::ProgressObserver& observer) {
  const v1::SearchOptions& given = request.search();
  PlannerOptions options{.pins = {given.pins().begin(), given.pins().end()},
                         .threads = limits.threads,
                         .seed = given.seed(),
                         .keep_cost_graph = request.include_cost_graph(),
                         .deadline = limits.deadline,
                         .cancelled = limits.cancelled};
  options.on_progress = [&observer](const Progress& own) {
    v1::PlanProgress progress;
    progress.set_meshes_done(own.meshes_done);
    progress.set_mesh_count(own.mesh_count);
    if (own.best_seconds < kInfinity) progress.set_best_step_seconds(own.best_seconds);
    observer(progress);
  };
  if (given.has_gap()) options.gap = given.gap();
  if (given.mesh_sizes().empty()) return options;
  const std::vector<int64_t> sizes(given.mesh_sizes().begin(), given.mesh_sizes().end());
  SW_RETURN_IF_ERROR(CheckMesh(sizes, devices));
  options.mesh = Mesh::Of(sizes);
  return options;
}

absl::StatusOr<std::string> ExportCostGraph(const PlannerResult& result, const Model& model) {
  constexpr double kPicosecondsPerSecond = 1e12;
  constexpr double kLongestEntryBytes = 21;
  if (!result.cost_graph) return BadInput("no mesh was searched");
  absl::StatusOr<solver::IntegerProblem> problem = solver::Lower(
      result.cost_graph->problem, kPicosecondsPerSecond, kMaxProblemBytes / kLongestEntryBytes);
  const std::string mesh = result.cost_graph->mesh.ToString();
  if (!problem.ok()) {
    return BadInput("on the mesh ", mesh,
                    " it is over the limit of 4 GiB; give a --mesh of fewer axes");
  }
  problem->name = absl::StrCat(model.graph.name, " on the mesh ", mesh);
  return Gzip(WriteIopddl(*problem));
}

// A plan's own job fills in what the request leaves out, but for what belongs to its old cluster.
v1::JobOptions OptionsFor(const v1::EvaluateRequest& request) {
  v1::JobOptions options = request.plan().options();
  options.clear_memory_limit_bytes();
  options.clear_nic_gbps();
  options.MergeFrom(request.options());
  return options;
}

void AddWarnings(const Warnings& warnings, v1::Plan& plan) {
  plan.mutable_warnings()->Add(warnings.begin(), warnings.end());
}

}  // namespace

absl::StatusOr<v1::PlanResponse> LocalApi::Plan(const v1::PlanRequest& request,
                                                const ProgressObserver& observer) {
  const Clock::time_point start = Clock::now();
  SW_ASSIGN_OR_RETURN(const PreparedJob prepared,
                      PreparedJob::From(request.graph(), request.cluster(), request.options()));
  SW_ASSIGN_OR_RETURN(const CallLimits limits, limits_.Within(request.search(), start));
  SW_ASSIGN_OR_RETURN(const PlannerOptions options,
                      PlannerOptionsFor(request, prepared.cluster.devices(), limits, observer));
  SW_ASSIGN_OR_RETURN(const PlannerResult result, FindPlan(prepared.job(), options));

  v1::PlanResponse response;
  v1::Plan& plan = *response.mutable_plan() =
      PlanToProto(prepared.job(), result.plan, result.baselines);
  *plan.mutable_options() = request.options();
  if (request.graph().has_capture()) *plan.mutable_capture() = request.graph().capture();
  AddSearch(result, plan);
  AddWarnings(prepared.warnings, plan);
  AddWarnings(result.warnings, plan);
  plan.mutable_search()->set_wall_seconds(
      std::chrono::duration<double>(Clock::now() - start).count());
  if (!request.include_cost_graph()) return response;
  if (absl::StatusOr<std::string> text = ExportCostGraph(result, prepared.job().model); text.ok()) {
    response.set_cost_graph(*std::move(text));
  } else {
    plan.add_warnings(At("there is no cost graph to write", text.status()).message());
  }
  return response;
}

absl::StatusOr<v1::EvaluateResponse> LocalApi::Evaluate(const v1::EvaluateRequest& request) {
  if (!request.has_plan() && !request.has_layout()) {
    return BadInput("give a plan or a layout to evaluate");
  }
  const v1::JobOptions options = OptionsFor(request);
  SW_ASSIGN_OR_RETURN(PreparedJob prepared,
                      PreparedJob::From(request.graph(), request.cluster(), options));
  const Job job = prepared.job();
  PricedSharding priced;
  if (request.has_plan()) {
    SW_ASSIGN_OR_RETURN(priced.sharding, At("plan", ShardingFromProto(job.model, request.plan(),
                                                                      job.cluster.devices())));
  } else {
    SW_ASSIGN_OR_RETURN(const LayoutSpec spec,
                        LayoutSpec::Parse(request.layout(), job.cluster.devices()));
    priced.sharding = ConventionalSharding(job.model, spec);
    for (std::string& warning : WarnOfIdleDevices(job.model, priced.sharding)) {
      prepared.warnings.push_back(std::move(warning));
    }
  }
  SW_ASSIGN_OR_RETURN(priced.evaluation, At("plan", shardwright::Evaluate(job, priced.sharding)));
  ThreadPool pool(limits_.threads);
  SW_ASSIGN_OR_RETURN(const std::vector<Baseline> baselines,
                      PriceBaselines(job, std::nullopt, pool, limits_.cancelled));

  v1::EvaluateResponse response;
  v1::Plan& plan = *response.mutable_plan() = PlanToProto(job, priced, baselines);
  *plan.mutable_options() = options;
  if (request.graph().has_capture()) *plan.mutable_capture() = request.graph().capture();
  AddWarnings(prepared.warnings, plan);
  return response;
}

absl::StatusOr<v1::ExportResponse> LocalApi::Export(const v1::ExportRequest& request) {
  return ExportPlan(request);
}

absl::StatusOr<v1::InspectResponse> LocalApi::Inspect(const v1::InspectRequest& request) {
  return InspectModel(request);
}

absl::StatusOr<v1::ListOpsResponse> LocalApi::ListOps(const v1::ListOpsRequest& /*request*/) {
  return DescribeOps();
}

absl::StatusOr<v1::ListStrategiesResponse> LocalApi::ListStrategies(
    const v1::ListStrategiesRequest& request) {
  return DescribeStrategies(request);
}

absl::StatusOr<v1::Solution> LocalApi::Solve(ByteStream problem, const v1::SolveOptions& options,
                                             const SolutionObserver& observer) {
  return SolveProblem(std::move(problem), options, limits_, observer);
}

}  // namespace shardwright
