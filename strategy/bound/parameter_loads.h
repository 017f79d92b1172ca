// The least that a parameter costs, however it and its gradient and its state are sharded.
//
// Every cost is linear in the bytes that stay on a device, on either side of the point where a node
// holds one copy. So it is enough to try no sharding, sharding within a node, and full sharding.
// Its collectives have no latency, and only part of a launch, since a bucket may have any size.
#pragma once

#include "strategy/bound/setting.h"

namespace shardwright {

class ParameterLoads {
 public:
  // If `exposed`, nothing runs beside its collectives. If `host_bound`, its block waits for the
  // host. The setting must outlive this.
  ParameterLoads(const BoundSetting& setting, const Value& value, bool exposed, bool host_bound);

  // Where `ways` devices need the same part of it, of which `in_node` share a node.
  void AddLeast(int64_t ways, int64_t in_node, LoadSum& sum) const;

  // All that can tell two parameters of one setting apart.
  auto Key() const {
    return std::tuple(bytes_, trained_, saved_, exposed_, host_bound_, unhidden_, launch_seconds_,
                      gather_share_, reduction_share_, kept_share_, state_bytes_, update_seconds_);
  }

 private:
  // Bytes on a device, and the device's share of the distinct bytes in its node.
  struct Held {
    double bytes, in_node;
  };
  struct Transfer {
    bool backward, once;
    double times;
    const ByteSeconds& rate;
    bool early = false;  // It may run beside an earlier block, even if the parameter is exposed.
  };

  // What a device sends, to have `more` where it had `less` or the other way round.
  void AddTraffic(const Transfer& transfer, const Held& more, const Held& less, LoadSum& sum) const;
  void AddLaunches(double count, const Held& more, const Held& less, LoadSum& sum) const;
  void AddWeights(const Held& needed, const Held& kept, const Held& state, LoadSum& sum) const;
  void AddGradient(const Held& needed, const Held& kept, const Held& state, LoadSum& sum) const;
  void AddState(const Held& state, LoadSum& sum) const;

  const BoundSetting& setting_;
  double bytes_, least_bytes_;
  bool trained_, saved_, exposed_, host_bound_;
  double unhidden_ = 1;
  double launch_seconds_ = 0;  // On the host, for each of its collectives.
  // For each of its bytes: what a gather and a reduction move, and what is kept of the weight, of
  // its gradient, and of the sum of a gathered weight's gradients.
  double gather_share_ = 1, reduction_share_ = 1;
  double kept_share_ = 1, gradient_share_ = 1, sum_share_ = 1;
  // Of all of it.
  double state_bytes_ = 0, update_seconds_ = 0;
  double offloaded_bytes_ = 0, offloaded_update_seconds_ = 0;
};

}  // namespace shardwright
