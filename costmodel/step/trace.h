// What one block does with one micro-batch on one device. It does not depend on where the pipeline
// is cut, nor on what other blocks recompute, so blocks can be put together in any staging.
#pragma once

#include <algorithm>
#include <vector>

#include "absl/types/span.h"
#include "costmodel/step/memory.h"
#include "graph/graph.h"

namespace shardwright {

enum class Phase : uint8_t { kForward, kBackward, kUpdate };

// Seconds of communication on each of a device's two networks.
struct NetworkLoad {
  double in_node = 0, between_nodes = 0;

  double total() const { return in_node + between_nodes; }
  NetworkLoad operator+(const NetworkLoad& other) const {
    return {in_node + other.in_node, between_nodes + other.between_nodes};
  }
  NetworkLoad operator*(double times) const { return {in_node * times, between_nodes * times}; }
  bool operator==(const NetworkLoad&) const = default;
};

struct PassTrace {
  double compute_seconds = 0;
  // Of those: running operators again; making weights' gradients, which may wait; and copying
  // parameters and adding up their gradients.
  double recompute_seconds = 0, weight_gradient_seconds = 0, per_step_seconds = 0;
  // What the host takes to launch it all, and the part of that which is for parameters.
  double host_seconds = 0, per_step_host_seconds = 0;

  // Activations' collectives: those that kernels wait for, those that run inside them, and those
  // that do so if a pass in the other direction runs beside this one.
  NetworkLoad blocking, inside, paired;
  double contention_seconds = 0;  // What the last two cost the kernels.
  NetworkLoad gathers;            // Of parameters. They may run beside the block before.
  NetworkLoad reductions;         // Of their gradients. They may run beside the block after.
  double gathered_bytes = 0, unreduced_bytes = 0;  // What those two hold meanwhile.
  double copied_bytes = 0;                         // Of parameters, from the host.

  MemoryByKind peak;  // Beyond what was live when the block's forward pass began.
  OpId peak_op = 0;   // From the block's first.

  // These take the pass to be paired, so that none takes less.
  double device_seconds() const { return compute_seconds + contention_seconds + blocking.total(); }
  // The host runs ahead of the device, so the slower of the two sets the pace.
  double busy_seconds() const { return std::max(device_seconds(), host_seconds); }
  void AddLaunches(double seconds, bool per_step) {
    host_seconds += seconds;
    if (per_step) per_step_host_seconds += seconds;
  }
  bool operator==(const PassTrace&) const = default;
};

// What parameters cost once a step.
struct PerStepWork {
  MemoryByKind resident;
  double late_gradient_bytes = 0;  // Of that: what the backward pass is the first to need.
  NetworkLoad gathers, reductions;
  double reduced_bytes = 0;
  double update_seconds = 0;
  NetworkLoad update_collectives;   // The optimizer's own, which nothing hides.
  double update_scratch_bytes = 0;  // It updates one parameter after another.
  // With offload: what the host keeps, its own update, and what crosses its link before and after.
  double host_bytes = 0, host_update_seconds = 0;
  double copied_gradient_bytes = 0, copied_weight_bytes = 0;

  void Add(const PerStepWork& other) {
    resident.Add(other.resident);
    late_gradient_bytes += other.late_gradient_bytes;
    gathers = gathers + other.gathers;
    reductions = reductions + other.reductions;
    reduced_bytes += other.reduced_bytes;
    update_seconds += other.update_seconds;
    update_collectives = update_collectives + other.update_collectives;
    update_scratch_bytes = std::max(update_scratch_bytes, other.update_scratch_bytes);
    host_bytes += other.host_bytes;
    host_update_seconds += other.host_update_seconds;
    copied_gradient_bytes += other.copied_gradient_bytes;
    copied_weight_bytes += other.copied_weight_bytes;
  }
  bool operator==(const PerStepWork&) const = default;
};

// In a pipeline, a parameter that several blocks read. Each rank with one of them has a copy.
struct TiedParameter {
  TensorId tensor;
  PerStepWork per_step;
  double gradient_bytes;  // That the copies add up.

  bool operator==(const TiedParameter&) const = default;
};

struct BlockTrace {
  PassTrace forward, backward;
  MemoryByKind held;           // From the end of its forward pass until its backward pass.
  double offloaded_bytes = 0;  // Of that: what lies on the host meanwhile.
  double deferred_bytes = 0;   // What its weights' gradients read, if they wait.
  double largest_bytes = 0;    // Of any one result.
  PerStepWork per_step;
  std::vector<TiedParameter> tied;
  double common_bytes = 0;  // Inputs, constants and outputs, which every rank holds once.
  double joined_bytes = 0;  // The size to which its bucket fills; see buckets.h.
  int prefetch = 1;         // As in transfers.h, and alike in all blocks.

  // What crosses into it from earlier blocks, how much of that it does not save, and what returns.
  double arriving_bytes = 0, dropped_bytes = 0, returning_bytes = 0;
  double spared_bytes = 0;  // Of what arrives: what other ranks send in this one's place.

  // The queue of launches does not drain between passes, so a lead that the host gains in one
  // serves the other. This shares its time out as the device's is shared.
  void PoolHostTime() {
    const double ahead = forward.device_seconds();
    const double both = ahead + backward.device_seconds();
    if (both <= 0) return;
    const double host = forward.host_seconds + backward.host_seconds;
    forward.host_seconds = host * (ahead / both);
    backward.host_seconds = host - forward.host_seconds;
  }

  double kept_bytes() const { return held.total() - offloaded_bytes; }
  // What it adds to a bucket.
  double bucketed_bytes() const {
    return std::max(per_step.reduced_bytes + backward.unreduced_bytes, forward.gathered_bytes);
  }
  double sent_share() const { return arriving_bytes > 0 ? 1 - spared_bytes / arriving_bytes : 1; }
  bool operator==(const BlockTrace&) const = default;
};

// One for each of a model's blocks.
using Traces = absl::Span<const BlockTrace* const>;

// Near blocks with equal traces get the same pointer, so that like stages are simulated once.
inline std::vector<const BlockTrace*> Pointers(const std::vector<BlockTrace>& traces) {
  constexpr size_t kNear = 8;
  std::vector<const BlockTrace*> pointers;
  pointers.reserve(traces.size());
  for (const BlockTrace& trace : traces) {
    const auto near = absl::MakeConstSpan(pointers).last(std::min(kNear, pointers.size()));
    const auto like = std::find_if(near.rbegin(), near.rend(),
                                   [&](const BlockTrace* other) { return *other == trace; });
    pointers.push_back(like == near.rend() ? &trace : *like);
  }
  return pointers;
}

// The traces of a folded model's blocks, repeated for those of the whole model.
inline std::vector<const BlockTrace*> Repeat(const std::vector<int>& representative,
                                             const std::vector<BlockTrace>& traces) {
  std::vector<const BlockTrace*> repeated;
  repeated.reserve(representative.size());
  for (const int block : representative) repeated.push_back(&traces[block]);
  return repeated;
}

}  // namespace shardwright
