#include "service/client/remote_api.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <optional>

#include "base/interrupt.h"
#include "base/status.h"
#include "formats/io/digest.h"
#include "formats/text/warnings.h"
#include "shardwright/v1/planner_service.grpc.pb.h"

namespace shardwright {
namespace {

using Stub = v1::PlannerService::Stub;

constexpr int kMostSearches = kMaxSeriesPoints + 1;

template <typename Options>
double TimeLimit(const Options& options) {
  return options.has_time_limit_seconds() ? options.time_limit_seconds() : kDefaultTimeLimitSeconds;
}

class RemoteApi : public Api {
 public:
  explicit RemoteApi(Connection connection) : connection_(std::move(connection)) {}

  absl::StatusOr<v1::PlanResponse> Plan(const v1::PlanRequest& request,
                                        const ProgressObserver& observer) override {
    v1::StreamPlanRequest wrapped;
    *wrapped.mutable_request() = request;
    v1::PlanResponse result;
    const absl::Status status = connection_.Call(
        TimeLimit(request.search()), [&](const auto& channel, grpc::ClientContext& context) {
          Stub stub(channel);
          const auto reader = stub.StreamPlan(&context, wrapped);
          for (v1::StreamPlanResponse update; reader->Read(&update);) {
            if (update.has_best_plan()) result.mutable_plan()->Swap(update.mutable_best_plan());
            if (update.has_progress()) observer(update.progress());
            if (update.has_result()) result = std::move(*update.mutable_result());
          }
          return reader->Finish();
        });
    if (!status.ok() && !(Interrupted() && result.has_plan())) return status;
    if (!result.has_plan()) {
      return absl::UnavailableError("the server ended the call without a plan");
    }
    return result;
  }
  absl::StatusOr<v1::CalibrateResponse> Calibrate(const v1::CalibrateRequest& request) override {
    return Call(&Stub::Calibrate, request);
  }
  absl::StatusOr<v1::ExportResponse> Export(const v1::ExportRequest& request) override {
    return Call(&Stub::Export, request);
  }
  absl::StatusOr<v1::EvaluateResponse> Evaluate(const v1::EvaluateRequest& request) override {
    return Call(&Stub::Evaluate, request);
  }
  absl::StatusOr<v1::FrontierResponse> Frontier(const v1::FrontierRequest& request) override {
    return Call(&Stub::Frontier, request, kMostSearches * TimeLimit(request.request().search()));
  }
  absl::StatusOr<v1::ScalingResponse> Scaling(const v1::ScalingRequest& request) override {
    return Call(&Stub::Scaling, request, kMostSearches * TimeLimit(request.request().search()));
  }
  absl::StatusOr<v1::CompareResponse> Compare(const v1::CompareRequest& request) override {
    const int searches = std::max(request.offers_size(), 1);
    return Call(&Stub::Compare, request, searches * TimeLimit(request.request().search()));
  }
  absl::StatusOr<v1::ReportResponse> Report(const v1::ReportRequest& request) override {
    return Call(&Stub::Report, request);
  }
  absl::StatusOr<v1::ExplainResponse> Explain(const v1::ExplainRequest& request) override {
    return Call(&Stub::Explain, request, kMostSearches * TimeLimit(request.search()));
  }
  absl::StatusOr<v1::DiffResponse> Diff(const v1::DiffRequest& request) override {
    return Call(&Stub::Diff, request);
  }
  absl::StatusOr<v1::InspectResponse> Inspect(const v1::InspectRequest& request) override {
    return Call(&Stub::Inspect, request);
  }
  absl::StatusOr<v1::ListOpsResponse> ListOps(const v1::ListOpsRequest& request) override {
    return Call(&Stub::ListOps, request);
  }
  absl::StatusOr<v1::ListDevicesResponse> ListDevices(
      const v1::ListDevicesRequest& request) override {
    return Call(&Stub::ListDevices, request);
  }
  absl::StatusOr<v1::ListStrategiesResponse> ListStrategies(
      const v1::ListStrategiesRequest& request) override {
    return Call(&Stub::ListStrategies, request);
  }
  absl::StatusOr<v1::DescribeOperatorResponse> DescribeOperator(
      const v1::DescribeOperatorRequest& request) override {
    return Call(&Stub::DescribeOperator, request);
  }

  absl::StatusOr<v1::Solution> Solve(ByteStream problem, const v1::SolveOptions& options,
                                     const SolutionObserver& observer) override {
    const auto start = std::chrono::steady_clock::now();
    v1::SolveRequest request;
    SW_ASSIGN_OR_RETURN(*request.mutable_problem(), At("problem", Gzip(std::move(problem))));
    const std::chrono::duration<double> reading = std::chrono::steady_clock::now() - start;
    *request.mutable_options() = options;
    request.mutable_options()->set_time_limit_seconds(
        std::max(TimeLimit(options) - reading.count(), 0.0));
    std::optional<v1::SolveResponse> latest;
    std::string ending;
    SW_RETURN_IF_ERROR(connection_.Call(
        TimeLimit(options), [&](const auto& channel, grpc::ClientContext& context) {
          Stub stub(channel);
          const auto reader = stub.Solve(&context, request);
          for (v1::SolveResponse response; reader->Read(&response); latest = std::move(response)) {
            if (!response.last()) observer(response.solution());
          }
          const grpc::Status status = reader->Finish();
          ending = connection_.Details(status);
          return latest && status.error_code() != grpc::INTERNAL ? grpc::Status::OK : status;
        }));
    if (!latest) return absl::UnavailableError("the server ended the call without an answer");
    if (!latest->last()) {
      latest->mutable_solution()->add_warnings(Interrupted() ? DescribeEarlyAnswer()
                                                             : DescribeEarlyAnswer(ending));
    }
    return latest->solution();
  }

 private:
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, double search_seconds = 0) {
    Response response;
    SW_RETURN_IF_ERROR(
        connection_.Call(search_seconds, [&](const auto& channel, grpc::ClientContext& context) {
          return (Stub(channel).*method)(&context, request, &response);
        }));
    return response;
  }

  Connection connection_;
};

}  // namespace

std::unique_ptr<Api> RemoteApiOver(Connection connection) {
  return std::make_unique<RemoteApi>(std::move(connection));
}

absl::StatusOr<std::string> ProgramOfServer(const Connection& connection) {
  std::string program;
  SW_RETURN_IF_ERROR(connection.Call(0, [&](const auto& channel, grpc::ClientContext& context) {
    v1::ListOpsResponse unused;
    const grpc::Status status = Stub(channel).ListOps(&context, {}, &unused);
    const auto& headers = context.GetServerInitialMetadata();
    if (const auto found = headers.find(kProgramHeader); found != headers.end()) {
      program.assign(found->second.data(), found->second.size());
    }
    return status;
  }));
  return program;
}

}  // namespace shardwright
