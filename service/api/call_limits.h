// What one call may use.
#pragma once

#include <chrono>
#include <functional>

#include "absl/status/statusor.h"
#include "service/api/api.h"

namespace shardwright {

struct CallLimits {
  using Clock = std::chrono::steady_clock;

  // Tightens these limits to those of a request that arrived at `start`, and checks its gap.
  template <typename Options>
  absl::StatusOr<CallLimits> Within(const Options& given, Clock::time_point start) const {
    return Within(
        given.has_time_limit_seconds() ? given.time_limit_seconds() : kDefaultTimeLimitSeconds,
        given.gap(), given.threads(), start);
  }
  absl::StatusOr<CallLimits> Within(double seconds, double gap, int most_threads,
                                    Clock::time_point start) const;

  bool OutOfTime() const { return cancelled() || hurried() || Clock::now() >= deadline; }

  int threads = 1;
  Clock::time_point deadline = Clock::time_point::max();
  // Called from any thread. A cancelled search returns the best that it has.
  std::function<bool()> cancelled = [] { return false; };
  // Called from any thread. As if the deadline had come.
  std::function<bool()> hurried = [] { return false; };
  // Called on the calling thread, once a search that is cancelled would have something to return.
  std::function<void()> on_answer = [] {};
  bool writes_json = false;  // The caller has yet to write the answer so, which takes time.
};

// Any number of seconds that is not negative will do.
CallLimits::Clock::time_point SecondsAfter(CallLimits::Clock::time_point start, double seconds);

}  // namespace shardwright
