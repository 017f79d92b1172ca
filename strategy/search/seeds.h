// The conventional layouts from which a search starts.
#pragma once

#include <vector>

#include "strategy/baselines/sweep.h"
#include "strategy/intra_op/mesh_search.h"
#include "strategy/pipeline/stage_partitioning.h"

namespace shardwright {

// A conventional layout with the best cuts and recomputation for it.
struct Seed {
  ParallelConfig ConfigIn(const Workload& workload) const {
    return {workload.MicroModel(spec.micro_batches), partition.staging};
  }

  LayoutSpec spec;
  StagePartition partition;
};

// Those that fit, fastest first. No two have the same pipeline and micro-batches. If `quick`, only
// the most promising few are tried.
absl::StatusOr<std::vector<Seed>> PartitionSeeds(const Workload& workload,
                                                 absl::Span<const LayoutSpec> layouts,
                                                 const Choices& fixed, bool quick, ThreadPool& pool,
                                                 const StopCheck& should_stop);

}  // namespace shardwright
