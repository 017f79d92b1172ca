// Local search among conventional layouts, for a job that is short of memory.
//
// The sweep only guesses what it costs a layout to fit. Here each layout has its blocks' real
// choices of recomputation and offload made, and the search moves to the best neighbour: one that
// differs in a degree, in the size of its micro-batches, in ZeRO or in its schedule. Until a layout
// fits, the one that is least over the limit is the best.
#pragma once

#include <optional>
#include <vector>

#include "base/thread_pool.h"
#include "strategy/space/stop_check.h"
#include "strategy/space/workload.h"

namespace shardwright {

struct ClimbOptions {
  Choices fixed;
  std::optional<Mesh> mesh;
  // It does not move if the first start fits without recomputing or offloading.
  bool only_if_short = true;
  StopCheck should_stop = NeverStop;
};

// The few best layouts that it met, the best first.
absl::StatusOr<std::vector<LayoutSpec>> ClimbLayouts(const Workload& workload,
                                                     absl::Span<const LayoutSpec> starts,
                                                     const ClimbOptions& options, ThreadPool& pool);

}  // namespace shardwright
