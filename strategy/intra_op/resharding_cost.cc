#include "strategy/intra_op/resharding_cost.h"

#include <algorithm>

#include "costmodel/kernels/comp_op_cost.h"

namespace shardwright {
namespace {

struct ExposedSeconds {
  double forward, backward;

  double total() const { return forward + backward; }
};

ExposedSeconds Exposed(const OverlapWindows& windows, const ReshardingCost& path, bool regather) {
  const auto exposed = [&](double seconds, double window) {
    return seconds - (1 - windows.slowdown) * std::min(seconds, window);
  };
  const double copying = path.forward_seconds - path.gather_seconds;
  const double returning = path.seconds - path.forward_seconds - path.reduce_seconds;
  return {copying + exposed(path.gather_seconds, windows.forward_window),
          returning + (regather ? copying : 0) +
              exposed(path.reduce_seconds + (regather ? path.gather_seconds : 0),
                      windows.backward_window)};
}

bool Allows(const ReshardingTable& spec, const LinkEnds& ends, const Mesh& mesh) {
  const bool grows = ends.to_bytes > ends.from_bytes;
  const bool lasts = spec.policy >= GatherPolicy::kZero1;
  if (lasts && (!grows || ends.to.AxesIn(State::kPartial) != 0)) return false;
  if (spec.must_shard || (spec.replicate && grows)) {
    const AxisSet readers = ends.to.AxesIn(State::kReplicated);
    if (mesh.GroupSize(ends.from.AxesIn(State::kInvariant) & readers) !=
        std::min(spec.replicate.value_or(1), mesh.GroupSize(readers))) {
      return false;
    }
  }
  if (!spec.zero || !grows) return true;
  return *spec.zero == (!lasts ? 3 : (spec.policy == GatherPolicy::kZero1 ? 1 : 2));
}

double ParameterSeconds(const ReshardingTable& spec, const LinkEnds& ends,
                        const MeshTopology& topology) {
  if (!Allows(spec, ends, topology.mesh())) return kInfinity;
  const Device& device = topology.device();
  const auto adding = [&](double bytes, double widening = 1) {
    return spec.accumulates ? AccumulationSeconds(device, 2, bytes, widening) : 0;
  };
  const bool regather = spec.policy == GatherPolicy::kRegather;
  const ExposedSeconds whole = Exposed(spec.windows, ends.whole, regather);
  if (spec.policy == GatherPolicy::kZero1) {
    return spec.once_weight * whole.total() + adding(ends.to_bytes, spec.widening);
  }
  if (spec.policy == GatherPolicy::kZero2) {
    return spec.once_weight * whole.forward + whole.backward + adding(ends.from_bytes);
  }
  if (ends.once == nullptr) return whole.total() + adding(ends.from_bytes);
  if (ends.each->seconds == kInfinity) return kInfinity;
  return Exposed(spec.windows, *ends.each, regather).total() + adding(ends.from_bytes) +
         spec.once_weight * Exposed(spec.windows, *ends.once, false).total();
}

}  // namespace

Layout AccumulationLayout(Layout optimizer, const Layout& needed) {
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (optimizer[axis].state == State::kInvariant && needed[axis].state == State::kReplicated) {
      optimizer[axis] = needed[axis];
    }
  }
  return optimizer;
}

double ReshardingTable::operator()(const LinkEnds& ends, const MeshTopology& topology) const {
  const bool waits = ends.each != nullptr && policy < GatherPolicy::kZero1;
  const ReshardingCost& path = waits ? *ends.each : ends.whole;
  switch (quantity) {
    case kCopyBytes:
      return path.copies() ? ends.to_bytes : 0;
    case kMovingBytes:
      return path.copies() ? ends.to_bytes + path.scratch_bytes : 0;
    case kGatheringBytes:
      return path.gather_seconds > 0 ? ends.to_bytes : 0;
    case kReducingBytes:
      return path.reduce_seconds > 0 ? ends.to_bytes : 0;
    case kResidentBytes:
      return (policy == GatherPolicy::kZero1 ? 2 : 1) *
                 std::max(ends.to_bytes - (apart ? 0 : ends.from_bytes), 0.0) +
             (policy == GatherPolicy::kZero1 ? (widening - 1) * ends.to_bytes : 0);
    case kSeconds:
      break;
  }
  const bool regather = policy == GatherPolicy::kRegather;
  if (ends.whole.seconds == kInfinity || (regather && !path.copies())) return kInfinity;
  if (stays && ends.from != ends.to) return kInfinity;
  if (parameter) return ParameterSeconds(*this, ends, topology);
  return path.seconds + ((regather ? 1 : 0) + (rerun ? 1 : 0)) * path.forward_seconds;
}

}  // namespace shardwright
