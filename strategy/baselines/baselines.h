// The usual hand-written plans, under the same cost model as the search.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "strategy/baselines/sweep.h"

namespace shardwright {

struct Baseline {
  std::string name;
  LayoutSpec spec;
  std::shared_ptr<const EvaluatedSharding> evaluated;  // Shared, since a deep model's is large.
};

// On the whole model. A `mesh` must be one of which the layout's degrees are runs.
absl::StatusOr<EvaluatedSharding> EvaluateLayout(const Workload& workload, const LayoutSpec& spec,
                                                 const std::optional<Mesh>& mesh = std::nullopt);

// The winners of a sweep, evaluated so. Of a very large model, only the best once it should stop.
absl::StatusOr<std::vector<Baseline>> EvaluateBaselines(const Workload& workload,
                                                        const Sweep& sweep,
                                                        const std::optional<Mesh>& mesh,
                                                        ThreadPool& pool,
                                                        const StopCheck& should_stop);

}  // namespace shardwright
