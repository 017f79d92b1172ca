#include "graph/layout.h"

#include <bit>

#include "base/status.h"

namespace shardwright {
namespace {

bool IsEven(const Layout& layout, const Part& part, const Shape& shape, const Mesh& mesh) {
  return part.Size(shape) % mesh.GroupSize(layout.AxesSplitting(part)) == 0;
}

}  // namespace

AxisSet Layout::AxesIn(State state) const {
  AxisSet result = 0;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (axes[axis].state == state) result |= 1U << axis;
  }
  return result;
}

AxisSet Layout::AxesSplitting(const Part& part) const {
  AxisSet result = 0;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (axes[axis].split() && axes[axis].part.StartsWith(part)) result |= 1U << axis;
  }
  return result;
}

std::vector<int> Layout::AxesOfDim(int dim) const {
  std::vector<int> result;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (axes[axis].split() && axes[axis].part.dim == dim) result.push_back(axis);
  }
  std::ranges::sort(result, {}, [&](int a) { return std::pair(axes[a].part, axes[a].order); });
  return result;
}

Layout Normalize(Layout layout, const Shape& shape, const Mesh& mesh) {
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    if (mesh.sizes[axis] > 1) continue;
    const Placement gone = std::exchange(layout[axis], {});
    for (Placement& p : layout.axes) {
      if (gone.split() && p.split() && p.part.StartsWith(gone.part) && p.order > gone.order) {
        --p.order;
      }
    }
  }
  for (Placement& p : layout.axes) {
    if (!p.split() || p.part.inner == 1 || !IsEven(layout, p.part, shape, mesh)) continue;
    int64_t end = shape[p.part.dim];
    for (const Placement& q : layout.axes) {
      if (q.split() && q.part.dim == p.part.dim && q.part.outer > p.part.outer) {
        end = std::min(end, q.part.outer);
      }
    }
    p.part.inner = shape[p.part.dim] / end;
  }
  return layout;
}

absl::Status CheckLayout(const Layout& layout, const Shape& shape, const Mesh& mesh) {
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    if (!layout[axis].split()) continue;
    const Part& part = layout[axis].part;
    if (part.dim < 0 || part.dim >= shape.size()) {
      return BadInput("shape ", FormatShape(shape), " has no dimension ", part.dim);
    }
    if (part.outer < 1 || part.inner < 1 || shape[part.dim] == 0 ||
        shape[part.dim] % SaturatingProduct(part.outer, part.inner) != 0) {
      return BadInput("outer=", part.outer, " and inner=", part.inner, " do not divide the size ",
                      shape[part.dim]);
    }
  }
  for (const Placement& p : layout.axes) {
    if (!p.split()) continue;
    for (const Placement& q : layout.axes) {
      if (&q == &p || !q.split() || q.part.dim != p.part.dim || q.part.outer < p.part.outer) {
        continue;
      }
      const bool apart = q.part.outer % (shape[p.part.dim] / p.part.inner) == 0;
      if (q.part.outer == p.part.outer ? q.part != p.part || q.order == p.order : !apart) {
        return BadInput("two axes split dimension ", p.part.dim, " in ways that overlap");
      }
    }
    if (p.order < 0 || p.order >= std::popcount(layout.AxesSplitting(p.part))) {
      return BadInput("the axes that split dimension ", p.part.dim, " need the orders 0, 1, ...");
    }
  }
  return absl::OkStatus();
}

std::optional<Layout> WithSplit(Layout layout, int axis, const Part& part, const Shape& shape,
                                const Mesh& mesh) {
  const int64_t size = shape[part.dim];
  for (Placement& other : layout.axes) {
    if (!other.split() || other.part.dim != part.dim || other.part == part) continue;
    if (other.part.outer > part.outer) {
      if (other.part.outer % (size / part.inner) != 0) return std::nullopt;
      continue;
    }
    if (part.outer % (size / other.part.inner) == 0) continue;
    if (part.outer % other.part.outer != 0) return std::nullopt;
    // An even split deals out the same elements wherever its part is taken to end.
    Part refitted = other.part;
    refitted.inner = other.part.outer == part.outer ? part.inner : size / part.outer;
    if (!IsEven(layout, other.part, shape, mesh) || !IsEven(layout, refitted, shape, mesh)) {
      return std::nullopt;
    }
    other.part = refitted;
  }
  const auto order = static_cast<int8_t>(std::popcount(layout.AxesSplitting(part)));
  layout[axis] = {.state = State::kSplit, .order = order, .part = part};
  return Normalize(layout, shape, mesh);
}

Layout WithoutGradient(Layout layout) {
  for (Placement& p : layout.axes) {
    if (p.state == State::kReplicated) p.state = State::kInvariant;
  }
  return layout;
}

bool InMeshOrder(const Layout& layout) {
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    const Placement& p = layout[axis];
    if (p.split() && p.order != std::popcount(layout.AxesSplitting(p.part) & ((1U << axis) - 1))) {
      return false;
    }
  }
  return true;
}

Layout Plain(Layout layout) {
  std::array<int8_t, kMaxRank> taken = {};
  for (Placement& p : layout.axes) {
    if (p.split()) p = {.state = State::kSplit, .order = taken[p.part.dim]++, .part = {p.part.dim}};
  }
  return layout;
}

Shape LocalShape(const Layout& layout, const Shape& shape, const Mesh& mesh) {
  Shape local = shape;
  for (const Placement& p : layout.axes) {
    if (!p.split() || p.order != 0) continue;
    const int64_t size = p.part.Size(shape);
    const int64_t chunk = CeilDiv(size, mesh.GroupSize(layout.AxesSplitting(p.part)));
    local[p.part.dim] = local[p.part.dim] / size * chunk;
  }
  return local;
}

double LocalBytes(const Layout& layout, const TensorType& type, const Mesh& mesh) {
  return static_cast<double>(Elements(LocalShape(layout, type.shape, mesh))) *
         StoredBytes(type.dtype);
}

}  // namespace shardwright
