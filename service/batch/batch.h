#pragma once

#include "absl/status/statusor.h"
#include "service/flags/arguments.h"

namespace shardwright {

// Runs the jobs of `arguments.jobs` that have no current result in `arguments.out`, and prints the
// summary. A job that fails shows in the exit code; a status means that the batch itself is at
// fault.
absl::StatusOr<ExitCode> RunBatch(const Arguments& arguments);

}  // namespace shardwright
