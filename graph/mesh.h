#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

// A set of mesh axes: bit i stands for axis i.
using AxisSet = unsigned;

inline bool Contains(AxisSet axes, int axis) { return (axes >> axis & 1) != 0; }

// The devices as a grid, outermost axis first: neighbours on the last axis have adjacent ranks.
struct Mesh {
  std::vector<int64_t> sizes;
  std::vector<std::string> names;

  // A mesh with the axes x, y, z, u, v.
  static Mesh Of(std::vector<int64_t> sizes);

  int rank() const { return static_cast<int>(sizes.size()); }
  int64_t GroupSize(AxisSet axes) const;
  // The devices that differ from `device` only along `axes`, ascending.
  std::vector<int64_t> GroupOf(AxisSet axes, int64_t device) const;
  int64_t devices() const { return GroupSize(~AxisSet{0}); }
  std::string ToString() const;  // "8x8"
};

// Reads sizes joined by 'x', such as "8x8".
absl::StatusOr<std::vector<int64_t>> ParseMeshSizes(std::string_view text);

// Checks that `sizes` is within the limits and covers exactly `devices`.
absl::Status CheckMesh(const std::vector<int64_t>& sizes, int64_t devices);

}  // namespace shardwright
