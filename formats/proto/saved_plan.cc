#include "formats/proto/saved_plan.h"

#include <cmath>

#include "base/status.h"
#include "formats/proto/graph.h"
#include "formats/proto/plan.h"
#include "formats/proto/units.h"
#include "formats/proto/version.h"
#include "formats/text/warnings.h"

namespace shardwright {
namespace {

bool Near(double a, double b) {
  constexpr double kRounding = 1e-6;
  return std::abs(a - b) <= kRounding * std::abs(b);
}

absl::StatusOr<v1::PlanRequest> RequestOf(const v1::Plan& plan, const v1::Graph* graph) {
  v1::PlanRequest request;
  if (graph != nullptr) {
    *request.mutable_graph() = *graph;
  } else if (plan.graph_gzip().empty()) {
    return BadInput("it is damaged: it has no graph_gzip; `evaluate MODEL --plan` restores that");
  } else {
    SW_ASSIGN_OR_RETURN(*request.mutable_graph(),
                        At("it is damaged: graph_gzip", UnpackGraph(plan.graph_gzip())));
  }
  *request.mutable_cluster() = plan.cluster();
  if (plan.has_runtime()) *request.mutable_cluster()->add_runtimes() = plan.runtime();
  *request.mutable_options() = plan.options();
  const v1::Search& done = plan.search();
  v1::SearchOptions& search = *request.mutable_search();
  *search.mutable_mesh_sizes() = done.mesh_sizes();
  *search.mutable_pins() = done.pins();
  if (done.has_gap()) search.set_gap(done.gap());
  search.set_seed(done.seed());
  search.set_fixed(!plan.has_search() && plan.plain_attention() ? "attention=plain" : done.fixed());
  search.set_framework(done.framework());
  return request;
}

}  // namespace

absl::Status CheckIsPlan(const v1::Plan& plan) {
  SW_RETURN_IF_ERROR(CheckFormatVersion(plan.format_version()));
  if (plan.mesh().axes().empty()) return BadInput("it has no mesh, so it is damaged or not a plan");
  return absl::OkStatus();
}

absl::StatusOr<StepEvents> SavedPlan::Events(int64_t most) const {
  if (allocation.groups.empty()) return ListStepEvents(job(), evaluated.sharding, most);
  return ListGroupEvents(prepared.Parts(), prepared.optimizer, allocation.grouping,
                         allocation.Groups(), allocation.fullest, most);
}

v1::Plan WithUnits(v1::Plan plan) {
  if (plan.has_parallelism()) return plan;
  const auto saved = SavedPlan::Open(plan);
  if (!saved.ok()) return plan;
  plan.set_devices((*saved)->plan.devices());
  *plan.mutable_parallelism() = (*saved)->plan.parallelism();
  AddUnits((*saved)->prepared, plan.options(), *plan.mutable_cost());
  return plan;
}

absl::StatusOr<std::unique_ptr<const SavedPlan>> SavedPlan::Open(const v1::Plan& saved,
                                                                 const v1::Graph* graph) {
  SW_RETURN_IF_ERROR(CheckIsPlan(saved));
  auto own = std::make_unique<SavedPlan>();
  SW_ASSIGN_OR_RETURN(own->request, RequestOf(saved, graph));
  if (ReplaceFp8(saved, *own->request.mutable_options())) own->warnings.emplace_back(kFp8Warning);
  const v1::JobOptions& options = own->request.options();
  const std::string_view blame = graph != nullptr ? "it does not suit the model" : "it is damaged";
  SW_ASSIGN_OR_RETURN(own->prepared, At(blame, JobFromProto(own->request.graph(),
                                                            own->request.cluster(), options)));
  const Job job = own->prepared.job();
  const std::vector<ClusterPart> parts = own->prepared.Parts();
  SW_ASSIGN_OR_RETURN(AllocatedPlan replayed, At(blame, EvaluateSaved(job, parts, saved)));
  own->allocation = std::move(replayed.allocation);
  own->evaluated = std::move(replayed.plan);
  v1::Plan& plan = own->plan =
      AllocatedPlanToProto(job, parts, own->allocation, own->evaluated, {});
  plan.set_layout(saved.layout());
  plan.set_trainer(saved.trainer());
  if (saved.has_source()) *plan.mutable_source() = saved.source();
  *plan.mutable_options() = options;
  AddUnits(own->prepared, options, *plan.mutable_cost());
  KeepExactParallelism(saved, plan);
  RestateParallelism(plan);
  *plan.mutable_accuracy() =
      saved.has_accuracy() ? saved.accuracy() : AccuracyToProto(own->prepared, job.cluster, plan);
  *plan.mutable_warnings() = saved.warnings();
  AddWarnings(own->warnings, plan);
  const auto bytes = [](const v1::Plan& of) {
    return static_cast<double>(of.cost().peak_memory_bytes());
  };
  if (Near(saved.cost().step_seconds(), plan.cost().step_seconds()) &&
      Near(bytes(saved), bytes(plan)) &&
      saved.cost().memory_limit_bytes() == plan.cost().memory_limit_bytes()) {
    plan.set_status(saved.status());
    *plan.mutable_baselines() = saved.baselines();
    *plan.mutable_trainers() = saved.trainers();
    if (saved.has_search()) *plan.mutable_search() = saved.search();
    return own;
  }
  own->warnings.push_back(DescribeChangedCost(saved.cost(), plan.cost()));
  plan.add_warnings(own->warnings.back());
  return own;
}

}  // namespace shardwright
