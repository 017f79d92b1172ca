// What Plan.apply keeps beside the copies that a step works on: the module's own parameters and
// their gradients, as DTensors, and the results that it returns.
#pragma once

#include "costmodel/collectives/collectives.h"
#include "costmodel/step/job.h"
#include "costmodel/step/sharding.h"

namespace shardwright {

// Whether the job is estimated as Plan.apply would run it, whatever its graph was read from.
inline bool RunsAsModule(const Job& job) { return job.cluster.runtime.name == kDefaultRuntime; }

// For a parameter in a layout that no DTensor has, such as a fused QKV weight split by head. A
// trained one is copied from the nearest layout that a DTensor does have once a step, and its
// gradient goes back. Any other is copied for each pass, and these are one micro-batch's seconds.
struct RelayoutCost {
  RelayoutCost(const Job& job, const Tensor& parameter, const Layout& layout,
               const MeshTopology& topology);

  double bytes = 0, seconds = 0;
};

// The most that such copies of weights without a gradient hold: two blocks' worth.
double FrozenRelayoutBytes(const Job& job, const Sharding& sharding);

// What a step's results take once it has made them: on their way to the caller, and their gradients
// on the way back.
double ResultBytes(const Model& model, const Sharding& sharding);
double ResultSeconds(const Job& job, const Sharding& sharding, const MeshTopology& topology);

}  // namespace shardwright
