// ONNX does not say which tensors are weights. These rules tell from how a tensor is used.
#pragma once

#include <onnx/onnx_pb.h>

#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace shardwright {

// The graph must outlive this object.
class OnnxUses {
 public:
  explicit OnnxUses(const onnx::GraphProto& graph);

  // It has gradient or optimizer operators of its own.
  bool holds_backward() const { return first_backward_ < graph_.node_size(); }

  bool IsUsed(std::string_view tensor) const {
    return uses_.contains(tensor) || outputs_.contains(tensor);
  }
  // The type of the first operator that reads it, if any does.
  std::string_view FirstReader(std::string_view tensor) const;
  // Its first reader, past any views, takes it as a weight, a table, a scale or a bias.
  bool IsWeight(std::string_view tensor) const;
  // It only ever sets up an operator, as the scales of a Resize do.
  bool IsSetting(std::string_view tensor) const;
  // Its first reader, past any that only move or clip elements, is a DequantizeLinear.
  bool IsDequantized(std::string_view tensor) const;
  // Nothing in the forward pass reads it, as is so of the optimizer's state.
  bool IsOnlyReadBackward(std::string_view tensor) const;

 private:
  struct Use {
    int node, input;
  };

  const onnx::GraphProto& graph_;
  absl::flat_hash_map<std::string_view, std::vector<Use>> uses_;
  absl::flat_hash_set<std::string_view> outputs_;
  int first_backward_;
};

// The tensors of the enclosing graph that a node's subgraphs read.
std::vector<std::string_view> CapturedInputs(const onnx::NodeProto& node);

}  // namespace shardwright
