// The searches that handlers run, each from its request to its plan.
#pragma once

#include <memory>

#include "formats/proto/job.h"
#include "service/api/api.h"
#include "service/api/call_limits.h"
#include "strategy/planner.h"

namespace shardwright {

// Told of better plans that fit, on the calling thread, as often as costs the search little.
using PlanObserver = std::function<void(const v1::Plan&)>;

absl::StatusOr<v1::PlanResponse> SearchPlan(const v1::PlanRequest& request,
                                            const CallLimits& limits,
                                            const Api::ProgressObserver& observer,
                                            const PlanObserver& on_best = nullptr);

// As in PlannerOptions.
struct SeriesPoint {
  double budget;
  std::vector<LayoutSpec> start;
  double known_seconds = kInfinity;
  bool quick = false;
};

// The search alone, with the time limit of `options` from now on. The result points into `job`.
absl::StatusOr<PlannerResult> SearchPrepared(std::shared_ptr<const PreparedJob> job,
                                             const v1::SearchOptions& options,
                                             const CallLimits& limits, SeriesPoint point);

// One search on behalf of an explanation, which is warned if the search was cut short.
absl::StatusOr<v1::PlanResponse> SearchAgain(const v1::PlanRequest& request,
                                             const CallLimits& limits, v1::Explanation& out);

// The runner-up layouts of `subject`. `request` is the search that gave `plan`. `count` is 3 if 0.
absl::Status AddAlternatives(const v1::Plan& plan, const v1::PlanRequest& request,
                             const std::string& subject, int count, const CallLimits& limits,
                             v1::Explanation& out);

}  // namespace shardwright
