// The kinds of message that answering a call gives.
#pragma once

#include <cstdint>

namespace shardwright {

enum class Frame : uint8_t {
  kBestPlan,  // A v1::Plan.
  kProgress,  // A v1::PlanProgress; for Solve, a v1::SolveResponse.
  kResult,    // The method's response.
  kError,     // A byte for the status code, and then the message.
};

// Frames before kResult are updates, each of which outdates the last of its kind.
inline constexpr int kUpdateKinds = 2;

}  // namespace shardwright
