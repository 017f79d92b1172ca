#include "ops_info/scan_work.h"

#include <algorithm>
#include <cmath>

#include "base/limits.h"

namespace shardwright {
namespace {

// Going backward, a scan runs forward again, and each product has two gradients.
constexpr double kScanBackwardFlops = 3;
// For each element of the selective scan's state in each step, by its authors' count.
constexpr double kSelectiveFlops = 9;
// The steps between the states that the fused selective scan keeps.
constexpr double kSelectiveKeptEvery = 2048;

// How _runtime/kernels/scans.py runs a scan: in segments, each of them made of chunks. The counts
// are of its PyTorch calls, and tests/python/test_scan_costs.py measures them.
struct PlainScan {
  double chunk, segment;                         // In steps.
  double forward_passes, backward_passes, held;  // In multiples of Intermediates().
  double forward_launches, backward_launches;    // For each segment.
};

PlainScan PlainScanOf(Scan scan) {
  switch (scan) {
    case Scan::kSelective:
      return {16, 256, 17, 70, 7.5, 77, 370};
    case Scan::kChunked:
      return {64, 512, 13, 41, 6, 58, 184};
    case Scan::kDelta:
      return {64, 512, 19, 61, 7.5, 105, 306};
    case Scan::kChannelDelta:
      return {16, 128, 11, 34, 3.5, 100, 292};
    case Scan::kNone:
    case Scan::kConvolution:
      break;
  }
  return {1, kInfinity, 6, 15, 4.5, 6, 13};
}

// The elements that a head works out for one step: its pairs with the other steps of its chunk,
// its share of the chunk's state, and copies of its own operands.
double Intermediates(Scan scan, const Gemm& gemm, double chunk) {
  if (scan == Scan::kConvolution) return 1;
  if (scan == Scan::kSelective) return gemm.inner;
  const double pairs = scan == Scan::kChannelDelta ? chunk * gemm.inner : chunk;
  const double own = gemm.columns + (scan == Scan::kChunked ? 0 : gemm.inner);
  return pairs + gemm.inner * gemm.columns / chunk + own;
}

double ChunkFlops(Scan kind, const LocalScan& scan, double chunk) {
  const Gemm& gemm = scan.gemm;
  const double pairs = 2 * gemm.rows * std::min(chunk, gemm.rows);
  switch (kind) {
    case Scan::kChunked:  // C B', and that times x; writing the state, and reading it.
      return pairs * (scan.groups * gemm.inner + gemm.batch * gemm.columns) + 2 * gemm.flops();
    case Scan::kDelta:
    case Scan::kChannelDelta:
      // K K', Q K', solving for the keys and the values, and the scores times the new values; then
      // reading the state twice, and writing it.
      return pairs * gemm.batch * (3 * gemm.inner + 2 * gemm.columns) + 3 * gemm.flops();
    default:
      return gemm.flops();
  }
}

// Selective scans and convolutions use no tensor cores.
double ArithmeticOf(Scan kind, const LocalScan& scan, double chunk) {
  return ChunkFlops(kind, scan, chunk) * (kind == Scan::kSelective ? kSelectiveFlops / 2 : 1);
}

}  // namespace

double ScanMatmulFlops(const Traits& traits, const LocalScan& scan) {
  return ChunkFlops(traits.scan, scan, static_cast<double>(traits.chunk));
}

Work ScanWork(const Rule& rule, const LocalScan& scan, Fusion fusion) {
  const Scan kind = rule.traits.scan;
  const Gemm& gemm = scan.gemm;
  const bool convolves = kind == Scan::kConvolution;
  const double width = std::max(DTypeBytes(rule.operands[0].type.dtype), convolves ? 1 : 4);
  const double state = convolves ? 0 : gemm.batch * gemm.inner * gemm.columns * width;
  Work work;
  if (fusion == Fusion::kFused) {
    // The state after each chunk is written and read. Backward makes those again, and their
    // gradients.
    const auto chunk = static_cast<double>(rule.traits.chunk);
    const bool selects = kind == Scan::kSelective;
    const double states = state * std::ceil(gemm.rows / (selects ? kSelectiveKeptEvery : chunk));
    const double flops = ArithmeticOf(kind, scan, chunk);
    work.forward = {{flops, scan.forward_bytes + 2 * states, gemm}};
    work.backward = {{kScanBackwardFlops * flops, scan.backward_bytes + 4 * states, gemm}};
    work.extra_saved_bytes = selects ? states : 0;
    work.scratch_bytes = 2 * states;
  } else {
    const PlainScan plain = PlainScanOf(kind);
    const double chunk = std::min(plain.chunk, gemm.rows);
    const double segments = std::max(std::ceil(gemm.rows / plain.segment), 1.0);
    const double step = gemm.batch * Intermediates(kind, gemm, chunk) * width;
    const double flops = ArithmeticOf(kind, scan, chunk);
    work.forward = {{flops, scan.forward_bytes + plain.forward_passes * step * gemm.rows, gemm,
                     segments * plain.forward_launches}};
    work.backward = {{kScanBackwardFlops * flops,
                      scan.backward_bytes + plain.backward_passes * step * gemm.rows, gemm,
                      segments * plain.backward_launches}};
    work.extra_saved_bytes = state * segments;
    work.scratch_bytes = plain.held * step * std::min(plain.segment, gemm.rows);
  }
  if (!rule.has_backward()) {
    work.backward.clear();
    work.extra_saved_bytes = 0;
  }
  return work;
}

}  // namespace shardwright
