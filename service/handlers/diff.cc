#include "base/status.h"
#include "formats/proto/saved_plan.h"
#include "formats/report/report.h"
#include "formats/text/summaries.h"
#include "formats/text/units.h"
#include "formats/text/warnings.h"
#include "service/handlers/edits.h"
#include "service/handlers/local_api.h"
#include "strategy/space/layout_spec.h"

namespace shardwright {
namespace {

absl::StatusOr<v1::Plan> EvaluateBeside(const SavedPlan& saved, const std::string& layout,
                                        const CallLimits& limits) {
  v1::EvaluateRequest request;
  *request.mutable_graph() = saved.request.graph();
  *request.mutable_cluster() = saved.request.cluster();
  *request.mutable_options() = saved.request.options();
  request.set_layout(layout);
  const Choices choices = Choices::Parse(layout, "").value_or(Choices{});
  if (choices.runtime) request.mutable_options()->clear_runtime();
  if (choices.overlap) request.mutable_options()->clear_no_overlap();
  SW_ASSIGN_OR_RETURN(v1::EvaluateResponse response, LocalApi(limits).Evaluate(request));
  return std::move(*response.mutable_plan());
}

}  // namespace

absl::StatusOr<v1::DiffResponse> LocalApi::Diff(const v1::DiffRequest& request) {
  const std::array sides = {&request.before(), &request.after()};
  const std::array names = {"before", "after"};
  std::array<std::unique_ptr<const SavedPlan>, 2> saved;
  for (int i = 0; i < 2; ++i) {
    if (sides[i]->has_plan()) {
      SW_ASSIGN_OR_RETURN(saved[i], At(names[i], SavedPlan::Open(sides[i]->plan())));
    } else if (!sides[i]->has_layout() || !sides[1 - i]->has_plan()) {
      return BadInput("give two plans, or a plan and a layout");
    }
  }
  Warnings warnings;
  std::array<v1::Plan, 2> plans;
  for (int i = 0; i < 2; ++i) {
    if (saved[i] == nullptr) {
      SW_ASSIGN_OR_RETURN(plans[i], EvaluateBeside(*saved[1 - i], sides[i]->layout(), limits_));
      continue;
    }
    plans[i] = saved[i]->plan;
    for (const std::string& warning : saved[i]->warnings) {
      warnings.push_back(absl::StrCat(names[i], ": ", warning));
    }
  }
  const bool other_graph =
      saved[0] && saved[1] && sides[0]->plan().graph_gzip() != sides[1]->plan().graph_gzip();
  if (other_graph) warnings.emplace_back(kOtherGraphWarning);
  v1::DiffResponse response;
  v1::Difference& difference = *response.mutable_difference() =
      shardwright::Compare(plans[0], plans[1]);
  AddWarnings(warnings, difference);
  if (!other_graph) {
    AddEdits(saved[saved[0] ? 0 : 1]->request, plans[0], plans[1], limits_, difference);
  }
  response.set_summary(DescribeUnits(plans[0], plans[1]) + Summarize(difference));
  return response;
}

}  // namespace shardwright
