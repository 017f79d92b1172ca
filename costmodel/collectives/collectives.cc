#include "costmodel/collectives/collectives.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "costmodel/hardware/nvlink.h"

namespace shardwright {
namespace {

// The fewest members of one group that share a block of `block` consecutive ranks.
int64_t MembersTogether(const Mesh& mesh, AxisSet axes, int64_t block) {
  int64_t together = 1;
  int64_t stride = 1;
  for (int axis = mesh.rank() - 1; axis >= 0;) {
    // Adjacent axes that are all in the group, or all outside it, act as one.
    const bool inside = Contains(axes, axis);
    int64_t size = 1;
    for (; axis >= 0 && (Contains(axes, axis) == inside || mesh.sizes[axis] == 1); --axis) {
      size *= mesh.sizes[axis];
    }
    if (inside && block % stride == 0) together *= std::gcd(size, block / stride);
    stride *= size;
  }
  return together;
}

// A switch sums only for groups larger than this; NCCL's rings are as fast for the others.
constexpr double kLargestRingGroup = 4;

double LaunchSeconds(const Cluster& cluster) {
  return cluster.device.launch_seconds +
         (cluster.device.synchronous ? cluster.runtime.LaunchSeconds() : 0);
}

// For a kind whose every byte must cross the link, and so cannot beat its bandwidth.
double WithinWire(const Link& link, double factor) { return std::min(factor, 1 / link.efficiency); }

double TransferSeconds(double latency, double wire, double fill_share) {
  return latency + wire + fill_share * std::sqrt(latency * wire);
}

// The share of a token's rows that is left if each of so many equal `parts` of the experts gets it
// at most once. Its choices are taken to be random.
double DistinctShare(const Routing& routing, double parts) {
  const auto experts = static_cast<double>(routing.experts);
  const int64_t choices = std::min(routing.choices, routing.experts);
  double missed = 1;  // The chance that it chooses none of one part's.
  for (int64_t i = 0; i < choices && missed > 0; ++i) {
    missed *= std::max(1 - experts / parts / (experts - static_cast<double>(i)), 0.0);
  }
  return std::min(parts * (1 - missed) / static_cast<double>(routing.choices), 1.0);
}

}  // namespace

Collective AsSent(Collective collective, DType dtype, bool narrow, const Runtime& runtime) {
  const bool reduces = collective.kind == CollectiveKind::kAllReduce ||
                       collective.kind == CollectiveKind::kReduceScatter;
  if (reduces &&
      (dtype == DType::kBF16 || (dtype == DType::kF16 && runtime.execution.gradient_type))) {
    collective.bytes *= runtime.ReductionBytes() / DTypeBytes(dtype);
  }
  // Only with one scale for the whole tensor can each rank cast its own shard.
  if (collective.kind == CollectiveKind::kAllGather && narrow && runtime.gathers_narrow_weights &&
      runtime.execution.recipe == Recipe::kFp8 && IsFloat(dtype)) {
    collective.bytes *= FactsOf(Recipe::kFp8).bytes / DTypeBytes(dtype);
  }
  return collective;
}

double SendSeconds(const Cluster& cluster, int ranks, int from, int to, double bytes) {
  const int64_t run = cluster.devices() / ranks;
  const int64_t first = std::min(from, to) * run;
  const int64_t last = (std::max(from, to) + 1) * run - 1;
  double latency = 0;
  double wire = 0;
  int64_t block = 1;
  const auto tiers = cluster.Tiers();
  for (const Tier& level : tiers) {
    if (from == to || first / block == last / block) break;
    // What leaves a node goes straight to the device's own network card.
    if (block == tiers.front().size) latency = wire = 0;
    block *= level.size;
    if (level.size == 1) continue;
    const Link& link = *level.link;
    latency += link.start_seconds + link.latency_seconds;
    const double share = link.efficiency * WithinWire(link, link.send_factor);
    wire = std::max(wire, bytes / (link.BytesPerSecondAmong(2) * share));
  }
  // A send has no ring to fill.
  return cluster.runtime.communication_factor * (latency + LaunchSeconds(cluster) + wire);
}

MeshTopology::MeshTopology(const Cluster& cluster, Mesh mesh)
    : device_(cluster.device), runtime_(cluster.runtime), mesh_(std::move(mesh)) {
  device_.launch_seconds = LaunchSeconds(cluster);
  if (!cluster.levels.empty() && !IsAsFastAsNvlink(cluster.levels[0].link.bytes_per_second)) {
    runtime_.dispatches_once = false;
  }
  for (AxisSet axes = 1; axes < 1U << mesh_.rank(); ++axes) groups_[axes] = Measure(cluster, axes);
}

MeshTopology::Group MeshTopology::Measure(const Cluster& cluster, AxisSet axes) const {
  const auto size = static_cast<double>(mesh_.GroupSize(axes));
  Group group;
  double switched = kInfinity;
  double below = 1;  // Members within one block of the level below.
  int64_t block = 1;
  const auto tiers = cluster.Tiers();
  for (const Tier& level : tiers) {
    block *= level.size;
    const auto within = static_cast<double>(MembersTogether(mesh_, axes, block));
    if (within <= below) continue;
    const Link& link = *level.link;
    const double rate = link.BytesPerSecondAmong(within / below) * link.efficiency *
                        (1 - (1 - link.pair_factor) * std::pow(2 / size, link.pair_decay));
    group.leaves_nodes = &level != tiers.data();
    group.fill_share = std::max(group.fill_share, link.fill_share);
    group.latency_seconds += link.latency_seconds * std::log2(within / below);
    group.start_seconds = std::max(group.start_seconds, link.start_seconds);
    const double ring = (size - 1) / size / (rate * below);
    group.ring = std::max(group.ring, ring);
    group.all_reduce = std::max(group.all_reduce, 2 * ring / link.all_reduce_factor);
    // A node's own links carry only what stays in it; a network carries all that leaves a block.
    const double crossing = (group.leaves_nodes ? size : within) - below;
    const double exchanging = rate * WithinWire(link, link.all_to_all_factor);
    group.all_to_all = std::max(group.all_to_all, crossing / size / exchanging);
    if (group.leaves_nodes) {
      group.nodes = std::max(group.nodes, size / below);
      group.leaving = std::max(group.leaving, crossing / size / exchanging);
    } else {
      group.passing_on = crossing / within / exchanging;
    }
    group.send = std::max(group.send, 1 / (link.BytesPerSecondAmong(2) * link.efficiency *
                                           WithinWire(link, link.send_factor)));
    group.hop_seconds = std::max(group.hop_seconds, link.start_seconds + link.latency_seconds);
    if (below == 1 && within == size && size > kLargestRingGroup &&
        link.switch_reduction_efficiency > 0) {
      switched = 1 / (link.bytes_per_second * link.switch_reduction_efficiency);
    }
    below = within;
  }
  group.all_reduce = std::min(group.all_reduce, switched);
  return group;
}

double MeshTopology::WireSeconds(const Collective& collective) const {
  const Group& group = groups_[collective.axes];
  if (collective.kind == CollectiveKind::kAllReduce) return collective.bytes * group.all_reduce;
  if (collective.kind != CollectiveKind::kAllToAll) return collective.bytes * group.ring;
  if (collective.routing.choices == 0 || !runtime_.dispatches_once) {
    return collective.bytes * group.all_to_all;
  }
  const auto devices = static_cast<double>(mesh_.GroupSize(collective.axes));
  return collective.bytes * std::max(group.leaving * DistinctShare(collective.routing, group.nodes),
                                     group.passing_on * DistinctShare(collective.routing, devices));
}

double MeshTopology::Seconds(const Collective& collective) const {
  const Group& group = groups_[collective.axes];
  if (group.ring == 0) return 0;
  if (collective.kind == CollectiveKind::kSendRecv) {
    return runtime_.communication_factor *
           (device_.launch_seconds + group.hop_seconds + collective.bytes * group.send);
  }
  const double turns = collective.kind == CollectiveKind::kAllReduce ? 2 : 1;
  const double latency =
      device_.launch_seconds + group.start_seconds + turns * group.latency_seconds;
  const bool dispatches = collective.routing.choices > 0 && runtime_.dispatches_once;
  return (dispatches ? runtime_.dispatch_factor : runtime_.communication_factor) *
         TransferSeconds(latency, WireSeconds(collective), group.fill_share);
}

double MeshTopology::BucketedSeconds(const Collective& collective, double bucket_bytes) const {
  if (collective.bytes >= bucket_bytes) return Seconds(collective);
  return Seconds({collective.kind, collective.axes, bucket_bytes}) * collective.bytes /
         bucket_bytes;
}

}  // namespace shardwright
