// The communication that a product's strategy forces on activations, whatever other operators do.
//
// A result that is a partial sum over k devices is reduced before any nonlinear operator reads it,
// which takes (k - 1) / devices of its bytes from each device. Likewise, going back, for the
// gradient of an input that k devices share. The reduction lies somewhere on a path through the
// graph, and no value is on two paths of one kind, so nothing is counted twice.
//
// A path may end at a product that can pass the sum on. All k devices then repeat that product, and
// so a path's cost is capped by that product's time, and is refunded to it if it does.
#pragma once

#include <vector>

#include "passes/model.h"

namespace shardwright {

struct ForcedTraffic {
  int operand;
  double bytes;            // The smallest value's on the path, once for each direction.
  double cap = kInfinity;  // Seconds of the whole operator that could take the reduction's place.
  double share = 1;        // Products that read one value share its gradient's reduction.
  bool crosses = false;    // It may run in another block.

  auto operator<=>(const ForcedTraffic&) const = default;
};

struct OpTraffic {
  std::vector<ForcedTraffic> forced;
  std::vector<ForcedTraffic> refunds;  // The paths that end here.

  auto operator<=>(const OpTraffic&) const = default;
};

struct TrafficOptions {
  double gather_share = 1;  // Of an activation's bytes, what an all-gather moves at least.
  bool ring_attention = false;
};

// By operator. `seconds` has each rule's time on one device, and `repeats` how many blocks of the
// whole model each block stands for.
std::vector<OpTraffic> FindForcedTraffic(const Model& model, const std::vector<double>& seconds,
                                         const std::vector<double>& repeats,
                                         const TrafficOptions& options);

}  // namespace shardwright
