#include "ops_info/work.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops_info/expert_work.h"
#include "ops_info/fused_kernels.h"
#include "ops_info/gradient.h"
#include "ops_info/scan_work.h"

namespace shardwright {
namespace {

constexpr double kCountBytes = 8;
constexpr int64_t kAlignmentBytes = 16;  // Of the loads that feed tensor cores.
// Fused attention recomputes the scores going backward: five products against two.
constexpr double kAttentionBackwardFlops = 2.5;
// How _runtime/kernels/tile_kernels.py caps scores: the queries of a block; its passes over their
// scores and its kernels, each way; and the copies of them that it holds.
constexpr double kCappedQueries = 256;
constexpr double kCappedForwardPasses = 12.5, kCappedBackwardPasses = 28;
constexpr double kCappedForwardLaunches = 20, kCappedBackwardLaunches = 28;
constexpr double kCappedCopies = 5;

double LocalSize(const Rule& rule, const Strategy& strategy, int factor, const Mesh& mesh) {
  return static_cast<double>(
      CeilDiv(rule.factors[factor].size, mesh.GroupSize(AxesSplitting(strategy, factor))));
}

Gemm LocalGemm(const Rule& rule, const Strategy& strategy, const Mesh& mesh) {
  Gemm gemm;
  for (int f = 0; f < rule.factors.size(); ++f) {
    const double size = LocalSize(rule, strategy, f, mesh);
    const GemmRole role = rule.factors[f].role;
    if (role == GemmRole::kBatch) gemm.batch *= size;
    if (role == GemmRole::kRows) gemm.rows *= size;
    if (role == GemmRole::kColumns) gemm.columns *= size;
    if (role == GemmRole::kInner) gemm.inner *= size;
  }
  return gemm;
}

// Whether the size of `role` is a multiple of `elements` on every rank, the last included. So no
// split aligns a size that is not aligned as a whole.
bool IsMultipleOf(int64_t elements, GemmRole role, const Rule& rule, const Strategy& strategy,
                  const Mesh& mesh) {
  for (int f = 0; f < rule.factors.size(); ++f) {
    if (rule.factors[f].role != role) continue;
    const auto chunk = static_cast<int64_t>(LocalSize(rule, strategy, f, mesh));
    elements /= std::gcd(elements, std::gcd(rule.factors[f].size, chunk));
  }
  return elements == 1;
}

// The features lie innermost in every operand, in either pass. The count of rows does not matter.
void MarkUnaligned(const Rule& rule, const Strategy& strategy, const Mesh& mesh, Work& work) {
  const int width = DTypeBytes(rule.output(0).type.dtype);
  if (width >= DTypeBytes(DType::kF32)) return;  // It uses no tensor cores.
  const int64_t elements = kAlignmentBytes / (rule.traits.recipe == Recipe::kWide ? width : 1);
  const auto aligned = [&](GemmRole role) {
    return IsMultipleOf(elements, role, rule, strategy, mesh);
  };
  if (aligned(GemmRole::kInner) && (rule.traits.padded_columns || aligned(GemmRole::kColumns))) {
    return;
  }
  for (std::vector<KernelWork>* pass : {&work.forward, &work.backward}) {
    for (KernelWork& kernel : *pass) kernel.unaligned = kernel.flops > 0;
  }
}

// The keys in attention's cache, which come before its first query. With a cache, the scores' keys
// are not just those of the second input.
double PastKeys(const Rule& rule) {
  const auto keys = std::ranges::find(rule.factors, GemmRole::kColumns, &Factor::role);
  if (keys == rule.factors.end() || keys->parts[1]) return 0;
  const Gemm whole = LocalGemm(rule, {}, Mesh{});
  return std::max(whole.columns - whole.rows, 0.0);
}

// The share of its scores that the busiest rank of a causal attention computes. Without chunks that
// is the rank with the last queries, which see nearly every key.
double CausalShare(const Rule& rule, const Gemm& local) {
  const double all_rows = LocalGemm(rule, {}, Mesh{}).rows;
  if (const auto chunk = static_cast<double>(rule.traits.chunk); chunk > 0) {
    const auto before = [chunk](double row) {
      const double rest = std::fmod(row, chunk);
      return ((row - rest) * chunk + rest * rest) / 2;
    };
    double most = 0;
    for (int64_t rank = 0; static_cast<double>(rank) * local.rows < all_rows; ++rank) {
      const double first = static_cast<double>(rank) * local.rows;
      most = std::max(most, before(std::min(first + local.rows, all_rows)) - before(first));
    }
    return most / (local.rows * local.columns);
  }
  const double window =
      rule.traits.window > 0 ? static_cast<double>(rule.traits.window) / local.columns : 1;
  const auto scores_up_to = [w = std::min(window, 1.0)](double x) {
    return x <= w ? x * x / 2 : w * (x - w / 2);
  };
  const double own = local.rows / (all_rows + PastKeys(rule));
  return (scores_up_to(1) - scores_up_to(1 - own)) / own;
}

void AddExchanges(const Rule& rule, const Strategy& strategy, const Mesh& mesh, Work& work) {
  AxisSet statistics = 0;
  AxisSet summed = 0;
  if (rule.input_count == 0) return;
  double row_bytes = std::max(rule.traits.statistic_bytes, DTypeBytes(rule.operands[0].type.dtype));
  for (int f = 0; f < rule.factors.size(); ++f) {
    const Factor& factor = rule.factors[f];
    if (factor.kind == FactorKind::kSummed) summed |= AxesSplitting(strategy, f);
    if (factor.kind == FactorKind::kStatistics) {
      statistics |= AxesSplitting(strategy, f);
    } else if (factor.parts[0]) {
      row_bytes *= LocalSize(rule, strategy, f, mesh);
    }
  }
  if (summed != 0 && rule.traits.counts_rows) work.exchanges.push_back({summed, kCountBytes});
  if (statistics == 0) return;
  const int chunks = rule.operands[0].chunked ? kLossChunks : 1;
  for (const int count : rule.traits.forward_statistics) {
    work.exchanges.insert(work.exchanges.end(), chunks, {statistics, count * row_bytes / chunks});
  }
  if (!rule.has_backward()) return;
  for (const int count : rule.traits.backward_statistics) {
    work.exchanges.push_back({statistics, count * row_bytes, true});
  }
}

// Local bytes of an operator's operands, summed in the ways that the kernels need.
struct Traffic {
  double forward = 0, backward = 0, results = 0, largest_elements = 0, first_elements = 0;
};

Traffic CountTraffic(const Rule& rule, const Strategy& strategy, const Mesh& mesh) {
  Traffic traffic;
  std::vector<double> bytes(rule.operands.size());
  for (int i = 0; i < bytes.size(); ++i) {
    bytes[i] = LocalBytes(FactorLayout(rule, strategy, i), rule.operands[i].type, mesh);
    if (i >= rule.input_count) traffic.results += bytes[i];
  }
  bool reduces_gradient = !rule.traits.free_backward;
  for (int i = 0; i < bytes.size(); ++i) {
    const Operand& operand = rule.operands[i];
    const double read =
        i == rule.traits.sparse_input ? std::min(bytes[i], traffic.results) : bytes[i];
    if (!operand.fused) traffic.forward += read;
    if (operand.saved) traffic.backward += bytes[i];
    const bool handed_on =
        rule.traits.free_backward && i < rule.input_count && bytes[i] == traffic.results;
    if (operand.gradient && !handed_on) {
      if (!operand.fused) traffic.backward += bytes[i];
      reduces_gradient |= i < rule.input_count;
    }
    const double width = StoredBytes(operand.type.dtype);
    traffic.largest_elements = std::max(traffic.largest_elements, read / width);
    const int basis = rule.traits.epilogue == Epilogue::kNone ? 0 : rule.input_count;
    if (i == basis) traffic.first_elements = bytes[i] / width;
  }
  if (!reduces_gradient) traffic.backward = 0;
  return traffic;
}

// PyTorch's fused kernels have neither sinks nor a cap. Sinks take a pass over the result. Capped
// scores are written out, a block at a time, and again going backward.
void AddPlainAttention(const Rule& rule, const Traffic& traffic, Work& work) {
  const KernelWork fused = work.forward[0];
  const Gemm& gemm = fused.gemm;
  KernelWork forward{.bytes = 2 * traffic.results};
  KernelWork backward{.bytes = 4 * traffic.results};
  work.scratch_bytes = traffic.results;
  if (rule.traits.softcap) {
    const Traits& traits = rule.traits;
    const double width = DTypeBytes(rule.output(0).type.dtype);
    const double block = std::min(kCappedQueries, gemm.rows);
    const double blocks = std::ceil(gemm.rows / block);
    const double scores = fused.flops / (2 * gemm.inner) * width;
    const auto reach =
        static_cast<double>(traits.causal ? std::max(traits.window, traits.chunk) : 0);
    const double keys = reach > 0 ? std::min(reach + block, gemm.columns) : gemm.columns;
    forward = {0, kCappedForwardPasses * scores, {}, blocks * kCappedForwardLaunches};
    backward = {0, kCappedBackwardPasses * scores, {}, blocks * kCappedBackwardLaunches};
    work.scratch_bytes = kCappedCopies * gemm.batch * block * keys * width;
  }
  work.forward.push_back(forward);
  if (rule.has_backward()) work.backward.push_back(backward);
}

void AddFusedAttention(const Rule& rule, const Strategy& strategy, const Mesh& mesh,
                       const Traffic& traffic, const KernelOptions& options, Work& work) {
  const Gemm gemm = LocalGemm(rule, strategy, mesh);
  const bool balanced = BalancesQueries(rule, strategy, mesh);
  const double flops =
      gemm.flops() * (balanced ? 0.5 : (rule.traits.causal ? CausalShare(rule, gemm) : 1));
  const bool backward = rule.has_backward();
  work.forward = {{flops, traffic.forward, gemm}};
  if (backward) work.backward = {{kAttentionBackwardFlops * flops, traffic.backward, gemm}};
  const double queries = traffic.first_elements * DTypeBytes(rule.operands[0].type.dtype);
  if (options.ring) {
    // Each step but the first adds its results, or its gradients of the queries, to those so far.
    const auto more = static_cast<double>(mesh.GroupSize(QueryAxes(rule, strategy)) - 1);
    if (more > 0) AddPass(3 * more * traffic.results, 3 * more * queries, backward, work);
    // A framework deals the ranks balanced shares of the sequence from the start.
    if (options.fusion == Fusion::kFused) return;
  }
  if (!balanced) return;
  for (const double bytes : {queries, traffic.results}) {
    AddAllToAll(QueryAxes(rule, strategy), bytes / 2, backward, work);
  }
}

// Every score is computed and stored, masked or not (Korthikanti et al. 2022, section 4.1).
void AddUnfusedAttention(const Rule& rule, const Gemm& both, const Traffic& traffic, Work& work) {
  const bool backward = rule.has_backward();
  const double count = both.batch * both.rows * both.columns;
  const double scores = count * DTypeBytes(rule.output(0).type.dtype);
  const double bytes = scores + traffic.forward / 2;
  AddProduct({{both.batch, both.rows, both.columns, both.inner / 2}, backward, backward}, bytes,
             work);
  if (rule.traits.softcap) AddPass(2 * scores, 3 * scores, backward, work);
  AddPass(2 * scores, 3 * scores, backward, work);
  if (rule.traits.dropout) AddPass(2 * scores + count, 2 * scores + count, backward, work);
  AddProduct({{both.batch, both.rows, both.inner / 2, both.columns}, backward, backward}, bytes,
             work);
  if (backward) work.extra_saved_bytes = scores + (rule.traits.dropout ? scores + count : 0);
  if (backward && rule.traits.softcap) work.extra_saved_bytes += scores;
  work.scratch_bytes = 2 * scores;
}

// The inputs of all steps go through their weights at once. Then each step takes a product with the
// state, and a kernel for the gates. Going backward, the weights' gradients wait for the last step.
void AddRecurrence(const Rule& rule, const Gemm& gemm, Work& work) {
  const double steps = gemm.batch;
  const double tokens = steps * gemm.rows;
  const auto state = static_cast<double>(rule.traits.recurrent_state);
  const double width = DTypeBytes(rule.output(0).type.dtype);
  const double gates = tokens * gemm.columns * width;
  const auto bytes = [&](double inner, double weight_reads) {
    return gates + (tokens + weight_reads * gemm.columns) * inner * width;
  };
  const bool backward = rule.has_backward();
  bool trains = false;
  for (int i = 1; i < rule.input_count; ++i) {
    const auto has_samples = [i](const Factor& f) {
      return f.role == GemmRole::kRows && f.parts[i];
    };
    trains |= rule.operands[i].gradient && std::ranges::none_of(rule.factors, has_samples);
  }
  if (const double features = gemm.inner - state; features > 0) {
    AddProduct({{1, tokens, gemm.columns, features}, rule.operands[0].gradient, trains},
               bytes(features, 1), work);
  }
  const Gemm recurrent = {steps, gemm.rows, gemm.columns, state};
  AddProduct({recurrent, backward, false}, bytes(state, steps), work);
  const KernelWork gating = {.bytes = 3 * gates, .gemm = {.batch = steps}};
  work.forward.push_back(gating);
  if (backward) work.backward.push_back(gating);
  if (trains) {
    work.backward.push_back({recurrent.flops(), bytes(state, 1), {1, state, gemm.columns, tokens}});
  }
}

void AddMatmul(const Rule& rule, const Gemm& gemm, const Traffic& traffic,
               const KernelOptions& options, Work& work) {
  const Traits& traits = rule.traits;
  const int left = traits.addend == 0 ? 1 : 0;
  if (traits.addend >= 0 && traits.addend < rule.input_count &&
      rule.operands[traits.addend].gradient) {
    work.backward.push_back({.bytes = traffic.results});
  }
  if (traits.recipe != Recipe::kWide) {
    const int right = left + 1;
    AddNarrowProduct(rule,
                     {gemm, rule.operands[left].gradient, rule.operands[right].gradient, right},
                     options, work);
    return;
  }
  work.forward = {{gemm.flops(), traffic.forward, gemm}};
  // A fused loss holds a chunk of the scores and of their gradient beside the weight's gradient.
  if (rule.output(0).chunked) work.scratch_bytes += 2 * traffic.results / kLossChunks;
  // The left operand's gradient contracts over the columns, and the right one's over the rows.
  for (int i = 0; i < rule.input_count; ++i) {
    if (!rule.operands[i].gradient || i == traits.addend) continue;
    Gemm turned = gemm;
    std::swap(turned.inner, i == left ? turned.columns : turned.rows);
    work.backward.push_back({gemm.flops(), traffic.forward, turned, 0, i});
  }
}

LocalScan LocalScanOf(const Rule& rule, const Strategy& strategy, const Mesh& mesh) {
  constexpr int kProjection = 3;  // The input B.
  const Traffic traffic = CountTraffic(rule, strategy, mesh);
  LocalScan scan{LocalGemm(rule, strategy, mesh), 1, traffic.forward, traffic.backward};
  for (int f = 0; rule.traits.scan == Scan::kChunked && f < rule.factors.size(); ++f) {
    if (rule.factors[f].role == GemmRole::kBatch && rule.factors[f].parts[kProjection]) {
      scan.groups *= LocalSize(rule, strategy, f, mesh);
    }
  }
  return scan;
}

// It is the backward pass of its forward operator. A graph that has one gets no second.
Work GradientWork(const Rule& rule, const Strategy& strategy, const Mesh& mesh) {
  Work forward = LocalWork(ForwardRule(rule), strategy, mesh);
  Work work{.forward = std::move(forward.backward), .scratch_bytes = forward.scratch_bytes};
  for (const Exchange& exchange : forward.exchanges) {
    if (exchange.backward) work.exchanges.push_back({exchange.axes, exchange.bytes});
  }
  if (rule.has_backward()) work.backward = work.forward;
  return work;
}

bool IsQuantizedOperand(const Operand& operand) { return IsQuantized(operand.type.dtype); }

// A kernel of its own first widens each quantised input, in either pass that reads it.
Work DequantizingWork(const Rule& rule, const Strategy& strategy, const Mesh& mesh,
                      KernelOptions options) {
  const DType result = rule.output(0).type.dtype;
  Rule wide = rule;
  for (Operand& operand : wide.operands) {
    if (IsQuantizedOperand(operand)) operand.type.dtype = IsFloat(result) ? result : DType::kBF16;
  }
  options.casts_weights = true;
  Work work = LocalWork(wide, strategy, mesh, options);
  for (int i = 0; i < rule.input_count; ++i) {
    if (!IsQuantizedOperand(rule.operands[i])) continue;
    const Layout layout = FactorLayout(rule, strategy, i);
    const double copy = LocalBytes(layout, wide.operands[i].type, mesh);
    const double bytes = copy + LocalBytes(layout, rule.operands[i].type, mesh);
    AddPass(bytes, bytes, rule.operands[i].saved, work);
    work.scratch_bytes += copy;
  }
  return work;
}

}  // namespace

AxisSet QueryAxes(const Rule& rule, const Strategy& strategy) {
  AxisSet axes = 0;
  for (int f = 0; rule.traits.kernel == Kernel::kAttention && f < rule.factors.size(); ++f) {
    if (rule.factors[f].role == GemmRole::kRows) axes |= AxesSplitting(strategy, f);
  }
  return axes;
}

bool BalancesQueries(const Rule& rule, const Strategy& strategy, const Mesh& mesh) {
  const Traits& traits = rule.traits;
  const AxisSet axes = QueryAxes(rule, strategy);
  const bool masked = MaskOf(rule) == Mask::kDense || traits.window > 0 || traits.chunk > 0;
  if (!traits.causal || masked || traits.unfused || axes == 0) {
    return false;
  }
  const auto first = std::ranges::find(rule.factors, GemmRole::kRows, &Factor::role);
  const Gemm whole = LocalGemm(rule, {}, Mesh{});
  return AxesSplitting(strategy, static_cast<int>(first - rule.factors.begin())) == axes &&
         whole.rows == whole.columns && mesh.GroupSize(axes) > 1;
}

bool NeedsBlocks(const Rule& rule, const Strategy& strategy) {
  const Traits& traits = rule.traits;
  if (traits.kernel != Kernel::kAttention || traits.unfused || rule.is_gradient()) return false;
  const Mask mask = MaskOf(rule);
  return mask != Mask::kDense && (mask != Mask::kNone || traits.window > 0 || traits.chunk > 0 ||
                                  QueryAxes(rule, strategy) != 0);
}

Work LocalWork(const Rule& rule, const Strategy& strategy, const Mesh& mesh,
               const KernelOptions& options) {
  if (rule.is_gradient()) return GradientWork(rule, strategy, mesh);
  if (std::ranges::any_of(rule.operands, IsQuantizedOperand)) {
    return DequantizingWork(rule, strategy, mesh, options);
  }
  const Traits& traits = rule.traits;
  const Traffic traffic = CountTraffic(rule, strategy, mesh);
  const bool backward = rule.has_backward();
  Work work{.extra_saved_bytes = backward ? traits.extra_saved_bytes * traffic.first_elements : 0,
            .scratch_bytes = traits.scratch_bytes * traffic.first_elements};
  AddExchanges(rule, strategy, mesh, work);
  const Gemm gemm = LocalGemm(rule, strategy, mesh);
  switch (traits.kernel) {
    case Kernel::kView:  // One that is not merged with its source has to copy.
    case Kernel::kMemory: {
      const double flops = traits.flops_per_element * traffic.largest_elements;
      const bool apart = traits.epilogue == Epilogue::kOwnKernel;
      const double extra = apart ? 0 : work.extra_saved_bytes;
      work.forward = {{flops, traits.memory_passes * traffic.forward + extra}};
      if (backward && traffic.backward > 0) {
        work.backward = {{2 * flops, traits.memory_passes * traffic.backward + extra}};
      }
      if (apart) AddPass(2 * traffic.results, 3 * traffic.results, backward, work);
      break;
    }
    case Kernel::kAttention:
      if (traits.unfused) {
        AddUnfusedAttention(rule, gemm, traffic, work);
        break;
      }
      AddFusedAttention(rule, strategy, mesh, traffic, options, work);
      if (options.fusion == Fusion::kPlain && (traits.sinks || traits.softcap)) {
        AddPlainAttention(rule, traffic, work);
      }
      break;
    case Kernel::kScan:
      return ScanWork(rule, LocalScanOf(rule, strategy, mesh), options.fusion);
    case Kernel::kExperts:
      AddExperts(rule, strategy, mesh, gemm, options, work);
      MarkUnaligned(rule, strategy, mesh, work);
      break;
    case Kernel::kMatmul:
    case Kernel::kConvolution:
      if (traits.recurrent_state > 0) {
        AddRecurrence(rule, gemm, work);
      } else {
        AddMatmul(rule, gemm, traffic, options, work);
        // cuDNN pads a convolution's channels itself.
        if (traits.kernel == Kernel::kMatmul) MarkUnaligned(rule, strategy, mesh, work);
      }
      break;
  }
  return work;
}

double MatmulFlops(const Rule& rule) {
  if (!rule.contracts()) return 0;
  if (rule.is_gradient()) {
    double flops = 0;
    for (const KernelWork& kernel : LocalWork(rule, {}, Mesh{}).forward) flops += kernel.flops;
    return flops;
  }
  if (rule.traits.kernel == Kernel::kScan) {
    return ScanMatmulFlops(rule.traits, LocalScanOf(rule, {}, Mesh{}));
  }
  const Gemm gemm = LocalGemm(rule, {}, Mesh{});
  const double flops = gemm.flops();
  if (rule.traits.kernel == Kernel::kExperts) return flops * (1 + ExpertHalves(rule));
  return rule.traits.causal ? flops * (1 + PastKeys(rule) / gemm.columns) / 2 : flops;
}

}  // namespace shardwright
