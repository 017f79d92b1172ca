#include "passes/skeleton.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "passes/blocks.h"
#include "passes/dataflow.h"
#include "passes/fused_kernels.h"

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
                                       : model.tensor(value).trainable && first != last) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

Skeleton SkeletonOf(const Model& model) {
  Skeleton skeleton{.model = {.graph = model.graph, .training = model.training}};
  Graph& graph = skeleton.model.graph;
  graph.ops.clear();
  skeleton.model.parts = model.parts;
  skeleton.model.micro_batches = model.micro_batches;
  std::vector<TensorId> renamed(graph.tensors.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::vector<bool> kept(graph.tensors.size());
  std::map<std::vector<int>, int> kinds;
  std::vector<Rule> rules;
  std::vector<Block> blocks;
  for (int b = 0; b < model.blocks.size(); ++b) {
    const auto [begin, end] = model.blocks[b].ops;
    const auto next = static_cast<int>(blocks.size());
    skeleton.stand_in.push_back(
        CanLeaveOut(model, b)
            ? kinds.try_emplace({model.rule_of.begin() + begin, model.rule_of.begin() + end}, next)
                  .first->second
            : next);
    if (skeleton.stand_in.back() != next) {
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
      rules.push_back(model.rule(id));
    }
  }
  for (const Value& value : model.values) {
    const bool read_here = !value.uses.empty() && value.uses.back().op < model.op_count();
    Tensor& tensor = graph.tensors[value.tensor];
    if (tensor.role == Role::kParameter && read_here && !kept[value.tensor]) {
      tensor = {.type = tensor.type};
    }
  }
  TraceDataflow(skeleton.model, std::move(rules));
  SetBlocks(skeleton.model, std::move(blocks));
  if (model.fused_gates) FuseGates(skeleton.model);
  return skeleton;
}

}  // namespace shardwright
