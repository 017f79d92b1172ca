#include "ops_info/work.h"

#include <algorithm>

namespace shardwright {
namespace {

constexpr double kCountBytes = 8;
// Fused attention recomputes the scores going backward: five products against two.
constexpr double kAttentionBackwardFlops = 2.5;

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

// The share of its scores that the busiest rank of a causal attention computes. That is the rank
// with the last queries, which see nearly every key.
double CausalShare(const Rule& rule, const Gemm& local) {
  const double all_rows = LocalGemm(rule, {}, Mesh{}).rows;
  const double window =
      rule.traits.window > 0 ? static_cast<double>(rule.traits.window) / local.columns : 1;
  const auto scores_up_to = [w = std::min(window, 1.0)](double x) {
    return x <= w ? x * x / 2 : w * (x - w / 2);
  };
  const double own = local.rows / all_rows;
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
  for (const int count : rule.traits.forward_statistics) {
    work.exchanges.push_back({statistics, count * row_bytes});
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
    traffic.forward += read;
    if (operand.saved) traffic.backward += bytes[i];
    const bool handed_on =
        rule.traits.free_backward && i < rule.input_count && bytes[i] == traffic.results;
    if (operand.gradient && !handed_on) {
      traffic.backward += bytes[i];
      reduces_gradient |= i < rule.input_count;
    }
    const int width = DTypeBytes(operand.type.dtype);
    traffic.largest_elements = std::max(traffic.largest_elements, read / width);
    if (i == 0) traffic.first_elements = bytes[i] / width;
  }
  if (!reduces_gradient) traffic.backward = 0;
  return traffic;
}

}  // namespace

Work LocalWork(const Rule& rule, const Strategy& strategy, const Mesh& mesh) {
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
      const double extra = work.extra_saved_bytes;
      work.forward = {{flops, traits.memory_passes * traffic.forward + extra}};
      if (backward && traffic.backward > 0) {
        work.backward = {{2 * flops, traits.memory_passes * traffic.backward + extra}};
      }
      break;
    }
    case Kernel::kAttention: {
      const double flops = gemm.flops() * (traits.causal ? CausalShare(rule, gemm) : 1);
      work.forward = {{flops, traffic.forward, gemm}};
      if (backward) work.backward = {{kAttentionBackwardFlops * flops, traffic.backward, gemm}};
      break;
    }
    case Kernel::kMatmul:
    case Kernel::kConvolution: {
      work.forward = {{gemm.flops(), traffic.forward, gemm}};
      // The left operand's gradient contracts over the columns, and the right one's over the rows.
      const int left = traits.addend == 0 ? 1 : 0;
      for (int i = 0; i < rule.input_count; ++i) {
        if (!rule.operands[i].gradient) continue;
        Gemm turned = gemm;
        std::swap(turned.inner, i == left ? turned.columns : turned.rows);
        work.backward.push_back(i == traits.addend
                                    ? KernelWork{.bytes = traffic.results}
                                    : KernelWork{gemm.flops(), traffic.forward, turned});
      }
      break;
    }
  }
  return work;
}

double MatmulFlops(const Rule& rule) {
  if (!rule.contracts()) return 0;
  return LocalGemm(rule, {}, Mesh{}).flops() * (rule.traits.causal ? 0.5 : 1);
}

}  // namespace shardwright
