#include "formats/import/onnx/roles.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace shardwright {
namespace {

bool IsAnyOf(const onnx::NodeProto& node, std::initializer_list<std::string_view> types) {
  return std::ranges::count(types, node.op_type()) > 0;
}

bool IsRecurrent(const onnx::NodeProto& node) { return IsAnyOf(node, {"GRU", "LSTM", "RNN"}); }

bool IsBackward(const onnx::NodeProto& node) {
  return absl::StrContains(node.op_type(), "Grad") || node.op_type().ends_with("Optimizer") ||
         node.domain().ends_with("training");
}

void Capture(const onnx::GraphProto& graph, std::vector<std::string_view>& captured) {
  absl::flat_hash_set<std::string_view> own = {""};
  for (const auto& input : graph.input()) own.insert(input.name());
  for (const auto& initializer : graph.initializer()) own.insert(initializer.name());
  for (const auto& node : graph.node()) own.insert(node.output().begin(), node.output().end());
  const auto read = [&](std::string_view name) {
    if (own.insert(name).second) captured.push_back(name);
  };
  for (const auto& node : graph.node()) {
    std::ranges::for_each(node.input(), read);
    std::ranges::for_each(CapturedInputs(node), read);
  }
  for (const auto& output : graph.output()) read(output.name());
}

}  // namespace

std::vector<std::string_view> CapturedInputs(const onnx::NodeProto& node) {
  std::vector<std::string_view> captured;
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    if (attribute.has_g()) Capture(attribute.g(), captured);
  }
  return captured;
}

OnnxUses::OnnxUses(const onnx::GraphProto& graph)
    : graph_(graph), first_backward_(graph.node_size()) {
  for (int n = 0; n < graph.node_size(); ++n) {
    const onnx::NodeProto& node = graph.node(n);
    for (int i = 0; i < node.input_size(); ++i) uses_[node.input(i)].push_back({n, i});
    for (const std::string_view name : CapturedInputs(node)) {
      uses_[name].push_back({n, node.input_size()});
    }
    if (IsBackward(node)) first_backward_ = std::min(first_backward_, n);
  }
  uses_.erase("");  // An input that is left out.
  for (const auto& output : graph.output()) outputs_.insert(output.name());
}

std::string_view OnnxUses::FirstReader(std::string_view tensor) const {
  if (!uses_.contains(tensor)) return {};
  return graph_.node(uses_.at(tensor).front().node).op_type();
}

bool OnnxUses::IsWeight(std::string_view tensor) const {
  // Each view comes later than the one before, or the graph has a cycle.
  for (int before = -1; uses_.contains(tensor);) {
    const auto [n, input] = uses_.at(tensor).front();
    const onnx::NodeProto& node = graph_.node(n);
    if (n >= first_backward_ || n <= std::exchange(before, n)) return false;
    if (input == 0 && node.output_size() > 0 &&
        IsAnyOf(node, {"Identity", "Transpose", "Reshape", "Cast", "QuantizeLinear",
                       "DequantizeLinear"})) {
      tensor = node.output(0);
      continue;
    }
    if (input == 0) return node.op_type() == "Gather";
    if (IsRecurrent(node)) return input <= 3 || input == 7;
    if (node.op_type() == "DeformConv") return input == 1 || input == 3;
    if (node.op_type() == "CausalConvWithState") return input <= 2;
    return IsAnyOf(node, {"Conv", "ConvTranspose", "Gemm", "GroupedMatMul", "MatMul", "PRelu"}) ||
           node.op_type().ends_with("Normalization");
  }
  return false;
}

bool OnnxUses::IsSetting(std::string_view tensor) const {
  return uses_.contains(tensor) && std::ranges::all_of(uses_.at(tensor), [&](const Use& use) {
           const onnx::NodeProto& node = graph_.node(use.node);
           // A first state that is stored with its batch is the zeros that an exporter has folded.
           if (IsRecurrent(node)) return use.input == 5 || use.input == 6;
           return node.op_type() == "Range" ||
                  (use.input > 0 && IsAnyOf(node, {"Resize", "Upsample", "Dropout", "OneHot"}));
         });
}

bool OnnxUses::IsDequantized(std::string_view tensor) const {
  for (int before = -1; uses_.contains(tensor);) {
    const auto [n, input] = uses_.at(tensor).front();
    const onnx::NodeProto& node = graph_.node(n);
    if (input != 0 || node.output_size() == 0 || n <= std::exchange(before, n)) return false;
    if (!IsAnyOf(node, {"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze",
                        "Clip", "MaxPool"})) {
      return node.op_type() == "DequantizeLinear";
    }
    tensor = node.output(0);
  }
  return false;
}

bool OnnxUses::IsOnlyReadBackward(std::string_view tensor) const {
  return holds_backward() && uses_.contains(tensor) &&
         uses_.at(tensor).front().node > first_backward_;
}

}  // namespace shardwright
