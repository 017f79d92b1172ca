// The least that communication takes among the devices of one stage, on any mesh.
#pragma once

#include <map>

#include "costmodel/collectives/collectives.h"

namespace shardwright {

// Seconds for each byte that a device sends.
struct ByteSeconds {
  double any = 0;      // On the fastest link.
  double network = 0;  // Through its network card.
  double both = 0;     // Shared between the links inside a node and those between nodes.
};

// Not thread-safe. The cluster must outlive it.
class LinkRates {
 public:
  LinkRates(const Cluster& cluster, int64_t devices);

  int64_t devices() const { return devices_; }
  int64_t node() const { return node_; }  // How many of them share the innermost link.
  // In an all-gather or a reduce-scatter, or in an all-reduce that does the work of only one.
  const ByteSeconds& ring() const { return ring_; }
  // The same, or in an all-reduce that counts as two.
  const ByteSeconds& summing() const { return summing_; }

  // Of a collective among so many devices, wherever they lie, if no more than `in_node` of them
  // share a node. Its axes are ignored.
  double Seconds(Collective collective, int64_t ways, int64_t in_node);

 private:
  const Cluster& cluster_;
  int64_t devices_, node_;
  ByteSeconds ring_, summing_;
  // By ways and in_node. The collective is over their last axis, and the third from the end.
  std::map<std::pair<int64_t, int64_t>, std::vector<MeshTopology>> placements_;
};

}  // namespace shardwright
