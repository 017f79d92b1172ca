#pragma once

#include "passes/infer.h"

namespace shardwright {

// Like InferShapes, for a graph that was saved with a fixed batch and is to have another. The old
// batch hides in reshape targets and in constants, so the graph is inferred at both sizes, and
// those are changed where an operand has grown.
absl::StatusOr<Inferred> InferRebatched(Graph& graph, int64_t batch, InferOptions options);

}  // namespace shardwright
