#include "service/cli/call.h"

#include "absl/strings/strip.h"
#include "base/interrupt.h"
#include "service/cli/time_limit.h"
#include "service/client/remote_api.h"
#include "service/flags/flag_values.h"
#include "service/handlers/local_api.h"

namespace shardwright {

absl::StatusOr<std::unique_ptr<Api>> OpenApi(const Arguments& arguments) {
  if (arguments.server) {
    SW_ASSIGN_OR_RETURN(Connection connection, Connection::From(arguments));
    return RemoteApiOver(std::move(connection));
  }
  CallLimits limits{.deadline = CommandDeadline(arguments),
                    .cancelled = Interrupted,
                    .on_answer = CatchInterrupts,
                    .writes_json = arguments.json || arguments.output};
  SW_ASSIGN_OR_RETURN(limits.threads, ThreadCount(arguments));
  return std::make_unique<LocalApi>(std::move(limits));
}

absl::Status NameFiles(const Arguments& arguments, const absl::Status& status) {
  for (const auto& [part, file] :
       {std::pair("graph: ", arguments.model),
        std::pair("cluster: ", arguments.cluster.empty() ? "the cluster" : arguments.cluster),
        std::pair("plan: ", arguments.plan.value_or("the layout")),
        std::pair("before: ", arguments.plan.value_or("")),
        std::pair("after: ", arguments.second.value_or("")),
        std::pair("problem: ", arguments.problem)}) {
    if (std::string_view rest = status.message(); absl::ConsumePrefix(&rest, part)) {
      return At(Printable(file), absl::Status(status.code(), rest));
    }
  }
  return status;
}

absl::StatusOr<ExitCode> Print(const std::string& shown, const Arguments::Text& path,
                               const std::string& saved) {
  const absl::Status printed = WriteStandardOutput(shown);
  if (path) SW_RETURN_IF_ERROR(At(Printable(*path), WriteFileAtomically(*path, saved)));
  SW_RETURN_IF_ERROR(printed);
  return kExitDone;
}

}  // namespace shardwright
