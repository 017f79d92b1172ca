#include "service/server/core/capacity.h"

#include <algorithm>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kProgramBytes = 64 * kMiB;
constexpr int64_t kLeastCallBytes = 32 * kMiB;
constexpr int64_t kUsualCallBytes = 1024 * kMiB;
constexpr int64_t kUsualCacheBytes = 256 * kMiB;
constexpr int64_t kCallerBytes = 128 << 10;  // gRPC's state, and a window of unread bytes.
constexpr int64_t kLeastCallers = 2048;
constexpr int64_t kMostCalls = 4096;
constexpr int64_t kQueuePerCall = 8;

// The server keeps five sixteenths: two for requests that arrive, one for the copy of such a
// request, one for what it holds, and one for whatever is sent as a health check.
constexpr int64_t kShares = 16;
constexpr int64_t kOwnShares = 5;

std::string Size(int64_t bytes) { return FormatBytes(static_cast<double>(bytes)); }

}  // namespace

absl::StatusOr<Capacity> Capacity::Of(int cores, int64_t memory_bytes, const Overrides& overrides) {
  if (overrides.message_bytes > std::numeric_limits<int>::max()) {
    return BadInput("--max-message must be below 2GiB, protobuf's own limit");
  }
  if (overrides.calls > kMostCalls) return BadInput("--max-calls may be at most ", kMostCalls);
  const int64_t share = memory_bytes / kShares;
  Capacity capacity{.cores = cores, .held_bytes = share};
  capacity.cache_bytes = overrides.cache_bytes.value_or(std::min(share, kUsualCacheBytes));
  const int64_t left = memory_bytes - kProgramBytes - kOwnShares * share - capacity.cache_bytes;
  capacity.calls = static_cast<int>(
      overrides.calls.value_or(std::clamp<int64_t>(left / kUsualCallBytes, 1, cores)));
  capacity.call_bytes = left / capacity.calls;
  if (capacity.call_bytes < kLeastCallBytes) {
    return BadInput("of ", Size(memory_bytes), ", a call would have less than ",
                    Size(kLeastCallBytes),
                    "; raise --max-memory, or lower --max-calls or --max-cache");
  }
  capacity.queue = overrides.queue.value_or(kQueuePerCall * capacity.calls);
  capacity.message_bytes =
      std::clamp<int64_t>(overrides.message_bytes.value_or(kDefaultMessageBytes), 1, share);
  capacity.readers = 2 * share / capacity.message_bytes;
  capacity.callers = std::max(kLeastCallers, share / kCallerBytes);
  return capacity;
}

std::string Capacity::ToString() const {
  return absl::StrCat("cores=", cores, " calls=", calls, " queue=", queue, "; ", Size(call_bytes),
                      " for each call, ", Size(cache_bytes), " of cache, messages up to ",
                      Size(message_bytes));
}

}  // namespace shardwright
