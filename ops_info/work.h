// The work that a strategy leaves to its busiest device, counted from local shapes.
#pragma once

#include <vector>

#include "ops_info/strategy.h"

namespace shardwright {

// `batch` products of [rows, inner] by [inner, columns].
struct Gemm {
  double batch = 1, rows = 1, columns = 1, inner = 1;

  double flops() const { return 2 * batch * rows * columns * inner; }
};

struct KernelWork {
  double flops = 0;
  double bytes = 0;           // Read from and written to device memory.
  Gemm gemm;                  // For a contraction.
  double plain_launches = 0;  // If it stands for a loop of plain kernels: how many run.
};

// A collective that the operator itself makes: an all-reduce of statistics, or an all-to-all.
struct Exchange {
  AxisSet axes = 0;
  double bytes = 0;
  bool backward = false;
  bool all_to_all = false;
};

struct Work {
  std::vector<KernelWork> forward, backward;
  std::vector<Exchange> exchanges;
  double extra_saved_bytes = 0;  // Kept for backward, beside any operands.
  double scratch_bytes = 0;      // Held only while the operator runs, in either direction.
};

// How scans, and attention with sinks or a soft cap, run: each as a kernel written for it, or as
// PyTorch's plain kernels, which write out what lies between them.
enum class Fusion : uint8_t { kFused, kPlain };

Work LocalWork(const Rule& rule, const Strategy& strategy, const Mesh& mesh,
               Fusion fusion = Fusion::kFused);

// Whether causal attention that is split by queries evens out its work. Each rank then trades the
// second half of its queries, and of its results, with the rank as far from the other end.
bool BalancesQueries(const Rule& rule, const Strategy& strategy, const Mesh& mesh);

// Whether it is causal attention that one fused kernel cannot do without a mask of queries times
// keys: it has a window or chunks, or its queries are split.
bool NeedsBlocks(const Rule& rule, const Strategy& strategy);

// Two for each multiply-add of the unsharded matmul, convolution, scan or attention, with causal
// attention counting half. Zero for other operators.
double MatmulFlops(const Rule& rule);

}  // namespace shardwright
