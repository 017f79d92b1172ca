// Every decision in a plan, and nothing that follows from them.
//
// A value starts in the layout that its producer leaves, in which it is stored, or in which it
// arrives. If it is shared, it is brought into its held layout just before its first reader runs.
// Each reader then takes it into the layout that its strategy needs. Gradients go the same way
// back.
#pragma once

#include <vector>

#include "ops_info/strategy.h"
#include "passes/model.h"

namespace shardwright {

struct OpSharding {
  Strategy strategy;
  // By input that backward reads: keep what it was made from, and make it again, in place of
  // keeping the operator's own copy.
  std::vector<bool> regather;
};

struct ValueSharding {
  // For a parameter: its weights between steps, and its optimizer's state. Where they differ (ZeRO
  // 1 and 2), gradients are reduced into the second and the weights gathered after the update.
  Layout stored, optimizer;
  bool gradient_with_optimizer = false;  // Only that share of the gradient is kept (ZeRO 2).

  // For a shared value.
  Layout held;
  bool regather = false;  // As in OpSharding, for the held copy.
};

struct Sharding {
  Sharding() = default;
  // Everything replicated.
  Sharding(const Model& model, Mesh mesh);

  Mesh mesh;
  std::vector<OpSharding> ops;        // Those of views are unused.
  std::vector<ValueSharding> values;  // As Model::values.
  std::vector<Layout> outputs;        // As Graph::outputs.
};

// Inputs arrive split by batch, as far as the batch goes; other inputs and constants, replicated.
Layout ArrivalLayout(const Tensor& tensor, const Mesh& mesh);

// Where a value starts, and how one reader needs it; both as layouts of the value's own tensor.
Layout SourceLayout(const Model& model, const Sharding& sharding, const Value& value);
std::optional<Layout> UseLayout(const Model& model, const Sharding& sharding, const Use& use);

// The one layout that an output may end in, if the graph has `outputs_like_inputs`.
std::optional<Layout> FixedEnding(const Model& model, TensorId output, const Mesh& mesh);

// Whether an output of the graph may end so. Only the loss may stay a partial sum, since its
// gradient is then 1 on every rank; R would leave a share of the gradient undefined.
bool IsLegalEnding(const Model& model, TensorId output, const Layout& layout, const Mesh& mesh);

}  // namespace shardwright
