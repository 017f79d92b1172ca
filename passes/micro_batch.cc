#include "passes/micro_batch.h"

#include <algorithm>

#include "base/status.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

bool IsBatch(const Factor& factor) { return factor.batch && factor.splittable(); }

bool Overlap(const Part& a, const Part& b, const Shape& shape) {
  return a.dim == b.dim && a.outer < shape[b.dim] / b.inner && b.outer < shape[a.dim] / a.inner;
}

// Whether the operator, given sums over the micro-batches, leaves such sums.
bool PassesSums(const Rule& rule, const std::vector<bool>& summed) {
  const auto count = std::ranges::count(summed, true);
  if (rule.traits.addend >= 0) return false;
  switch (rule.traits.linearity) {
    case Linearity::kJoint:
      for (int i = 0; i < rule.input_count; ++i) {
        const bool selects = rule.traits.saves == Saves::kSelectors &&
                             !rule.operands[i].differentiable &&
                             !IsFloat(rule.operands[i].type.dtype);
        if (summed[i] == selects) return false;
      }
      return true;
    case Linearity::kEach:
      return count == 1;
    case Linearity::kFirst:
      return count == 1 && summed[0];
    case Linearity::kNone:
      break;
  }
  return false;
}

// Arithmetic stays as linear as it was under a fused activation that saves nothing: a scale.
Linearity LinearityOf(const Op& op, const Traits& traits) {
  if (op.fused.empty()) {
    return op.type == "scale" || op.type == "cast" ? Linearity::kFirst : traits.linearity;
  }
  if (traits.saves_result || traits.extra_saved_bytes > 0) return Linearity::kNone;
  if (op.type == "add" || op.type == "sub") return Linearity::kJoint;
  if (op.type == "mul") return Linearity::kEach;
  return op.type == "div" ? Linearity::kFirst : Linearity::kNone;
}

// Whether the gradients of the operator's inputs need none of the values of the `late` ones.
bool IsAffine(const Op& op, const Rule& rule, const std::vector<bool>& late) {
  int count = 0;
  bool selects = false;
  for (int i = 0; i < rule.input_count; ++i) {
    count += late[i] && i != rule.traits.addend ? 1 : 0;
    selects |= late[i] && !rule.operands[i].differentiable;
  }
  switch (LinearityOf(op, rule.traits)) {
    case Linearity::kJoint:
      return !selects;
    case Linearity::kEach:
      return !selects && count <= 1;
    case Linearity::kFirst:
      return count == 1 && late[0];
    case Linearity::kNone:
      break;
  }
  return false;
}

// Follows the sums over the batch through the operators, in order.
class SumFollower {
 public:
  SumFollower(const Model& model, BatchParts& parts)
      : model_(model),
        parts_(parts),
        applied_(model.graph.outputs_like_inputs),
        returns_(model.values.size()) {}

  // False if the operator mixes samples.
  bool Follow(OpId id) {
    const Op& op = model_.graph.ops[id];
    const Rule& rule = model_.rule(id);
    const auto factor = std::ranges::find_if(rule.factors, IsBatch);
    const bool batched = factor != rule.factors.end();
    for (int i = 0; i < rule.operands.size(); ++i) {
      if (parts_.where[OperandTensor(op, i)] != (batched ? factor->parts[i] : std::nullopt)) {
        return false;
      }
    }
    if (model_.is_view[id]) return true;
    std::vector<bool> late;
    late.reserve(op.inputs.size());
    for (const TensorId t : op.inputs) late.push_back(parts_.late[model_.value_of[t]]);
    if (std::ranges::count(late, true) > 0) {
      if (batched || !(applied_ || PassesSums(rule, late))) return false;
      FollowLate(op, rule, late);
      return true;
    }
    return !batched || factor->kind == FactorKind::kFree || Sum(op, rule, *factor);
  }

  void MarkAhead() {
    std::vector<bool> needed(model_.values.size());
    for (OpId id = model_.op_count() - 1; applied_ && id >= 0; --id) {
      const Op& op = model_.graph.ops[id];
      if (model_.is_view[id]) continue;
      const int first = model_.value_of[op.outputs[0]];
      const bool counts = parts_.summed[first] && model_.rule(id).traits.counts_rows;
      parts_.runs_ahead[id] = std::ranges::any_of(op.outputs, [&](TensorId t) {
        const int v = model_.value_of[t];
        return needed[v] || (parts_.summed[v] && !parts_.late[v]);
      });
      for (size_t i = 0; i < op.inputs.size(); ++i) {
        if (parts_.runs_ahead[id] || (counts && i > 0)) {
          needed[model_.value_of[op.inputs[i]]] = true;
        }
      }
    }
  }

 private:
  bool Sum(const Op& op, const Rule& rule, const Factor& batch) {
    // A lookup counts its table's rows through the whole batch.
    if (batch.kind != FactorKind::kSummed || rule.traits.addend >= 0 ||
        (applied_ && rule.traits.sparse_input >= 0)) {
      return false;
    }
    const auto learnt = [&](TensorId t) { return model_.value(t).from_parameter; };
    if (rule.traits.counts_rows && std::any_of(op.inputs.begin() + 1, op.inputs.end(), learnt)) {
      return false;
    }
    for (const TensorId t : op.outputs) {
      const int v = model_.value_of[t];
      if (parts_.where[t]) continue;
      parts_.summed[v] = true;
      parts_.late[v] = learnt(t) || !applied_;
      returns_[v] = model_.values[v].gradient;
    }
    return true;
  }

  void FollowLate(const Op& op, const Rule& rule, const std::vector<bool>& late) {
    bool returns = false, reads = false;
    for (int i = 0; i < rule.input_count; ++i) {
      const int v = model_.value_of[op.inputs[i]];
      if (!rule.operands[i].gradient || !returns_[v]) continue;
      returns = true;
      reads |= parts_.reads_totals[v];
    }
    for (const TensorId t : op.outputs) {
      const int v = model_.value_of[t];
      parts_.late[v] = true;
      returns_[v] = returns && model_.values[v].gradient;
      parts_.reads_totals[v] = applied_ && returns_[v] && (reads || !IsAffine(op, rule, late));
    }
  }

  const Model& model_;
  BatchParts& parts_;
  bool applied_;
  std::vector<bool> returns_;  // By value: its gradient goes on to a total.
};

// A lookup across the batch in the data itself, such as an exporter's way to spread an attention
// mask. It needs no parameter, so whoever feeds the micro-batches can do it beforehand; our own
// runtime does not.
bool LooksUpData(const Model& model, OpId id, const BatchParts& parts) {
  const Op& op = model.graph.ops[id];
  const Rule& rule = model.rule(id);
  if (model.graph.outputs_like_inputs || rule.traits.sparse_input != 0 || rule.input_count != 2 ||
      model.value(op.outputs[0]).from_parameter || !parts.where[op.inputs[0]]) {
    return false;
  }
  return std::ranges::any_of(rule.factors, [&](const Factor& f) {
    return IsBatch(f) && !f.parts[0] && f.parts[1] == parts.where[op.inputs[1]] &&
           f.parts[2] == parts.where[op.outputs[0]];
  });
}

// Such a lookup reads one micro-batch's data, whole.
void ShrinkTable(Rule& rule, const TensorType& whole, int dim, int64_t count) {
  rule.operands[0].type.shape[dim] = whole.shape[dim] / count;
  for (Factor& factor : rule.factors) {
    if (!factor.parts[0] || factor.parts[0]->dim != dim) continue;
    factor.parts[0].reset();
    factor.kind = FactorKind::kWhole;
  }
}

void Shrink(Part& part, const Part& batch, int64_t count) {
  if (part.dim != batch.dim || part.outer == batch.outer) return;
  (part.outer > batch.outer ? part.outer : part.inner) /= count;
}

void Shrink(Rule& rule, int64_t count) {
  const auto found = std::ranges::find_if(rule.factors, IsBatch);
  if (found == rule.factors.end()) return;
  found->size /= count;
  for (int i = 0; i < rule.operands.size(); ++i) {
    const std::optional<Part> batch = found->parts[i];
    if (!batch) continue;
    rule.operands[i].type.shape[batch->dim] /= count;
    for (Factor& factor : rule.factors) {
      // A factor of size 1 may start where the batch does.
      if (std::optional<Part>& part = factor.parts[i]; part && factor.size > 1) {
        Shrink(*part, *batch, count);
      }
    }
  }
}

}  // namespace

absl::StatusOr<BatchParts> SeparateSamples(const Model& model) {
  const Graph& graph = model.graph;
  if (graph.holds_backward) return BadInput("the graph holds its own optimizer step");
  BatchParts parts{.where = std::vector<std::optional<Part>>(graph.tensors.size()),
                   .summed = std::vector<bool>(model.values.size()),
                   .late = std::vector<bool>(model.values.size()),
                   .reads_totals = std::vector<bool>(model.values.size()),
                   .runs_ahead = std::vector<bool>(model.op_count())};
  for (TensorId t = 0; t < graph.tensors.size(); ++t) {
    const Tensor& tensor = graph.tensors[t];
    if (model.value_of[t] == kNone) continue;
    const auto batch = std::ranges::find_if(model.parts[t], &TensorPart::batch);
    if (batch == model.parts[t].end() && (!tensor.batched() || model.Batch() == 1)) continue;
    const auto overlaps = [&](const TensorPart& other) {
      return &other != &*batch && Overlap(other.part, batch->part, tensor.type.shape);
    };
    if (batch == model.parts[t].end() || tensor.role == Role::kParameter ||
        std::ranges::any_of(model.parts[t], overlaps) ||
        (parts.size > 1 && parts.size != batch->part.Size(tensor.type.shape))) {
      return BadInput("tensor ", Quote(tensor.name), " does not keep the samples apart");
    }
    parts.where[t] = batch->part;
    parts.size = batch->part.Size(tensor.type.shape);
  }
  SumFollower sums(model, parts);
  for (OpId op = 0; op < model.op_count(); ++op) {
    if (LooksUpData(model, op, parts)) continue;
    const auto batches = std::ranges::count_if(model.rule(op).factors, IsBatch);
    if (batches > 1 || !sums.Follow(op)) {
      return BadInput("operator ", Quote(graph.ops[op].name), " needs the whole batch at once");
    }
  }
  sums.MarkAhead();
  for (const TensorId output : graph.outputs) {
    const int v = model.value_of[output];
    parts.needs_totals |= parts.reads_totals[v] && model.IsLoss(output);
    if (!graph.outputs_like_inputs && parts.size > 1 && model.values[v].gradient &&
        !parts.where[output] && !parts.late[v]) {
      return BadInput("output ", Quote(graph.tensors[output].name),
                      " does not depend on the batch");
    }
  }
  return parts;
}

Model MicroBatchOf(Model model, const BatchParts& parts, int64_t count) {
  if (count == 1) return model;
  model.micro_batches = model.batch_parts = count;
  model.runs_ahead = parts.runs_ahead;
  model.needs_totals = parts.needs_totals;
  for (OpId op = 0; op < model.op_count(); ++op) {
    if (!LooksUpData(model, op, parts)) continue;
    const TensorId table = model.graph.ops[op].inputs[0];
    ShrinkTable(model.rules[model.rule_of[op]], model.graph.tensors[table].type,
                parts.where[table]->dim, count);
  }
  for (Rule& rule : model.rules) Shrink(rule, count);
  for (TensorId t = 0; t < model.graph.tensors.size(); ++t) {
    const std::optional<Part>& batch = parts.where[t];
    if (!batch) continue;
    Tensor& tensor = model.graph.tensors[t];
    tensor.type.shape[batch->dim] /= count;
    tensor.values.reset();
    if (count == parts.size) std::erase_if(model.parts[t], std::mem_fn(&TensorPart::batch));
    for (TensorPart& own : model.parts[t]) Shrink(own.part, *batch, count);
  }
  return model;
}

Model WithPlainAttention(Model model) {
  for (Rule& rule : model.rules) rule.traits.unfused = rule.traits.kernel == Kernel::kAttention;
  SetBlocks(model, model.blocks);
  return model;
}

}  // namespace shardwright
