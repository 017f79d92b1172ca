#include "costmodel/kernels/comp_op_cost.h"

#include <algorithm>
#include <cmath>

#include "ops_info/fused_kernels.h"

namespace shardwright {
namespace {

// The most queries for which _runtime/kernels/tiles.py makes a bias at once, and their share of
// all.
constexpr double kMostTileRows = 256, kFewestTileRows = 128, kTileRowShare = 0.25;

// A window's edge and short documents take a bias, and the truth values that it is made from.
double TileBiasBytes(const Rule& rule, const Shape& queries, double keys) {
  const bool documents = MaskOf(rule) == Mask::kDocuments;
  if (!documents && rule.traits.window == 0) return 0;
  const auto length = static_cast<double>(queries[2]);
  const double rows =
      std::min(length, std::clamp(length * kTileRowShare, kFewestTileRows, kMostTileRows));
  if (rule.traits.window > 0) keys = std::min(keys, static_cast<double>(rule.traits.window) + rows);
  const auto samples = static_cast<double>(MaskOf(rule) == Mask::kNone ? 1 : queries[0]);
  return samples * rows * keys * (DTypeBytes(rule.operands[0].type.dtype) + 1);
}

}  // namespace

CompOpCost::CompOpCost(const Rule& rule, const Strategy& strategy, const MeshTopology& topology) {
  const Work work = LocalWork(rule, strategy, topology.mesh(), KernelOptionsOf(topology.runtime()));
  gradient_seconds.resize(rule.input_count);
  for (const bool is_backward : {false, true}) {
    Pass& pass = is_backward ? backward : forward;
    for (const KernelWork& kernel : is_backward ? work.backward : work.forward) {
      pass.flops += kernel.flops;
      pass.memory_traffic_bytes += kernel.bytes;
      const double seconds =
          KernelSeconds(topology.device(), topology.runtime(), rule, kernel, is_backward);
      pass.compute_seconds += seconds;
      if (kernel.gradient_of >= 0 && !rule.is_gradient()) {
        gradient_seconds[kernel.gradient_of] += seconds;
      }
      ++pass.kernels;
    }
  }
  for (const Exchange& exchange : work.exchanges) {
    Pass& pass = exchange.backward ? backward : forward;
    pass.collectives.push_back(
        {exchange.all_to_all ? CollectiveKind::kAllToAll : CollectiveKind::kAllReduce,
         exchange.axes, exchange.bytes, exchange.routing});
    pass.communication_seconds += topology.Seconds(pass.collectives.back());
  }
  const auto local_bytes = [&](int operand) {
    return LocalBytes(FactorLayout(rule, strategy, operand), rule.operands[operand].type,
                      topology.mesh());
  };
  for (int i = 0; i < rule.operands.size(); ++i) {
    const double bytes = local_bytes(i);
    if (i >= rule.input_count) result_bytes += bytes;
    if (rule.operands[i].saved) saved_operand_bytes += bytes;
  }
  extra_saved_bytes = std::ceil(work.extra_saved_bytes);
  scratch_bytes = std::ceil(work.scratch_bytes);
  if (work.activation.bytes > 0) {
    activation_seconds =
        KernelSeconds(topology.device(), topology.runtime(), rule, work.activation, false);
    activation_bytes = std::floor(work.activation_bytes);
    deferred_bytes = std::ceil(work.deferred_bytes);
  }
  if (topology.runtime().ring_attention && !rule.traits.unfused) ring = QueryAxes(rule, strategy);
  if (!topology.runtime().attends_in_blocks || !NeedsBlocks(rule, strategy)) return;
  // The tiles' results and gradients are added up, in fp32 if the queries are split.
  const Mesh& mesh = topology.mesh();
  const auto ways = static_cast<double>(mesh.GroupSize(QueryAxes(rule, strategy)));
  scratch_bytes += (ways > 1 ? 3 : 1) * result_bytes;
  if (const Shape& queries = rule.operands[0].type.shape; queries.size() == 4) {
    scratch_bytes += TileBiasBytes(rule, LocalShape(FactorLayout(rule, strategy, 0), queries, mesh),
                                   static_cast<double>(rule.operands[1].type.shape[2]) / ways);
  }
  if (rule.has_backward()) {
    // It keeps its result as it was before the ranks traded it back.
    if (BalancesQueries(rule, strategy, mesh)) extra_saved_bytes += result_bytes;
    scratch_bytes += 2 * (local_bytes(1) + local_bytes(2)) / std::max(ways, 2.0);
  }
  scratch_bytes = std::ceil(scratch_bytes);
}

}  // namespace shardwright
