// The meshes to search, and how a plan found on one carries over to a finer one.
#pragma once

#include <optional>
#include <vector>

#include "costmodel/step/sharding.h"

namespace shardwright {

// A mesh to search, and the one that the plan is stated on. Each searched axis stands for a run of
// adjacent target axes, which all do the same.
struct MeshChoice {
  Mesh searched, target;

  // Nothing unless the searched axes are runs of the target's.
  static std::optional<MeshChoice> Of(Mesh searched, Mesh target);

  Layout Lift(const Layout& layout) const;
  Sharding Lift(Sharding sharding) const;

  std::vector<int> owner;  // By target axis: the searched axis, or -1 for an axis of size 1.
};

// Every ordered way to write `devices` as `rank` sizes above 1. One device is the mesh "1".
std::vector<MeshChoice> MeshesOfRank(int64_t devices, int rank);

// Every way to merge adjacent axes of `target` into `rank` of them.
std::vector<MeshChoice> CoarseningsOfRank(const Mesh& target, int rank);

}  // namespace shardwright
