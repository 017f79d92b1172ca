// The calls of PlannerService, whether they are answered in this process or by a server.
#pragma once

#include "absl/status/statusor.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

class Api {
 public:
  virtual ~Api() = default;

  virtual absl::StatusOr<v1::PlanResponse> Plan(const v1::PlanRequest& request) = 0;
  virtual absl::StatusOr<v1::EvaluateResponse> Evaluate(const v1::EvaluateRequest& request) = 0;
  virtual absl::StatusOr<v1::InspectResponse> Inspect(const v1::InspectRequest& request) = 0;
  virtual absl::StatusOr<v1::ListOpsResponse> ListOps(const v1::ListOpsRequest& request) = 0;
  virtual absl::StatusOr<v1::ListStrategiesResponse> ListStrategies(
      const v1::ListStrategiesRequest& request) = 0;
};

inline constexpr double kDefaultTimeLimitSeconds = 60;

}  // namespace shardwright
