// The calls that only describe: a model, the known operators, one operator's strategies.
#pragma once

#include "absl/status/statusor.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

absl::StatusOr<v1::InspectResponse> InspectModel(const v1::InspectRequest& request);
v1::ListOpsResponse DescribeOps();
absl::StatusOr<v1::ListStrategiesResponse> DescribeStrategies(
    const v1::ListStrategiesRequest& request);

}  // namespace shardwright
