#include "costmodel/sharding.h"

namespace shardwright {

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
  Layout layout;
  int64_t left = tensor.batched() ? tensor.type.shape[tensor.batch_dim] : 1;
  int8_t order = 0;
  for (int axis = 0; axis < mesh.rank() && left > 1; ++axis) {
    if (mesh.sizes[axis] == 1) continue;
    layout[axis] = {.state = State::kSplit, .order = order++, .part = {tensor.batch_dim}};
    left = CeilDiv(left, mesh.sizes[axis]);
  }
  return layout;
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

bool IsLegalEnding(const Model& model, TensorId output, const Layout& layout) {
  const bool is_loss =
      model.value(output).gradient && Elements(model.graph.tensors[output].type.shape) == 1;
  return layout.AxesIn(State::kReplicated) == 0 && (is_loss || layout.AxesIn(State::kPartial) == 0);
}

}  // namespace shardwright
