// Runs paths on simulated ranks. A rank holds a map from flat index to value; each step may use
// only what the ranks of its group hold, in the way that its collective can.
#include "costmodel/collectives/resharding.h"

#include <map>

#include "graph/layout_text.h"
#include "ops_info/op_builder.h"
#include "tests/support/models.h"

namespace shardwright {
namespace {

using Shard = std::map<int64_t, int64_t>;
using Shards = std::vector<Shard>;  // By rank.

class Simulation {
 public:
  Simulation(Shape shape, Mesh mesh, Random& random)
      : shape_(std::move(shape)), mesh_(std::move(mesh)), random_(random) {}

  // Shards of the tensor whose element i is 1000 + i. Axes in `partial` hold uneven terms of a sum.
  Shards Deal(const Layout& layout, AxisSet partial) {
    Shards shards(mesh_.devices());
    for (int rank = 0; rank < shards.size(); ++rank) {
      for (const int64_t index : Owned(layout, rank)) {
        int64_t others = 0;
        const std::vector<int> group = Group(rank, partial);
        for (int i = 1; i < group.size(); ++i) others += Noise(index, i);
        const int place = static_cast<int>(std::ranges::find(group, rank) - group.begin());
        shards[rank][index] = place == 0 ? 1000 + index - others : Noise(index, place);
      }
    }
    return shards;
  }

  void ExpectRight(const Shards& shards, const Layout& layout, AxisSet partial) {
    for (int rank = 0; rank < shards.size(); ++rank) {
      Shard wanted;
      for (const int64_t index : Owned(layout, rank)) wanted[index] = 1000 + index;
      ASSERT_EQ(Sum(shards, Group(rank, partial)), wanted) << "rank " << rank;
    }
  }

  // `keeps_one` and `pads` are what a gradient does where the forward step dropped a partial state.
  Shards Apply(const Shards& before, const Layout& to, AxisSet axes,
               const std::optional<Collective>& collective, bool keeps_one, bool pads) {
    Shards after(before.size());
    for (int rank = 0; rank < before.size(); ++rank) {
      const std::vector<int> group = Group(rank, axes);
      const Shard available = collective ? Sum(before, group) : before[rank];
      for (const int64_t index : Owned(to, rank)) {
        EXPECT_TRUE(pads || available.contains(index));
        after[rank][index] =
            available.contains(index) && (!keeps_one || rank == group[0]) ? available.at(index) : 0;
      }
      if (!collective) continue;
      const CollectiveKind kind = collective->kind;
      size_t sent = 0;
      for (const int member : group) sent += before[member].size();
      const bool reduces =
          kind == CollectiveKind::kAllReduce || kind == CollectiveKind::kReduceScatter;
      EXPECT_EQ(sent, available.size() * (reduces ? group.size() : 1));  // All alike, or all apart.
      if (kind == CollectiveKind::kAllReduce || kind == CollectiveKind::kAllGather) {
        EXPECT_EQ(after[rank].size(), available.size());
      }
      EXPECT_GE(collective->bytes,
                4.0 * (kind == CollectiveKind::kAllToAll ? before[rank] : available).size());
    }
    return after;
  }

 private:
  int64_t Coordinate(int rank, int axis) const {
    return rank / mesh_.GroupSize(~AxisSet{0} << (axis + 1)) % mesh_.sizes[axis];
  }

  std::vector<int> Group(int rank, AxisSet axes) const {
    std::vector<int> group;
    for (int other = 0; other < mesh_.devices(); ++other) {
      bool same = true;
      for (int axis = 0; axis < mesh_.rank(); ++axis) {
        same &= Contains(axes, axis) || Coordinate(rank, axis) == Coordinate(other, axis);
      }
      if (same) group.push_back(other);
    }
    return group;
  }

  // By the definition: chunks of ceiling size, nested in order.
  bool Owns(const Layout& layout, int rank, const Index& index) const {
    for (const Placement& first : layout.axes) {
      if (!first.split() || first.order != 0) continue;
      int64_t size = first.part.Size(shape_);
      int64_t at = index[first.part.dim] / first.part.inner % size;
      for (int order = 0; order < mesh_.rank(); ++order) {
        for (int axis = 0; axis < mesh_.rank(); ++axis) {
          if (!layout[axis].split() || layout[axis].part != first.part ||
              layout[axis].order != order) {
            continue;
          }
          const int64_t chunk = CeilDiv(size, mesh_.sizes[axis]);
          if (at / chunk != Coordinate(rank, axis)) return false;
          size = std::min(chunk, size - at / chunk * chunk);
          at %= chunk;
        }
      }
    }
    return true;
  }

  std::vector<int64_t> Owned(const Layout& layout, int rank) const {
    std::vector<int64_t> owned;
    Index index(shape_.size());
    do {
      if (Owns(layout, rank, index)) owned.push_back(Offset(index, shape_));
    } while (Advance(index, shape_));
    EXPECT_LE(owned.size(), Elements(LocalShape(layout, shape_, mesh_)));
    return owned;
  }

  static Shard Sum(const Shards& shards, const std::vector<int>& group) {
    Shard sum;
    for (const int member : group) {
      for (const auto [index, value] : shards[member]) sum[index] += value;
    }
    return sum;
  }

  int64_t Noise(int64_t index, int place) {
    return noise_.try_emplace({index, place}, random_.Between(-99, 99)).first->second;
  }

  Shape shape_;
  Mesh mesh_;
  Random& random_;
  std::map<std::pair<int64_t, int>, int64_t> noise_;
};

void CheckPath(Simulation simulation, const Layout& from, const Layout& to,
               const ReshardingPath& path) {
  Shards values = simulation.Deal(from, from.AxesIn(State::kPartial));
  for (const Step& step : path.steps) {
    values = simulation.Apply(values, step.result, step.axes, step.forward, false, false);
  }
  simulation.ExpectRight(values, to, to.AxesIn(State::kPartial));

  Shards gradients = simulation.Deal(to, to.AxesIn(State::kReplicated));
  for (size_t i = path.steps.size(); i-- > 0;) {
    const Step& step = path.steps[i];
    const bool partial = step.from == State::kReplicated;
    gradients = simulation.Apply(gradients, i > 0 ? path.steps[i - 1].result : from, step.axes,
                                 step.backward, partial && step.to == State::kInvariant,
                                 partial && step.to == State::kSplit);
  }
  simulation.ExpectRight(gradients, from, from.AxesIn(State::kReplicated));
}

// The second dimension is 3 x 4, and may also be split whole. Every size is uneven on some mesh.
const TensorType& Type() {
  static const TensorType type{{5, 12}};
  return type;
}
std::vector<Part> Parts() { return {{0}, {1}, {1, 1, 4}, {1, 3, 1}}; }

bool Reachable(const Layout& from, const Layout& to) {
  return (to.AxesIn(State::kPartial) & ~from.AxesIn(State::kPartial)) == 0;
}

TEST(Redistribution, EveryRouteOnOneOrTwoAxesLeavesTheRightElementsAndGradients) {
  Random random(1);
  const Cluster cluster = ShortCluster("2x3xH100");
  for (const Mesh& mesh : {Mesh::Of({6}), Mesh::Of({2, 3}), Mesh::Of({3, 2})}) {
    const MeshTopology topology(cluster, mesh);
    const LayoutGraph layout_graph(Type(), true, Parts(), topology);
    const std::vector<Layout>& layouts = layout_graph.layouts();
    for (int from = 0; from < layouts.size(); ++from) {
      for (int to = 0; to < layouts.size(); ++to) {
        SCOPED_TRACE(FormatLayout(layouts[from], mesh) + " to " + FormatLayout(layouts[to], mesh));
        const ReshardingPath path = layout_graph.Between(from, to);
        ASSERT_EQ(path.seconds < kInfinity, Reachable(layouts[from], layouts[to]));
        if (path.seconds < kInfinity) {
          CheckPath({Type().shape, mesh, random}, layouts[from], layouts[to], path);
        }
        ASSERT_FALSE(HasFailure());
      }
    }
  }
}

TEST(Redistribution, SoDoRandomRoutesOnThreeAxesInAnyOrder) {
  Random random(2);
  const Cluster cluster = ShortCluster("3x4xH100");
  const Mesh mesh = Mesh::Of({2, 3, 2});
  const MeshTopology topology(cluster, mesh);
  const LayoutGraph all(Type(), true, Parts(), topology);
  const auto reversed = [&](Layout layout) {
    const Layout before = layout;
    for (Placement& p : layout.axes) {
      if (p.split()) {
        p.order = static_cast<int8_t>(std::popcount(before.AxesSplitting(p.part)) - 1 - p.order);
      }
    }
    return layout;
  };
  for (int trial = 0; trial < 1500; ++trial) {
    Layout from = random.Pick(all.layouts());
    Layout to = random.Pick(all.layouts());
    if (!Reachable(from, to)) continue;
    ReshardingPath path = all.Between(all.Find(from), all.Find(to));
    if (trial % 2 == 0) {
      from = random.OneIn(2) ? reversed(from) : from;
      to = reversed(to);
      const LayoutGraph pair(Type(), true, from, to, topology);
      ASSERT_GE(pair.Find(to), 0) << FormatLayout(from, mesh) << " to " << FormatLayout(to, mesh);
      path = pair.Between(pair.Find(from), pair.Find(to));
    }
    SCOPED_TRACE(FormatLayout(from, mesh) + " to " + FormatLayout(to, mesh));
    CheckPath({Type().shape, mesh, random}, from, to, path);
    ASSERT_FALSE(HasFailure());
  }
}

TEST(Redistribution, AxesThatMoveAlikeShareOneCollective) {
  const Cluster cluster = ShortCluster("8x8xH100");
  const MeshTopology topology(cluster, Mesh::Of({8, 8}));
  const TensorType weight{{4096, 4096}, DType::kBF16};
  const LayoutGraph layout_graph(weight, true, {{0}, {1}}, topology);
  const auto find = [&](const char* text) {
    return layout_graph.Find(Must(ParseLayout(text, weight.shape, topology.mesh())));
  };
  const ReshardingPath path = layout_graph.Between(find("S(0),S(0)"), find("R,R"));
  ASSERT_EQ(path.steps.size(), 1);
  EXPECT_EQ(path.seconds, 2 * topology.Seconds({CollectiveKind::kAllGather, 3, weight.bytes()}));
}

}  // namespace
}  // namespace shardwright
