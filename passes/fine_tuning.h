// Decides which weights are trained, and how the others are stored.
#pragma once

#include "passes/prepare.h"
#include "passes/weight_matrices.h"

namespace shardwright {

// Adds adapters, freezes and quantises as the options say, and sets Tensor::like_matrices. The
// graph's shapes are inferred, and `rules` has one for each operator, before and after.
absl::Status FineTune(Graph& graph, std::vector<Rule>& rules, const FineTuning& options);

// Freezes every weight, and adds what PEFT's get_peft_model would, under its names. The reads of
// `matrices` are stale afterwards.
absl::Status AddAdapters(Graph& graph, std::vector<Rule>& rules,
                         const std::vector<WeightMatrix>& matrices, const FineTuning& options);

}  // namespace shardwright
