#include "service/remote_api.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "shardwright/v1/planner_service.grpc.pb.h"

namespace shardwright {
namespace {

using Stub = v1::PlannerService::Stub;

// Beyond any search: for sending, preparing and writing out the largest graph.
constexpr double kPatienceSeconds = 300;
constexpr double kLongestSeconds = 1e7;

class RemoteApi : public Api {
 public:
  explicit RemoteApi(const std::string& address) : address_(address) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);  // The server's operator sets the limit.
    stub_ = v1::PlannerService::NewStub(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  }

  absl::StatusOr<v1::PlanResponse> Plan(const v1::PlanRequest& request) override {
    const v1::SearchOptions& search = request.search();
    return Call(
        &Stub::Plan, request,
        search.has_time_limit_seconds() ? search.time_limit_seconds() : kDefaultTimeLimitSeconds);
  }
  absl::StatusOr<v1::EvaluateResponse> Evaluate(const v1::EvaluateRequest& request) override {
    return Call(&Stub::Evaluate, request);
  }
  absl::StatusOr<v1::InspectResponse> Inspect(const v1::InspectRequest& request) override {
    return Call(&Stub::Inspect, request);
  }
  absl::StatusOr<v1::ListOpsResponse> ListOps(const v1::ListOpsRequest& request) override {
    return Call(&Stub::ListOps, request);
  }
  absl::StatusOr<v1::ListStrategiesResponse> ListStrategies(
      const v1::ListStrategiesRequest& request) override {
    return Call(&Stub::ListStrategies, request);
  }

 private:
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, double search_seconds = 0) {
    grpc::ClientContext context;
    const double seconds = kPatienceSeconds + std::clamp(search_seconds, 0.0, kLongestSeconds);
    context.set_deadline(std::chrono::system_clock::now() +
                         std::chrono::seconds(static_cast<int64_t>(seconds)));
    Response response;
    const grpc::Status status = (stub_.get()->*method)(&context, request, &response);
    if (status.ok()) return response;
    const std::string message = Printable(status.error_message());
    if (status.error_code() == grpc::INVALID_ARGUMENT) return BadInput(message);
    if (status.error_code() == grpc::INTERNAL) return absl::InternalError(message);
    return absl::UnavailableError(absl::StrCat("the server at ", Printable(address_),
                                               status.error_code() == grpc::UNAVAILABLE
                                                   ? " could not be reached: "
                                                   : " refused the call: ",
                                               message));
  }

  std::string address_;
  std::unique_ptr<Stub> stub_;
};

}  // namespace

std::unique_ptr<Api> ConnectTo(const std::string& address) {
  return std::make_unique<RemoteApi>(address);
}

}  // namespace shardwright
