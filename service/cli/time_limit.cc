#include "service/cli/time_limit.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <optional>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "service/api/call_limits.h"
#include "service/flags/flag_values.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

// A command may overrun its limit by a fifth or by a second. These leave it the time to exit.
constexpr double kOverrunShare = 0.18;
constexpr double kOverrunSeconds = 0.85;
constexpr std::chrono::milliseconds kTimeToFinish{250};  // For a file that is being written.

constexpr Clock::time_point kNotHeld = Clock::time_point::max();
std::atomic<Clock::time_point> counted_from = Clock::now();
std::atomic<Clock::time_point> held_since = kNotHeld;

// The process's start, moved on by all the time that the limit has been held.
Clock::time_point Start() {
  const Clock::time_point since = held_since;
  return counted_from.load() + (since == kNotHeld ? Clock::duration() : Clock::now() - since);
}

// Nothing if it is no valid limit, which the request's own checks then say.
std::optional<double> LimitSeconds(const Arguments& arguments) {
  const Arguments::Text text = arguments.Option("time-limit");
  if (!text) return kDefaultTimeLimitSeconds;
  const absl::StatusOr<double> seconds = Number("--time-limit", *text);
  return seconds.ok() ? std::optional(*seconds) : std::nullopt;
}

}  // namespace

void HoldTimeLimit(bool held) {
  counted_from = Start();
  held_since = held ? Clock::now() : kNotHeld;
}

Clock::time_point CommandDeadline(const Arguments& arguments) {
  const std::optional<double> limit = LimitSeconds(arguments);
  const bool single = arguments.verb == "plan" || arguments.verb == "solve";
  return limit && single ? SecondsAfter(Start(), *limit) : Clock::time_point::max();
}

ByteStream FailingIfLate(const Arguments& arguments, ByteStream stream) {
  const auto never = Clock::time_point::max();
  return
      [stream = std::move(stream), end = never,
       deadline = arguments.server
                      ? never
                      : CommandDeadline(arguments)]() mutable -> absl::StatusOr<std::string_view> {
        const Clock::time_point now = Clock::now();
        if (now >= deadline || Interrupted()) end = std::min(end, now + kTimeToFinish);
        if (now >= end) {
          return BadInput("the time ran out while it was written; raise --time-limit");
        }
        return stream();
      };
}

void EndIfLateWithoutAnswer(const Arguments& arguments) {
  const std::string& verb = arguments.verb;
  const bool searches = verb == "plan" || verb == "solve" || verb == "frontier" ||
                        verb == "scaling" || verb == "compare";
  const std::optional<double> limit = LimitSeconds(arguments);
  if (!searches || !limit || arguments.server || arguments.request) return;
  std::string message =
      absl::StrCat("error: the time limit of ", *limit, " s ended before ",
                   verb == "solve" ? "the problem was read" : "any plan was evaluated",
                   "; raise --time-limit\n");
  const double latest = *limit + std::max(kOverrunShare * *limit, kOverrunSeconds);
  std::thread([latest, message = std::move(message)] {
    for (Clock::time_point end; (end = SecondsAfter(Start(), latest)) > Clock::now();) {
      std::this_thread::sleep_until(end);
    }
    if (CatchingInterrupts()) return;
    std::fputs(message.c_str(), stderr);
    _exit(kExitBadInput);
  }).detach();
}

}  // namespace shardwright
