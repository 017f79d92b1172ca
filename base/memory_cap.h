// Holds a process to its share of memory. Past it, an allocation fails in that process alone. Left
// to the kernel, under cgroup v2, Kubernetes has every process of the container killed.
#pragma once

#include <sys/resource.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace shardwright {

// What this process is permitted, or --max-memory if that is less.
absl::StatusOr<int64_t> MemoryToShare(const std::optional<std::string>& max_memory);

class MemoryCap {
 public:
  // `bytes` is besides the stacks of so many threads.
  MemoryCap(int64_t bytes, int64_t threads);

  // To the calling process. A lower limit stays. Safe between fork() and exec().
  void Apply() const;

 private:
  rlimit limit_ = {};
};

}  // namespace shardwright
