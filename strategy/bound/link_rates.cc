#include "strategy/bound/link_rates.h"

#include <algorithm>
#include <numeric>

#include "strategy/space/workload.h"

namespace shardwright {

LinkRates::LinkRates(const Cluster& cluster, int64_t devices)
    : cluster_(cluster), devices_(devices) {
  const auto tiers = cluster.Tiers();
  node_ = std::gcd(devices, tiers.front().size);
  const auto seconds = [&](double rate) {
    return rate > 0 ? cluster.runtime.communication_factor / rate : 0;
  };
  for (ByteSeconds* own : {&ring_, &summing_}) {
    double inside = 0;
    double network = 0;
    for (const Tier& tier : tiers) {
      const bool inner = &tier == tiers.data();
      if (tier.size == 1 || (inner ? node_ == 1 : node_ == devices)) continue;
      const Link& link = *tier.link;
      const double ring = link.BytesPerSecondAmong(static_cast<double>(tier.size)) *
                          link.efficiency * std::max(link.pair_factor, 1.0);
      const double summing = std::max(ring * link.all_reduce_factor,
                                      2 * link.bytes_per_second * link.switch_reduction_efficiency);
      double& fastest = inner ? inside : network;
      fastest = std::max({fastest, ring, own == &ring_ ? summing / 2 : summing});
    }
    // A collective that leaves its nodes may pool their cards.
    const double leaving = std::clamp(inside, network, static_cast<double>(node_) * network);
    *own = {seconds(std::max(inside, network)), seconds(network), seconds(inside + leaving)};
  }
}

double LinkRates::Seconds(Collective collective, int64_t ways, int64_t in_node) {
  std::vector<MeshTopology>& placements = placements_[{ways, in_node}];
  if (placements.empty()) {
    const int64_t nodes = devices_ / node_;
    for (const int64_t inner : Divisors(std::gcd(ways, in_node))) {
      const int64_t outer = ways / inner;
      // The second has groups that do not start where nodes do.
      placements.emplace_back(cluster_, nodes % outer == 0
                                            ? Mesh::Of({nodes / outer, outer, node_ / inner, inner})
                                            : Mesh::Of({1, outer, devices_ / ways, inner}));
    }
  }
  collective.axes = 0b1010;
  double least = kInfinity;
  for (const MeshTopology& each : placements) least = std::min(least, each.Seconds(collective));
  return least;
}

}  // namespace shardwright
