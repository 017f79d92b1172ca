// One run of this same program, in a process of its own.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/memory_cap.h"

namespace shardwright::batch {

struct ChildResult {
  std::optional<int> exit_code;  // Absent if a signal ended it.
  std::string output;
  std::string error;  // Why it did not exit with 0, as one printable line.
  std::vector<std::string> warnings;
  bool out_of_memory = false;
};

// Waits for the child, which runs in `folder` and dies with the caller. On Ctrl-C or SIGTERM it is
// killed, and the status is CANCELLED. Thread-safe.
absl::StatusOr<ChildResult> RunChild(std::vector<std::string> arguments,
                                     const std::filesystem::path& folder, const MemoryCap& cap);

}  // namespace shardwright::batch
