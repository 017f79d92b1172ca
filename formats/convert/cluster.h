#pragma once

#include "costmodel/cluster.h"
#include "shardwright/v1/cluster.pb.h"

namespace shardwright {

// Checks a cluster and fills in what it leaves out, noting each assumption. A `nic_gbps` above 0
// overrides every level above the node.
absl::StatusOr<Cluster> ClusterFromProto(const v1::Cluster& cluster, double nic_gbps);

// With every figure stated.
v1::Cluster ClusterToProto(const Cluster& cluster);

}  // namespace shardwright
