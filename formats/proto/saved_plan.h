// A saved plan, checked, and evaluated again from what it holds.
#pragma once

#include <memory>

#include "formats/proto/allocation.h"
#include "formats/proto/job.h"
#include "shardwright/v1/planner_service.pb.h"
#include "strategy/space/workload.h"

namespace shardwright {

// That it is a plan, of a version that this release reads.
absl::Status CheckIsPlan(const v1::Plan& plan);

// A plan of release 0.1.0 gains its parallelism, and the rates of the step time that it states. Any
// other stays as it is, and so does one that cannot be opened.
v1::Plan WithUnits(v1::Plan plan);

struct SavedPlan {
  // `graph`, if given, replaces the plan's own. What is the plan's fault does not yet say so.
  static absl::StatusOr<std::unique_ptr<const SavedPlan>> Open(const v1::Plan& saved,
                                                               const v1::Graph* graph = nullptr);

  // Of one micro-batch, on the devices of the plan's mesh.
  Job job() const { return allocation.Narrow(prepared.job()).With(*evaluated.model); }
  absl::StatusOr<StepEvents> Events(int64_t most) const;  // As ListStepEvents.

  v1::PlanRequest request;  // That searches for it again.
  PreparedJob prepared;
  DeviceAllocation allocation;
  EvaluatedSharding evaluated;
  // Without its graph. If this release estimates it otherwise than the file says, it has the new
  // cost, no baselines and no search; and `warnings` says so.
  v1::Plan plan;
  Warnings warnings;
};

}  // namespace shardwright
