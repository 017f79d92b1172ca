#pragma once

#include "graph/source.h"
#include "passes/prepare.h"
#include "shardwright/v1/graph.pb.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

absl::StatusOr<GraphSource> GraphFromProto(const v1::Graph& graph);
absl::StatusOr<ModelOptions> ModelOptionsFromProto(const v1::JobOptions& options);

}  // namespace shardwright
