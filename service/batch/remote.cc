#include "service/batch/remote.h"

#include "base/interrupt.h"
#include "base/status.h"
#include "service/client/remote_api.h"

namespace shardwright::batch {
namespace {

constexpr char kUntilTheTimeout[] = "1000000";  // Retries, which take seconds each.

}  // namespace

absl::Status Remote::Probe() { return Ask(arguments_); }

absl::Status Remote::Await(Progress& progress) {
  const std::scoped_lock lock(awaiting_);
  if (failure_.ok()) {
    failure_ = Probe();
    if (arguments_.retries || !SaysUnreachable(failure_.message())) return failure_;
    progress.Warn(absl::StrCat(failure_.message(), "; waiting for it for up to ",
                               arguments_.timeout.value_or(absl::StrCat(kCallPatienceSeconds)),
                               " s"));
    Arguments patient = arguments_;
    patient.retries = kUntilTheTimeout;
    failure_ = Ask(patient);
  }
  return failure_;
}

std::optional<std::string> Remote::program() const {
  const std::scoped_lock lock(mutex_);
  return program_;
}

// The token and the certificates are read each time, since they may have been rotated.
absl::Status Remote::Ask(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const Connection connection, Connection::From(arguments));
  const absl::StatusOr<std::string> program = ProgramOfServer(connection);
  if (Interrupted()) return absl::CancelledError("interrupted");
  SW_RETURN_IF_ERROR(program.status());
  const std::scoped_lock lock(mutex_);
  program_ = *program;
  return absl::OkStatus();
}

}  // namespace shardwright::batch
