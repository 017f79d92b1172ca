// How a server shares out its cores and its memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace shardwright {

struct Capacity {
  struct Overrides {
    std::optional<int64_t> calls, queue, cache_bytes, message_bytes;
  };
  static absl::StatusOr<Capacity> Of(int cores, int64_t memory_bytes, const Overrides& overrides);

  std::string ToString() const;

  int cores = 1;
  int calls = 1;           // That run at once.
  int64_t call_bytes = 0;  // For each of those.
  int64_t queue = 0;       // Distinct calls that wait.
  int64_t cache_bytes = 0;
  int64_t held_bytes = 0;  // Of requests that wait, and of responses that are not yet taken.
  int64_t message_bytes = 0;
  int64_t readers = 1;  // Requests that arrive at once. Each may be of the largest size.
  int64_t callers = 0;  // Open calls, of which many may be identical.
};

}  // namespace shardwright
