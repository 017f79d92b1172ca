#include "costmodel/step/module_storage.h"

namespace shardwright {

RelayoutCost::RelayoutCost(const Job& job, const Tensor& parameter, const Layout& layout,
                           const MeshTopology& topology) {
  AxisSet axes = 0;
  for (int axis = 0; axis < topology.mesh().rank(); ++axis) {
    const Placement& p = layout[axis];
    if (p.split() && p.part != Part{p.part.dim}) axes |= 1U << axis;
  }
  if (axes == 0 || !RunsAsModule(job)) return;
  const double share = LocalBytes(layout, parameter.type, topology.mesh());
  bytes = 2 * share;
  seconds = 2 * topology.Seconds({CollectiveKind::kAllToAll, axes, share});
}

}  // namespace shardwright
