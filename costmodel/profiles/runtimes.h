// The runtimes that are known by name: each framework's defaults, and what was fitted to its steps.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "costmodel/hardware/runtime.h"

namespace shardwright {

const std::vector<Runtime>& KnownRuntimes();

// In any letter case.
absl::StatusOr<Runtime> FindRuntime(std::string_view name);

}  // namespace shardwright
