// What the verbs share: making a call, here or on a server, and printing its result.
#pragma once

#include <iostream>
#include <memory>
#include <string>

#include "base/status.h"
#include "base/text.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "service/api/api.h"
#include "service/cli/progress.h"
#include "service/flags/arguments.h"

namespace shardwright {

absl::StatusOr<std::unique_ptr<Api>> OpenApi(const Arguments& arguments);

// The service calls the parts of a request "graph", "cluster", "plan" and "problem"; the user
// knows their files.
absl::Status NameFiles(const Arguments& arguments, const absl::Status& status);

// Each is written even if the other cannot be, so that the work is not lost.
absl::StatusOr<ExitCode> Print(const std::string& shown, const Arguments::Text& path,
                               const std::string& saved);

template <typename Request, typename Response, typename... Rest>
absl::StatusOr<Response> Call(const Arguments& arguments,
                              absl::StatusOr<Response> (Api::*method)(const Request&,
                                                                      const Rest&...),
                              const absl::StatusOr<Request>& request, const Rest&... rest) {
  SW_RETURN_IF_ERROR(request.status());
  SW_ASSIGN_OR_RETURN(const std::unique_ptr<Api> api, OpenApi(arguments));
  ShowProgress(arguments.server ? "waiting for " + Printable(*arguments.server) : "working");
  absl::StatusOr<Response> response = (api.get()->*method)(*request, rest...);
  ShowProgress("");
  if (!response.ok()) return NameFiles(arguments, response.status());
  return response;
}

template <typename Request>
absl::StatusOr<ExitCode> SaveRequest(const std::string& path,
                                     const absl::StatusOr<Request>& request) {
  SW_RETURN_IF_ERROR(request.status());
  SW_RETURN_IF_ERROR(At(Printable(path), WriteFileAtomically(path, request->SerializeAsString())));
  return kExitDone;
}

template <typename Message>
void Warn(const Message& result) {
  if constexpr (requires { result.warnings(); }) {
    for (const std::string& warning : result.warnings()) {
      std::cerr << "warning: " << Printable(warning) << "\n";
    }
  }
}

template <typename Message>
absl::StatusOr<ExitCode> Emit(const Arguments& arguments, const Message& result,
                              const std::string& summary, bool save = true) {
  Warn(result);
  std::string json;
  if (arguments.json || arguments.output) {
    SW_ASSIGN_OR_RETURN(json, ToJson(result));
  }
  return Print(arguments.json ? json : summary, save ? arguments.output : std::nullopt, json);
}

}  // namespace shardwright
