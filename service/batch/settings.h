// The flags of `batch`, checked.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/flags/arguments.h"

namespace shardwright::batch {

struct Settings {
  static absl::StatusOr<Settings> From(const Arguments& arguments);

  std::filesystem::path folder;  // To which the jobs' paths are relative.
  int64_t shard = 0, shards = 1;
  int threads = 1, parallel = 1;
  int64_t memory_bytes = 0;               // For all the jobs that run at once.
  std::optional<Arguments> remote;        // The flags, if they name a server.
  std::vector<std::string> server_flags;  // For each child, with paths that hold in any folder.
};

}  // namespace shardwright::batch
