// The usual hand-written plans, under the same cost model as the search.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "strategy/sweep.h"

namespace shardwright {

struct Baseline {
  std::string name;
  LayoutSpec spec;
  std::shared_ptr<const PricedSharding> priced;  // Shared, since a deep model's is large.
};

// On the whole model. A `mesh` must be one of which the layout's degrees are runs.
absl::StatusOr<PricedSharding> PriceLayout(const Workload& workload, const LayoutSpec& spec,
                                           const std::optional<Mesh>& mesh = std::nullopt);

// The winners of a sweep, priced so. Of a very large model, only the best once it should stop.
absl::StatusOr<std::vector<Baseline>> PriceBaselines(const Workload& workload, const Sweep& sweep,
                                                     const std::optional<Mesh>& mesh,
                                                     ThreadPool& pool,
                                                     const StopCheck& should_stop);

}  // namespace shardwright
