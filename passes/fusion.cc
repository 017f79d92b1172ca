#include <algorithm>

#include "passes/infer.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

constexpr std::string_view kArithmetic = "add sub mul div bias_add";
constexpr std::string_view kActivations =
    "relu tanh leaky_relu silu hard_swish sqrt abs clip gelu relu6 sigmoid scale activation";

// Whether the operator can hand on a partial sum, given which tensors may be one.
bool PassesOn(const Op& op, const Rule& rule, const std::vector<bool>& sums) {
  const auto is_sum = [&](TensorId t) { return sums[t]; };
  switch (rule.traits.linearity) {
    case Linearity::kJoint:
      return !op.inputs.empty() && std::ranges::all_of(op.inputs, is_sum);
    case Linearity::kEach:
      return std::ranges::any_of(op.inputs, is_sum);
    case Linearity::kFirst:
      return sums[op.inputs[0]];
    case Linearity::kNone:
      break;
  }
  return false;
}

// By tensor: it is a reduction, such as a loss, or linear in such. Micro-batches and data
// parallelism need those to stay partial sums.
std::vector<bool> FindSums(const Graph& graph, const std::vector<Rule>& rules) {
  std::vector<bool> sums(graph.tensors.size());
  for (OpId id = 0; id < graph.ops.size(); ++id) {
    const Rule& rule = rules[id];
    const bool reduces = rule.traits.sparse_input < 0 &&
                         std::ranges::count(rule.factors, FactorKind::kSummed, &Factor::kind) > 0;
    sums[graph.ops[id].outputs[0]] =
        !rule.contracts() && (reduces || PassesOn(graph.ops[id], rule, sums));
  }
  return sums;
}

// Its other inputs may only be single numbers, as the bounds of a clip are.
bool OnlyActivates(const Graph& graph, const Op& op, TensorId input) {
  return op.inputs[0] == input &&
         std::all_of(op.inputs.begin() + 1, op.inputs.end(),
                     [&](TensorId t) {
                       const Tensor& other = graph.tensors[t];
                       return other.role == Role::kConstant && Elements(other.type.shape) == 1;
                     }) &&
         graph.tensors[op.outputs[0]].type == graph.tensors[input].type;
}

// It keeps for backward what the two would have kept.
void Fuse(Rule& rule, const Rule& activation, Epilogue epilogue) {
  const double width = DTypeBytes(rule.output(0).type.dtype);
  Traits& traits = rule.traits;
  traits.epilogue = epilogue;
  traits.linearity = Linearity::kNone;
  traits.flops_per_element += activation.traits.flops_per_element;
  traits.saves_result = activation.traits.saves == Saves::kResult;
  traits.extra_saved_bytes = activation.traits.saves == Saves::kInputs ? width : 0;
  if (epilogue == Epilogue::kOwnKernel) traits.scratch_bytes = width;
  if (epilogue == Epilogue::kSameKernel) traits.free_backward = false;
}

}  // namespace

void FuseActivations(Graph& graph, std::vector<Rule>& rules, Epilogue epilogue) {
  const std::vector<Chain> chains = FindChains(graph, {kArithmetic, kActivations});
  if (chains.empty()) return;
  const std::vector<bool> sums = FindSums(graph, rules);
  std::vector<bool> folded(graph.ops.size());
  for (const Chain& chain : chains) {
    Op& op = graph.ops[chain[0]];
    const Op& activation = graph.ops[chain[1]];
    if (sums[op.outputs[0]] || !OnlyActivates(graph, activation, op.outputs[0]) || HasOwnRule(op) ||
        HasOwnRule(activation)) {
      continue;
    }
    Fuse(rules[chain[0]], rules[chain[1]], epilogue);
    op.outputs = activation.outputs;
    op.fused.push_back(activation.name);
    folded[chain[1]] = true;
  }
  size_t kept = 0;
  for (size_t id = 0; id < folded.size(); ++id) {
    if (folded[id]) continue;
    std::swap(graph.ops[kept], graph.ops[id]);
    std::swap(rules[kept++], rules[id]);
  }
  graph.ops.resize(kept);
  rules.resize(kept);
}

}  // namespace shardwright
