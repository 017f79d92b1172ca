// How a tensor lies on a mesh: one placement for each mesh axis.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/limits.h"
#include "graph/mesh.h"
#include "graph/tensor_type.h"

namespace shardwright {

// One factor of a dimension: the middle one, when the dimension is seen as [outer, size, inner].
struct Part {
  int dim = 0;
  int64_t outer = 1;
  int64_t inner = 1;

  int64_t Size(const Shape& shape) const { return shape[dim] / (outer * inner); }
  bool StartsWith(const Part& other) const { return dim == other.dim && outer == other.outer; }
  auto operator<=>(const Part&) const = default;
  template <typename H>
  friend H AbslHashValue(H h, const Part& p) {
    return H::combine(std::move(h), p.dim, p.outer, p.inner);
  }
};

enum class State : uint8_t {
  kInvariant,   // I: every rank has the value, and will have the whole gradient.
  kReplicated,  // R: every rank has the value, and will have a partial sum of the gradient.
  kPartial,     // P: every rank has a partial sum, and will have the whole gradient.
  kSplit,       // S: every rank has a chunk of one part, and of its gradient.
};

// Chunks have the ceiling size, so the last ones may be short or empty. Axes that split the same
// part nest: the axis of `order` 0 cuts the part, the next cuts that chunk, and so on.
struct Placement {
  State state = State::kInvariant;
  int8_t order = 0;
  Part part;

  bool split() const { return state == State::kSplit; }
  bool operator==(const Placement&) const = default;
};

// Axes past the mesh's rank are I. Layouts are kept in the form that Normalize() gives, in which
// equal layouts compare equal.
struct Layout {
  std::array<Placement, kMaxMeshAxes> axes;

  Placement& operator[](int axis) { return axes[axis]; }
  const Placement& operator[](int axis) const { return axes[axis]; }
  AxisSet AxesIn(State state) const;
  AxisSet AxesSplitting(const Part& part) const;
  std::vector<int> AxesOfDim(int dim) const;  // Those that split it, major first.
  bool operator==(const Layout&) const = default;
  template <typename H>
  friend H AbslHashValue(H h, const Layout& layout) {
    uint64_t mixed = 0;
    for (const Placement& p : layout.axes) {
      mixed = mixed * 0x9E3779B97F4A7C15 + static_cast<uint64_t>(p.state) + (p.order << 2) +
              (p.part.dim << 6) + (static_cast<uint64_t>(p.part.outer) << 11);
    }
    return H::combine(std::move(h), mixed);
  }
};

// Makes axes of size 1 I, and widens each evenly split part as far inward as it can go: heads
// split evenly are the same thing as the hidden dimension split.
Layout Normalize(Layout layout, const Shape& shape, const Mesh& mesh);

// Checks a layout from outside: parts that exist and do not overlap, and a complete nesting order.
absl::Status CheckLayout(const Layout& layout, const Shape& shape, const Mesh& mesh);

// `layout` with `axis`, which must not be split, cutting what each rank has of `part`. Nothing if
// the part straddles another axis's chunks.
std::optional<Layout> WithSplit(Layout layout, int axis, const Part& part, const Shape& shape,
                                const Mesh& mesh);

// `layout` with each R made I: the two differ only for tensors that have a gradient.
Layout WithoutGradient(Layout layout);

// Whether axes that split one part nest in the mesh's own order.
bool InMeshOrder(const Layout& layout);

// The nearest layout that splits whole dimensions only, with the axes nested in the mesh's order.
Layout Plain(Layout layout);

// The shape of the largest shard.
Shape LocalShape(const Layout& layout, const Shape& shape, const Mesh& mesh);
double LocalBytes(const Layout& layout, const TensorType& type, const Mesh& mesh);

}  // namespace shardwright
