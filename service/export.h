#pragma once

#include "absl/status/statusor.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

absl::StatusOr<v1::ExportResponse> ExportPlan(const v1::ExportRequest& request);

}  // namespace shardwright
