#include "costmodel/step/sharding.h"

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

std::vector<int> Staging::Cuts() const {
  std::vector<int> cuts;
  cuts.reserve(pipeline.stages() + 1);
  for (int b = 0; b < stage_of.size(); ++b) {
    if (b == 0 || stage_of[b] != stage_of[b - 1]) cuts.push_back(b);
  }
  cuts.push_back(static_cast<int>(stage_of.size()));
  return cuts;
}

void Staging::SetCuts(const std::vector<int>& cuts) {
  stage_of.clear();
  for (int stage = 0; stage + 1 < cuts.size(); ++stage) stage_of.resize(cuts[stage + 1], stage);
}

void Staging::SetOffload(std::vector<BlockOffload> by_block) {
  offload = std::move(by_block);
  if (std::ranges::count(offload, BlockOffload{}) == std::ssize(offload)) offload.clear();
}

int Staging::RecomputedBlocks() const {
  return static_cast<int>(std::ssize(recompute) - std::ranges::count(recompute, Recompute::kNone));
}

Sharding::Sharding(const Model& model, Mesh mesh)
    : mesh(std::move(mesh)),
      staging{
          {}, std::vector<int>(model.blocks.size()), std::vector<Recompute>(model.blocks.size())},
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
  return model.TranslateLayout(layout, use.tensor, model.value(use.tensor).tensor, sharding.mesh);
}

bool RegathersHeld(const Model& model, const Sharding& sharding, int v) {
  const Value& value = model.values[v];
  return sharding.values[v].regather &&
         (sharding.staging.pipeline.ranks == 1 || value.producer == kNone ||
          model.block_of[value.uses.front().op] == model.block_of[value.uses.back().op]);
}

bool RunsForwardTwice(const Model& model, const Pipeline& pipeline) {
  const auto is_loss = [&](TensorId t) { return model.IsLoss(t); };
  return model.training && model.graph.outputs_like_inputs &&
         (model.micro_batches > 1 || model.batch_parts > 1 || pipeline.ranks > 1) &&
         (model.needs_totals || std::ranges::none_of(model.graph.outputs, is_loss));
}

std::optional<BoundaryTensor> BoundaryTensorAt(const Model& model, const Sharding& sharding, int v,
                                               int block) {
  const Value& value = model.values[v];
  const OpId first = model.blocks[block].ops.begin;
  if (value.producer == kNone || value.producer >= first || value.uses.empty() ||
      value.uses.back().op < first) {
    return std::nullopt;
  }
  const bool held = value.uses.front().op < first;
  const auto returns = [&](const Use& use) { return use.gradient && use.op >= first; };
  return BoundaryTensor{held ? sharding.values[v].held : SourceLayout(model, sharding, value), held,
                        std::any_of(value.uses.rbegin(), value.uses.rend(), returns)};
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
  const bool is_loss = model.IsLoss(output);
  return layout.AxesIn(State::kReplicated) == 0 && (is_loss || layout.AxesIn(State::kPartial) == 0);
}

}  // namespace shardwright
