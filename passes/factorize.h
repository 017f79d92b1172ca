// Keeps dimensions as lists of factors across the whole graph. Where any operator sees a dimension
// as a product, such as hidden = heads x head size, every operator that shares the dimension learns
// of it. That lets a fused QKV weight split by head, and a flattened batch and sequence by
// sequence.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "ops_info/rule.h"

namespace shardwright {

// A part of a tensor that some operator can split.
struct TensorPart {
  Part part;
  bool batch = false;  // As in Factor.
  bool minor = false;
};

// Cuts the factors of `rules`, one for each operator, and marks them `batch` and `minor`. Returns
// each tensor's parts, sorted.
std::vector<std::vector<TensorPart>> Factorize(const Graph& graph, std::vector<Rule>& rules);

// An operator's inputs and then its results, as Rule::operands numbers them.
inline TensorId OperandTensor(const Op& op, size_t operand) {
  return operand < op.inputs.size() ? op.inputs[operand] : op.outputs[operand - op.inputs.size()];
}

}  // namespace shardwright
