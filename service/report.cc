#include "service/report.h"

#include <map>

#include "base/status.h"
#include "base/text.h"
#include "formats/report/page.h"
#include "ops_info/work.h"
#include "service/api.h"
#include "service/saved_plan.h"

namespace shardwright {
namespace {

constexpr int64_t kMostPassesDrawn = 1 << 12;

// A product counts once more for each of its two sides that needs a gradient. Recomputation does
// not count.
double ModelFlops(const Model& model) {
  double flops = 0;
  for (OpId op = 0; op < model.op_count(); ++op) {
    const Rule& rule = model.rule(op);
    int sides = 0;
    for (int i = 0; i < rule.input_count; ++i) {
      if (rule.operands[i].gradient && i != rule.traits.addend) ++sides;
    }
    flops += MatmulFlops(rule) * (1 + std::min(sides, 2));
  }
  return flops;
}

double Utilisation(const SavedPlan& saved) {
  const Model& model = saved.prepared.model;
  std::map<DType, double> elements;
  for (const Tensor& tensor : model.graph.tensors) {
    if (tensor.role != Role::kParameter && tensor.role != Role::kInput) continue;
    if (IsFloat(tensor.type.dtype)) {
      elements[tensor.type.dtype] += static_cast<double>(Elements(tensor.type.shape));
    }
  }
  const auto commonest =
      std::ranges::max_element(elements, {}, [](const auto& e) { return e.second; });
  const Cluster& cluster = saved.prepared.cluster;
  const double possible =
      cluster.device.PeakFlops(elements.empty() ? DType::kF32 : commonest->first) *
      static_cast<double>(cluster.devices()) * saved.plan.cost().step_seconds();
  return possible > 0 ? ModelFlops(model) / possible : 0;
}

}  // namespace

absl::StatusOr<v1::ReportResponse> ReportPlan(const v1::ReportRequest& request) {
  constexpr int kMostPoints = 4 * kMaxSeriesPoints;
  if (std::max(request.frontier().points_size(), request.scaling().points_size()) > kMostPoints) {
    return BadInput("a front has more than ", kMostPoints, " points");
  }
  SW_ASSIGN_OR_RETURN(const auto saved, At("plan", SavedPlan::Open(request.plan())));
  for (const auto& [verb, name] : {std::pair("frontier", request.frontier().model_name()),
                                   std::pair("scaling", request.scaling().model_name())}) {
    if (name.empty() || name == saved->plan.model_name()) continue;
    return BadInput("--", verb, " is for the model ", Quote(name), ", and the plan for ",
                    Quote(saved->plan.model_name()), "; give what `", verb,
                    "` saved for the plan's job");
  }
  const int64_t devices = saved->prepared.cluster.devices();
  for (const v1::PlanPoint& point : request.frontier().points()) {
    if (point.devices() == devices) continue;
    return BadInput("the frontier has a point on ", point.devices(),
                    " devices, and the plan is for ", devices,
                    "; give what `frontier` saved for the plan's job");
  }
  const auto& counts = request.scaling().points();
  if (std::ranges::adjacent_find(counts, std::greater_equal(), &v1::PlanPoint::nodes) !=
      counts.end()) {
    return BadInput("the points of --scaling do not rise in nodes; give what `scaling` saved");
  }
  SW_ASSIGN_OR_RETURN(const Playback playback,
                      PlayBack(saved->job(), saved->priced.sharding, kMostPassesDrawn));
  v1::ReportResponse response;
  response.set_html(
      ToHtml({saved->plan, playback, Utilisation(*saved), request.frontier(), request.scaling()}));
  response.mutable_warnings()->Assign(saved->warnings.begin(), saved->warnings.end());
  return response;
}

}  // namespace shardwright
