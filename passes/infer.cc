#include "passes/infer.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

// "onnx:com.example.Fancy" is reported as "Fancy".
std::string ReportedType(std::string_view type) {
  if (absl::ConsumePrefix(&type, "onnx:")) type.remove_prefix(type.rfind('.') + 1);
  return std::string(type);
}

// The inputs from `first` on, one for each of `names`.
absl::Status MoveInputsToAttributes(const Graph& graph, size_t first,
                                    absl::Span<const std::string_view> names, Op& op) {
  for (size_t i = first; i < op.inputs.size(); ++i) {
    const std::string name(names[i - first]);
    if (op.inputs[i] == kNone || name.empty()) continue;
    const Tensor& input = graph.tensors[op.inputs[i]];
    if (name == "dtype_of") {  // Only its type matters.
      op.attrs.try_emplace("dtype", std::string(DTypeName(input.type.dtype)));
      continue;
    }
    if (!input.values) {
      return BadInput("its input ", Quote(input.name), " gives '", Printable(name),
                      "', so it must be a constant or follow from shapes; sizes that depend on ",
                      "the data cannot be planned");
    }
    op.attrs[name] = *input.values;
    if (name == "limit") op.attrs.try_emplace("dtype", std::string(DTypeName(input.type.dtype)));
  }
  op.inputs.resize(first);
  return absl::OkStatus();
}

// Those that the operator's own attribute lists.
absl::Status MoveListedInputs(const Graph& graph, Op& op) {
  const auto listed = op.attrs.extract(kAttributeInputs);
  if (listed.empty()) return absl::OkStatus();
  const auto* text = std::get_if<std::string>(&listed.mapped());
  if (text == nullptr) return BadInput(kAttributeInputs, " must be text: names, between spaces");
  const std::vector<std::string_view> names = absl::StrSplit(*text, ' ', absl::SkipEmpty());
  if (names.size() > op.inputs.size()) {
    return BadInput(kAttributeInputs, " has more names than the operator has inputs");
  }
  return MoveInputsToAttributes(graph, op.inputs.size() - names.size(), names, op);
}

// Those that operators of its type take so.
absl::Status MoveUsualInputs(const Graph& graph, const OperatorInfo& info, Op& op) {
  if (op.inputs.size() <= info.max_inputs || info.attribute_inputs.empty()) return absl::OkStatus();
  if (op.inputs.size() > info.max_inputs + info.attribute_inputs.size()) {
    return BadInput("it has ", op.inputs.size(), " inputs, but takes at most ",
                    info.max_inputs + info.attribute_inputs.size());
  }
  return MoveInputsToAttributes(graph, info.max_inputs, info.attribute_inputs, op);
}

// Keeps the places of the inputs that are left out, which tell what the later ones are.
void NoteOmittedInputs(Op& op) {
  std::vector<double> places;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (op.inputs[i] == kNone) places.push_back(static_cast<double>(i));
  }
  if (!places.empty()) op.attrs["omitted_inputs"] = std::move(places);
}

absl::Status ResizeDeclared(Graph& graph, Op& op) {
  for (size_t i = 0; i < op.outputs.size() && !op.attrs.empty(); ++i) {
    const auto given = op.attrs.extract(absl::StrCat(kResultShape, i));
    const auto* sizes = given.empty() ? nullptr : std::get_if<std::vector<double>>(&given.mapped());
    if (sizes == nullptr) continue;
    Shape& shape = graph.tensors[op.outputs[i]].type.shape = {};
    for (const double size : *sizes) shape.push_back(SaturatingCast(size));
    SW_RETURN_IF_ERROR(CheckShape(shape));
  }
  return absl::OkStatus();
}

class Inferrer {
 public:
  Inferrer(Graph& graph, const InferOptions& options) : graph_(graph), options_(options) {}

  absl::StatusOr<Inferred> Run() && {
    for (Tensor& tensor : graph_.tensors) {
      // Constants with values take part in shape arithmetic, which keeps its precision.
      if (!tensor.values) Retype(tensor.type.dtype);
    }
    for (Op& op : std::exchange(graph_.ops, {})) SW_RETURN_IF_ERROR(Add(op));
    DropDeadOps(graph_);

    Inferred inferred;
    for (const Op& op : graph_.ops) inferred.rules.push_back(std::move(rules_[op.outputs[0]]));
    for (const auto& [cause, names] : caveats_) {
      const auto& [kind, attribute, type] = cause;
      if (kind == Caveat::kUnknownType) inferred.unknown_types.push_back(type);
      inferred.caveats.push_back({kind, type, attribute, names});
    }
    return inferred;
  }

 private:
  void Retype(DType& dtype) const {
    if (options_.float_type && IsFloat(dtype)) dtype = *options_.float_type;
  }

  absl::Status Add(Op& op) {
    const std::string type = op.type;
    absl::StatusOr<std::optional<Rule>> rule = Infer(op);
    if (!rule.ok()) {
      return At(absl::StrCat("operator ", Quote(op.name), " (", Printable(type), ")"),
                rule.status());
    }
    if (std::optional<Rule>& kept = *rule) {
      rules_.resize(graph_.tensors.size());
      rules_[op.outputs[0]] = *std::move(kept);
      graph_.ops.push_back(std::move(op));
    }
    return absl::OkStatus();
  }

  // Nothing if the operator was folded into a constant.
  absl::StatusOr<std::optional<Rule>> Infer(Op& op) {
    SW_RETURN_IF_ERROR(MoveListedInputs(graph_, op));
    SW_RETURN_IF_ERROR(ResizeDeclared(graph_, op));
    const bool custom = HasOwnRule(op);
    const OperatorInfo* info = custom ? &CustomOperator() : FindOperator(op.type, op.inputs.size());
    Usage usage{.output_count = static_cast<int>(op.outputs.size()), .training = options_.training};
    if (info != nullptr && !custom) {
      SW_RETURN_IF_ERROR(MoveUsualInputs(graph_, *info, op));
      NoteOmittedInputs(op);
      usage.framework = info->FrameworkOf(op.type);
      op.type = info->name;
    }
    std::erase(op.inputs, kNone);
    if (options_.adjust) {
      for (Op& added : options_.adjust(op)) SW_RETURN_IF_ERROR(Add(added));
    }
    if (info == nullptr) return Opaque(op);

    if (custom || op.type == "control_flow") {
      caveats_[{custom ? Caveat::kOwnRule : Caveat::kControlFlow, "", op.type}].push_back(op.name);
      for (const TensorId output : op.outputs) {
        if (graph_.tensors[output].typed) usage.declared.push_back(graph_.tensors[output].type);
      }
      if (usage.declared.size() < op.outputs.size()) usage.declared.clear();
    }

    RetypeAttributes(op);
    std::vector<const Tensor*> inputs;
    inputs.reserve(op.inputs.size());
    for (const TensorId input : op.inputs) inputs.push_back(&graph_.tensors[input]);
    SW_ASSIGN_OR_RETURN(OpBuilder::Result result,
                        Describe(*info, op.attrs, std::move(inputs), std::move(usage)));
    for (const std::string& name : result.unread_attributes) {
      if (name == "module") continue;  // It names the layer, for fine-tuning.
      caveats_[{Caveat::kIgnoredAttribute, name, op.type}].push_back(op.name);
    }
    for (int i = 0; i < op.outputs.size(); ++i) {
      graph_.tensors[op.outputs[i]].type = result.rule.output(i).type;
      graph_.tensors[op.outputs[i]].typed = true;
    }
    if (result.values.empty()) return std::move(result.rule);
    for (size_t i = 0; i < result.values.size(); ++i) {
      graph_.tensors[op.outputs[i]].role = Role::kConstant;
      graph_.tensors[op.outputs[i]].values = std::move(result.values[i]);
    }
    return std::nullopt;
  }

  // Applies the job's float type to the types that operators name, as a cast does.
  void RetypeAttributes(Op& op) const {
    if (!options_.float_type) return;
    for (const char* name : {"to", "dtype", "result_dtype"}) {
      const auto found = op.attrs.find(name);
      auto* text = found == op.attrs.end() ? nullptr : std::get_if<std::string>(&found->second);
      if (text == nullptr) continue;
      if (absl::StatusOr<DType> dtype = ParseDType(*text); dtype.ok()) {
        Retype(*dtype);
        *text = DTypeName(*dtype);
      }
    }
  }

  absl::StatusOr<std::optional<Rule>> Opaque(Op& op) {
    std::vector<TensorType> inputs;
    std::vector<TensorType> outputs;
    inputs.reserve(op.inputs.size());
    for (const TensorId input : op.inputs) inputs.push_back(graph_.tensors[input].type);
    for (const TensorId output : op.outputs) {
      if (!graph_.tensors[output].typed) {
        return BadInput("unknown operator type, and the shape of its result ",
                        Quote(graph_.tensors[output].name),
                        " is not declared. Declare it (in a native graph, under 'results'), or use "
                        "another type",
                        KnownTypesHint(ReportedType(op.type)));
      }
      outputs.push_back(graph_.tensors[output].type);
    }
    op.type = ReportedType(op.type);
    caveats_[{Caveat::kUnknownType, "", op.type}].push_back(op.name);
    return OpaqueRule(inputs, outputs);
  }

  Graph& graph_;
  const InferOptions& options_;
  std::vector<Rule> rules_;  // By first result.
  // The names of operators, by kind, attribute and type.
  std::map<std::tuple<Caveat::Kind, std::string, std::string>, std::vector<std::string>> caveats_;
};

}  // namespace

bool HasOwnRule(const Op& op) {
  return std::ranges::any_of(op.attrs,
                             [](const auto& each) { return Keyword(each.first) == "rule"; });
}

absl::StatusOr<Inferred> InferShapes(Graph& graph, const InferOptions& options) {
  return Inferrer(graph, options).Run();
}

}  // namespace shardwright
