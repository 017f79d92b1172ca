#include "formats/import/mindspore/import.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_builder.h"
#include "formats/import/mindspore/mindir.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

using Numbers = std::vector<double>;

// They hand on their first operand, and only order effects.
constexpr std::string_view kPassing[] = {"Load", "Depend", "Return", "ListToTuple", "TupleToList"};
// A closure, and a choice between two, are here the tuples of what they hold.
constexpr std::string_view kTuples[] = {"MakeTuple", "RealMakeTuple", "make_list",
                                        "Partial",   "Switch",        "switch_layer"};
constexpr std::string_view kPicking[] = {"TupleGetItem", "RealTupleGetItem", "list_getitem"};
// Our operators that take their result's type as an attribute.
constexpr std::string_view kTyped[] = {"cast", "fill", "fill_like", "one_hot", "range"};

bool IsOneOf(std::string_view name, absl::Span<const std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// Whether it is large, and has one value throughout: a folded ones_like or the like.
bool IsLargeFill(const mindir::Tensor& tensor, const TensorType& type) {
  const std::string_view data = tensor.data();
  const auto step = static_cast<size_t>(DTypeBytes(type.dtype));
  return data.size() > kMostKeptValues * step &&
         data.substr(step) == data.substr(0, data.size() - step);
}

// What a node gives: one of these, or nothing.
struct Item {
  std::optional<Declared> tensor;
  std::optional<Attribute> literal;
  std::vector<const Item*> items;
  const mindir::Graph* function = nullptr;
};

using Items = std::vector<const Item*>;

class Importer {
 public:
  explicit Importer(const mindir::Model& model) : model_(model) {
    for (const mindir::Primitive& each : model.primitives()) primitives_[each.name()] = &each;
    for (const mindir::Graph& each : model.functions()) {
      known_[each.name()] = Keep({.function = &each});
    }
  }

  absl::StatusOr<v1::Graph> Run() && {
    builder_.graph().set_name("mindspore");
    SW_RETURN_IF_ERROR(AddSources(model_.graph()));
    SW_ASSIGN_OR_RETURN(const Item* result, AddBody(model_.graph()));
    std::vector<std::string> outputs;
    for (const Declared& tensor : TensorsIn({result})) outputs.push_back(tensor.name);
    if (outputs.empty()) return BadInput("this MindIR file's graph returns no tensor");
    if (backward_.contains(outputs[0])) {
      builder_.graph().set_holds_backward(true);
    } else if (!backward_.empty()) {
      outputs.resize(1);  // A training step returns its loss, and then its own state.
    }
    return std::move(builder_).Finish(outputs);
  }

 private:
  const Item* Keep(Item item) { return &items_.emplace_back(std::move(item)); }

  // A name in the file starts with its graph's.
  absl::StatusOr<Declared> Declare(const std::string& name, const mindir::Tensor& tensor) {
    const std::string own = Printable(name.substr(name.find(':') + 1));
    const std::optional<TensorType> type = TypeOf(tensor);
    if (!type || std::ranges::count(type->shape, -2) > 0) {
      return BadInput("tensor ", Quote(own), " has no known rank, or holds no real numbers");
    }
    Declared declared{builder_.FreshName(own.empty() ? "tensor" : own), *type};
    known_[name] = Keep({.tensor = declared});
    return declared;
  }

  absl::Status AddSources(const mindir::Graph& graph) {
    for (const mindir::Port& input : graph.inputs()) {
      known_[input.name()] = Keep({});
      if (input.tensors().empty()) continue;
      SW_ASSIGN_OR_RETURN(const Declared declared, Declare(input.name(), input.tensors(0)));
      builder_.AddInput(declared);
    }
    for (const mindir::Tensor& parameter : graph.parameters()) {
      SW_ASSIGN_OR_RETURN(const Declared declared, Declare(parameter.name(), parameter));
      SW_RETURN_IF_ERROR(builder_.AddParameter(declared, true));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<const Item*> Find(std::string_view name) const {
    if (const auto found = known_.find(absl::StripPrefix(name, "REF::")); found != known_.end()) {
      return found->second;
    }
    return BadInput("the value ", Quote(name), " is not declared");
  }

  absl::StatusOr<const Item*> AddBody(const mindir::Graph& graph) {
    for (const mindir::Node& node : graph.nodes()) {
      if (++nodes_ > kMaxOperators) {
        return BadInput("the graph is over the limit of ", FormatCount(kMaxOperators),
                        " operators");
      }
      if (node.outputs().empty()) continue;
      absl::StatusOr<const Item*> item = AddNode(node);
      if (!item.ok()) return At("node " + Quote(node.outputs(0)), item.status());
      known_[node.outputs(0)] = *item;
    }
    Item all;
    for (const mindir::Port& output : graph.outputs()) {
      SW_ASSIGN_OR_RETURN(all.items.emplace_back(), Find(output.name()));
    }
    return all.items.size() == 1 ? all.items[0] : Keep(std::move(all));
  }

  // Each once, with those from outside that any function among them reads.
  std::vector<Declared> TensorsIn(Items open) const {
    std::vector<Declared> tensors;
    absl::flat_hash_set<const Item*> seen;
    for (size_t i = 0; i < open.size(); ++i) {
      const Item& item = *open[i];
      if (!seen.insert(&item).second) continue;
      if (item.tensor) tensors.push_back(*item.tensor);
      open.insert(open.end(), item.items.begin(), item.items.end());
      if (item.function == nullptr) continue;
      for (const mindir::Node& node : item.function->nodes()) {
        if (const auto called = Find(node.type()); called.ok()) open.push_back(*called);
        for (const std::string& name : node.inputs()) {
          if (const auto outer = Find(name); outer.ok()) open.push_back(*outer);
        }
      }
    }
    return tensors;
  }

  const Item* AddConstant(const mindir::Node& node) {
    if (node.attributes().empty()) return Keep({});
    const mindir::Tensor* tensor = TensorIn(node.attributes(0));
    const std::optional<TensorType> type = tensor == nullptr ? std::nullopt : TypeOf(*tensor);
    if (!type) return Keep({.literal = LiteralOf(node.attributes(0))});
    const Declared constant{builder_.FreshName("constant"), *type};
    if (IsLargeFill(*tensor, *type)) {  // As an expansion, it can follow a change of the batch.
      const Declared element{builder_.FreshName(constant.name + "#element"), {{}, type->dtype}};
      builder_.AddConstant(element, std::nullopt);
      const Numbers shape(type->shape.begin(), type->shape.end());
      builder_.Add({constant.name, "expand", {element.name}, {constant.name}, {{"shape", shape}}});
    } else {
      builder_.AddConstant(constant, ElementsOf(*tensor));
    }
    return Keep({.tensor = constant});
  }

  // The names of the tensors that an operand is or holds. A number becomes a constant.
  std::vector<std::string> AsTensors(const std::string& owner, const Item& operand) {
    std::vector<std::string> names;
    for (const Item* item : operand.items.empty() ? Items{&operand} : operand.items) {
      if (item->tensor) names.push_back(item->tensor->name);
      const auto* numbers = item->literal ? std::get_if<Numbers>(&*item->literal) : nullptr;
      if (numbers == nullptr) continue;
      const bool whole = std::ranges::all_of(*numbers, [](double x) { return x == std::floor(x); });
      const Declared constant{builder_.FreshName(owner + "#number"),
                              {numbers->size() == 1 ? Shape{} : Shape{std::ssize(*numbers)},
                               whole ? DType::kI64 : DType::kF32}};
      builder_.AddConstant(constant, *numbers);
      names.push_back(constant.name);
    }
    return names;
  }

  std::vector<Declared> NameResults(const mindir::Node& node, const std::string& name) {
    std::vector<Declared> results;
    for (TensorType& type : ResultTypes(node)) {
      results.push_back({results.empty() ? name : builder_.FreshName(name), std::move(type)});
    }
    return results;
  }

  const Item* Gather(const std::vector<Declared>& results) {
    Item all;
    for (const Declared& result : results) all.items.push_back(Keep({.tensor = result}));
    return results.size() == 1 ? all.items[0] : Keep(std::move(all));
  }

  const Item* AddUnruled(const mindir::Node& node, OpSource op, const Items& operands) {
    const std::vector<Declared> results = NameResults(node, op.name);
    if (!results.empty()) builder_.AddUnruled(std::move(op), TensorsIn(operands), results);
    return Gather(results);
  }

  bool FollowsGradients(const Items& items) const {
    return !backward_.empty() && std::ranges::any_of(TensorsIn(items), [&](const Declared& each) {
      return backward_.contains(each.name);
    });
  }

  // A step that scales its loss updates only if no gradient overflowed. This is the other branch.
  const Item* BranchWithoutUpdate(const Item& choice) const {
    if (choice.items.size() != 3) return nullptr;
    const auto updates = [&](int i) { return FollowsGradients({choice.items[i]}); };
    if (updates(1) == updates(2)) return nullptr;
    const Item* branch = choice.items[updates(1) ? 2 : 1];
    return branch->items.empty() || branch->items[0]->function == nullptr ? nullptr : branch;
  }

  // A call of one function that does not call itself takes its place. Any other is control flow.
  absl::StatusOr<const Item*> AddCall(const mindir::Node& node, const Item& callee,
                                      Items operands) {
    const mindir::Graph* function = callee.function;
    if (const Item* branch = BranchWithoutUpdate(callee)) {
      function = branch->items[0]->function;
      operands.insert(operands.begin(), branch->items.begin() + 1, branch->items.end());
    }
    if (function == nullptr || std::ranges::count(calls_, function) > 0) {
      operands.push_back(&callee);
      return AddUnruled(node, {builder_.FreshName("control_flow"), "control_flow"}, operands);
    }
    if (calls_.size() == kMaxNesting) {
      return BadInput("calls are nested past the limit of ", kMaxNesting);
    }
    for (int i = 0; i < function->inputs_size() && i < std::ssize(operands); ++i) {
      known_[function->inputs(i).name()] = operands[i];
    }
    calls_.push_back(function);
    absl::StatusOr<const Item*> result = AddBody(*function);
    calls_.pop_back();
    return result;
  }

  absl::StatusOr<const Item*> Pick(const std::string& name, const Item& from,
                                   const Item& position) {
    const auto* index = position.literal ? std::get_if<Numbers>(&*position.literal) : nullptr;
    if (index == nullptr || index->size() != 1) return BadInput("its index is not a constant");
    const int64_t at = SaturatingCast(index->front());
    if (from.tensor) {  // A shape, or the one result of a tuple.
      if (!shapes_.contains(&from)) return &from;
      const std::string size =
          builder_.Step(name, "gather", {from.tensor->name, AsTensors(name, position)[0]});
      return Keep({.tensor = Declared{size, {{}, DType::kI64}}});
    }
    const auto* numbers = from.literal ? std::get_if<Numbers>(&*from.literal) : nullptr;
    const int64_t count = numbers == nullptr ? std::ssize(from.items) : std::ssize(*numbers);
    if (at < -count || at >= count) return Keep({});
    const int64_t own = at < 0 ? at + count : at;
    return numbers == nullptr ? from.items[own] : Keep({.literal = Numbers{(*numbers)[own]}});
  }

  // False if the operator has operands that ours has no place for.
  bool TakeOperands(const Primitive& primitive, const Items& operands, OpSource& op) {
    const std::vector<std::string> words =
        absl::StrSplit(primitive.operands, ' ', absl::SkipEmpty());
    std::vector<std::pair<std::string, const Item*>> settings;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Item& operand = *operands[i];
      if (!operand.tensor && !operand.literal && operand.items.empty()) continue;
      if (!words.empty() && i >= words.size()) return false;
      if (words.empty() || words[i] == "_") {
        std::ranges::move(AsTensors(op.name, operand), std::back_inserter(op.inputs));
      } else if (words[i] != "-") {
        settings.emplace_back(words[i], &operand);
      }
    }
    for (const auto& [attribute, operand] : settings) {
      if (operand->literal) op.attrs[attribute] = *operand->literal;
      if (!operand->literal) builder_.SetFromTensors(op, attribute, AsTensors(op.name, *operand));
    }
    return true;
  }

  const Item* AddPrimitive(const mindir::Node& node, const std::string& name,
                           const std::string& kind, Attributes attrs, const Items& operands) {
    const Primitive primitive = PrimitiveNamed(kind);
    OpSource op{name, primitive.type.empty() ? "mindspore:" + kind : std::string(primitive.type)};
    op.attrs = std::move(attrs);
    const OperatorInfo* info = FindOperator(op.type, 0);
    if (info == nullptr || !TakeOperands(primitive, operands, op) ||
        !RestateAttributes(kind, op.attrs)) {
      // The '?' keeps a known operator in a form that we do not know from being taken for it.
      return AddUnruled(node, {name, "mindspore:" + kind + (info == nullptr ? "" : "?")}, operands);
    }
    std::vector<Declared> results = NameResults(node, name);
    if (info->name == "shape") results = {{name, {{-1}, DType::kI64}}};
    if (results.empty()) return Keep({});
    if (IsOneOf(info->name, kTyped)) {
      op.attrs["dtype"] = std::string(DTypeName(results[0].type.dtype));
    }
    if (info->name == "identity" && op.inputs.size() > 1) {
      op.inputs = {builder_.List(name, op.inputs)};
    }
    if (kind.ends_with("WithValue") && results.size() == 2) {  // The positions come first.
      results[0].name = builder_.Step(name, kind.starts_with("ArgMax") ? "argmax" : "argmin",
                                      op.inputs, op.attrs);
      op.outputs = {results[1].name};
    } else {
      for (const Declared& result : results) op.outputs.push_back(result.name);
    }
    const bool is_shape = info->name == "shape";
    builder_.Add(std::move(op));
    const Item* item = Gather(results);
    if (is_shape) shapes_.insert(item);
    return item;
  }

  absl::StatusOr<const Item*> AddNode(const mindir::Node& node) {
    if (node.type() == "Constant") return AddConstant(node);
    Items operands;
    for (const std::string& name : node.inputs()) {
      SW_ASSIGN_OR_RETURN(operands.emplace_back(), Find(name));
    }
    const auto listed = primitives_.find(absl::StripPrefix(node.type(), "REF::"));
    if (listed == primitives_.end() && node.type().starts_with("REF::")) {
      SW_ASSIGN_OR_RETURN(const Item* callee, Find(node.type()));
      return AddCall(node, *callee, std::move(operands));
    }
    const bool early = listed == primitives_.end();
    const std::string kind = Printable(early ? node.type() : listed->second->type());
    if (IsOneOf(kind, kTuples)) return Keep({.items = std::move(operands)});
    if (kind == "UpdateState" || operands.empty()) return Keep({});
    if (IsOneOf(kind, kPassing)) return operands[0];
    if (kind == "Rank" && operands[0]->tensor) {
      return Keep(
          {.literal = Numbers{static_cast<double>(operands[0]->tensor->type.shape.size())}});
    }
    const std::string name =
        builder_.FreshName(node.scoped_name().empty() ? kind : Printable(node.scoped_name()));
    if (IsOneOf(kind, kPicking)) return Pick(name, *operands[0], *operands.back());
    Attributes attrs;
    for (const auto& attribute : early ? node.attributes() : listed->second->attributes()) {
      const std::optional<Attribute> literal = LiteralOf(attribute);
      if (literal && MattersHere(attribute.name())) attrs[attribute.name()] = *literal;
    }
    const Item* result = AddPrimitive(node, name, kind, std::move(attrs), operands);
    if (name.starts_with("Gradients/") || FollowsGradients(operands)) {
      for (const Declared& tensor : TensorsIn({result})) backward_.insert(tensor.name);
    }
    return result;
  }

  const mindir::Model& model_;
  GraphBuilder builder_;
  std::deque<Item> items_;
  absl::flat_hash_map<std::string_view, const Item*> known_;
  absl::flat_hash_map<std::string_view, const mindir::Primitive*> primitives_;
  absl::flat_hash_set<const Item*> shapes_;
  absl::flat_hash_set<std::string> backward_;  // The file's own gradients, and what follows them.
  std::vector<const mindir::Graph*> calls_;
  int64_t nodes_ = 0;
};

}  // namespace

bool LooksLikeMindIr(std::string_view bytes) {
  constexpr size_t kEnoughBytes = 32;  // For its version, and then its maker.
  return bytes.starts_with('\x0a') &&
         absl::StrContains(bytes.substr(0, kEnoughBytes), "\x12\x09MindSpore");
}

absl::StatusOr<v1::Graph> ImportMindIr(std::string_view bytes) {
  mindir::Model model;
  if (!model.ParseFromString(bytes) || !model.has_graph()) {
    return BadInput("this MindIR file is cut off or damaged, or is nested past the limit of ",
                    kMaxNesting);
  }
  return Importer(model).Run();
}

}  // namespace shardwright
