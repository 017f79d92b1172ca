#include <algorithm>
#include <array>

#include "base/status.h"
#include "formats/proto/saved_plan.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/warnings.h"
#include "service/handlers/local_api.h"
#include "service/handlers/trainers.h"
#include "strategy/what_if.h"

namespace shardwright {
namespace {

using Explanation = v1::Explanation;

// Compute is what a step is for, so anything else that takes this share of it is the limit.
constexpr double kLimitingShare = 0.1;
constexpr double kWorthSaying = 0.001;  // Of the step.

// By WhatIf::Change.
constexpr std::array kEasedLimits = {Explanation::LIMIT_COMPUTE, Explanation::LIMIT_HOST,
                                     Explanation::LIMIT_LINK, Explanation::LIMIT_BUBBLES};

// Only if it helps. If the plan does not fit, only a search can.
void AddRemedy(Explanation::Limit limit, const std::string& change, double seconds, bool searched,
               Explanation& out) {
  const v1::Cost& cost = out.cost();
  if (!(Fits(cost) ? seconds < (1 - kWorthSaying) * cost.step_seconds() : searched)) return;
  Explanation::Remedy& remedy = *out.add_remedies();
  remedy.set_limit(limit);
  remedy.set_change(change);
  remedy.set_step_seconds(seconds);
  remedy.set_searched(searched);
}

// Returns what twice the memory would save.
absl::StatusOr<double> SearchForBetter(const v1::Plan& plan, v1::PlanRequest request,
                                       const CallLimits& limits, Explanation& out) {
  double best = Fits(plan.cost()) ? plan.cost().step_seconds() : kInfinity;
  // Infinite if nothing fits.
  const auto search = [&](Explanation::Limit limit,
                          const std::string& change) -> absl::StatusOr<double> {
    SW_ASSIGN_OR_RETURN(const v1::PlanResponse found, SearchAgain(request, limits, out));
    const double seconds =
        Fits(found.plan().cost()) ? found.plan().cost().step_seconds() : kInfinity;
    if (seconds < (1 - kWorthSaying) * best) AddRemedy(limit, change, seconds, true, out);
    return seconds;
  };
  if (!plan.has_search()) {
    SW_ASSIGN_OR_RETURN(const double found, search(Explanation::LIMIT_UNSPECIFIED, kSearchAdvice));
    best = std::min(best, found);
  }
  const int64_t bytes = SaturatingProduct(plan.cost().memory_limit_bytes(), 2);
  v1::JobOptions& options = *request.mutable_options();
  if (request.cluster().parts().empty()) {
    options.clear_reserve_bytes();
    options.set_memory_limit_bytes(bytes);
  } else {
    // A limit can only lower each kind's own, so the devices themselves grow.
    for (v1::Cluster& part : *request.mutable_cluster()->mutable_parts()) {
      part.mutable_device()->set_memory_gib(2 * part.device().memory_gib());
    }
    if (options.has_reserve_bytes()) {
      options.set_reserve_bytes(SaturatingProduct(options.reserve_bytes(), 2));
    }
    if (options.memory_limit_bytes() > 0) {
      options.set_memory_limit_bytes(SaturatingProduct(options.memory_limit_bytes(), 2));
    }
  }
  SW_ASSIGN_OR_RETURN(const double roomy,
                      search(Explanation::LIMIT_MEMORY, DescribeMoreMemory(bytes)));
  return roomy < best ? best - roomy : 0;
}

absl::Status ExplainWhole(const SavedPlan& saved, const v1::PlanRequest& request,
                          const CallLimits& limits, Explanation& out) {
  SW_ASSIGN_OR_RETURN(
      const std::vector<WhatIf> what_ifs,
      saved.allocation.groups.empty()
          ? EvaluateWhatIfs(saved.job(), saved.evaluated.sharding)
          : EvaluateGroupWhatIfs(saved.prepared.Parts(), saved.prepared.optimizer,
                                 saved.allocation.grouping, saved.allocation.Groups()));
  WhatIf best_link{.step_seconds = kInfinity};
  for (const WhatIf& each : what_ifs) {
    AddRemedy(kEasedLimits[each.change], Describe(each), each.step_seconds, false, out);
    if (each.change == WhatIf::kFasterLink && each.step_seconds < best_link.step_seconds) {
      best_link = each;
    }
  }
  SW_ASSIGN_OR_RETURN(const double memory_seconds,
                      SearchForBetter(saved.plan, request, limits, out));
  std::stable_sort(
      out.mutable_remedies()->pointer_begin(), out.mutable_remedies()->pointer_end(),
      [](const auto* a, const auto* b) { return a->step_seconds() < b->step_seconds(); });

  const v1::Cost& cost = out.cost();
  const std::vector<std::pair<double, Explanation::Limit>> losses = {
      {kLimitingShare * cost.step_seconds(), Explanation::LIMIT_COMPUTE},
      {Fits(cost) ? memory_seconds : kInfinity, Explanation::LIMIT_MEMORY},
      {cost.exposed_communication_seconds(), Explanation::LIMIT_LINK},
      {cost.bubble_seconds(), Explanation::LIMIT_BUBBLES},
      {cost.host_seconds(), Explanation::LIMIT_HOST}};
  // What more memory would save is lost as one of the others, so memory is named before them.
  out.set_limit(
      losses[1].first > losses[0].first
          ? Explanation::LIMIT_MEMORY
          : std::ranges::max(losses, {}, [](const auto& loss) { return loss.first; }).second);
  if (out.limit() == Explanation::LIMIT_LINK) out.set_link(best_link.link);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::ExplainResponse> LocalApi::Explain(const v1::ExplainRequest& request) {
  SW_ASSIGN_OR_RETURN(const auto saved, At("plan", SavedPlan::Open(request.plan())));
  v1::PlanRequest again = saved->request;
  again.mutable_search()->set_threads(request.search().threads());
  if (request.search().has_time_limit_seconds()) {
    again.mutable_search()->set_time_limit_seconds(request.search().time_limit_seconds());
  }
  if (request.op().empty()) {
    ReopenChosenSettings(again);
  } else if (ParseTrainer(again.search().framework())) {
    // A trainer has no layouts for single operators, so the alternatives have only its costs.
    again.mutable_search()->clear_framework();
  }
  v1::ExplainResponse response;
  Explanation& out = *response.mutable_explanation();
  out.set_model_name(saved->plan.model_name());
  *out.mutable_cost() = saved->plan.cost();
  AddWarnings(saved->warnings, out);
  SW_RETURN_IF_ERROR(request.op().empty() ? ExplainWhole(*saved, again, limits_, out)
                                          : AddAlternatives(saved->plan, again, request.op(),
                                                            request.alternatives(), limits_, out));
  response.set_summary(Summarize(out, saved->plan));
  return response;
}

}  // namespace shardwright
