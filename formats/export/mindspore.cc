#include <algorithm>

#include "base/status.h"
#include "formats/export/annotations.h"
#include "formats/export/exporters.h"
#include "formats/proto/version.h"
#include "formats/text/warnings.h"

namespace shardwright {
namespace {

// A list of one stands as its item.
void AddEntry(const google::protobuf::ListValue& items, google::protobuf::ListValue& entries) {
  google::protobuf::Value& entry = *entries.add_values();
  if (items.values_size() == 1) entry = items.values(0);
  if (items.values_size() > 1) *entry.mutable_list_value() = items;
}

v1::MindSporeAnnotations::Tensor MindSporeTensor(const AnnotatedTensor& tensor, const Mesh& mesh) {
  v1::MindSporeAnnotations::Tensor out;
  out.set_name(tensor.name);
  out.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  google::protobuf::ListValue& layout = *out.mutable_layout();
  google::protobuf::ListValue& tensor_map = *out.mutable_tensor_map();
  for (int dim = 0; dim < tensor.shape.size(); ++dim) {
    google::protobuf::ListValue names;
    google::protobuf::ListValue numbers;
    for (const int axis : tensor.layout.AxesOfDim(dim)) {
      names.add_values()->set_string_value(mesh.names[axis]);
      numbers.add_values()->set_number_value(mesh.rank() - 1 - axis);
    }
    if (names.values().empty()) {
      names.add_values()->set_string_value("None");
      numbers.add_values()->set_number_value(-1);
    }
    AddEntry(names, layout);
    AddEntry(numbers, tensor_map);
  }
  for (const int64_t size : LocalShape(tensor.layout, tensor.shape, mesh)) {
    out.add_slice_shape(size);
  }
  out.set_exact(tensor.exact);
  return out;
}

google::protobuf::ListValue StrategyOf(const v1::MindSporeAnnotations::Operator& op) {
  google::protobuf::ListValue strategy;
  for (const v1::MindSporeAnnotations::Tensor& input : op.inputs()) {
    google::protobuf::ListValue& counts = *strategy.add_values()->mutable_list_value();
    for (int dim = 0; dim < input.shape_size(); ++dim) {
      const int64_t count = input.shape(dim) == 0 ? 1 : input.shape(dim) / input.slice_shape(dim);
      counts.add_values()->set_number_value(static_cast<double>(count));
    }
  }
  return strategy;
}

// A strategy lays its slices on the ranks in the order in which its inputs' dimensions come, with
// the ranks that repeat the work last.
bool NeedsLayout(const AnnotatedOperator& op, const Mesh& mesh) {
  std::vector<const AnnotatedTensor*> inputs;
  inputs.reserve(op.inputs.size());
  for (const AnnotatedTensor& input : op.inputs) inputs.push_back(&input);
  std::ranges::stable_sort(inputs, std::greater(), [](auto* input) { return input->shape.size(); });
  std::vector<int> order;
  const auto meet = [&](int axis) {
    if (mesh.sizes[axis] > 1 && std::ranges::count(order, axis) == 0) order.push_back(axis);
  };
  for (const AnnotatedTensor* input : inputs) {
    for (int dim = 0; dim < input->shape.size(); ++dim) {
      std::ranges::for_each(input->layout.AxesOfDim(dim), meet);
    }
  }
  for (int axis = 0; axis < mesh.rank(); ++axis) meet(axis);
  return !std::ranges::is_sorted(order);
}

}  // namespace

absl::StatusOr<v1::MindSporeAnnotations> ToMindSpore(const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(const AnnotatedPlan annotations,
                      AnnotatePlan(plan, TargetFramework::kMindSpore));
  const Mesh& mesh = annotations.mesh;
  v1::MindSporeAnnotations out;
  out.set_format_version(kFormatVersion);
  for (const int64_t size : mesh.sizes) out.add_device_matrix(static_cast<int32_t>(size));
  out.mutable_alias_name()->Assign(mesh.names.begin(), mesh.names.end());
  out.set_micro_batches(std::max<int64_t>(plan.micro_batches(), 1));
  for (const auto& [given, tensor] : annotations.parameters) {
    *(*out.add_parameters() = MindSporeTensor(tensor, mesh)).mutable_stages() = given->stages();
  }
  auto& file = *out.mutable_strategy_file()->mutable_fields();
  file["current_stage"].set_number_value(0);
  auto& items = *file["parallel_strategy_item"].mutable_struct_value()->mutable_fields();
  std::vector<std::string> reordered;
  for (const AnnotatedOperator& op : annotations.operators) {
    // A reshape takes no strategy, and a step that a reader added is no node of MindSpore's.
    if (op.type == "reshape" || op.name.find('#') != std::string::npos) continue;
    v1::MindSporeAnnotations::Operator& own = *out.add_operators();
    WriteOperator(op, mesh, MindSporeTensor, own);
    *own.mutable_strategy() = StrategyOf(own);
    own.set_needs_layout(NeedsLayout(op, mesh));
    if (own.needs_layout()) reordered.push_back(op.name);
    auto& item = *items[op.name].mutable_struct_value()->mutable_fields();
    item["stage"].set_number_value(op.stage);
    *item["parallel_strategy"].mutable_list_value() = own.strategy();
  }
  AddWarnings(annotations.warnings, out);
  if (!reordered.empty()) {
    out.add_warnings(
        "a plain strategy, as in the strategy file, deals the slices to other ranks "
        "than the plan does; use the Layouts of " +
        QuoteList(reordered, 4));
  }
  return out;
}

}  // namespace shardwright
