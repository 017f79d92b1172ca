#include <algorithm>
#include <functional>

#include "base/limits.h"
#include "base/status.h"
#include "ops_info/operator_info.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

std::vector<double>* NumbersOf(Op& op, const char* name) {
  const auto found = op.attrs.find(name);
  return found == op.attrs.end() ? nullptr : std::get_if<std::vector<double>>(&found->second);
}

class Rebatcher {
 public:
  Rebatcher(Graph& graph, const Graph& before, const std::vector<Rule>& rules, int64_t from,
            int64_t to)
      : graph_(graph),
        before_(before),
        old_rules_(rules),
        from_(from),
        to_(to),
        old_op_(before.tensors.size()),
        inside_(before.tensors.size(), 1) {
    for (const Op& op : before.ops) old_op_[op.outputs[0]] = &op;
  }

  std::vector<Op> Adjust(Op& op) {
    const Op* old = op.outputs[0] < old_op_.size() ? old_op_[op.outputs[0]] : nullptr;
    if (old == nullptr) return {};
    const bool baked = op.attrs == old->attrs;  // Otherwise they follow from shapes.
    if (op.type == "expand") AdjustExpand(op, baked);
    const auto grown = std::ranges::find_if(op.inputs, [&](TensorId t) { return Grew(t); });
    if (grown == op.inputs.end()) return {};
    for (const TensorId output : op.outputs) inside_[output] = inside_[*grown];
    if (op.type == "reshape" || op.type == "flatten") {
      FollowReshape(op, baked && op.type == "reshape");
    }
    if (baked && op.type == "slice") KeepWhole(op, "ends", static_cast<double>(kSaturated));
    if (baked && op.type == "resize") {
      KeepWhole(op, "sizes", static_cast<double>(NewShape(*grown)[GrownDim(*grown)]));
    }
    if (op.type == "control_flow" || FindOperator(op.type, op.inputs.size()) == nullptr) {
      GrowDeclared(op, GrownDim(*grown));
    }
    const Rule& rule = old_rules_[old - before_.ops.data()];
    if (!rule.factors.empty() && rule.traits.kernel == Traits().kernel) BroadcastFills(op, *grown);
    if (rule.traits.recurrent_state > 0) GrowFirstStates(op, rule);
    return op.type == "concat" ? GrowSiblings(op) : std::vector<Op>{};
  }

  // An operator that takes in the batch must pass it on, unless it reduces or picks from it.
  absl::Status CheckNoneLostIt(const std::vector<Rule>& rules) const {
    const auto grew = [&](TensorId t) { return Grew(t); };
    for (OpId id = 0; id < graph_.ops.size(); ++id) {
      const Op& op = graph_.ops[id];
      const bool sets_sizes = op.type == "slice" || op.type == "resize" ||
                              op.type == "conv_transpose" || rules[id].factors.empty();
      if (sets_sizes && std::ranges::any_of(op.inputs, grew) &&
          std::ranges::none_of(op.outputs, grew) && !NewShape(op.outputs[0]).empty()) {
        return BadInput("operator ", Quote(op.name), " keeps the old batch in its result ",
                        FormatShape(NewShape(op.outputs[0])),
                        "; export the model with a symbolic batch");
      }
    }
    return absl::OkStatus();
  }

 private:
  const Shape& OldShape(TensorId t) const { return before_.tensors[t].type.shape; }
  const Shape& NewShape(TensorId t) const { return graph_.tensors[t].type.shape; }
  bool Grew(TensorId t) const {
    return t >= old_op_.size() ||
           (NewShape(t) != OldShape(t) && NewShape(t).size() == OldShape(t).size());
  }
  int GrownDim(TensorId t) const {
    return static_cast<int>(std::ranges::mismatch(OldShape(t), NewShape(t)).in1 -
                            OldShape(t).begin());
  }

  // The batch keeps its place among the elements: its stride is the same on both sides. A batch of
  // one that falls between two dimensions joins the second, unless that is the last, the features.
  void FollowReshape(Op& op, bool retarget) {
    const Shape& in = OldShape(op.inputs[0]);
    const int dim = GrownDim(op.inputs[0]);
    const int64_t inside =
        in[dim] % (inside_[op.inputs[0]] * from_) == 0 ? inside_[op.inputs[0]] : 1;
    const int64_t stride = inside * Elements(Shape(in.begin() + dim + 1, in.end()));
    Shape target = OldShape(op.outputs[0]);
    const int rank = static_cast<int>(target.size());
    const auto behind = [&](int d) {
      return Elements(Shape(target.begin() + d + 1, target.end()));
    };
    int d = 0;
    while (d < rank && behind(d) > stride) ++d;
    if (d == rank) return;
    const bool between = from_ == 1 && target[d] > 1 && behind(d) == stride && d + 1 < rank;
    if (between && (target[d + 1] == 1 || d + 2 < rank)) ++d;
    inside_[op.outputs[0]] = std::max<int64_t>(stride / std::max<int64_t>(behind(d), 1), 1);
    target[d] = -1;
    if (retarget) op.attrs["shape"] = std::vector<double>(target.begin(), target.end());
  }

  // Where the operator left the old batch whole, sets its number for that axis in `name`.
  void KeepWhole(Op& op, const char* name, double value) const {
    const TensorId input = op.inputs[0];
    const int dim = GrownDim(input);
    std::vector<double>* numbers = NumbersOf(op, name);
    const std::vector<double>* axes = NumbersOf(op, "axes");
    if (numbers == nullptr || OldShape(op.outputs[0])[dim] != OldShape(input)[dim]) return;
    for (size_t i = 0; i < numbers->size(); ++i) {
      const int64_t axis = axes != nullptr && i < axes->size() ? SaturatingCast((*axes)[i])
                                                               : static_cast<int64_t>(i);
      if (axis == dim || axis + std::ssize(OldShape(input)) == dim) (*numbers)[i] = value;
    }
  }

  // Either the target holds the old batch, or a constant that is expanded does, as a zero state
  // may.
  void AdjustExpand(Op& op, bool baked) {
    std::vector<double>* shape = NumbersOf(op, "shape");
    if (shape == nullptr || shape->empty() || from_ == 1) return;
    if (baked && shape->front() == static_cast<double>(from_)) {
      shape->front() = static_cast<double>(to_);
    }
    Tensor& input = graph_.tensors[op.inputs[0]];
    Shape& own = input.type.shape;
    for (size_t back = 1;
         input.role == Role::kConstant && back <= std::min(own.size(), shape->size()); ++back) {
      if (own[own.size() - back] != from_ ||
          (*shape)[shape->size() - back] != static_cast<double>(to_)) {
        continue;
      }
      own[own.size() - back] = to_;
      input.values.reset();
    }
  }

  // An exporter folds a zeros_like into a constant of the old batch. One sample of it will do.
  void BroadcastFills(Op& op, TensorId grown) {
    if (grown >= old_op_.size()) return;
    const Shape& result = OldShape(op.outputs[0]);
    const int dim = GrownDim(grown);
    if (OldShape(grown).size() != result.size() || OldShape(grown)[dim] != result[dim]) return;
    for (TensorId& input : op.inputs) {
      Tensor fill = graph_.tensors[input];
      if (!fill.values || fill.type.shape != result || result[dim] <= 1 ||
          std::ranges::adjacent_find(*fill.values, std::not_equal_to()) != fill.values->end()) {
        continue;
      }
      fill.name = absl::StrCat(op.name, "/rebatch_", fill.name);
      fill.type.shape[dim] = 1;
      fill.values->resize(Elements(fill.type.shape));
      input = static_cast<TensorId>(graph_.tensors.size());
      graph_.tensors.push_back(std::move(fill));
    }
  }

  // An exporter folds a recurrent layer's zero state into a constant of the old batch.
  void GrowFirstStates(const Op& op, const Rule& rule) {
    const auto batch = std::ranges::find(rule.factors, GemmRole::kRows, &Factor::role);
    if (batch == rule.factors.end() || !batch->parts[0]) return;
    for (int i = 1; i < rule.input_count; ++i) {
      Tensor& state = graph_.tensors[op.inputs[i]];
      const std::optional<Part>& part = batch->parts[i];
      if (!part || state.role != Role::kConstant || !IsFloat(state.type.dtype)) continue;
      state.type.shape[part->dim] = NewShape(op.inputs[0])[batch->parts[0]->dim];
      state.values.reset();
    }
  }

  // An exporter folds away the expansion of, say, a class token to a batch of one.
  std::vector<Op> GrowSiblings(Op& op) {
    std::vector<Op> added;
    const TensorId grown = *std::ranges::find_if(op.inputs, [&](TensorId t) { return Grew(t); });
    const int dim = GrownDim(grown);
    if (from_ != 1 || OldShape(op.outputs[0])[dim] != 1) return added;
    for (TensorId& input : op.inputs) {
      if (NewShape(input)[dim] != 1) continue;
      const std::string name = absl::StrCat(op.name, "/rebatch_", added.size());
      std::vector<double> shape(NewShape(input).size(), 1);
      shape[dim] = static_cast<double>(to_);
      const auto result = static_cast<TensorId>(graph_.tensors.size());
      graph_.tensors.push_back({.name = name});
      added.push_back(
          {name, "expand", {std::exchange(input, result)}, {result}, {{"shape", shape}}});
    }
    return added;
  }

  // The result's dimension of the old batch's size, nearest to where the input has it.
  void GrowDeclared(const Op& op, int dim) {
    for (const TensorId output : op.outputs) {
      Shape& shape = graph_.tensors[output].type.shape;
      int best = kNone;
      for (int d = 0; d < shape.size(); ++d) {
        if (shape[d] == from_ && (best == kNone || std::abs(d - dim) < std::abs(best - dim))) {
          best = d;
        }
      }
      if (best != kNone) shape[best] = to_;
    }
  }

  Graph& graph_;
  const Graph& before_;
  const std::vector<Rule>& old_rules_;
  int64_t from_, to_;
  std::vector<const Op*> old_op_;  // By first result.
  std::vector<int64_t> inside_;    // By tensor: the batch's stride within its dimension.
};

}  // namespace

absl::StatusOr<Inferred> InferRebatched(Graph& graph, int64_t batch, InferOptions options) {
  const auto first = std::ranges::find_if(graph.tensors, &Tensor::batched);
  if (first == graph.tensors.end()) return BadInput("--batch: the model has no input with a batch");
  const int64_t saved_batch = first->type.shape[0];
  if (saved_batch == batch) return InferShapes(graph, options);

  Graph before = graph;
  SW_ASSIGN_OR_RETURN(const Inferred old, InferShapes(before, options));
  const std::string place = absl::StrCat("changing the batch from ", saved_batch, " to ", batch);
  for (Tensor& tensor : graph.tensors) {
    if (!tensor.batched()) continue;
    tensor.type.shape[0] = batch;
    SW_RETURN_IF_ERROR(At(place, CheckShape(tensor.type.shape)));
  }
  Rebatcher rebatcher(graph, before, old.rules, saved_batch, batch);
  options.adjust = [&](Op& op) { return rebatcher.Adjust(op); };
  SW_ASSIGN_OR_RETURN(Inferred inferred, At(place, InferShapes(graph, options)));
  SW_RETURN_IF_ERROR(At(place, rebatcher.CheckNoneLostIt(inferred.rules)));
  return inferred;
}

}  // namespace shardwright
