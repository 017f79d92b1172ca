#include "passes/rebatch.h"

#include <algorithm>

#include "base/limits.h"
#include "base/status.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

class Rebatcher {
 public:
  Rebatcher(const Graph& before, int64_t from, int64_t to)
      : before_(before), from_(from), to_(to), old_op_(before.tensors.size()) {
    for (const Op& op : before.ops) old_op_[op.outputs[0]] = &op;
  }

  std::vector<Op> Adjust(Graph& graph, Op& op) const {
    const Op* old = op.outputs[0] < old_op_.size() ? old_op_[op.outputs[0]] : nullptr;
    if (old == nullptr) return {};
    const auto grown = [&](TensorId t) { return graph.tensors[t].type.shape != OldShape(t); };
    const bool same_attrs = op.attrs == old->attrs;
    if (op.type == "reshape" && same_attrs && grown(op.inputs[0])) {
      RetargetReshape(graph, op);
    } else if (op.type == "expand" && same_attrs && op.attrs.contains("shape")) {
      auto* shape = std::get_if<std::vector<double>>(&op.attrs["shape"]);
      if (shape != nullptr && !shape->empty() && from_ > 1 &&
          shape->front() == static_cast<double>(from_)) {
        shape->front() = static_cast<double>(to_);
      }
    } else if (std::ranges::any_of(op.inputs, grown)) {
      if (op.type == "concat") return GrowSiblings(graph, op);
      if (FindOperator(op.type, op.inputs.size()) == nullptr) GrowDeclared(graph, op);
    }
    return {};
  }

 private:
  const Shape& OldShape(TensorId tensor) const { return before_.tensors[tensor].type.shape; }

  // The batch keeps its place among the elements: as many come before it as before.
  void RetargetReshape(const Graph& graph, Op& op) const {
    const Shape& old_in = OldShape(op.inputs[0]);
    const Shape& new_in = graph.tensors[op.inputs[0]].type.shape;
    const int64_t outside =
        Elements(Shape(old_in.begin(), std::ranges::mismatch(old_in, new_in).in1));
    Shape target = OldShape(op.outputs[0]);
    int64_t covered = 1;
    for (int64_t& size : target) {
      const bool is_unit_batch = from_ == 1 && covered == outside;
      covered *= size;
      if (covered > outside || is_unit_batch) {
        size = -1;
        break;
      }
    }
    op.attrs["shape"] = std::vector<double>(target.begin(), target.end());
  }

  // An exporter folds away the expansion of, say, a class token to a batch of one.
  std::vector<Op> GrowSiblings(Graph& graph, Op& op) const {
    std::vector<Op> added;
    if (from_ != 1 || OldShape(op.outputs[0])[0] != 1) return added;
    for (TensorId& input : op.inputs) {
      if (graph.tensors[input].type.shape[0] != 1) continue;
      const std::string name = absl::StrCat(op.name, "/rebatch_", added.size());
      std::vector<double> shape(graph.tensors[input].type.shape.size(), 1);
      shape[0] = static_cast<double>(to_);
      const auto result = static_cast<TensorId>(graph.tensors.size());
      graph.tensors.push_back({.name = name});
      added.push_back(
          {name, "expand", {std::exchange(input, result)}, {result}, {{"shape", shape}}});
    }
    return added;
  }

  void GrowDeclared(Graph& graph, const Op& op) const {
    for (const TensorId output : op.outputs) {
      Shape& shape = graph.tensors[output].type.shape;
      if (!shape.empty() && shape[0] == from_) shape[0] = to_;
    }
  }

  const Graph& before_;
  int64_t from_, to_;
  std::vector<const Op*> old_op_;  // By first result.
};

}  // namespace

absl::StatusOr<Inferred> InferRebatched(Graph& graph, int64_t batch, InferOptions options) {
  const auto first = std::ranges::find_if(graph.tensors, &Tensor::batched);
  if (first == graph.tensors.end()) return BadInput("--batch: the model has no input with a batch");
  const int64_t saved_batch = first->type.shape[0];
  if (saved_batch == batch) return InferShapes(graph, options);

  Graph before = graph;
  SW_RETURN_IF_ERROR(InferShapes(before, options).status());
  const std::string place = absl::StrCat("changing the batch from ", saved_batch, " to ", batch);
  for (Tensor& tensor : graph.tensors) {
    if (!tensor.batched) continue;
    tensor.type.shape[0] = batch;
    SW_RETURN_IF_ERROR(At(place, CheckShape(tensor.type.shape)));
  }
  const Rebatcher rebatcher(before, saved_batch, batch);
  options.adjust = [&](Graph& partial, Op& op) { return rebatcher.Adjust(partial, op); };
  return At(place, InferShapes(graph, options));
}

}  // namespace shardwright
