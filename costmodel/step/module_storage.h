// What Plan.apply keeps beside the copies that a step works on: the module's own parameters and
// their gradients, as DTensors.
#pragma once

#include "costmodel/collectives/collectives.h"
#include "costmodel/step/job.h"

namespace shardwright {

// Whether the job is estimated as Plan.apply would run it, whatever its graph was read from.
inline bool RunsAsModule(const Job& job) { return job.cluster.runtime.name == kDefaultRuntime; }

// For a trained parameter in a layout that no DTensor has, such as a fused QKV weight split by
// head. Once a step it is copied from the nearest one that does, and its gradient goes back.
struct RelayoutCost {
  RelayoutCost(const Job& job, const Tensor& parameter, const Layout& layout,
               const MeshTopology& topology);

  double bytes = 0, seconds = 0;
};

}  // namespace shardwright
