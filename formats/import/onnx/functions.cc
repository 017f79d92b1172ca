#include "formats/import/onnx/functions.h"

#include <onnx/defs/schema.h>
#include <onnx/inliner/inliner.h>

#include <algorithm>
#include <exception>
#include <map>
#include <optional>
#include <set>

#include "absl/strings/numbers.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

// In a node's metadata: the version of ONNX's own operators that its function imports.
constexpr std::string_view kOpsetKey = "shardwright.opset";

std::string_view Plain(std::string_view domain) { return domain == "ai.onnx" ? "" : domain; }

std::string KeyOf(std::string_view domain, std::string_view name, std::string_view overload) {
  return absl::StrCat(Plain(domain), "::", name, overload.empty() ? "" : "::", overload);
}

std::optional<int64_t> Imported(
    const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& sets,
    std::string_view domain) {
  for (const onnx::OperatorSetIdProto& set : sets) {
    if (Plain(set.domain()) == Plain(domain)) return set.version();
  }
  return std::nullopt;
}

absl::Status TooDeep() {
  return BadInput("the model's functions call themselves, or are nested past the limit of ",
                  kMaxNesting);
}

absl::Status OverTheLimit(std::string_view limit) {
  return BadInput("with its functions inlined, the model is over the limit of ", limit);
}

// What inlining would make of a model. A few functions that each call the next twice can stand for
// more operators than any memory holds.
class InlinedSize {
 public:
  explicit InlinedSize(const onnx::ModelProto& model) {
    for (const onnx::FunctionProto& each : model.functions()) {
      functions_[KeyOf(each.domain(), each.name(), each.overload())].bodies.push_back(&each);
    }
  }

  absl::Status Check(const onnx::GraphProto& graph) { return SizeOf(graph.node(), 0).status(); }

 private:
  struct Size {
    int64_t nodes = 0, bytes = 0;
  };
  struct Function {
    std::vector<const onnx::FunctionProto*> bodies;  // One, in a valid model.
    std::optional<Size> size;
  };

  static void Add(const Size& more, Size& to) {
    to = {to.nodes + more.nodes, to.bytes + more.bytes};
  }

  absl::StatusOr<Size> SizeOf(Function& function, int depth) {
    if (function.size) return *function.size;
    Size largest;
    for (const onnx::FunctionProto* body : function.bodies) {
      SW_ASSIGN_OR_RETURN(const Size own, SizeOf(body->node(), depth));
      largest = {std::max(largest.nodes, own.nodes), std::max(largest.bytes, own.bytes)};
    }
    return *(function.size = largest);
  }

  absl::StatusOr<Size> SizeOf(const Nodes& nodes, int depth) {
    if (depth > kMaxNesting) return TooDeep();
    Size all;
    for (const onnx::NodeProto& node : nodes) {
      const auto called = functions_.find(KeyOf(node.domain(), node.op_type(), node.overload()));
      if (called != functions_.end()) {
        SW_ASSIGN_OR_RETURN(const Size body, SizeOf(called->second, depth + 1));
        Add(body, all);
      }
      // A call counts too, since even one of an empty function takes time.
      ++all.nodes;
      all.bytes += static_cast<int64_t>(node.ByteSizeLong());
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        if (!attribute.has_g()) continue;
        SW_ASSIGN_OR_RETURN(const Size inner, SizeOf(attribute.g().node(), depth + 1));
        Add(inner, all);
      }
      if (all.nodes > kMaxOperators) return OverTheLimit(FormatCount(kMaxOperators) + " operators");
      if (all.bytes > kMaxFileBytes) return OverTheLimit(FormatBytes(kMaxFileBytes));
    }
    return all;
  }

  std::map<std::string, Function> functions_;
};

// ONNX's inliner binds only the attributes that a call gives, and passes over a function that
// imports another opset than its model. This writes both into the nodes beforehand. Whether a
// nested call gives an attribute depends on its own caller, so a function is copied for each set of
// attributes that it gets.
class DefaultBinder {
 public:
  explicit DefaultBinder(onnx::ModelProto& model) : model_(model) {
    originals_.Swap(model.mutable_functions());
    for (const onnx::FunctionProto& each : originals_) {
      functions_[KeyOf(each.domain(), each.name(), each.overload())] = &each;
    }
  }

  absl::Status Run() && {
    return Bind(*model_.mutable_graph()->mutable_node(), {}, std::nullopt, 0);
  }

 private:
  using Names = std::set<std::string>;

  absl::Status Bind(Nodes& nodes, const Names& given, std::optional<int64_t> opset, int depth) {
    if (depth > kMaxNesting) return TooDeep();
    for (onnx::NodeProto& node : nodes) {
      auto& attributes = *node.mutable_attribute();
      const auto is_unbound = [&](const onnx::AttributeProto& each) {
        return !each.ref_attr_name().empty() && !given.contains(each.ref_attr_name());
      };
      attributes.erase(std::remove_if(attributes.begin(), attributes.end(), is_unbound),
                       attributes.end());
      const auto called = functions_.find(KeyOf(node.domain(), node.op_type(), node.overload()));
      if (called != functions_.end()) {
        SW_RETURN_IF_ERROR(BindCall(node, *called->second, depth));
      } else if (opset) {
        onnx::StringStringEntryProto& entry = *node.add_metadata_props();
        entry.set_key(kOpsetKey);
        entry.set_value(absl::StrCat(*opset));
      }
      for (onnx::AttributeProto& attribute : attributes) {
        if (!attribute.has_g()) continue;
        SW_RETURN_IF_ERROR(Bind(*attribute.mutable_g()->mutable_node(), given, opset, depth + 1));
      }
    }
    return absl::OkStatus();
  }

  absl::Status BindCall(onnx::NodeProto& call, const onnx::FunctionProto& function, int depth) {
    Names given;
    for (const onnx::AttributeProto& attribute : call.attribute()) given.insert(attribute.name());
    for (const onnx::AttributeProto& usual : function.attribute_proto()) {
      if (!given.insert(usual.name()).second) continue;
      SW_RETURN_IF_ERROR(Count(usual));
      *call.add_attribute() = usual;
    }
    const auto [copy, added] =
        copies_.try_emplace({&function, given}, absl::StrCat(copies_.size()));
    call.set_overload(copy->second);
    if (!added) return absl::OkStatus();
    SW_RETURN_IF_ERROR(Count(function));
    onnx::FunctionProto& own = *model_.add_functions() = function;
    own.set_overload(copy->second);
    own.clear_opset_import();
    for (const onnx::OperatorSetIdProto& set : function.opset_import()) {
      if (!Imported(model_.opset_import(), set.domain())) *model_.add_opset_import() = set;
      *own.add_opset_import() = set;
      own.mutable_opset_import()->rbegin()->set_version(
          *Imported(model_.opset_import(), set.domain()));
    }
    return Bind(*own.mutable_node(), given, Imported(function.opset_import(), ""), depth + 1);
  }

  absl::Status Count(const google::protobuf::MessageLite& copied) {
    copied_bytes_ += static_cast<int64_t>(copied.ByteSizeLong());
    return copied_bytes_ > kMaxFileBytes ? OverTheLimit(FormatBytes(kMaxFileBytes))
                                         : absl::OkStatus();
  }

  onnx::ModelProto& model_;
  google::protobuf::RepeatedPtrField<onnx::FunctionProto> originals_;
  std::map<std::string, const onnx::FunctionProto*> functions_;
  std::map<std::pair<const onnx::FunctionProto*, Names>, std::string> copies_;  // Their overloads.
  int64_t copied_bytes_ = 0;
};

// Whether a node that was written for one opset is valid in another, and means the same there.
bool HoldsIn(const onnx::NodeProto& node, int64_t own, int64_t other) {
  // These kept their attributes and changed their meaning, at the opsets given.
  constexpr std::pair<std::string_view, int64_t> kRedefined[] = {
      {"Softmax", 13},  {"LogSoftmax", 13}, {"Hardmax", 13},    {"Resize", 11},
      {"RoiAlign", 16}, {"DFT", 20},        {"GridSample", 20}, {"GroupNormalization", 21}};
  if (own == other || !Plain(node.domain()).empty()) return true;
  for (const auto& [type, since] : kRedefined) {
    if (node.op_type() == type && (own < since) != (other < since)) return false;
  }
  const onnx::OpSchema* schema =
      onnx::OpSchemaRegistry::Schema(node.op_type(), static_cast<int>(other));
  try {
    if (schema != nullptr) schema->Verify(node);
  } catch (const std::exception&) {
    return false;
  }
  return schema != nullptr;
}

absl::Status AdoptOpset(onnx::GraphProto& graph, const onnx::ModelProto& model) {
  const int64_t opset = Imported(model.opset_import(), "").value_or(1);
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    if (const int64_t own = OpsetOf(node, model); !HoldsIn(node, own, opset)) {
      return BadInput("a function's ", Printable(node.op_type()), " follows opset ", own,
                      ", and cannot be written into a model of opset ", opset,
                      "; export both at one opset");
    }
    auto& entries = *node.mutable_metadata_props();
    entries.erase(std::remove_if(entries.begin(), entries.end(),
                                 [](const auto& each) { return each.key() == kOpsetKey; }),
                  entries.end());
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) SW_RETURN_IF_ERROR(AdoptOpset(*attribute.mutable_g(), model));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AdoptModelOpset(onnx::ModelProto& model) {
  return AdoptOpset(*model.mutable_graph(), model);
}

absl::Status InlineFunctions(onnx::ModelProto& model) {
  if (model.functions().empty()) return absl::OkStatus();
  SW_RETURN_IF_ERROR(InlinedSize(model).Check(model.graph()));
  SW_RETURN_IF_ERROR(DefaultBinder(model).Run());
  SW_RETURN_IF_ERROR(InlinedSize(model).Check(model.graph()));  // Defaults may be graphs.
  try {
    onnx::inliner::InlineLocalFunctions(model);
  } catch (const std::exception& error) {
    return BadInput("cannot inline the model's functions: ", Printable(error.what()));
  }
  return absl::OkStatus();
}

int64_t OpsetOf(const onnx::NodeProto& node, const onnx::ModelProto& model) {
  for (const onnx::StringStringEntryProto& entry : node.metadata_props()) {
    if (int64_t opset = 0; entry.key() == kOpsetKey && absl::SimpleAtoi(entry.value(), &opset)) {
      return opset;
    }
  }
  return Imported(model.opset_import(), "").value_or(1);
}

}  // namespace shardwright
