#include "passes/passes.h"

namespace shardwright {

void FuseGates(Model& model) {
  for (const Chain& chain : FindChains(model.graph, {"silu gelu mish hard_swish", "mul"})) {
    const TensorId result = model.graph.ops[chain[0]].outputs[0];
    model.values[model.value_of[result]].uses[0].saved = false;
  }
  model.fused_gates = true;
  SetBlocks(model, model.blocks);
}

void FuseLoss(Model& model) {
  for (const Chain& chain : FindChains(model.graph, {"cross_entropy"})) {
    Rule& rule = model.rules[model.rule_of[chain[0]]];
    rule.traits.extra_saved_bytes = DTypeBytes(rule.operands[0].type.dtype);
    rule.traits.scratch_bytes = 0;
    rule.traits.memory_passes = 1;
  }
}

}  // namespace shardwright
