#include "costmodel/collectives/resharding_cache.h"

#include <algorithm>
#include <bit>

namespace shardwright {
namespace {

int ActiveAxes(const Mesh& mesh) {
  return static_cast<int>(std::ranges::count_if(mesh.sizes, [](int64_t size) { return size > 1; }));
}

// The axes that both layouts treat as they do the one before, not counting axes of size 1.
AxisSet Joinable(const Mesh& mesh, const Layout& from, const Layout& to) {
  AxisSet joinable = 0;
  for (int axis = 0, before = -1; axis < mesh.rank(); ++axis) {
    if (mesh.sizes[axis] == 1) continue;
    const auto alike = [&](const Layout& layout) {
      return layout[axis].state == layout[before].state && layout[axis].part == layout[before].part;
    };
    if (before >= 0 && alike(from) && alike(to)) joinable |= 1U << axis;
    before = axis;
  }
  return joinable;
}

AxisSet Unchanged(const Layout& from, const Layout& to) {
  AxisSet axes = 0;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    const bool same = from[axis].state == to[axis].state && from[axis].order == to[axis].order &&
                      from[axis].part.StartsWith(to[axis].part);
    axes |= same ? 1U << axis : 0;
  }
  return axes;
}

}  // namespace

bool SkipsMinorParts(const Mesh& mesh) { return ActiveAxes(mesh) >= kLeanAxes; }

LayoutGraphKey::LayoutGraphKey(const Model& model, const Value& value, bool gradient,
                               bool skip_minor)
    : type(model.tensor(value).type), gradient(gradient) {
  const Tensor& tensor = model.tensor(value);
  const int rank = static_cast<int>(type.shape.size());
  parts.reserve(rank + model.parts[value.tensor].size());
  int whole_dims = 0;
  if (tensor.role == Role::kParameter) whole_dims = skip_minor ? std::min(rank, 2) : rank;
  for (int dim = 0; dim < rank; ++dim) {
    if ((dim < whole_dims || dim == tensor.batch_dim) && type.shape[dim] > 1) {
      parts.push_back({dim});
    }
  }
  for (const TensorPart& own : model.parts[value.tensor]) {
    if (!(skip_minor && own.minor) && std::ranges::count(parts, own.part) == 0) {
      parts.push_back(own.part);
    }
  }
}

const ReshardingPath& ReshardingCache::Between(const Value& value, bool gradient, Layout from,
                                               Layout to) {
  if (!gradient) {
    from = WithoutGradient(from);
    to = WithoutGradient(to);
  }
  if (from == to) return stay_;
  const auto [path, added] =
      paths_.try_emplace({LayoutGraphKey(model_, value, gradient, /*skip_minor=*/false), from, to});
  if (added) path->second = Search(value, gradient, from, to);
  return path->second;
}

std::optional<ReshardingPath> ReshardingCache::Listed(const Value& value, bool gradient,
                                                      const Layout& from, const Layout& to,
                                                      AxisSet joined) {
  const int runs = ActiveAxes(topology_.mesh()) - std::popcount(joined);
  if (runs > (joined == 0 ? kMaxListedAxes : kLeanAxes)) return std::nullopt;
  const LayoutGraphKey key(model_, value, gradient, runs >= kLeanAxes);
  const LayoutGraph& layout_graph =
      layout_graphs_.try_emplace({key, joined}, key.type, gradient, key.parts, topology_, joined)
          .first->second;
  if (layout_graph.Find(from) < 0 || layout_graph.Find(to) < 0) return std::nullopt;
  return layout_graph.Between(layout_graph.Find(from), layout_graph.Find(to));
}

ReshardingPath ReshardingCache::Search(const Value& value, bool gradient, const Layout& from,
                                       const Layout& to) {
  const auto between = [&](AxisSet still) {
    const LayoutGraph pair(model_.tensor(value).type, gradient, from, to, topology_, still);
    return pair.Find(to) < 0 ? ReshardingPath{} : pair.Between(pair.Find(from), pair.Find(to));
  };
  if (direct_) {
    ReshardingPath path = between(Unchanged(from, to));
    return path.seconds < kInfinity ? path : between(0);
  }
  if (std::optional<ReshardingPath> path = Listed(value, gradient, from, to, 0)) {
    return *std::move(path);
  }
  ReshardingPath best = between(0);
  // A plan that was found on a coarser mesh keeps the paths that it had there.
  const AxisSet joinable = Joinable(topology_.mesh(), from, to);
  for (AxisSet joined = joinable; joined != 0; joined = (joined - 1) & joinable) {
    std::optional<ReshardingPath> path = Listed(value, gradient, from, to, joined);
    if (path && path->seconds < best.seconds) best = *std::move(path);
  }
  return best;
}

}  // namespace shardwright
