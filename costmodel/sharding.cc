#include "costmodel/sharding.h"

#include <algorithm>

namespace shardwright {
namespace {

Layout SplitByBatch(const Part& batch, const Shape& shape, const Mesh& mesh) {
  Layout layout;
  int64_t left = batch.Size(shape);
  int8_t order = 0;
  for (int axis = 0; axis < mesh.rank() && left > 1; ++axis) {
    if (mesh.sizes[axis] == 1) continue;
    layout[axis] = {.state = State::kSplit, .order = order++, .part = batch};
    left = CeilDiv(left, mesh.sizes[axis]);
  }
  return Normalize(layout, shape, mesh);
}

}  // namespace

Sharding::Sharding(const Model& model, Mesh mesh)
    : mesh(std::move(mesh)),
      ops(model.op_count()),
      values(model.values.size()),
      outputs(model.graph.outputs.size()) {
  for (OpId op = 0; op < model.op_count(); ++op) {
    ops[op].regather.resize(model.graph.ops[op].inputs.size());
  }
}

Layout ArrivalLayout(const Tensor& tensor, const Mesh& mesh) {
  return tensor.batched() ? SplitByBatch({tensor.batch_dim}, tensor.type.shape, mesh) : Layout{};
}

Layout SourceLayout(const Model& model, const Sharding& sharding, const Value& value) {
  if (value.producer != kNone) {
    const Rule& rule = model.rule(value.producer);
    return OperandLayout(rule, sharding.ops[value.producer].strategy,
                         rule.input_count + value.result, sharding.mesh);
  }
  const Tensor& tensor = model.tensor(value);
  return tensor.role == Role::kParameter ? sharding.values[model.value_of[value.tensor]].stored
                                         : ArrivalLayout(tensor, sharding.mesh);
}

std::optional<Layout> UseLayout(const Model& model, const Sharding& sharding, const Use& use) {
  const Layout layout =
      use.op == model.op_count()
          ? sharding.outputs[use.index]
          : FactorLayout(model.rule(use.op), sharding.ops[use.op].strategy, use.index);
  return model.Restate(layout, use.tensor, model.value(use.tensor).tensor, sharding.mesh);
}

std::optional<Layout> FixedEnding(const Model& model, TensorId output, const Mesh& mesh) {
  const Graph& graph = model.graph;
  if (!graph.outputs_like_inputs) return std::nullopt;
  const auto input = std::ranges::find_if(graph.tensors, &Tensor::batched);
  const Shape& shape = graph.tensors[output].type.shape;
  for (const TensorPart& own : model.parts[output]) {
    if (own.batch && own.part.outer == 1 &&
        own.part.Size(shape) == input->type.shape[input->batch_dim]) {
      return SplitByBatch(own.part, shape, mesh);
    }
  }
  return Layout{};
}

bool IsLegalEnding(const Model& model, TensorId output, const Layout& layout, const Mesh& mesh) {
  if (const std::optional<Layout> fixed = FixedEnding(model, output, mesh)) return layout == *fixed;
  const bool is_loss =
      model.value(output).gradient && Elements(model.graph.tensors[output].type.shape) == 1;
  return layout.AxesIn(State::kReplicated) == 0 && (is_loss || layout.AxesIn(State::kPartial) == 0);
}

}  // namespace shardwright
