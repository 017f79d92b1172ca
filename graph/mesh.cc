#include "graph/mesh.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

Mesh Mesh::Of(std::vector<int64_t> sizes) {
  constexpr std::string_view kNames = "xyzuv";
  static_assert(kNames.size() == kMaxMeshAxes);
  Mesh mesh{.sizes = std::move(sizes)};
  for (int axis = 0; axis < mesh.rank(); ++axis) mesh.names.emplace_back(1, kNames.at(axis));
  return mesh;
}

int64_t Mesh::GroupSize(AxisSet axes) const {
  int64_t size = 1;
  for (int axis = 0; axis < rank(); ++axis) {
    if (Contains(axes, axis)) size *= sizes[axis];
  }
  return size;
}

std::vector<int64_t> Mesh::GroupOf(AxisSet axes, int64_t device) const {
  std::vector<int64_t> group = {device};
  int64_t stride = devices();
  for (int axis = 0; axis < rank(); ++axis) {
    stride /= sizes[axis];
    if (!Contains(axes, axis)) continue;
    const int64_t own = device / stride % sizes[axis];
    for (const int64_t member : std::exchange(group, {})) {
      for (int64_t i = 0; i < sizes[axis]; ++i) group.push_back(member + (i - own) * stride);
    }
  }
  return group;
}

std::string Mesh::ToString() const { return absl::StrJoin(sizes, "x"); }

absl::StatusOr<std::vector<int64_t>> ParseMeshSizes(std::string_view text) {
  std::vector<int64_t> sizes;
  for (const std::string_view piece : absl::StrSplit(text, absl::ByAnyChar("xX,"))) {
    if (!absl::SimpleAtoi(piece, &sizes.emplace_back()) || sizes.back() < 1) {
      return BadInput(Quote(text), " is not a mesh; write positive sizes joined by x, such as 8x8");
    }
  }
  return sizes;
}

absl::Status CheckMesh(const std::vector<int64_t>& sizes, int64_t devices) {
  if (sizes.empty() || sizes.size() > kMaxMeshAxes) {
    return BadInput("the mesh has ", sizes.size(), " axes; the limit is 1 to ", kMaxMeshAxes);
  }
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 1) return BadInput("a mesh axis has size ", size, "; the least is 1");
    product = SaturatingProduct(product, size);
  }
  if (product != devices) {
    return BadInput("mesh ", absl::StrJoin(sizes, "x"), " has ", product,
                    " devices, but the cluster has ", devices);
  }
  return absl::OkStatus();
}

}  // namespace shardwright
