// From a command line to a request: reads the files that it names, and checks each flag's value.
#pragma once

#include "absl/status/statusor.h"
#include "service/flags/arguments.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

absl::StatusOr<v1::PlanRequest> MakePlanRequest(const Arguments& arguments);
absl::StatusOr<v1::FrontierRequest> MakeFrontierRequest(const Arguments& arguments);
absl::StatusOr<v1::ScalingRequest> MakeScalingRequest(const Arguments& arguments);
absl::StatusOr<v1::CompareRequest> MakeCompareRequest(const Arguments& arguments);
absl::StatusOr<v1::EvaluateRequest> MakeEvaluateRequest(const Arguments& arguments);
absl::StatusOr<v1::CalibrateRequest> MakeCalibrateRequest(const Arguments& arguments);
absl::StatusOr<v1::ExportRequest> MakeExportRequest(const Arguments& arguments);
absl::StatusOr<v1::ReportRequest> MakeReportRequest(const Arguments& arguments);
absl::StatusOr<v1::ExplainRequest> MakeExplainRequest(const Arguments& arguments);
absl::StatusOr<v1::DiffRequest> MakeDiffRequest(const Arguments& arguments);
absl::StatusOr<v1::InspectRequest> MakeInspectRequest(const Arguments& arguments);
absl::StatusOr<v1::ListStrategiesRequest> MakeStrategiesRequest(const Arguments& arguments);

// From the flags of `operator` to its request.
absl::StatusOr<v1::DescribeOperatorRequest> MakeOperatorRequest(const Arguments& arguments);

}  // namespace shardwright
