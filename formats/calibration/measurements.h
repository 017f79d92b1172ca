// From measurements to the timings that a fit takes. Errors name the timing at fault.
#pragma once

#include <vector>

#include "calibration/timings.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

absl::Status CheckSeconds(double seconds);

absl::Status AddKernelTimings(const v1::Measurements& given, const Cluster& cluster,
                              std::vector<Timing>& timings);

// Only those within a node, or only those between nodes. The cluster must have a network level.
// `cards` are a node's network cards, or 0 if they are not known.
absl::Status AddCollectiveTimings(const v1::Measurements& given, const Cluster& cluster,
                                  bool between_nodes, int64_t cards, std::vector<Timing>& timings);

// The cluster that a step of `source` ran on: another, or `calibrated` at the step's own size.
v1::Cluster ClusterOfStep(const v1::StepTiming& step, const v1::Measurements& source,
                          const v1::Cluster& calibrated);

}  // namespace shardwright
