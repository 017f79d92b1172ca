#include "service/verbs.h"

#include <glog/logging.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include "absl/strings/strip.h"
#include "base/status.h"
#include "formats/file.h"
#include "formats/json.h"
#include "formats/text/listings.h"
#include "formats/text/plan_summary.h"
#include "service/local_api.h"
#include "service/remote_api.h"
#include "service/requests.h"

namespace shardwright {
namespace {

// One line on a terminal, written over as the search goes on. Nothing anywhere else.
void ShowProgress(std::string_view text) {
  if (isatty(STDERR_FILENO) != 0) std::cerr << "\r\x1b[K" << text << std::flush;
}

absl::StatusOr<std::unique_ptr<Api>> OpenApi(const Arguments& arguments) {
  if (arguments.server) {
    SW_RETURN_IF_ERROR(CheckAddress("--server", *arguments.server));
    return ConnectTo(*arguments.server);
  }
  PlannerOptions limits;
  SW_ASSIGN_OR_RETURN(limits.threads, ThreadCount(arguments));
  limits.on_progress = [](const Progress& progress) {
    ShowProgress(absl::StrCat(
        "searched ", progress.meshes_done, " of ", progress.mesh_count, " meshes; ",
        progress.best_seconds < kInfinity ? "best step " + FormatSeconds(progress.best_seconds)
                                          : "nothing fits yet"));
  };
  return std::make_unique<LocalApi>(std::move(limits));
}

// The service calls the parts of a request "graph", "cluster" and "plan"; the user knows their
// files.
absl::Status NameFiles(const Arguments& arguments, const absl::Status& status) {
  for (const auto& [part, file] :
       {std::pair("graph: ", arguments.model), std::pair("cluster: ", arguments.cluster),
        std::pair("plan: ", arguments.plan.value_or("the layout"))}) {
    if (std::string_view rest = status.message(); absl::ConsumePrefix(&rest, part)) {
      return At(Printable(file), absl::Status(status.code(), rest));
    }
  }
  return status;
}

template <typename Request, typename Response>
absl::StatusOr<Response> Call(const Arguments& arguments,
                              absl::StatusOr<Response> (Api::*method)(const Request&),
                              const absl::StatusOr<Request>& request) {
  SW_RETURN_IF_ERROR(request.status());
  SW_ASSIGN_OR_RETURN(const std::unique_ptr<Api> api, OpenApi(arguments));
  ShowProgress(arguments.server ? "waiting for " + Printable(*arguments.server) : "working");
  absl::StatusOr<Response> response = (api.get()->*method)(*request);
  ShowProgress("");
  if (!response.ok()) return NameFiles(arguments, response.status());
  return response;
}

absl::Status CheckOutputIsNoInput(const Arguments& arguments) {
  if (!arguments.output) return absl::OkStatus();
  for (const std::string& input :
       {arguments.model, arguments.model + "/config.json", arguments.cluster}) {
    if (std::error_code error; std::filesystem::equivalent(*arguments.output, input, error)) {
      return BadInput("-o ", Quote(*arguments.output),
                      " would overwrite an input; name another file");
    }
  }
  return absl::OkStatus();
}

// Standard output comes first, so that a file that cannot be written loses nothing.
template <typename Message>
absl::StatusOr<ExitCode> Emit(const Arguments& arguments, const Message& result,
                              const std::string& summary, bool save = true) {
  if constexpr (requires { result.warnings(); }) {
    for (const std::string& warning : result.warnings()) {
      std::cerr << "warning: " << Printable(warning) << "\n";
    }
  }
  std::string json;
  if (arguments.json || arguments.output) {
    SW_ASSIGN_OR_RETURN(json, ToJson(result));
  }
  std::cout << (arguments.json ? json : summary) << std::flush;
  if (save && arguments.output) {
    SW_RETURN_IF_ERROR(
        At(Printable(*arguments.output), WriteFileAtomically(*arguments.output, json)));
  }
  if (!std::cout) return absl::InternalError("cannot write to standard output");
  return kExitDone;
}

absl::StatusOr<ExitCode> Plan(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const v1::PlanResponse response,
                      Call(arguments, &Api::Plan, MakePlanRequest(arguments)));
  const v1::Plan& plan = response.plan();
  if (plan.status() == v1::Plan::STATUS_OPTIMAL || plan.status() == v1::Plan::STATUS_FEASIBLE) {
    return Emit(arguments, plan, SummarizePlan(plan));
  }
  SW_RETURN_IF_ERROR(Emit(arguments, plan, "", /*save=*/false).status());
  std::cerr << "error: " << ExplainNoFit(plan);
  return kExitNoFit;
}

absl::StatusOr<ExitCode> Evaluate(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const v1::EvaluateResponse response,
                      Call(arguments, &Api::Evaluate, MakeEvaluateRequest(arguments)));
  return Emit(arguments, response.plan(), SummarizePlan(response.plan()));
}

template <typename Response>
absl::StatusOr<ExitCode> List(const Arguments& arguments,
                              const absl::StatusOr<Response>& response) {
  SW_RETURN_IF_ERROR(response.status());
  return Emit(arguments, *response, Summarize(*response));
}

absl::StatusOr<ExitCode> Serve(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const ServerOptions options, MakeServerOptions(arguments));
  // Blocked before gRPC starts its threads, so that only sigwait() sees them.
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGINT);
  sigaddset(&stop, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  SW_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(options));
  const std::string& address = server->address();
  LOG_IF(WARNING, !address.starts_with("127.") && !address.starts_with("localhost:") &&
                      !address.starts_with("[::1]"))
      << "the server has neither TLS nor authentication, and anyone who can reach it can use it";
  std::cout << "listening on " << Printable(address) << "\n" << std::flush;
  int signal = 0;
  sigwait(&stop, &signal);
  LOG(INFO) << "stopping on signal " << signal;
  return kExitDone;
}

absl::StatusOr<ExitCode> Dispatch(const Arguments& arguments) {
  SW_RETURN_IF_ERROR(CheckOutputIsNoInput(arguments));
  if (arguments.verb == "plan") return Plan(arguments);
  if (arguments.verb == "evaluate") return Evaluate(arguments);
  if (arguments.verb == "inspect") {
    return List(arguments, Call(arguments, &Api::Inspect, MakeInspectRequest(arguments)));
  }
  if (arguments.verb == "ops") {
    return List(arguments, Call(arguments, &Api::ListOps, {v1::ListOpsRequest()}));
  }
  if (arguments.verb == "strategies") {
    return List(arguments, Call(arguments, &Api::ListStrategies, MakeStrategiesRequest(arguments)));
  }
  return Serve(arguments);
}

}  // namespace

ExitCode RunVerb(const Arguments& arguments) {
  const absl::StatusOr<ExitCode> code = Dispatch(arguments);
  if (code.ok()) return *code;
  const bool bad_input = absl::IsInvalidArgument(code.status());
  const bool server = absl::IsUnavailable(code.status());
  std::cerr << (bad_input || server ? "error: " : "internal error: ")
            << Printable(code.status().message()) << "\n";
  if (bad_input) return kExitBadInput;
  return server ? kExitServer : kExitInternal;
}

}  // namespace shardwright
