// Resharding paths for the values of a model, with one layout graph for all values that are alike.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "costmodel/collectives/resharding.h"
#include "passes/model.h"

namespace shardwright {

// Meshes with up to this many axes of size above 1 have few enough layouts to list.
inline constexpr int kMaxListedAxes = 4;

// From this many on, minor parts and factors are left out.
inline constexpr int kLeanAxes = 3;

// Whether the mesh is large enough that minor parts and factors are left out.
bool SkipsMinorParts(const Mesh& mesh);

// What decides the paths of a value.
struct LayoutGraphKey {
  LayoutGraphKey(const Model& model, const Value& value, bool gradient, bool skip_minor);

  bool operator==(const LayoutGraphKey&) const = default;
  template <typename H>
  friend H AbslHashValue(H h, const LayoutGraphKey& key) {
    return H::combine(std::move(h), key.type, key.gradient, key.parts);
  }

  TensorType type;
  bool gradient;
  // The value's own; for a parameter or input also whole dimensions, as frameworks store them.
  std::vector<Part> parts;
};

// Not thread-safe.
class ReshardingCache {
 public:
  // `direct` is as in Sharding.
  ReshardingCache(const Model& model, const MeshTopology& topology, bool direct = false)
      : model_(model), topology_(topology), direct_(direct) {}

  // The layouts are those of the value's own tensor. The path lives as long as this object.
  const ReshardingPath& Between(const Value& value, bool gradient, Layout from, Layout to);

 private:
  ReshardingPath Search(const Value& value, bool gradient, const Layout& from, const Layout& to);
  // Nothing unless both layouts are among those that the search lists for these runs of axes.
  std::optional<ReshardingPath> Listed(const Value& value, bool gradient, const Layout& from,
                                       const Layout& to, AxisSet joined);

  const Model& model_;
  const MeshTopology& topology_;
  bool direct_;
  const ReshardingPath stay_{{.seconds = 0}};
  absl::node_hash_map<std::pair<LayoutGraphKey, AxisSet>, LayoutGraph> layout_graphs_;
  absl::node_hash_map<std::tuple<LayoutGraphKey, Layout, Layout>, ReshardingPath> paths_;
};

}  // namespace shardwright
