// The calls of PlannerService, whether they are answered in this process or by a server.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "formats/io/byte_stream.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

class Api {
 public:
  // Told of each better answer, on the calling thread.
  using SolutionObserver = std::function<void(const v1::Solution&)>;
  // Told how a search goes, once it has a plan to return; on the calling thread.
  using ProgressObserver = std::function<void(const v1::PlanProgress&)>;

  virtual ~Api() = default;

  virtual absl::StatusOr<v1::PlanResponse> Plan(const v1::PlanRequest& request,
                                                const ProgressObserver& observer) = 0;
  virtual absl::StatusOr<v1::EvaluateResponse> Evaluate(const v1::EvaluateRequest& request) = 0;
  virtual absl::StatusOr<v1::FrontierResponse> Frontier(const v1::FrontierRequest& request) = 0;
  virtual absl::StatusOr<v1::ScalingResponse> Scaling(const v1::ScalingRequest& request) = 0;
  virtual absl::StatusOr<v1::CompareResponse> Compare(const v1::CompareRequest& request) = 0;
  virtual absl::StatusOr<v1::CalibrateResponse> Calibrate(const v1::CalibrateRequest& request) = 0;
  virtual absl::StatusOr<v1::ExportResponse> Export(const v1::ExportRequest& request) = 0;
  virtual absl::StatusOr<v1::ReportResponse> Report(const v1::ReportRequest& request) = 0;
  virtual absl::StatusOr<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) = 0;
  virtual absl::StatusOr<v1::DiffResponse> Diff(const v1::DiffRequest& request) = 0;
  virtual absl::StatusOr<v1::InspectResponse> Inspect(const v1::InspectRequest& request) = 0;
  virtual absl::StatusOr<v1::ListOpsResponse> ListOps(const v1::ListOpsRequest& request) = 0;
  virtual absl::StatusOr<v1::ListDevicesResponse> ListDevices(
      const v1::ListDevicesRequest& request) = 0;
  virtual absl::StatusOr<v1::ListStrategiesResponse> ListStrategies(
      const v1::ListStrategiesRequest& request) = 0;
  virtual absl::StatusOr<v1::DescribeOperatorResponse> DescribeOperator(
      const v1::DescribeOperatorRequest& request) = 0;
  // The problem is a stream, since it can be far larger than what is kept of it.
  virtual absl::StatusOr<v1::Solution> Solve(ByteStream problem, const v1::SolveOptions& options,
                                             const SolutionObserver& observer) = 0;
};

inline constexpr double kDefaultTimeLimitSeconds = 60;
inline constexpr int kDefaultFrontierPoints = 8;
inline constexpr int kMaxSeriesPoints = 64;

}  // namespace shardwright
