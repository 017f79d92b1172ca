// Completes a sharding of which most is given.
//
// Layouts are propagated forward and backward from what is given, which leaves each open operator a
// few strategies, on a mesh of any rank. The solver then takes those that add least time. The
// result depends on the arguments alone.
#pragma once

#include <optional>
#include <vector>

#include "costmodel/step/job.h"
#include "costmodel/step/sharding.h"

namespace shardwright {

struct PartialSharding {
  struct Op {
    std::vector<Strategy> strategies;  // To choose from, beside those that are propagated.
    bool fixed = false;                // It has the first.
  };

  Sharding sharding;  // But for the strategies and the held layouts.
  std::vector<Op> ops;
  std::vector<std::optional<Layout>> held;  // By value.
};

// The job's model is that of one micro-batch.
absl::StatusOr<Sharding> CompleteSharding(const Job& job, PartialSharding partial);

}  // namespace shardwright
