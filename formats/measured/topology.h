// The matrix that `nvidia-smi topo -m` prints.
#pragma once

#include "absl/status/statusor.h"
#include "formats/measured/lines.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

bool LooksLikeTopology(const std::vector<Words>& lines);
// That of `nvidia-smi topo -p2p`, whose entries are statuses. It is no topology.
bool IsPeerAccessMatrix(const std::vector<Words>& lines);
// The result has no `nvlinks` if the matrix is one that would not show them.
absl::StatusOr<v1::Measurements> ReadTopology(const std::vector<Words>& lines);

}  // namespace shardwright
