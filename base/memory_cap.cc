#include "base/memory_cap.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>

#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

absl::StatusOr<int64_t> MemoryToShare(const std::optional<std::string>& max_memory) {
  if (!max_memory) return PermittedMemoryBytes();
  SW_ASSIGN_OR_RETURN(const int64_t given, At("--max-memory", ParseBytes(*max_memory)));
  return std::min(given, PermittedMemoryBytes());
}

MemoryCap::MemoryCap(int64_t bytes, int64_t threads) {
  // Each thread's stack counts whole, though little of it is ever touched.
  size_t stack_bytes = 0;
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &stack_bytes);
  pthread_attr_destroy(&defaults);
  getrlimit(RLIMIT_DATA, &limit_);
  limit_.rlim_cur = std::min<rlim_t>(limit_.rlim_cur, bytes + threads * stack_bytes);
  limit_.rlim_max = limit_.rlim_cur;
}

void MemoryCap::Apply() const {
  // If the machine runs out all the same, the kernel ends this process before its parent.
  constexpr std::string_view kFirstToGo = "1000";
  if (const int file = open("/proc/self/oom_score_adj", O_WRONLY); file >= 0) {
    [[maybe_unused]] const ssize_t written = write(file, kFirstToGo.data(), kFirstToGo.size());
    close(file);
  }
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They map terabytes.
  setrlimit(RLIMIT_DATA, &limit_);
#endif
}

}  // namespace shardwright
