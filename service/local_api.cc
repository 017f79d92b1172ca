#include "service/local_api.h"

#include <algorithm>

#include "base/status.h"
#include "formats/convert/plan.h"
#include "formats/convert/sharding.h"
#include "service/inspect.h"
#include "service/prepared_job.h"
#include "strategy/conventional.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

absl::Status ApplySearchOptions(const v1::SearchOptions& given, int64_t devices,
                                Clock::time_point start, PlannerOptions& options) {
  constexpr double kLongestSeconds = 1e8;
  const double seconds =
      given.has_time_limit_seconds() ? given.time_limit_seconds() : kDefaultTimeLimitSeconds;
  if (!(seconds >= 0)) return BadInput("--time-limit is ", seconds, "; give a number of seconds");
  if (given.has_gap()) options.gap = given.gap();
  if (!(options.gap >= 0 && options.gap < 1)) {
    return BadInput("--gap is ", options.gap, "; give a share from 0 to below 1, such as 0.005");
  }
  if (given.threads() < 0) return BadInput("--threads is ", given.threads(), "; the least is 1");
  options.deadline =
      std::min(options.deadline,
               start + std::chrono::duration_cast<Clock::duration>(
                           std::chrono::duration<double>(std::min(seconds, kLongestSeconds))));
  if (given.threads() > 0) options.threads = std::min(options.threads, given.threads());
  options.seed = given.seed();
  options.pins.assign(given.pins().begin(), given.pins().end());
  if (given.mesh_sizes().empty()) return absl::OkStatus();
  const std::vector<int64_t> sizes(given.mesh_sizes().begin(), given.mesh_sizes().end());
  SW_RETURN_IF_ERROR(CheckMesh(sizes, devices));
  options.mesh = Mesh::Of(sizes);
  return absl::OkStatus();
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

absl::StatusOr<v1::PlanResponse> LocalApi::Plan(const v1::PlanRequest& request) {
  const Clock::time_point start = Clock::now();
  SW_ASSIGN_OR_RETURN(const PreparedJob prepared,
                      PreparedJob::From(request.graph(), request.cluster(), request.options()));
  PlannerOptions options = limits_;
  SW_RETURN_IF_ERROR(
      ApplySearchOptions(request.search(), prepared.cluster.devices(), start, options));
  SW_ASSIGN_OR_RETURN(const PlannerResult result, FindPlan(prepared.job(), options));

  v1::PlanResponse response;
  v1::Plan& plan = *response.mutable_plan() =
      PlanToProto(prepared.job(), result.plan, result.baselines);
  *plan.mutable_options() = request.options();
  AddSearch(result, plan);
  AddWarnings(prepared.warnings, plan);
  AddWarnings(result.warnings, plan);
  plan.mutable_search()->set_wall_seconds(
      std::chrono::duration<double>(Clock::now() - start).count());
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
  AddWarnings(prepared.warnings, plan);
  return response;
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

}  // namespace shardwright
