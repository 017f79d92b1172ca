#include "base/interrupt.h"

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <initializer_list>

namespace shardwright {
namespace {

constexpr int64_t kNanosecondsPerSecond = 1'000'000'000;

std::atomic<bool> catching = false;
std::atomic<int64_t> first_signal_nanoseconds = -1;

// Tools such as `timeout` send one signal twice, to the process and to its group.
void OnSignal(int number) {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t nanoseconds = now.tv_sec * kNanosecondsPerSecond + now.tv_nsec;
  if (int64_t first = -1; first_signal_nanoseconds.compare_exchange_strong(first, nanoseconds) ||
                          nanoseconds - first < kNanosecondsPerSecond) {
    return;
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

void CatchInterrupts() {
  catching = true;
  struct sigaction action = {};
  action.sa_handler = OnSignal;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
}

bool CatchingInterrupts() { return catching; }

bool Interrupted() { return first_signal_nanoseconds >= 0; }

}  // namespace shardwright
