// Scripts that complete the command line. They hold the whole grammar, and never run the program.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "service/flags/verb.h"

namespace shardwright {

// For bash, zsh or fish.
absl::StatusOr<std::string> CompletionScript(const Grammar& grammar, std::string_view shell);

}  // namespace shardwright
