// A saved plan, checked, and evaluated again from what it holds.
#pragma once

#include <memory>

#include "formats/proto/job.h"
#include "shardwright/v1/planner_service.pb.h"
#include "strategy/space/workload.h"

namespace shardwright {

// That it is a plan, of a version that this release reads.
absl::Status CheckIsPlan(const v1::Plan& plan);

// The plan's decisions, for another job or its own.
absl::StatusOr<EvaluatedSharding> EvaluateSaved(const Job& job, const v1::Plan& plan);

struct SavedPlan {
  // `graph`, if given, replaces the plan's own. What is the plan's fault does not yet say so.
  static absl::StatusOr<std::unique_ptr<const SavedPlan>> Open(const v1::Plan& saved,
                                                               const v1::Graph* graph = nullptr);

  Job job() const { return prepared.job().With(*evaluated.model); }  // Of one micro-batch.

  v1::PlanRequest request;  // That searches for it again.
  PreparedJob prepared;
  EvaluatedSharding evaluated;
  // Without its graph. If this release estimates it otherwise than the file says, it has the new
  // cost, no baselines and no search; and `warnings` says so.
  v1::Plan plan;
  Warnings warnings;
};

}  // namespace shardwright
