#include "service/api/call_limits.h"

#include <algorithm>

#include "base/status.h"

namespace shardwright {

absl::StatusOr<CallLimits> CallLimits::Within(double seconds, double gap, int most_threads,
                                              Clock::time_point start) const {
  if (!(seconds >= 0)) return BadInput("--time-limit is ", seconds, "; give a number of seconds");
  if (!(gap >= 0 && gap < 1)) {
    return BadInput("--gap is ", gap, "; give a share from 0 to below 1, such as 0.005");
  }
  if (most_threads < 0) return BadInput("--threads is ", most_threads, "; the least is 1");
  CallLimits tightened = *this;
  tightened.deadline = std::min(deadline, SecondsAfter(start, seconds));
  if (most_threads > 0) tightened.threads = std::min(threads, most_threads);
  return tightened;
}

CallLimits::Clock::time_point SecondsAfter(CallLimits::Clock::time_point start, double seconds) {
  constexpr double kLongestSeconds = 1e8;
  return start + std::chrono::duration_cast<CallLimits::Clock::duration>(
                     std::chrono::duration<double>(std::min(seconds, kLongestSeconds)));
}

}  // namespace shardwright
