#include "formats/report/report.h"

#include "base/status.h"
#include "base/text.h"
#include "formats/proto/saved_plan.h"
#include "formats/text/warnings.h"
#include "service/handlers/local_api.h"

namespace shardwright {

absl::StatusOr<v1::ReportResponse> LocalApi::Report(const v1::ReportRequest& request) {
  constexpr int64_t kMostPassesDrawn = 1 << 12;
  constexpr int kMostPoints = 4 * kMaxSeriesPoints;
  if (std::max(request.frontier().points_size(), request.scaling().points_size()) > kMostPoints) {
    return BadInput("a front has more than ", kMostPoints, " points");
  }
  if (request.comparison().clusters_size() > kMaxSeriesPoints) {
    return BadInput("a comparison has more than ", kMaxSeriesPoints, " clusters");
  }
  SW_ASSIGN_OR_RETURN(const auto saved, At("plan", SavedPlan::Open(request.plan())));
  for (const auto& [verb, name] : {std::pair("frontier", request.frontier().model_name()),
                                   std::pair("scaling", request.scaling().model_name()),
                                   std::pair("compare", request.comparison().model_name())}) {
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
  SW_ASSIGN_OR_RETURN(const StepEvents step_events, saved->Events(kMostPassesDrawn));
  v1::ReportResponse response;
  response.set_html(ToHtml(
      {saved->plan, step_events, request.frontier(), request.scaling(), request.comparison()}));
  AddWarnings(saved->warnings, response);
  return response;
}

}  // namespace shardwright
