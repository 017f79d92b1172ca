// The cluster that this process runs in: `--cluster local`.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "shardwright/v1/cluster.pb.h"

namespace shardwright {

inline constexpr std::string_view kLocalCluster = "local";

// A launcher's ranks, or else a Slurm allocation's devices, or else those of this machine. The
// device is what nvidia-smi reports here. What had to be assumed is in the cluster's warnings.
absl::StatusOr<v1::Cluster> DescribeLocalCluster();

}  // namespace shardwright
