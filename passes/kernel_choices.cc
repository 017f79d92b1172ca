#include "passes/kernel_choices.h"

#include <algorithm>
#include <map>

#include "base/peft_names.h"
#include "passes/passes.h"
#include "passes/weight_matrices.h"

namespace shardwright {
namespace {

// Tensor cores take narrow operands only in multiples of this.
constexpr int64_t kNarrowMultiple = 16;
constexpr int kExpertWeights[] = {1, 2};  // Among the inputs of a mixture of experts.

// Changes a copy of the model's rules, which has one for each operator.
class KernelChooser {
 public:
  explicit KernelChooser(const Model& model) : model_(model) {
    rules_.reserve(model.op_count());
    for (OpId op = 0; op < model.op_count(); ++op) rules_.push_back(model.rule(op));
  }

  std::vector<Rule> Run(const KernelChoices& choices) && {
    if (choices.recipe != Recipe::kWide) {
      NarrowLayers(choices.recipe);
      NarrowExperts(choices.recipe);
    }
    if (choices.pads_vocabulary) PadHeads();
    if (choices.chains == Chains::kGates) FuseGates();
    if (choices.chains == Chains::kAll) FuseChains();
    for (OpId op = 0; choices.loss != LossKernel::kPlain && op < model_.op_count(); ++op) {
      if (model_.graph.ops[op].type == "cross_entropy") FuseLoss(op, choices.loss);
    }
    return std::move(rules_);
  }

 private:
  const Value& Input(OpId op, int i) const { return model_.value(model_.graph.ops[op].inputs[i]); }
  Operand& Made(const Value& value) {
    Rule& rule = rules_[value.producer];
    return rule.operands[rule.input_count + value.result];
  }

  void NarrowLayers(Recipe recipe) {
    std::map<TensorId, std::vector<OpId>> readers;  // Of each activation that is cast.
    for (const WeightMatrix& matrix : FindWeightMatrices(model_.graph, rules_)) {
      const std::string& name = model_.graph.tensors[matrix.weight].name;
      if (matrix.kind == WeightMatrix::kHead || matrix.kind == WeightMatrix::kRouter ||
          matrix.in % kNarrowMultiple != 0 || matrix.out % kNarrowMultiple != 0 || IsLoraA(name) ||
          IsLoraB(name)) {
        continue;
      }
      for (const WeightMatrix::Read& read : matrix.reads) {
        Rule& rule = rules_[read.op];
        const int left = rule.traits.addend == 0 ? 1 : 0;
        const bool experts = rule.traits.kernel == Kernel::kExperts;
        if (experts || read.input != left + 1 || rule.is_gradient()) continue;
        rule.traits.recipe = recipe;
        rule.operands[read.input].narrow = rule.operands[left].narrow = true;
        readers[Input(read.op, left).tensor].push_back(read.op);
      }
    }
    for (const auto& [tensor, ops] : readers) {
      for (const OpId op : ops) rules_[op].traits.cast_share = 1 / static_cast<double>(ops.size());
    }
  }

  // Their weights need not be parameters: LoRA merges its adapters into them first.
  void NarrowExperts(Recipe recipe) {
    for (Rule& rule : rules_) {
      if (rule.traits.kernel != Kernel::kExperts || rule.is_gradient()) continue;
      for (const int input : kExpertWeights) {
        const Shape& shape = rule.operands[input].type.shape;
        if (shape[1] % kNarrowMultiple != 0 || shape[2] % kNarrowMultiple != 0) continue;
        rule.traits.recipe = recipe;
        rule.operands[input].narrow = true;
      }
    }
  }

  void PadHeads() {
    for (const WeightMatrix& matrix : FindWeightMatrices(model_.graph, rules_)) {
      if (matrix.kind != WeightMatrix::kHead) continue;
      for (const WeightMatrix::Read& read : matrix.reads) {
        rules_[read.op].traits.padded_columns = true;
      }
    }
  }

  bool MovesBytes(OpId op) const {
    if (op == kNone || op == model_.op_count()) return false;
    const Traits& traits = rules_[op].traits;
    return traits.kernel <= Kernel::kMemory && traits.sparse_input < 0 &&
           model_.graph.ops[op].type != "cross_entropy";
  }

  // Values must be fused in order.
  void Fuse(const Value& value) {
    const Use& use = value.uses[0];
    Operand& read = rules_[use.op].operands[use.index];
    read.fused = Made(value).fused = true;
    if (read.saved || Made(value).saved) Keep(value);
  }

  // A sum is cheaper to keep than its terms.
  bool IsSum(OpId op) const {
    return rules_[op].traits.linearity == Linearity::kJoint && rules_[op].input_count > 1;
  }

  // Saves what a fused value is made from.
  void Keep(const Value& first) {
    for (std::vector<const Value*> open = {&first}; !open.empty();) {
      const Value& value = *open.back();
      open.pop_back();
      const OpId op = value.producer;
      const Traits& traits = rules_[op].traits;
      // An activation that was fused onto arithmetic has kept its own input.
      if (traits.epilogue != Epilogue::kNone && traits.extra_saved_bytes > 0) continue;
      if (IsSum(op)) {
        Operand& read = rules_[value.uses[0].op].operands[value.uses[0].index];
        read.fused = Made(value).fused = false;
        continue;
      }
      for (int i = 0; i < rules_[op].input_count; ++i) {
        Operand& input = rules_[op].operands[i];
        if (!std::exchange(input.kept, true) && input.fused) open.push_back(&Input(op, i));
      }
    }
  }

  void FuseGates() {
    for (const Chain& chain : FindChains(model_.graph, {"silu gelu mish hard_swish", "mul"})) {
      Fuse(model_.value(model_.graph.ops[chain[0]].outputs[0]));
    }
  }

  void FuseChains() {
    for (const Value& value : model_.values) {
      if (value.from_input && value.uses.size() == 1 && MovesBytes(value.producer) &&
          MovesBytes(value.uses[0].op) &&
          model_.block_of[value.producer] == model_.block_of[value.uses[0].op]) {
        Fuse(value);
      }
    }
    for (Rule& rule : rules_) {
      rule.traits.fused_experts = rule.traits.kernel == Kernel::kExperts;
      if (rule.traits.epilogue == Epilogue::kOwnKernel) {
        rule.traits.epilogue = Epilogue::kSameKernel;
      }
    }
  }

  void FuseLoss(OpId op, LossKernel loss) {
    Rule& rule = rules_[op];
    rule.traits.extra_saved_bytes = DTypeBytes(rule.operands[0].type.dtype);
    rule.traits.scratch_bytes = 0;
    rule.traits.memory_passes = 1;
    if (loss != LossKernel::kLinear) return;
    const std::vector<const Value*> scores = ScoresOf(op);
    if (scores.empty()) return;
    for (const Value* value : scores) Made(*value).chunked = true;
    rule.operands[0].chunked = true;
    rule.traits.extra_saved_bytes = 0;
  }

  bool IsPointwise(OpId op) const {
    const Rule& rule = rules_[op];
    const std::string& type = model_.graph.ops[op].type;
    return MovesBytes(op) && rule.input_count == 1 && type != "dropout" &&
           type != "stop_gradient" && rule.operands[0].type.shape == rule.output(0).type.shape &&
           std::ranges::all_of(rule.factors, [](const Factor& factor) {
             return factor.kind == FactorKind::kFree && factor.parts[0] == factor.parts[1];
           });
  }

  // Which of a transpose's input's dimensions becomes `dim`.
  int SourceDim(OpId op, int dim) const {
    for (const Factor& factor : rules_[op].factors) {
      const std::optional<Part>& from = factor.parts[0];
      const std::optional<Part>& to = factor.parts[1];
      if (from && to && to->dim == dim) return from->dim;
    }
    return kNone;
  }

  // The values from a loss back to the product that makes its scores, if they can be made a few
  // rows at a time. From there come slices and transposes that keep each row of classes whole, then
  // reshapes that keep it last, and functions of single scores anywhere.
  std::vector<const Value*> ScoresOf(OpId loss) const {
    const std::vector<Op>& ops = model_.graph.ops;
    const auto classes =
        std::ranges::find(rules_[loss].factors, FactorKind::kStatistics, &Factor::kind);
    if (classes == rules_[loss].factors.end()) return {};
    int dim = classes->parts[0].value_or(Part{}).dim;
    std::vector<const Value*> scores;
    bool reordered = false;
    TensorId tensor = ops[loss].inputs[0];
    for (OpId op = loss - 1; op >= 0 && dim != kNone; --op) {
      if (std::ranges::count(ops[op].outputs, tensor) == 0) continue;
      const Rule& rule = rules_[op];
      if (model_.value(tensor).shared() || rule.input_count == 0 || rule.output_count() > 1 ||
          model_.block_of[op] != model_.block_of[loss]) {
        break;
      }
      if (!model_.is_view[op]) scores.push_back(&model_.value(tensor));
      const Shape& from = rule.operands[0].type.shape;
      const Shape& to = rule.output(0).type.shape;
      const bool last = dim + 1 == to.size();
      const std::string& type = ops[op].type;
      if (type == "linear" || type == "matmul") {
        const bool plain = last && from.size() == to.size() &&
                           rule.operands[1].type.shape.size() == 2 &&
                           (rule.input_count == 2 || rule.operands[2].type.shape.size() == 1);
        if (plain) return scores;
      }
      if (type == "reshape" && last && !reordered && !from.empty() && from.back() == to.back()) {
        dim = static_cast<int>(from.size()) - 1;
      } else if (type == "transpose" || (type == "slice" && from[dim] == to[dim])) {
        dim = type == "slice" ? dim : SourceDim(op, dim);
        reordered = true;
      } else if (!IsPointwise(op)) {
        break;
      }
      tensor = ops[op].inputs[0];
    }
    return {};
  }

  const Model& model_;
  std::vector<Rule> rules_;
};

}  // namespace

bool IsNarrow(const Model& model, const Value& value) {
  return !value.uses.empty() && std::ranges::all_of(value.uses, [&](const Use& use) {
    return use.op < model.op_count() && model.rule(use.op).operands[use.index].narrow;
  });
}

void ChooseKernels(Model& model, const KernelChoices& choices) {
  if (choices == KernelChoices{}) return;
  TraceDataflow(model, KernelChooser(model).Run(choices));
  SetBlocks(model, model.blocks);
}

}  // namespace shardwright
