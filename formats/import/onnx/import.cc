#include "formats/import/onnx/import.h"

#include <onnx/shape_inference/implementation.h>

#include <algorithm>
#include <exception>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_writer.h"
#include "formats/import/onnx/functions.h"
#include "formats/import/onnx/roles.h"
#include "formats/import/onnx/tensors.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

using onnx::AttributeProto;
using onnx::NodeProto;

bool InDefaultDomain(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

// Up to the last one that is not left out.
int CountOf(const google::protobuf::RepeatedPtrField<std::string>& names) {
  int count = names.size();
  while (count > 0 && names[count - 1].empty()) --count;
  return count;
}

// Other domains reuse ONNX's names with other meanings, except for a few of ONNX Runtime's.
std::string TypeOf(const NodeProto& node) {
  // Inputs that are left out lose their places, and a greatest value would be taken for a least.
  if (InDefaultDomain(node.domain()) && node.op_type() == "Clip" && node.input_size() == 3 &&
      node.input(1).empty()) {
    return "onnx:Min";
  }
  const bool plain = InDefaultDomain(node.domain()) ||
                     (node.domain() == "com.microsoft" &&
                      (node.op_type().ends_with("Grad") || node.op_type() == "Gelu"));
  return Printable(absl::StrCat("onnx:", plain ? "" : node.domain() + ".", node.op_type()));
}

// What our operator calls an attribute that names an element type; empty for any other attribute.
std::string_view TypeAttribute(const v1::Op& op, std::string_view name) {
  if (name != "to" && name != "dtype" && name != "output_dtype" && name != "output_datatype") {
    return {};
  }
  if (FindOperator(op.type(), op.inputs_size()) == nullptr) return {};
  // A job's float type replaces a `dtype`, but leaves quantized codes as they are.
  return name == "to" || op.type() == "onnx:QuantizeLinear" ? name : "dtype";
}

bool IsFloat(const v1::Tensor& tensor) {
  return shardwright::IsFloat(ParseDType(tensor.dtype()).value_or(DType::kBool));
}

// Its rank is at least 1, and it is not a lone number in brackets.
bool HasManyElements(const v1::Tensor& tensor) {
  return std::ranges::any_of(tensor.shape(),
                             [](const auto& size) { return size.number_value() > 1; });
}

std::string ShapeKey(const onnx::ValueInfoProto& info) {
  return info.type().tensor_type().shape().SerializeAsString();
}

// PyTorch's dynamo exporter lists the calls that led to a node: ": Net/mlp.up: Linear/linear:
// aten".
std::string ModuleOfNode(const NodeProto& node) {
  for (const onnx::StringStringEntryProto& entry : node.metadata_props()) {
    if (entry.key() != "namespace") continue;
    const std::vector<std::string_view> calls = absl::StrSplit(entry.value(), '/');
    if (calls.size() < 2) break;
    const std::string_view module = calls[calls.size() - 2];
    return Printable(module.substr(0, module.find(": ")));
  }
  return "";
}

class Importer {
 public:
  explicit Importer(const onnx::ModelProto& model)
      : model_(model), from_(model.graph()), uses_(from_) {
    for (const auto& input : from_.input()) listed_inputs_.insert(input.name());
    for (const auto& input : from_.input()) {
      if (uses_.IsWeight(input.name())) weight_shapes_.insert(ShapeKey(input));
    }
    for (const auto& info : from_.value_info()) declared_[info.name()] = &info;
  }

  absl::StatusOr<v1::Graph> Run() && {
    to_.set_name(Printable(from_.name()));
    to_.set_holds_backward(uses_.holds_backward());
    for (const onnx::TensorProto& initializer : from_.initializer()) {
      initializers_[initializer.name()] = &initializer;
      SW_ASSIGN_OR_RETURN(v1::Tensor tensor, FromOnnxTensor(initializer.name(), initializer));
      const bool weight = uses_.IsWeight(initializer.name())
                              ? !tensor.shape().empty()
                              : HasManyElements(tensor) && !uses_.IsSetting(initializer.name());
      AddStored(std::move(tensor), weight && uses_.IsUsed(initializer.name()));
    }
    for (const auto& output : from_.output()) to_.add_outputs(Printable(output.name()));
    for (const auto& input : from_.input()) {
      if (!initializers_.contains(input.name())) SW_RETURN_IF_ERROR(AddInput(input));
    }
    for (const NodeProto& node : from_.node()) {
      SW_RETURN_IF_ERROR(At("node " + Quote(node.name()), AddNode(node)));
    }
    for (const auto* infos : {&from_.output(), &from_.value_info()}) {
      for (const onnx::ValueInfoProto& info : *infos) {
        if (!unknown_results_.contains(info.name())) continue;
        if (absl::StatusOr<v1::Tensor> tensor = FromOnnxType(info); tensor.ok()) {
          *to_.add_results() = *std::move(tensor);
        }
      }
    }
    if (to_.holds_backward()) LinkUpdates();
    WarnOfMergedWeights();
    return std::move(to_);
  }

 private:
  void AddStored(v1::Tensor tensor, bool weight) {
    stored_types_[tensor.name()] = tensor.dtype();
    if (weight && IsFloat(tensor)) tensor.clear_values();
    *(weight && IsFloat(tensor) ? to_.add_parameters() : to_.add_constants()) = std::move(tensor);
  }

  // A training graph takes its weights and its optimizer's state as plain inputs.
  absl::Status AddInput(const onnx::ValueInfoProto& input) {
    SW_ASSIGN_OR_RETURN(v1::Tensor tensor, FromOnnxType(input));
    const bool state =
        uses_.IsOnlyReadBackward(input.name()) && weight_shapes_.contains(ShapeKey(input));
    const bool stored =
        to_.holds_backward() && IsFloat(tensor) && (state || uses_.IsWeight(input.name()));
    if (stored) tensor.set_trainable(!state);
    *(stored ? to_.add_parameters() : to_.add_inputs()) = std::move(tensor);
    return absl::OkStatus();
  }

  // An output that is named after a parameter, and declared with its shape, is its next value.
  void LinkUpdates() {
    absl::flat_hash_map<std::string_view, v1::Tensor*> parameters;
    for (v1::Tensor& parameter : *to_.mutable_parameters()) {
      parameters[parameter.name()] = &parameter;
    }
    const auto same_size = [](const auto& a, const auto& b) {
      return a.string_value() == b.string_value();
    };
    for (const onnx::ValueInfoProto& output : from_.output()) {
      const absl::StatusOr<v1::Tensor> next = FromOnnxType(output);
      if (!next.ok() || absl::StrContains(next->name(), "_grad")) continue;
      std::string_view name = next->name();
      do {
        name.remove_suffix(std::min<size_t>(name.size(), 1));
      } while (!name.empty() && !parameters.contains(name));
      if (!name.empty() &&
          std::ranges::equal(parameters[name]->shape(), next->shape(), same_size)) {
        parameters[name]->set_updated_by(next->name());
      }
    }
  }

  void WarnOfMergedWeights() {
    constexpr int kSuspiciousUses = 3;
    absl::flat_hash_map<std::string_view, int> counts;
    for (const v1::Op& op : to_.ops()) {
      for (const std::string& input : op.inputs()) ++counts[input];
    }
    std::vector<std::string> names;
    for (const v1::Tensor& parameter : to_.parameters()) {
      if (parameter.shape_size() == 1 && counts[parameter.name()] >= kSuspiciousUses) {
        names.push_back(parameter.name());
      }
    }
    if (names.empty() || to_.holds_backward()) return;
    to_.add_warnings(
        absl::StrCat(QuoteList(names, 2), ": each is read in many places, and is planned as one ",
                     "tied weight; the exporter may have merged weights that were equal"));
  }

  absl::Status AddConstant(const NodeProto& node) {
    if (node.output_size() != 1 || node.attribute_size() != 1) {
      return BadInput("a Constant needs one value and one output");
    }
    SW_ASSIGN_OR_RETURN(v1::Tensor tensor, FromOnnxConstant(node.output(0), node.attribute(0)));
    // PyTorch writes a group norm as an instance norm with constant ones and zeros.
    const bool weight = HasManyElements(tensor) && uses_.IsWeight(node.output(0)) &&
                        uses_.FirstReader(node.output(0)) != "InstanceNormalization";
    AddStored(std::move(tensor), weight);
    return absl::OkStatus();
  }

  // The weights inside the branches or the body of `node` become further inputs of `op`.
  void AddInnerWeights(const NodeProto& node, v1::Op& op) {
    for (const AttributeProto& attribute : node.attribute()) {
      if (!attribute.has_g()) continue;
      const OnnxUses uses(attribute.g());
      const auto add = [&](const std::string& name, const onnx::TensorProto& value, bool weight) {
        const absl::StatusOr<v1::Tensor> tensor =
            FromOnnxTensor(absl::StrCat(op.name(), ":", op.inputs_size(), ":", name), value);
        if (!tensor.ok() || !HasManyElements(*tensor) || !uses.IsUsed(name)) return;
        op.add_inputs(tensor->name());
        AddStored(*tensor, weight);
      };
      for (const onnx::TensorProto& each : attribute.g().initializer()) {
        add(each.name(), each, !uses.IsSetting(each.name()));
      }
      for (const NodeProto& inner : attribute.g().node()) {
        if (inner.op_type() == "Constant" && inner.output_size() == 1 &&
            inner.attribute_size() == 1 && inner.attribute(0).has_t()) {
          add(inner.output(0), inner.attribute(0).t(), uses.IsWeight(inner.output(0)));
        }
        AddInnerWeights(inner, op);
      }
    }
  }

  // Old files that leave their weights out make them with ConstantOfShape.
  absl::StatusOr<bool> AddFilledWeight(const NodeProto& node, const v1::Op& op) {
    if (node.input_size() != 1 || node.output_size() != 1 ||
        !initializers_.contains(node.input(0))) {
      return false;
    }
    if (!listed_inputs_.contains(node.input(0)) && !uses_.IsWeight(node.output(0))) return false;
    SW_ASSIGN_OR_RETURN(const v1::Tensor shape,
                        FromOnnxTensor(node.input(0), *initializers_[node.input(0)]));
    v1::Tensor weight;
    weight.set_name(op.outputs(0));
    weight.set_dtype(op.attrs().contains("dtype") ? op.attrs().at("dtype").string_value() : "f32");
    SetShape(weight, shape.values());
    if (!IsFloat(weight) || !HasManyElements(weight)) return false;
    AddStored(std::move(weight), true);
    return true;
  }

  static absl::Status AddAttribute(const AttributeProto& attribute, v1::Op& op) {
    const std::string name = Printable(attribute.name());
    if (const std::string_view own = TypeAttribute(op, name); !own.empty()) {
      if (name == "output_dtype" && attribute.i() == 0) return absl::OkStatus();  // Its default.
      SW_ASSIGN_OR_RETURN(const std::string dtype, OnnxDType(attribute.i()));
      SetText(op, own, dtype);
    } else if (attribute.has_t() && op.type() == "onnx:ConstantOfShape") {
      SW_ASSIGN_OR_RETURN(const v1::Tensor value, FromOnnxTensor(name, attribute.t()));
      SetText(op, "dtype", value.dtype());
      // An empty list of values keeps one that was not read out of shape arithmetic.
      SetNumbers(op, value.values().empty() ? "values" : name, value.values());
    } else if (attribute.has_s() || attribute.type() == AttributeProto::STRING) {
      SetText(op, name, Printable(attribute.s()));
    } else if (attribute.has_f() || attribute.type() == AttributeProto::FLOAT) {
      SetNumbers(op, name, std::array{attribute.f()});
    } else if (attribute.has_i() || attribute.type() == AttributeProto::INT) {
      SetNumbers(op, name, {attribute.i()});
    } else if (attribute.floats_size() > 0) {
      SetNumbers(op, name, attribute.floats());
    } else if (attribute.ints_size() > 0 || attribute.type() == AttributeProto::INTS) {
      SetNumbers(op, name, attribute.ints());
    }
    return absl::OkStatus();
  }

  // Where this opset's meaning is not that of our operator.
  static void ApplyOpset(int64_t opset, v1::Op& op) {
    const bool old_softmax =
        opset < 13 && (op.type() == "onnx:Softmax" || op.type() == "onnx:LogSoftmax" ||
                       op.type() == "onnx:Hardmax");
    if (old_softmax) SetNumbers(op, "through_last", {1});
    const bool old_prelu = opset < 7 && op.type() == "onnx:PRelu";
    const bool old_concat = opset < 4 && op.type() == "onnx:Concat";
    const bool old_dft = opset < 20 && op.type() == "onnx:DFT";
    if ((old_softmax || old_prelu || old_concat || old_dft) && !op.attrs().contains("axis")) {
      SetNumbers(op, "axis", {1});
    }
    if (opset < 11 && op.type() == "onnx:Resize") op.set_type("onnx:Upsample");
  }

  // Names a result's float type where the file only implies it, so that a job's type replaces it.
  void NameFloatType(v1::Op& op) const {
    constexpr std::string_view kSingle[] = {
        "onnx:BlackmanWindow",  "onnx:DequantizePacked", "onnx:HammingWindow", "onnx:HannWindow",
        "onnx:MelWeightMatrix", "onnx:RandomNormal",     "onnx:RandomUniform"};
    if (op.attrs().contains("dtype")) return;
    if (std::ranges::count(kSingle, op.type()) > 0) SetText(op, "dtype", "f32");
    if (op.type() == "onnx:DequantizeLinear" && op.inputs_size() > 1 &&
        stored_types_.contains(op.inputs(1))) {
      SetText(op, "dtype", stored_types_.at(op.inputs(1)));
    }
  }

  // What an operator's rule needs to know of its neighbours.
  void NoteNeighbours(const NodeProto& node, v1::Op& op) {
    if (op.type() == "onnx:MaxPool" && node.output_size() > 1) pool_indices_.insert(node.output(1));
    if (op.type() == "onnx:MaxUnpool" && node.input_size() > 1 &&
        pool_indices_.contains(node.input(1))) {
      SetNumbers(op, "from_pool", {1});
    }
    if (op.type() == "onnx:QuantizeLinear" && node.output_size() == 1 &&
        uses_.IsDequantized(node.output(0))) {
      SetNumbers(op, "straight_through", {1});
    }
  }

  // A strided convolution's gradient has several possible sizes, and training graphs say which only
  // in its declared type.
  void SizeGradient(const NodeProto& node, v1::Op& op) const {
    if (node.output_size() != 1 || !declared_.contains(node.output(0))) return;
    const auto& dims = declared_.at(node.output(0))->type().tensor_type().shape().dim();
    std::vector<int64_t> space;
    for (int d = 2; d < dims.size(); ++d) space.push_back(dims[d].dim_value());
    if (!space.empty() && std::ranges::min(space) > 0) SetNumbers(op, "output_shape", space);
  }

  absl::Status AddNode(const NodeProto& node) {
    v1::Op op;
    op.set_type(TypeOf(node));
    if (op.type() == "onnx:Constant") return AddConstant(node);
    const std::string name =
        Printable(node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name());
    op.set_name(name);
    for (int n = 2; !names_.insert(op.name()).second; ++n) {
      op.set_name(absl::StrCat(name, "_", to_.ops_size(), "_", n));
    }
    for (int i = 0; i < CountOf(node.input()); ++i) op.add_inputs(Printable(node.input(i)));
    for (const std::string_view input : CapturedInputs(node)) op.add_inputs(Printable(input));
    AddInnerWeights(node, op);
    // Optional results that nothing reads, such as a dropout's mask, are left out.
    int count = node.output_size();
    while (count > 1 && node.op_type() != "Split" && !uses_.IsUsed(node.output(count - 1))) --count;
    const bool known = FindOperator(op.type(), op.inputs_size()) != nullptr;
    for (int i = 0; i < count; ++i) {
      if (!known && i + 1 < count && (node.output(i).empty() || !uses_.IsUsed(node.output(i)))) {
        continue;
      }
      op.add_outputs(node.output(i).empty() ? absl::StrCat(op.name(), ":unused_", i)
                                            : Printable(node.output(i)));
      if (!known) unknown_results_.insert(node.output(i));
    }
    for (const AttributeProto& attribute : node.attribute()) {
      SW_RETURN_IF_ERROR(AddAttribute(attribute, op));
    }
    ApplyOpset(OpsetOf(node, model_), op);
    NameFloatType(op);
    NoteNeighbours(node, op);
    if (op.type() == "onnx:MatMul" || op.type() == "onnx:Gemm") {
      if (const std::string module = ModuleOfNode(node); !module.empty()) {
        SetText(op, "module", module);
      }
    }
    if (to_.holds_backward() &&
        (op.type() == "onnx:ConvTranspose" || op.type() == "onnx:AveragePoolGrad")) {
      SizeGradient(node, op);
    }
    if (op.type() == "onnx:ConstantOfShape") {
      SW_ASSIGN_OR_RETURN(const bool is_weight, AddFilledWeight(node, op));
      if (is_weight) return absl::OkStatus();
    }
    *to_.add_ops() = std::move(op);
    return absl::OkStatus();
  }

  const onnx::ModelProto& model_;
  const onnx::GraphProto& from_;
  OnnxUses uses_;
  v1::Graph to_;
  absl::flat_hash_map<std::string_view, const onnx::TensorProto*> initializers_;
  absl::flat_hash_map<std::string_view, const onnx::ValueInfoProto*> declared_;
  absl::flat_hash_set<std::string_view> listed_inputs_, unknown_results_, pool_indices_;
  absl::flat_hash_map<std::string, std::string> stored_types_;
  absl::flat_hash_set<std::string> names_, weight_shapes_;
};

// ONNX's shape inference has defaults of its own, which are not always those of its schemas.
void AddDefaults(int64_t opset, NodeProto& node) {
  const onnx::OpSchema* schema =
      onnx::OpSchemaRegistry::Schema(node.op_type(), static_cast<int>(opset));
  if (schema == nullptr || !InDefaultDomain(node.domain())) return;
  for (const auto& [name, usual] : schema->attributes()) {
    if (usual.default_value.has_name() &&
        std::ranges::count(node.attribute(), name, &AttributeProto::name) == 0) {
      *node.add_attribute() = usual.default_value;
    }
  }
}

// Whether it has an attribute that came after the newest opset that ONNX's library knows here.
bool IsOfLaterOpset(int64_t opset, const NodeProto& node) {
  const int newest = onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), newest);
  if (opset <= newest || schema == nullptr || !InDefaultDomain(node.domain())) return false;
  return std::ranges::any_of(node.attribute(), [&](const AttributeProto& attribute) {
    return !schema->attributes().contains(attribute.name());
  });
}

// Has ONNX type the results of operators that we do not know.
absl::Status Complete(onnx::ModelProto& model) {
  const auto unknown = [](const NodeProto& node) {
    return node.op_type() != "Constant" && FindOperator(TypeOf(node), node.input_size()) == nullptr;
  };
  if (std::ranges::none_of(model.graph().node(), unknown)) return absl::OkStatus();
  for (NodeProto& node : *model.mutable_graph()->mutable_node()) {
    // Its shapes would be those of the older operator, so only declared ones count.
    if (unknown(node) && IsOfLaterOpset(OpsetOf(node, model), node)) return absl::OkStatus();
    if (unknown(node) || node.op_type() == "STFT") AddDefaults(OpsetOf(node, model), node);
  }
  // ONNX follows only the sizes that have a name.
  for (onnx::ValueInfoProto& input : *model.mutable_graph()->mutable_input()) {
    const absl::StatusOr<v1::Tensor> named = FromOnnxType(input);
    for (int d = 0; named.ok() && d < named->shape_size(); ++d) {
      auto& dim = *input.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim(d);
      if (dim.dim_value() <= 0) dim.set_dim_param(named->shape(d).string_value());
    }
  }
  try {
    onnx::shape_inference::InferShapes(
        model, onnx::OpSchemaRegistry::Instance(),
        onnx::ShapeInferenceOptions(false, 0, /*data_prop_val=*/true));
  } catch (const std::exception&) {
    return absl::OkStatus();  // A shape that is needed and still missing is reported by its name.
  }
  return absl::OkStatus();
}

}  // namespace

bool LooksLikeOnnx(std::string_view bytes) { return bytes.starts_with('\x08'); }

absl::StatusOr<v1::Graph> ImportOnnx(std::string_view bytes) {
  SW_ASSIGN_OR_RETURN(onnx::ModelProto model, ParseOnnx(bytes));
  SW_RETURN_IF_ERROR(Complete(model));
  return Importer(model).Run();
}

}  // namespace shardwright
