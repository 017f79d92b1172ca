// Fits a cluster file to measurements: first its kernels, then its links, then whole steps.
#pragma once

#include "absl/status/statusor.h"
#include "shardwright/v1/planner_service.pb.h"
#include "strategy/space/stop_check.h"

namespace shardwright {

// The cluster with its fitted constants, and the record of the fit.
absl::StatusOr<v1::Cluster> CalibrateCluster(const v1::CalibrateRequest& request, int threads,
                                             const StopCheck& should_stop);

}  // namespace shardwright
