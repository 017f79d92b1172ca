#include "strategy/link_price.h"

#include <algorithm>

#include "costmodel/comp_op_cost.h"

namespace shardwright {
namespace {

struct Felt {
  double forward, backward;

  double total() const { return forward + backward; }
};

Felt Feel(const Exposure& exposure, const RouteCost& route, bool regather) {
  const auto felt = [&](double seconds, double window) {
    return seconds - (1 - exposure.slowdown) * std::min(seconds, window);
  };
  const double copying = route.forward_seconds - route.gather_seconds;
  const double returning = route.seconds - route.forward_seconds - route.reduce_seconds;
  return {copying + felt(route.gather_seconds, exposure.forward_window),
          returning + (regather ? copying : 0) +
              felt(route.reduce_seconds + (regather ? route.gather_seconds : 0),
                   exposure.backward_window)};
}

bool Allows(const LinkPrice& price, const LinkEnds& ends) {
  const bool grows = ends.to_bytes > ends.from_bytes;
  const bool lasts = price.keeping >= Keeping::kWeights;
  if (lasts && (!grows || ends.to.AxesIn(State::kPartial) != 0)) return false;
  if (price.must_shard &&
      (ends.from.AxesIn(State::kInvariant) & ends.to.AxesIn(State::kReplicated)) != 0) {
    return false;
  }
  if (!price.zero || !grows) return true;
  return *price.zero == (!lasts ? 3 : (price.keeping == Keeping::kWeights ? 1 : 2));
}

double ParameterSeconds(const LinkPrice& price, const LinkEnds& ends, const Device& device) {
  if (!Allows(price, ends)) return kInfinity;
  const auto adding = [&](double bytes, double widening = 1) {
    return price.accumulates ? AccumulationSeconds(device, 2, bytes, widening) : 0;
  };
  const bool regather = price.keeping == Keeping::kRegather;
  const Felt whole = Feel(price.exposure, ends.whole, regather);
  if (price.keeping == Keeping::kWeights) {
    return price.once_weight * whole.total() + adding(ends.to_bytes, price.widening);
  }
  if (price.keeping == Keeping::kGradients) {
    return price.once_weight * whole.forward + whole.backward + adding(ends.from_bytes);
  }
  if (ends.once == nullptr) return whole.total() + adding(ends.from_bytes);
  if (ends.each->seconds == kInfinity) return kInfinity;
  return Feel(price.exposure, *ends.each, regather).total() + adding(ends.from_bytes) +
         price.once_weight * Feel(price.exposure, *ends.once, false).total();
}

}  // namespace

Layout Waiting(Layout optimizer, const Layout& needed) {
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (optimizer[axis].state == State::kInvariant && needed[axis].state == State::kReplicated) {
      optimizer[axis] = needed[axis];
    }
  }
  return optimizer;
}

double LinkPrice::operator()(const LinkEnds& ends, const Device& device) const {
  const bool waits = ends.each != nullptr && keeping < Keeping::kWeights;
  const RouteCost& route = waits ? *ends.each : ends.whole;
  switch (quantity) {
    case kCopyBytes:
      return route.copies() ? ends.to_bytes : 0;
    case kMovingBytes:
      return route.copies() ? ends.to_bytes + route.scratch_bytes : 0;
    case kGatheringBytes:
      return route.gather_seconds > 0 ? ends.to_bytes : 0;
    case kReducingBytes:
      return route.reduce_seconds > 0 ? ends.to_bytes : 0;
    case kResidentBytes:
      return (keeping == Keeping::kWeights ? 2 : 1) *
                 std::max(ends.to_bytes - (apart ? 0 : ends.from_bytes), 0.0) +
             (keeping == Keeping::kWeights ? (widening - 1) * ends.to_bytes : 0);
    case kSeconds:
      break;
  }
  const bool regather = keeping == Keeping::kRegather;
  if (ends.whole.seconds == kInfinity || (regather && !route.copies())) return kInfinity;
  if (parameter) return ParameterSeconds(*this, ends, device);
  return route.seconds + ((regather ? 1 : 0) + (rerun ? 1 : 0)) * route.forward_seconds;
}

}  // namespace shardwright
