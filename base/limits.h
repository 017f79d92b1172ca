// The stated limits on input, and arithmetic that cannot overflow on the way to checking them.
#pragma once

#include <cstdint>
#include <limits>

namespace shardwright {

inline constexpr int64_t kMaxOperators = 1'000'000;
inline constexpr int kMaxRank = 16;
inline constexpr int64_t kMaxElements = int64_t{1} << 56;
inline constexpr int64_t kMaxDevices = int64_t{1} << 20;
inline constexpr int kMaxMeshAxes = 5;
inline constexpr int kMaxNesting = 100;
inline constexpr int64_t kMaxFileBytes = int64_t{2} << 30;
inline constexpr int64_t kMaxProblemBytes = int64_t{4} << 30;  // Once decompressed.
inline constexpr int kDefaultMessageBytes = 256 << 20;

// Saturated results stop here, so that the sum of a few of them is still an int64_t.
inline constexpr int64_t kSaturated = int64_t{1} << 60;

inline int64_t Saturate(__int128 value) {
  if (value > kSaturated) return kSaturated;
  return value < -kSaturated ? -kSaturated : static_cast<int64_t>(value);
}

inline int64_t SaturatingProduct(int64_t a, int64_t b) {
  return Saturate(static_cast<__int128>(a) * b);
}

inline int64_t SaturatingSum(int64_t a, int64_t b) {
  return Saturate(static_cast<__int128>(a) + b);
}

// Rounds toward zero. NaN becomes 0.
inline int64_t SaturatingCast(double value) {
  if (value >= static_cast<double>(kSaturated)) return kSaturated;
  if (value <= -static_cast<double>(kSaturated)) return -kSaturated;
  return value == value ? static_cast<int64_t>(value) : 0;
}

// For a >= 0 and b > 0.
inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace shardwright
