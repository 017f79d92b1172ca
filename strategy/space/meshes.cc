#include "strategy/space/meshes.h"

#include <algorithm>

namespace shardwright {
namespace {

// Copies each searched axis's entry to its target axes, and numbers the splits anew: axes nest as
// their owners did, and within one owner in the mesh's order.
template <typename Entry, typename SameSplit>
std::array<Entry, kMaxMeshAxes> LiftAxes(const std::array<Entry, kMaxMeshAxes>& from,
                                         const std::vector<int>& owner, SameSplit same_split) {
  std::array<Entry, kMaxMeshAxes> to = {};
  for (int axis = 0; axis < owner.size(); ++axis) {
    if (owner[axis] < 0) continue;
    const Entry& own = from[owner[axis]];
    to[axis] = own;
    to[axis].order = 0;
    for (int other = 0; other < owner.size(); ++other) {
      if (owner[other] >= 0 && same_split(own, from[owner[other]]) &&
          std::pair(from[owner[other]].order, other) < std::pair(own.order, axis)) {
        ++to[axis].order;
      }
    }
  }
  return to;
}

void Factorizations(int64_t rest, int rank, std::vector<int64_t>& sizes,
                    std::vector<std::vector<int64_t>>& all) {
  if (rank == 1) {
    all.emplace_back(sizes).push_back(rest);
    return;
  }
  for (int64_t size = 2; size <= rest / 2; ++size) {
    if (rest % size != 0) continue;
    sizes.push_back(size);
    Factorizations(rest / size, rank - 1, sizes, all);
    sizes.pop_back();
  }
}

std::vector<MeshChoice> MeshChoices(int64_t devices, int rank, const Mesh* target) {
  std::vector<int64_t> sizes;
  std::vector<std::vector<int64_t>> all;
  Factorizations(devices, rank, sizes, all);
  std::vector<MeshChoice> choices;
  for (std::vector<int64_t>& each : all) {
    const Mesh searched = Mesh::Of(std::move(each));
    if (auto choice = MeshChoice::Of(searched, target != nullptr ? *target : searched)) {
      choices.push_back(*std::move(choice));
    }
  }
  return choices;
}

}  // namespace

std::optional<MeshChoice> MeshChoice::Of(Mesh searched, Mesh target) {
  std::vector<int> owner;
  int axis = 0;
  int64_t covered = 1;
  for (const int64_t size : target.sizes) {
    while (size > 1 && axis < searched.rank() && searched.sizes[axis] == 1) ++axis;
    owner.push_back(size > 1 ? axis : -1);
    if (size == 1) continue;
    covered *= size;
    if (axis == searched.rank() || searched.sizes[axis] % covered != 0) return std::nullopt;
    if (covered == searched.sizes[axis]) {
      covered = 1;
      ++axis;
    }
  }
  return MeshChoice{std::move(searched), std::move(target), std::move(owner)};
}

Layout MeshChoice::Lift(const Layout& layout) const {
  return {LiftAxes(layout.axes, owner, [](const Placement& a, const Placement& b) {
    return a.split() && b.split() && a.part == b.part;
  })};
}

Sharding MeshChoice::Lift(Sharding sharding) const {
  sharding.mesh = target;
  for (OpSharding& op : sharding.ops) {
    op.strategy = LiftAxes(op.strategy, owner, [](const Choice& a, const Choice& b) {
      return a.splits() && b.splits() && a.index == b.index;
    });
  }
  for (ValueSharding& value : sharding.values) {
    for (Layout* layout : {&value.stored, &value.optimizer, &value.held}) *layout = Lift(*layout);
  }
  for (Layout& layout : sharding.outputs) layout = Lift(layout);
  return sharding;
}

std::vector<MeshChoice> MeshesOfRank(int64_t devices, int rank) {
  return MeshChoices(devices, rank, nullptr);
}

std::vector<MeshChoice> CoarseningsOfRank(const Mesh& target, int rank) {
  return MeshChoices(target.devices(), rank, &target);
}

}  // namespace shardwright
