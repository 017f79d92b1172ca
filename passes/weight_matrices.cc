#include "passes/weight_matrices.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/peft_names.h"

namespace shardwright {
namespace {

bool IsOneOf(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::count(choices, text) > 0;
}

bool MultipliesMatrices(const Op& op, const Rule& rule) {
  return rule.traits.kernel == Kernel::kExperts ||
         IsOneOf(op.type, {"linear", "matmul", "addmm", "flat_matmul", "einsum", "grouped_linear"});
}

// The dimension of a matrix that the product sums over; kNone unless it keeps the other.
int InnerDim(const Rule& rule, int input) {
  std::array<bool, 2> summed = {};
  for (const Factor& factor : rule.factors) {
    const std::optional<Part>& part = factor.parts[input];
    if (part && !factor.parts[rule.input_count]) summed[part->dim] = true;
  }
  return summed[0] == summed[1] ? kNone : (summed[0] ? 0 : 1);
}

const std::string* StatedModule(const Op& op) {
  const auto found = op.attrs.find("module");
  return found == op.attrs.end() ? nullptr : std::get_if<std::string>(&found->second);
}

// The one that it states, or that of the names "head", "head.linear#2" and "/head/MatMul".
std::string ModuleOfOperator(const Op& op) {
  if (const std::string* stated = StatedModule(op)) return *stated;
  std::string_view name = op.name;
  if (absl::ConsumePrefix(&name, "/")) {
    return absl::StrReplaceAll(name.substr(0, name.rfind('/')), {{"/", "."}});
  }
  name = name.substr(0, name.rfind('#'));
  return BaseName(LeafName(name) == op.type && name != op.type ? ParentName(name) : name);
}

// By tensor: a product reads what is made from it, or it joins other activations, as a layer's
// result joins the residual stream. A head's result does neither.
std::vector<bool> FindHiddenResults(const Graph& graph, const std::vector<Rule>& rules) {
  std::vector<bool> from_input(graph.tensors.size());
  std::vector<bool> from_weight(graph.tensors.size());
  for (TensorId t = 0; t < graph.tensors.size(); ++t) {
    from_input[t] = graph.tensors[t].role == Role::kInput;
    from_weight[t] = graph.tensors[t].role == Role::kParameter;
  }
  for (const Op& op : graph.ops) {
    for (auto* from : {&from_input, &from_weight}) {
      const bool any = std::ranges::any_of(op.inputs, [&](TensorId t) { return (*from)[t]; });
      for (const TensorId t : op.outputs) (*from)[t] = any;
    }
  }
  const auto is_activation = [&](TensorId t) {
    return from_input[t] && from_weight[t] && Elements(graph.tensors[t].type.shape) > 1;
  };
  std::vector<bool> hidden(graph.tensors.size());
  for (auto id = static_cast<OpId>(graph.ops.size()) - 1; id >= 0; --id) {
    const Op& op = graph.ops[id];
    const bool joins = op.type == "add" && std::ranges::all_of(op.inputs, is_activation);
    if (rules[id].contracts() || joins ||
        std::ranges::any_of(op.outputs, [&](TensorId t) { return hidden[t]; })) {
      for (const TensorId t : op.inputs) hidden[t] = true;
    }
  }
  return hidden;
}

class MatrixFinder {
 public:
  MatrixFinder(const Graph& graph, const std::vector<Rule>& rules)
      : graph_(graph), rules_(rules), origin_(graph.tensors.size(), kNone) {}

  std::vector<WeightMatrix> Run() && {
    for (TensorId t = 0; t < origin_.size(); ++t) {
      const Tensor& tensor = graph_.tensors[t];
      if (tensor.weight() && tensor.type.shape.size() > 1) origin_[t] = t;
    }
    for (OpId id = 0; id < graph_.ops.size(); ++id) Visit(id);
    for (TensorId t = 0; t < origin_.size(); ++t) {
      if (origin_[t] == t && !read_.contains(t)) AddUnread(t);
    }
    std::vector<WeightMatrix> matrices;
    matrices.reserve(found_.size());
    for (auto& [weight, matrix] : found_) {
      matrix.module = ModuleOf(matrix);
      matrices.push_back(std::move(matrix));
    }
    MarkRouters(matrices);
    MarkHeads(matrices);
    return matrices;
  }

 private:
  void Visit(OpId id) {
    const Op& op = graph_.ops[id];
    const Rule& rule = rules_[id];
    for (int i = 0; i < op.inputs.size(); ++i) {
      const Tensor& input = graph_.tensors[op.inputs[i]];
      if (op.type == "add" && op.inputs.size() == 2 && input.name.ends_with(".bias")) {
        biases_[op.inputs[1 - i]] = input.name;
        ++additions_[input.name];
      }
      const TensorId weight = origin_[op.inputs[i]];
      if (weight == kNone) continue;
      read_.insert(weight);
      if (i == rule.traits.sparse_input) tables_.insert(weight);
      if (i == 0 && IsOneOf(op.type, {"transpose", "cast", "identity"})) {
        origin_[op.outputs[0]] = weight;
      }
      if (i == rule.traits.addend || !rule.contracts() || !MultipliesMatrices(op, rule)) continue;
      const Shape& shape = rule.operands[i].type.shape;
      if (shape.size() == 3) {
        Add({weight, WeightMatrix::kStacked, "", shape[2], shape[1]}, {id, i, 2});
      } else if (shape.size() == 2 && rule.traits.kernel != Kernel::kExperts) {
        const int inner = InnerDim(rule, i);
        if (inner == kNone) continue;
        Add({weight, WeightMatrix::kLinear, "", shape[inner], shape[1 - inner]}, {id, i, inner});
      }
    }
  }

  void Add(const WeightMatrix& matrix, const WeightMatrix::Read& read) {
    found_.try_emplace(matrix.weight, matrix).first->second.reads.push_back(read);
  }

  // Only its name tells a linear layer from a table.
  void AddUnread(TensorId t) {
    const std::string name = BaseName(graph_.tensors[t].name);
    const Shape& shape = graph_.tensors[t].type.shape;
    if (shape.size() == 2 && LeafName(name) == "weight" &&
        !absl::StrContains(LeafName(ParentName(name)), "emb")) {
      found_[t] = {t, WeightMatrix::kLinear, "", shape[1], shape[0]};
    }
  }

  std::string ModuleOf(const WeightMatrix& matrix) const {
    std::string name = BaseName(graph_.tensors[matrix.weight].name);
    const std::string_view leaf = LeafName(name);
    if (tables_.contains(matrix.weight)) return ModuleOfOperator(graph_.ops[matrix.reads[0].op]);
    // Paddle calls a layer's weight w_0.
    if (leaf != name &&
        (matrix.kind == WeightMatrix::kStacked || IsOneOf(leaf, {"weight", "w_0"}))) {
      return std::string(ParentName(name));
    }
    // PyTorch's ONNX exporters drop the name of a weight that they transpose.
    if (matrix.reads.empty() || !(name.starts_with("onnx::") || name.starts_with("val_"))) {
      return name;
    }
    const Op& op = graph_.ops[matrix.reads[0].op];
    if (op.name.starts_with("/") || StatedModule(op) != nullptr) return ModuleOfOperator(op);
    const auto bias = biases_.find(op.outputs[0]);
    const bool named = bias != biases_.end() && additions_.at(bias->second) == 1;
    return named ? BaseName(ParentName(bias->second)) : name;
  }

  static void MarkRouters(std::vector<WeightMatrix>& matrices) {
    absl::flat_hash_set<std::string_view> mixtures;
    for (const WeightMatrix& matrix : matrices) {
      if (matrix.kind == WeightMatrix::kStacked) mixtures.insert(ParentName(matrix.module));
    }
    for (WeightMatrix& matrix : matrices) {
      if (matrix.kind == WeightMatrix::kLinear && mixtures.contains(ParentName(matrix.module)) &&
          IsOneOf(LeafName(matrix.module), {"gate", "router"})) {
        matrix.kind = WeightMatrix::kRouter;
      }
    }
  }

  // A language model's head, if there is one; else every layer that ends the model.
  void MarkHeads(std::vector<WeightMatrix>& matrices) const {
    bool found = false;
    for (WeightMatrix& matrix : matrices) {
      if (!tables_.contains(matrix.weight) && LeafName(matrix.module) != "lm_head") continue;
      matrix.kind = WeightMatrix::kHead;
      found = true;
    }
    if (found) return;
    const std::vector<bool> hidden = FindHiddenResults(graph_, rules_);
    const auto is_hidden = [&](const WeightMatrix::Read& read) {
      return hidden[graph_.ops[read.op].outputs[0]];
    };
    for (WeightMatrix& matrix : matrices) {
      if (matrix.kind == WeightMatrix::kLinear && !matrix.reads.empty() &&
          std::ranges::none_of(matrix.reads, is_hidden) &&
          !absl::StrContains(matrix.module, "pooler")) {
        matrix.kind = WeightMatrix::kHead;
      }
    }
  }

  const Graph& graph_;
  const std::vector<Rule>& rules_;
  std::vector<TensorId> origin_;  // By tensor: the weight that it is, or is a form of.
  absl::flat_hash_set<TensorId> read_, tables_;
  std::map<TensorId, std::string_view> biases_;  // By the tensor that each is added to.
  std::map<std::string_view, int> additions_;    // Of each bias: an exporter merges equal ones.
  std::map<TensorId, WeightMatrix> found_;
};

}  // namespace

std::vector<WeightMatrix> FindWeightMatrices(const Graph& graph, const std::vector<Rule>& rules) {
  return MatrixFinder(graph, rules).Run();
}

std::string_view ParentName(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view LeafName(std::string_view name) { return name.substr(name.rfind('.') + 1); }

}  // namespace shardwright
