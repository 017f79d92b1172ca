#pragma once

#include "absl/functional/function_ref.h"
#include "service/api/api.h"
#include "service/api/call_limits.h"
#include "service/api/frame.h"

namespace shardwright {

// Answers calls in this process. The command line and the server both come here. Each call is
// defined in the file of its name; Frontier and Scaling in series.cc, and the listings in
// inspect.cc.
class LocalApi : public Api {
 public:
  explicit LocalApi(CallLimits limits) : limits_(std::move(limits)) {}

  absl::StatusOr<v1::PlanResponse> Plan(const v1::PlanRequest& request,
                                        const ProgressObserver& observer) override;
  absl::StatusOr<v1::CalibrateResponse> Calibrate(const v1::CalibrateRequest& request) override;
  absl::StatusOr<v1::ExportResponse> Export(const v1::ExportRequest& request) override;
  absl::StatusOr<v1::EvaluateResponse> Evaluate(const v1::EvaluateRequest& request) override;
  absl::StatusOr<v1::FrontierResponse> Frontier(const v1::FrontierRequest& request) override;
  absl::StatusOr<v1::ScalingResponse> Scaling(const v1::ScalingRequest& request) override;
  absl::StatusOr<v1::CompareResponse> Compare(const v1::CompareRequest& request) override;
  absl::StatusOr<v1::ReportResponse> Report(const v1::ReportRequest& request) override;
  absl::StatusOr<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) override;
  absl::StatusOr<v1::DiffResponse> Diff(const v1::DiffRequest& request) override;
  absl::StatusOr<v1::InspectResponse> Inspect(const v1::InspectRequest& request) override;
  absl::StatusOr<v1::ListOpsResponse> ListOps(const v1::ListOpsRequest& request) override;
  absl::StatusOr<v1::ListDevicesResponse> ListDevices(
      const v1::ListDevicesRequest& request) override;
  absl::StatusOr<v1::ListStrategiesResponse> ListStrategies(
      const v1::ListStrategiesRequest& request) override;
  absl::StatusOr<v1::DescribeOperatorResponse> DescribeOperator(
      const v1::DescribeOperatorRequest& request) override;
  absl::StatusOr<v1::Solution> Solve(ByteStream problem, const v1::SolveOptions& options,
                                     const SolutionObserver& observer) override;

 private:
  CallLimits limits_;
};

// A call by name, from a request's bytes to a response's. `method` is that of PlannerService, but
// not StreamPlan: Plan gives the same updates.
absl::StatusOr<std::string> Answer(std::string_view method, std::string request,
                                   const CallLimits& limits,
                                   absl::FunctionRef<void(Frame, const std::string&)> update);

}  // namespace shardwright
