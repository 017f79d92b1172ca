// The parts of the blocks' traces that need no play.
#pragma once

#include <vector>

#include "costmodel/step/collective_counts.h"
#include "costmodel/step/job.h"
#include "costmodel/step/resharding_graph.h"

namespace shardwright {

// What lasts the whole step, and what is done once in it. `calls` may be null.
void AddPerStepWork(const Job& job, const MeshTopology& topology, const Sharding& sharding,
                    const ReshardingGraph& reshardings, std::vector<BlockTrace>& traces,
                    CollectiveCounts* calls);

// What a pipeline would send into each block, were it cut there.
void AddBoundaryTensors(const Job& job, const Sharding& sharding, std::vector<BlockTrace>& traces,
                        CollectiveCounts* calls);

// For the copies of a tied parameter, on these ascending ranks, to add up their gradients.
double TiedSeconds(const Cluster& cluster, const Pipeline& pipeline, const std::vector<int>& ranks,
                   double bytes);

}  // namespace shardwright
