// The best conventional layouts, over every key of a layout list.
//
// Most are ruled out by the bounds of split_sweep.h. The result is that of evaluating every layout,
// unless the work budget ends first.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "strategy/space/layout_spec.h"
#include "strategy/space/stop_check.h"
#include "strategy/space/workload.h"

namespace shardwright {

struct SweepOptions {
  Choices fixed;
  std::optional<Mesh> mesh;  // Only degrees that are runs of this stage mesh's axes count.
  bool full = false;         // No bounds, and no budget.
  // Once it says so, the rest are left out, but for the simplest.
  StopCheck should_stop = NeverStop;
};

struct Sweep {
  // By family, the fastest that fits, or else the smallest.
  std::vector<std::pair<std::string, LayoutSpec>> winners;
  size_t leader = 0;  // The best of the winners.
  // The most promising first, were only as many layers to recompute as memory demands. No two have
  // the same pipeline and micro-batches.
  std::vector<LayoutSpec> seeds;
  int64_t evaluated = 0, pruned = 0, unreached = 0;
};

absl::StatusOr<Sweep> SweepLayouts(const Workload& workload, const SweepOptions& options,
                                   ThreadPool& pool);

}  // namespace shardwright
