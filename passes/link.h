#pragma once

#include "graph/graph.h"
#include "graph/source.h"
#include "passes/dimensions.h"

namespace shardwright {

// Resolves a source's names and sizes into a sorted graph without dead operators. Results are
// typed only where the source declares them.
absl::StatusOr<Graph> Link(const GraphSource& source, const Dimensions& dims, bool inference,
                           Warnings& warnings);

}  // namespace shardwright
