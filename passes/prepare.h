#pragma once

#include <optional>

#include "graph/source.h"
#include "passes/dimensions.h"
#include "passes/model.h"

namespace shardwright {

struct ModelOptions {
  DimensionOptions dimensions;
  std::optional<DType> float_type;
  bool inference = false;
  bool fusion = true;
};

// Checks a graph and runs every pass on it. What comes out is valid.
absl::StatusOr<Model> Prepare(const GraphSource& source, const ModelOptions& options);

}  // namespace shardwright
