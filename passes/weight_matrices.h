// The weights that a model multiplies by, and what each is for.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "ops_info/rule.h"

namespace shardwright {

struct WeightMatrix {
  enum Kind : uint8_t {
    kLinear,
    kHead,     // It makes the model's output.
    kRouter,   // It chooses among stacked experts.
    kStacked,  // A matrix for each expert.
  };
  // A product that has it, or a transposed or cast form of it, as an input.
  struct Read {
    OpId op;
    int input;
    int inner_dim;  // Of that input: the one that is summed over.
  };

  TensorId weight;
  Kind kind = kLinear;
  std::string module;       // As PyTorch would call the layer, such as "layers.0.mlp.up_proj".
  int64_t in = 0, out = 0;  // Features.
  std::vector<Read> reads;  // None, for a layer that the graph does not run.
};

// In the order of the tensors. `rules` has one for each operator.
std::vector<WeightMatrix> FindWeightMatrices(const Graph& graph, const std::vector<Rule>& rules);

// "a.b" and "c", of "a.b.c".
std::string_view ParentName(std::string_view name);
std::string_view LeafName(std::string_view name);

}  // namespace shardwright
