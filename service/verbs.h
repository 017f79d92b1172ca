#pragma once

#include "service/arguments.h"

namespace shardwright {

// Does what the command line says. Results go to standard output; progress, warnings and errors to
// standard error.
ExitCode RunVerb(const Arguments& arguments);

}  // namespace shardwright
