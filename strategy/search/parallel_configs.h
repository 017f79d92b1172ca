// Which micro-batches, pipelines and recomputation are worth an operator-level search, and on which
// meshes.
#pragma once

#include <optional>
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

// Those that fit, fastest first.
absl::StatusOr<std::vector<Seed>> PartitionSeeds(const Workload& workload, const Sweep& sweep,
                                                 std::optional<Recompute> level, ThreadPool& pool,
                                                 const StopCheck& should_stop);

// The first few that are near the best, preferring those of different pipeline depths.
std::vector<ParallelConfig> PromisingConfigs(const Workload& workload,
                                             const std::vector<Seed>& seeds);

// With one stage, one micro-batch and no recomputation, as far as `fixed` allows.
ParallelConfig SimplestConfig(const Workload& workload, const Choices& fixed);

// Those in which least memory is likely to be found. They do not depend on the job's limit.
std::vector<ParallelConfig> LeanestConfigs(const Workload& workload, const Choices& fixed);

// Around the configuration of a plan: as it is, with fewer launches, with less recomputed, and with
// larger or smaller micro-batches.
std::vector<ParallelConfig> NearbyConfigs(const Workload& workload, const Choices& fixed,
                                          const EvaluatedSharding& plan);

// With the next larger and smaller number of stages at each rank.
std::vector<Pipeline> NearbyPipelines(const Choices& fixed, const EvaluatedSharding& plan);

// Whether a small batch arrives alike on the searched mesh and its target. It fills only the outer
// axes, and a coarsening must not merge those with the rest.
bool InputsArriveAlike(const Model& model, const MeshChoice& mesh);

}  // namespace shardwright
