#pragma once

#include <optional>

#include "graph/source.h"
#include "passes/dimensions.h"
#include "passes/model.h"

namespace shardwright {

struct FineTuning {
  int64_t lora_rank = 0;
  std::vector<std::string> lora_targets;  // If empty, every linear layer but the output head.
  std::vector<std::string> freeze;        // Globs.
  std::optional<DType> frozen_dtype;
  bool wide_adapters = true;  // In fp32, and not in their layers' type.

  bool freezes() const { return lora_rank > 0 || !freeze.empty(); }
};

struct ModelOptions {
  DimensionOptions dimensions;
  std::optional<DType> float_type;
  bool inference = false;
  bool fusion = true;
  FineTuning fine_tuning;
  int mtp = 0;  // Unless it is 0, the graph must hold so many layers of multi-token prediction.
  bool stated_routing = false;  // The job says how evenly tokens spread over experts.
  bool gathers_results = false;
};

// Checks a graph and runs every pass on it. What comes out is valid.
absl::StatusOr<Model> Prepare(const GraphSource& source, const ModelOptions& options);

}  // namespace shardwright
