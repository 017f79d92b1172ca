#include "costmodel/step/module_storage.h"

#include <algorithm>

namespace shardwright {
namespace {

AxisSet AxesToRelayout(const Layout& layout, const Mesh& mesh) {
  AxisSet axes = 0;
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    const Placement& p = layout[axis];
    if (p.split() && p.part != Part{p.part.dim}) axes |= 1U << axis;
  }
  return axes;
}

// A module's results, for all of a step's micro-batches.
struct ModuleResults {
  ModuleResults(const Model& model, const Sharding& sharding) {
    const std::vector<TensorId>& outputs = model.graph.outputs;
    const bool has_loss = std::ranges::any_of(outputs, [&](TensorId t) { return model.IsLoss(t); });
    const bool shares = model.batch_parts > model.micro_batches;
    for (size_t i = 0; model.graph.outputs_like_inputs && i < outputs.size(); ++i) {
      const TensorType& type = model.graph.tensors[outputs[i]].type;
      if (type.shape.empty()) continue;
      const bool gradient = model.value(outputs[i]).gradient;
      const AxisSet split = sharding.outputs[i].AxesIn(State::kSplit);
      const double own = LocalBytes(sharding.outputs[i], type, sharding.mesh) *
                         static_cast<double>(model.micro_batches);
      const double all = type.bytes() * static_cast<double>(model.batch_parts);
      axes |= split;
      local += own;
      if (split == 0) averaged += gradient ? type.bytes() : 0;
      if (gradient && !has_loss) local_gradients += own;
      if (!model.gathers_results || (split == 0 && !shares)) continue;
      gathered += all;
      if (gradient && !has_loss) gathered_gradients += all;
    }
    if (axes == 0 || model.gathers_results) averaged = 0;
  }

  AxisSet axes = 0;  // That split the batch.
  double local = 0, gathered = 0, local_gradients = 0, gathered_gradients = 0;
  double averaged = 0;  // Gradients that each rank works out from its own rows.
};

}  // namespace

RelayoutCost::RelayoutCost(const Job& job, const Tensor& parameter, const Layout& layout,
                           const MeshTopology& topology) {
  const AxisSet axes = AxesToRelayout(layout, topology.mesh());
  if (axes == 0 || !RunsAsModule(job)) return;
  const double share = LocalBytes(layout, parameter.type, topology.mesh());
  bytes = 2 * share;
  seconds =
      (job.model.training ? 2 : 1) * topology.Seconds({CollectiveKind::kAllToAll, axes, share});
}

double FrozenRelayoutBytes(const Job& job, const Sharding& sharding) {
  const Model& model = job.model;
  if (!RunsAsModule(job)) return 0;
  double most = 0, bytes = 0;
  int block = kNone;
  for (size_t v = 0; v < model.values.size(); ++v) {
    const Value& value = model.values[v];
    if (value.gradient || value.producer != kNone || value.uses.empty()) continue;
    const Layout& layout = sharding.values[v].optimizer;
    if (!model.tensor(value).weight() || AxesToRelayout(layout, sharding.mesh) == 0) continue;
    if (const int own = model.block_of[value.uses[0].op]; std::exchange(block, own) != own) {
      bytes = 0;
    }
    // A copy, and the buffer that it arrives in, for this block and the next.
    bytes += 4 * LocalBytes(layout, model.tensor(value).type, sharding.mesh);
    most = std::max(most, bytes);
  }
  return most;
}

double ResultBytes(const Model& model, const Sharding& sharding) {
  const ModuleResults results(model, sharding);
  // A step in one piece frees its results' gradients as it goes, and its traces have them.
  const bool waits = RunsForwardTwice(model, sharding.staging.pipeline);
  return results.gathered + results.gathered_gradients + results.averaged +
         (waits ? results.local_gradients : 0);
}

double ResultSeconds(const Job& job, const Sharding& sharding, const MeshTopology& topology) {
  const ModuleResults results(job.model, sharding);
  double seconds = 0;
  for (const auto& [kind, bytes] : {std::pair(CollectiveKind::kAllGather, results.gathered),
                                    std::pair(CollectiveKind::kAllReduce, results.averaged)}) {
    if (bytes > 0 && results.axes != 0) seconds += topology.Seconds({kind, results.axes, bytes});
  }
  // A group's cluster has only its own stages.
  const auto ranks = static_cast<int>(job.cluster.devices() / sharding.mesh.devices());
  if (ranks == 1 || results.local == 0) return seconds;
  return seconds + SendSeconds(job.cluster, ranks, 0, ranks - 1, results.local);
}

}  // namespace shardwright
