#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "service/handlers/local_api.h"
#include "service/handlers/trainers.h"

namespace shardwright {
namespace {

using Update = absl::FunctionRef<void(Frame, const std::string&)>;

// Frees the bytes.
template <typename Request>
absl::StatusOr<Request> Parse(std::string& bytes) {
  Request request;
  if (!request.ParseFromString(std::exchange(bytes, {}))) {
    return BadInput("the request is no ", Request::descriptor()->name(),
                    ": it is damaged, holds text that is not UTF-8, or nests deeper than ",
                    kMaxNesting);
  }
  // To pass over an option of a newer client would be to answer another question than it asked.
  const size_t size = request.ByteSizeLong();
  request.DiscardUnknownFields();
  if (request.ByteSizeLong() == size) return request;
  return BadInput("the ", Request::descriptor()->name(),
                  " has fields that this server does not know; upgrade it to the client's release");
}

template <typename Request, typename Response>
absl::StatusOr<std::string> Call(absl::StatusOr<Response> (LocalApi::*method)(const Request&),
                                 std::string& bytes, const CallLimits& limits) {
  SW_ASSIGN_OR_RETURN(const Request request, Parse<Request>(bytes));
  SW_ASSIGN_OR_RETURN(const Response response, (LocalApi(limits).*method)(request));
  return response.SerializeAsString();
}

absl::StatusOr<std::string> Plan(std::string& bytes, const CallLimits& limits, Update update) {
  SW_ASSIGN_OR_RETURN(const v1::PlanRequest request, Parse<v1::PlanRequest>(bytes));
  SW_ASSIGN_OR_RETURN(
      const v1::PlanResponse response,
      SearchPlanAndTrainers(
          request, limits,
          [&](const v1::PlanProgress& now) { update(Frame::kProgress, now.SerializeAsString()); },
          [&](const v1::Plan& best) { update(Frame::kBestPlan, best.SerializeAsString()); }));
  return response.SerializeAsString();
}

absl::StatusOr<std::string> Solve(std::string& bytes, const CallLimits& limits, Update update) {
  SW_ASSIGN_OR_RETURN(const v1::SolveRequest request, Parse<v1::SolveRequest>(bytes));
  const auto respond = [](const v1::Solution& solution, bool last) {
    v1::SolveResponse response;
    *response.mutable_solution() = solution;
    response.set_last(last);
    return response.SerializeAsString();
  };
  SW_ASSIGN_OR_RETURN(const v1::Solution solution,
                      LocalApi(limits).Solve(StreamOf(request.problem()), request.options(),
                                             [&](const v1::Solution& best) {
                                               update(Frame::kProgress, respond(best, false));
                                             }));
  return respond(solution, true);
}

}  // namespace

absl::StatusOr<std::string> Answer(std::string_view method, std::string request,
                                   const CallLimits& limits, Update update) {
  if (method == "Plan") return Plan(request, limits, update);
  if (method == "Solve") return Solve(request, limits, update);
  if (method == "Evaluate") return Call(&LocalApi::Evaluate, request, limits);
  if (method == "Frontier") return Call(&LocalApi::Frontier, request, limits);
  if (method == "Scaling") return Call(&LocalApi::Scaling, request, limits);
  if (method == "Compare") return Call(&LocalApi::Compare, request, limits);
  if (method == "Calibrate") return Call(&LocalApi::Calibrate, request, limits);
  if (method == "Export") return Call(&LocalApi::Export, request, limits);
  if (method == "Report") return Call(&LocalApi::Report, request, limits);
  if (method == "Explain") return Call(&LocalApi::Explain, request, limits);
  if (method == "Diff") return Call(&LocalApi::Diff, request, limits);
  if (method == "Inspect") return Call(&LocalApi::Inspect, request, limits);
  if (method == "ListOps") return Call(&LocalApi::ListOps, request, limits);
  if (method == "ListDevices") return Call(&LocalApi::ListDevices, request, limits);
  if (method == "ListStrategies") return Call(&LocalApi::ListStrategies, request, limits);
  if (method == "DescribeOperator") return Call(&LocalApi::DescribeOperator, request, limits);
  return absl::UnimplementedError("there is no call " + Quote(method));
}

}  // namespace shardwright
