#pragma once

#include <glog/logging.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "absl/status/statusor.h"

namespace shardwright {

template <typename T>
T Must(absl::StatusOr<T> result) {
  CHECK(result.ok()) << result.status();
  return *std::move(result);
}

// Matches a StatusOr that is bad input, with a message that holds `text`.
MATCHER_P(IsBadInput, text, "") {
  *result_listener << arg.status();
  return absl::IsInvalidArgument(arg.status()) &&
         arg.status().message().find(text) != std::string::npos;
}

// Seeded, and the same with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int Between(int least, int most) {
    return least + static_cast<int>(engine_() % (most - least + 1));
  }
  bool OneIn(int n) { return Between(1, n) == 1; }
  template <typename T>
  T Pick(const std::vector<T>& items) {
    return items[Between(0, static_cast<int>(items.size()) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace shardwright
