// Where to cut the blocks into stages, under any schedule.
//
// A rank's *load* is what its passes take, with what it must recompute and offload in order to fit
// (recomputation.h), and the time before it can start. Loads are quick to find, so they are evened
// out first: from stages of equal time, blocks move from busy ranks to idle ones. The timeline then
// judges those cuts and their neighbours, for as long as one is faster. If there are few ways to
// cut, it judges all.
#pragma once

#include "base/limits.h"
#include "costmodel/step/sharding.h"
#include "strategy/pipeline/recomputation.h"
#include "strategy/space/stop_check.h"

namespace shardwright {

struct StagePartition {
  Staging staging;
  double seconds = kInfinity;
  double excess_bytes = kInfinity;  // Of the fullest rank over the limits; 0 if it fits.
  double work = 0;                  // In the solver's units.
};

// Keeps the pipeline of `start`, and is no worse than its cuts. There must be a block for each
// stage. If nothing fits, the partition with the least excess. If those cuts take longer than
// `cutoff`, no others are tried.
StagePartition PartitionStages(const Job& job, const RecomputeOptions& options,
                               const Staging& start, const StopCheck& should_stop,
                               double cutoff = kInfinity);

// With the cuts of `start`, and Effort::kQuick.
StagePartition ChooseGreedily(const Job& job, const RecomputeOptions& options,
                              const Staging& start);

}  // namespace shardwright
