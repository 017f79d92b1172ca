// The work of a scan or a causal convolution: as one fused kernel, or as plain ones.
#pragma once

#include "ops_info/work.h"

namespace shardwright {

// What one device has of a scan.
struct LocalScan {
  Gemm gemm;          // Heads of all samples; steps; and the two sides of a head's state.
  double groups = 1;  // Of all samples: the sets of heads that share B and C.
  double forward_bytes = 0, backward_bytes = 0;  // Of the operands and their gradients.
};

// Of its products alone.
double ScanMatmulFlops(const Traits& traits, const LocalScan& scan);

Work ScanWork(const Rule& rule, const LocalScan& scan, Fusion fusion);

}  // namespace shardwright
