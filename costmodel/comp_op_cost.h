// What one operator costs under one strategy, on the device that has the most to do.
//
// Each kernel is priced by a roofline: its launch, plus the times that arithmetic and memory
// traffic would take alone, added in quadrature so that the corner between them is round.
#pragma once

#include <vector>

#include "costmodel/collectives.h"
#include "ops_info/work.h"

namespace shardwright {

struct CompOpCost {
  struct Pass {
    double flops = 0;
    double memory_traffic_bytes = 0;
    double compute_seconds = 0;
    double communication_seconds = 0;     // Of `collectives`.
    std::vector<Collective> collectives;  // The operator's own, such as a split softmax's.
  };

  CompOpCost(const Rule& rule, const Strategy& strategy, const Fabric& fabric);

  double seconds() const {
    return forward.compute_seconds + forward.communication_seconds + backward.compute_seconds +
           backward.communication_seconds;
  }

  Pass forward, backward;
  double result_bytes = 0;
  double saved_operand_bytes = 0;  // Operands that backward reads, in the operator's own layouts.
  double extra_saved_bytes = 0;    // What else it keeps for backward, such as a dropout mask.
  double scratch_bytes = 0;        // Held only while it runs.
};

// A kernel that only reads and writes `bytes` in all.
double CopySeconds(const Device& device, double bytes);

// Adding up the `count` gradients, of `bytes` each, that come back to one tensor.
double AccumulationSeconds(const Device& device, int count, double bytes);

}  // namespace shardwright
