#include "passes/fine_tuning.h"

#include <algorithm>
#include <map>

#include "base/name_pattern.h"
#include "base/peft_names.h"
#include "base/status.h"

namespace shardwright {
namespace {

absl::Status Freeze(Graph& graph, const std::vector<WeightMatrix>& matrices,
                    const std::vector<std::string>& globs) {
  if (globs.empty()) return absl::OkStatus();
  std::vector<std::string> names;
  std::vector<Tensor*> owners;  // Of each name.
  for (Tensor& tensor : graph.tensors) {
    if (tensor.role != Role::kParameter) continue;
    names.push_back(tensor.name);
    owners.push_back(&tensor);
  }
  // A weight whose name an exporter dropped also answers to the one that its layer gave it.
  for (const WeightMatrix& matrix : matrices) {
    Tensor& tensor = graph.tensors[matrix.weight];
    const std::string name = BaseName(tensor.name);
    if (name.ends_with(".weight") || name.starts_with(matrix.module)) continue;
    names.push_back(matrix.module + ".weight");
    owners.push_back(&tensor);
  }
  for (const std::string& glob : globs) {
    SW_ASSIGN_OR_RETURN(const NamePattern named,
                        NamePattern::Among(names, glob, "--freeze " + Quote(glob), "parameter"));
    for (size_t i = 0; i < names.size(); ++i) {
      if (owners[i]->trainable && named(names[i])) owners[i]->Freeze();
    }
  }
  return absl::OkStatus();
}

// As quantisers do, this leaves tables, the head and routers as they are.
absl::Status Quantize(Graph& graph, std::vector<Rule>& rules,
                      const std::vector<WeightMatrix>& matrices, DType dtype) {
  bool any = false;
  for (const WeightMatrix& matrix : matrices) {
    Tensor& tensor = graph.tensors[matrix.weight];
    if (!tensor.frozen || !IsFloat(tensor.type.dtype) || IsAdapter(tensor.name) ||
        matrix.kind == WeightMatrix::kHead || matrix.kind == WeightMatrix::kRouter) {
      continue;
    }
    tensor.type.dtype = dtype;
    any = true;
  }
  if (!any) {
    return BadInput(std::ranges::any_of(graph.tensors, &Tensor::frozen)
                        ? "--frozen-dtype is for hidden linear layers and experts, and none of "
                          "those is frozen"
                        : "--frozen-dtype is given, but nothing is frozen",
                    "; freeze them with --lora or --freeze");
  }
  for (OpId id = 0; id < graph.ops.size(); ++id) {
    const Op& op = graph.ops[id];
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const DType own = graph.tensors[op.inputs[i]].type.dtype;
      if (!IsQuantized(own)) continue;
      rules[id].operands[i].type.dtype = own;
      if (i > 0 || rules[id].traits.kernel != Kernel::kView) continue;
      rules[id].operands[rules[id].input_count].type.dtype = own;
      graph.tensors[op.outputs[0]].type.dtype = own;
    }
  }
  return absl::OkStatus();
}

void CountLikeMatrices(Graph& graph, const std::vector<WeightMatrix>& matrices) {
  std::vector<bool> hidden(graph.tensors.size());
  for (const WeightMatrix& matrix : matrices) {
    hidden[matrix.weight] = matrix.kind != WeightMatrix::kHead;
  }
  std::map<Shape, std::vector<Tensor*>> by_shape;
  for (TensorId t = 0; t < graph.tensors.size(); ++t) {
    Tensor& tensor = graph.tensors[t];
    if (tensor.trainable && tensor.type.shape.size() > 1 && (hidden[t] || IsAdapter(tensor.name))) {
      by_shape[tensor.type.shape].push_back(&tensor);
    }
  }
  for (const auto& [shape, tensors] : by_shape) {
    for (Tensor* tensor : tensors) tensor->like_matrices = static_cast<int>(tensors.size());
  }
}

}  // namespace

absl::Status FineTune(Graph& graph, std::vector<Rule>& rules, const FineTuning& options) {
  if (graph.holds_backward && (options.freezes() || options.frozen_dtype)) {
    return BadInput(
        "it holds its own backward pass, which --lora, --freeze and --frozen-dtype cannot change; "
        "give the forward graph");
  }
  const std::vector<WeightMatrix> matrices = FindWeightMatrices(graph, rules);
  if (options.lora_rank > 0) SW_RETURN_IF_ERROR(AddAdapters(graph, rules, matrices, options));
  SW_RETURN_IF_ERROR(Freeze(graph, matrices, options.freeze));
  if (options.frozen_dtype) {
    SW_RETURN_IF_ERROR(Quantize(graph, rules, matrices, *options.frozen_dtype));
  }
  CountLikeMatrices(graph, matrices);
  return absl::OkStatus();
}

}  // namespace shardwright
