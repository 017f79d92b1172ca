#pragma once

#include "absl/status/statusor.h"
#include "service/flags/arguments.h"

namespace shardwright {

// Does what the command line says. Results go to standard output; progress, warnings and errors to
// standard error.
ExitCode RunVerb(const Arguments& arguments);

// The verb `serve`: runs the server until SIGTERM or Ctrl-C.
absl::StatusOr<ExitCode> Serve(const Arguments& arguments);

}  // namespace shardwright
