#include "passes/folded_model.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "passes/passes.h"

namespace shardwright {
namespace {

// Whether the next block could read the previous one's results in place of this one's.
bool CanLeaveOut(const Model& model, int b) {
  if (b == 0 || b + 1 == model.blocks.size()) return false;
  const OpRange own = model.blocks[b].ops;
  const int length = own.end - own.begin;
  for (const int other : {b - 1, b + 1}) {
    if (model.blocks[other].ops.end - model.blocks[other].ops.begin != length) return false;
  }
  for (OpId id = own.begin; id < own.end; ++id) {
    const Op& op = model.graph.ops[id];
    const Op& before = model.graph.ops[id - length];
    if (op.type != before.type || op.type != model.graph.ops[id + length].type ||
        model.rule(id).operands != model.rule(id - length).operands) {
      return false;
    }
    for (int i = 0; i < model.rule(id).operands.size(); ++i) {
      const Value& value = model.value(OperandTensor(op, i));
      if (value.uses.empty()) continue;
      const int first = model.block_of[value.uses.front().op];
      const int last = model.block_of[value.uses.back().op];
      if (own.contains(value.producer) ? last > b + 1
                                       : model.tensor(value).weight() && first != last) {
        return false;
      }
    }
  }
  return true;
}

// Gives the folded model the tensors that are `kept`, and numbers them anew.
void TakeTensors(const Model& whole, const std::vector<bool>& kept, Model& folded) {
  Graph& graph = folded.graph;
  std::vector<TensorId> ids(kept.size(), kNone);
  for (TensorId t = 0; t < kept.size(); ++t) {
    if (!kept[t]) continue;
    ids[t] = static_cast<TensorId>(graph.tensors.size());
    graph.tensors.push_back(whole.graph.tensors[t]);
    folded.parts.push_back(whole.parts[t]);
  }
  for (Tensor& tensor : graph.tensors) {
    if (tensor.updated_by != kNone) tensor.updated_by = ids[tensor.updated_by];
  }
  for (Op& op : graph.ops) {
    for (TensorId& t : op.inputs) t = ids[t];
    for (TensorId& t : op.outputs) t = ids[t];
  }
  for (TensorId& t : graph.outputs) t = ids[t];
}

}  // namespace

FoldedModel FoldRepeatedLayers(const Model& model) {
  const Graph& whole = model.graph;
  FoldedModel folded{.model = {.graph = {.name = whole.name,
                                         .outputs = whole.outputs,
                                         .holds_backward = whole.holds_backward,
                                         .plain_parameters = whole.plain_parameters,
                                         .outputs_like_inputs = whole.outputs_like_inputs},
                               .training = model.training}};
  Graph& graph = folded.model.graph;
  folded.model.micro_batches = model.micro_batches;
  std::vector<TensorId> renamed(whole.tensors.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::vector<bool> kept(whole.tensors.size());
  std::map<std::vector<int>, int> kinds;
  std::vector<Rule> rules;
  std::vector<Block> blocks;
  for (int b = 0; b < model.blocks.size(); ++b) {
    const auto [begin, end] = model.blocks[b].ops;
    const auto next = static_cast<int>(blocks.size());
    folded.representative.push_back(
        CanLeaveOut(model, b)
            ? kinds.try_emplace({model.rule_of.begin() + begin, model.rule_of.begin() + end}, next)
                  .first->second
            : next);
    if (folded.representative.back() != next) {
      for (OpId id = begin; id < end; ++id) {
        const std::vector<TensorId>& outputs = model.graph.ops[id].outputs;
        for (size_t i = 0; i < outputs.size(); ++i) {
          renamed[outputs[i]] = renamed[model.graph.ops[id - (end - begin)].outputs[i]];
        }
      }
      continue;
    }
    const auto first = static_cast<OpId>(graph.ops.size());
    blocks.push_back({{first, first + end - begin}, model.blocks[b].layer});
    for (OpId id = begin; id < end; ++id) {
      for (TensorId& input : graph.ops.emplace_back(model.graph.ops[id]).inputs) {
        input = renamed[input];
        kept[input] = true;
      }
      for (const TensorId output : whole.ops[id].outputs) kept[output] = true;
      rules.push_back(model.rule(id));
    }
  }
  for (const TensorId output : whole.outputs) kept[output] = true;
  for (TensorId t = 0; t < kept.size(); ++t) {
    const Tensor& tensor = whole.tensors[t];
    const bool unread = tensor.role == Role::kParameter && model.value(t).uses.empty();
    if (unread || tensor.role == Role::kInput) kept[t] = true;
  }
  TakeTensors(model, kept, folded.model);
  TraceDataflow(folded.model, std::move(rules));
  SetBlocks(folded.model, std::move(blocks));
  if (model.fused_gates) FuseGates(folded.model);
  return folded;
}

}  // namespace shardwright
