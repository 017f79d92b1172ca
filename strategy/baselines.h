// The usual hand-written plans, under the same cost model as the search.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "costmodel/evaluator.h"
#include "strategy/layout_spec.h"

namespace shardwright {

struct PricedSharding {
  Sharding sharding;
  Evaluation evaluation;

  // One that fits beats one that does not; then the faster wins, or else the smaller.
  bool Beats(const PricedSharding& other) const;
};

struct Baseline {
  std::string name;
  LayoutSpec spec;
  PricedSharding priced;
};

// Data parallelism, FSDP, Megatron, and FSDP with tensor parallelism, each at its best degrees.
// With a fixed `mesh`, only degrees that are runs of its axes count. Once `should_stop` says so,
// the rest are left out.
absl::StatusOr<std::vector<Baseline>> PriceBaselines(const Job& job,
                                                     const std::optional<Mesh>& mesh,
                                                     ThreadPool& pool,
                                                     const std::function<bool()>& should_stop);

}  // namespace shardwright
