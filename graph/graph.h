// The operator graph: tensors with one producer each, and operators in execution order.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/source.h"
#include "graph/tensor_type.h"

namespace shardwright {

using TensorId = int;
using OpId = int;
inline constexpr int kNone = -1;

enum class Role : uint8_t { kInput, kParameter, kConstant, kResult };

struct Tensor {
  std::string name;
  Role role = Role::kResult;
  TensorType type;
  bool typed = false;                         // Whether `type` is known yet.
  std::optional<std::vector<double>> values;  // Of a small constant, in row-major order.
  bool trainable = false;
  bool frozen = false;    // A weight that is not trained. A parameter that is neither is a buffer.
  int batch_dim = kNone;  // Of an input that has the batch.
  TensorId updated_by = kNone;  // In a graph with its own optimizer: this parameter's next value.
  // For a trained matrix that is no table and no output head: how many of its shape there are.
  int like_matrices = 0;

  bool batched() const { return batch_dim != kNone; }
  bool weight() const { return trainable || frozen; }
  void Freeze() {
    trainable = false;
    frozen = true;
  }
};

struct Op {
  std::string name;
  std::string type;
  std::vector<TensorId> inputs;  // kNone only until shapes are inferred.
  std::vector<TensorId> outputs;
  Attributes attrs;
  std::vector<std::string> fused;  // The names of the operators that were folded into it.
};

struct Graph {
  std::string name;
  std::vector<Tensor> tensors;
  std::vector<Op> ops;
  std::vector<TensorId> outputs;
  bool holds_backward = false;
  bool plain_parameters = false;  // As in the Graph message.
  bool outputs_like_inputs = false;
};

// Puts producers before their consumers, keeping the order where it is already valid. A cycle is
// an error that lists its operators.
absl::Status SortOps(Graph& graph);

// Removes the operators that no output depends on, and returns their names.
std::vector<std::string> DropDeadOps(Graph& graph);

}  // namespace shardwright
