// Every decision in a plan, and nothing that follows from them.
//
// A value starts in the layout that its producer leaves, in which it is stored, or in which it
// arrives. If it is shared, it is brought into its held layout just before its first reader runs.
// Each reader then takes it into the layout that its strategy needs. Gradients go the same way
// back.
#pragma once

#include <vector>

#include "costmodel/hardware/execution.h"
#include "costmodel/step/pipeline.h"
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
  // For a parameter: its weights through a step, and its optimizer's state. Where they differ, the
  // weights are gathered and the gradients reduced once a step, and not for each micro-batch.
  Layout stored, optimizer;
  bool gradient_with_optimizer = false;  // Only that share of the gradient is kept (ZeRO 2).

  // For a shared value.
  Layout held;
  bool regather = false;  // As in OpSharding, for the held copy.
};

// What of one block lies in the host's memory while the device does not need it.
struct BlockOffload {
  double activations = 0;   // The share of the bytes that it saves.
  bool optimizer = false;   // Its parameters' master weights and moments.
  bool parameters = false;  // The weights that no other block reads.

  bool operator==(const BlockOffload&) const = default;
};

// What happens to each of the model's blocks.
struct Staging {
  Pipeline pipeline;
  std::vector<int> stage_of;  // Ascending from 0, with no stage left out.
  std::vector<Recompute> recompute;
  std::vector<BlockOffload> offload;  // Empty if no block offloads anything.
  Transfers transfers;

  // The first block of each stage, and last the number of blocks.
  std::vector<int> Cuts() const;
  void SetCuts(const std::vector<int>& cuts);
  void SetOffload(std::vector<BlockOffload> by_block);
  int RecomputedBlocks() const;
  bool operator==(const Staging&) const = default;
};

struct Sharding {
  Sharding() = default;
  // Everything replicated.
  Sharding(const Model& model, Mesh mesh);

  Mesh mesh;  // Of one stage.
  Staging staging;
  // A tensor changes only along the axes that must, as in a framework, if there is such a path.
  bool direct_routes = false;
  std::vector<OpSharding> ops;        // Those of views are unused.
  std::vector<ValueSharding> values;  // As Model::values.
  std::vector<Layout> outputs;        // As Graph::outputs.
};

// Inputs arrive split by batch, as far as the batch goes; other inputs and constants, replicated.
Layout ArrivalLayout(const Tensor& tensor, const Mesh& mesh);

// Where a value starts, and how one reader needs it; both as layouts of the value's own tensor.
Layout SourceLayout(const Model& model, const Sharding& sharding, const Value& value);
std::optional<Layout> UseLayout(const Model& model, const Sharding& sharding, const Use& use);

// Whether a shared value's held copy is made again for backward. A pipeline cannot do that for a
// result that several blocks read, since they may lie on different stages.
bool RegathersHeld(const Model& model, const Sharding& sharding, int v);

// Whether each micro-batch runs forward once more, since no backward pass can start without the
// whole batch: a trainer works out its loss from the outputs, or the loss needs totals.
bool RunsForwardTwice(const Model& model, const Pipeline& pipeline);

// A result on its way into a block from an earlier one.
struct BoundaryTensor {
  Layout layout;
  bool held;      // It has been brought into its held layout.
  bool gradient;  // One comes back.
};

// Nothing unless the value is made before `block`, and read in or after it.
std::optional<BoundaryTensor> BoundaryTensorAt(const Model& model, const Sharding& sharding, int v,
                                               int block);

// The one layout that an output may end in, if the graph has `outputs_like_inputs`.
std::optional<Layout> FixedEnding(const Model& model, TensorId output, const Mesh& mesh);

// Whether an output of the graph may end so. Only the loss may stay a partial sum, since its
// gradient is then 1 on every rank; R would leave a share of the gradient undefined.
bool IsLegalEnding(const Model& model, TensorId output, const Layout& layout, const Mesh& mesh);

}  // namespace shardwright
