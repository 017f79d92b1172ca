#pragma once

#include "graph/source.h"
#include "passes/prepare.h"
#include "shardwright/v1/graph.pb.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

absl::StatusOr<GraphSource> GraphFromProto(const v1::Graph& graph);
absl::StatusOr<ModelOptions> ModelOptionsFromProto(const v1::JobOptions& options);

// A plan that 0.1.0 saved may be for fp8, which it took for the type of every tensor. This makes
// its options those of bf16, in which such a job keeps its tensors, and warns if it has to.
void ReplaceFp8(v1::JobOptions& options, Warnings& warnings);

}  // namespace shardwright
