// A graph that is ready to plan: every shape known, every operator with its rule, and every tensor
// with the list of its readers.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "graph/graph.h"
#include "ops_info/rule.h"
#include "passes/caveat.h"
#include "passes/factorize.h"
#include "passes/recompute.h"

namespace shardwright {

// One reading of a value, by an operator or as an output of the graph.
struct Use {
  OpId op;          // The number of operators, for an output of the graph.
  int index;        // Of the operator's input, or of the graph's output.
  TensorId tensor;  // The value itself or a view of it.
  bool gradient;    // A gradient comes back this way.
  bool saved;       // The operator reads it again going backward.
};

// A tensor with storage of its own. Views of it, such as reshapes and transposes that keep all its
// parts apart, cost nothing and decide nothing: their readers are the value's own.
struct Value {
  TensorId tensor = kNone;
  OpId producer = kNone;
  int result = 0;  // Which of the producer's results it is.
  bool gradient = false;
  bool from_input = false, from_parameter = false;  // What it depends on, or is.
  std::vector<Use> uses;                            // In execution order.

  // Such a value is brought into one held layout, from which each reader takes it.
  bool shared() const { return uses.size() > 1; }
};

// The operators from `begin` to before `end`.
struct OpRange {
  OpId begin = 0, end = 0;

  bool contains(OpId op) const { return begin <= op && op < end; }
  bool empty() const { return begin == end; }
};

// The unit of pipeline stages, recomputation and prefetching.
struct Block {
  OpRange ops;
  bool layer = false;  // As opposed to an embedding or a head.
  // By kRecomputeLevels: the runs of operators that keep only what they read from outside, and run
  // again before their backward pass. No value made in one is read both inside and outside it.
  std::array<std::vector<OpRange>, 3> reruns;

  const std::vector<OpRange>& RerunsAt(Recompute level) const {
    return reruns[PicksOperators(level) ? 0 : static_cast<int>(level)];
  }
};

struct Model {
  Graph graph;
  bool training = true;      // A backward pass and an optimizer step follow the graph.
  std::vector<Rule> rules;   // Distinct ones.
  std::vector<int> rule_of;  // By operator.
  std::vector<bool> is_view;

  std::vector<Value> values;  // In execution order; parameters and inputs at their first use.
  // By operator, and last for the graph's outputs: each value that is read, and which use that is.
  std::vector<std::vector<std::pair<int, int>>> reads;
  std::vector<int> value_of;  // By tensor; kNone if nothing is left of it.
  // By tensor. A view's parts are in the order of its value's, so that equal indices correspond.
  std::vector<std::vector<TensorPart>> parts;

  std::vector<Block> blocks;  // At least one.
  std::vector<int> block_of;  // By operator, and last for the graph's outputs.
  int64_t micro_batches = 1;  // A step runs the graph this many times.
  int64_t batch_parts = 1;    // The batch has so many; a replica runs only some of them.
  // As in BatchParts, if the batch has several parts.
  std::vector<bool> runs_ahead;
  bool needs_totals = false;
  bool gathers_results = false;  // Every rank is given the results of the whole batch.

  std::vector<std::string> unknown_types;
  Warnings warnings;  // Those that its file came with.
  Caveats caveats;

  int op_count() const { return static_cast<int>(graph.ops.size()); }
  const Rule& rule(OpId op) const { return rules[rule_of[op]]; }
  const Tensor& tensor(const Value& value) const { return graph.tensors[value.tensor]; }
  const Value& value(TensorId tensor) const { return values[value_of[tensor]]; }

  // Translates a layout of `from` for `to`, both being one value or its views. Nothing if the
  // layout splits something other than the tensor's parts.
  std::optional<Layout> TranslateLayout(const Layout& layout, TensorId from, TensorId to,
                                        const Mesh& mesh) const;

  bool IsLoss(TensorId output) const {
    return value(output).gradient && Elements(graph.tensors[output].type.shape) == 1;
  }
  int64_t Batch() const;  // Of the inputs; 1 if none has a batch.
  int LayerCount() const;
  // Elements of all weights, and of the trainable ones. Both saturate.
  int64_t ParameterCount() const;
  int64_t TrainedParameterCount() const;
  double ForwardMatmulFlops() const;
};

}  // namespace shardwright
