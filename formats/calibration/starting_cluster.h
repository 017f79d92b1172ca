// The cluster that a calibration starts from: what the user gave, and what the measurements say of
// its device and its shape.
#pragma once

#include <array>
#include <vector>

#include "absl/status/statusor.h"
#include "base/text.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

struct StartingCluster {
  static absl::StatusOr<StartingCluster> From(const v1::CalibrateRequest& request,
                                              Warnings& warnings);

  v1::Cluster cluster;  // It has a network level, if only of size 1.
  // For the node and the network: the user gave the bandwidth, and no calibration did.
  std::array<bool, 2> stated_bandwidth = {};
  int64_t network_cards = 0;  // Of a node; 0 if not known.
  // The bandwidths that a topology or an assumption has set here, and those that an earlier
  // calibration did.
  std::vector<v1::Calibration::Figure> constants, earlier_constants;
};

}  // namespace shardwright
