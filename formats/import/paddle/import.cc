#include "formats/import/paddle/import.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/paddle/slots.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

using Numbers = std::vector<double>;

constexpr std::string_view kSpatial[] = {
    "conv", "conv_transpose", "pool", "batch_norm", "group_norm", "lrn", "resize", "pad"};

class Importer {
 public:
  explicit Importer(const PaddleProgram& program) : program_(program) {
    for (const auto& [name, variable] : program.variables) builder_.FreshName(name);
    read_.insert(program.fetched.begin(), program.fetched.end());
    for (const PaddleOp& op : program.ops) {
      for (const auto& [slot, names] : op.inputs) read_.insert(names.begin(), names.end());
    }
  }

  absl::StatusOr<v1::Graph> Run(const Warnings& warnings) && {
    builder_.graph().set_name("paddle");
    builder_.graph().mutable_warnings()->Assign(warnings.begin(), warnings.end());
    SW_RETURN_IF_ERROR(AddSources());
    for (const PaddleOp& op : program_.ops) {
      SW_RETURN_IF_ERROR(At("an operator of the type " + Quote(op.type), Add(op)));
    }
    return std::move(builder_).Finish(program_.fetched);
  }

 private:
  const PaddleVariable& Variable(const std::string& name) const {
    return program_.variables.at(name);
  }

  // The file does not say how long the sequences are.
  void AddRagged(const PaddleVariable& rows) {
    Declared whole{builder_.FreshName(rows.name + "#sequences"), rows.type};
    whole.type.shape.insert(whole.type.shape.begin(), -1);
    builder_.AddInput(whole);
    Numbers shape(rows.type.shape.begin(), rows.type.shape.end());
    builder_.Add({rows.name, "reshape", {whole.name}, {rows.name}, {{"shape", shape}}});
    if (!std::exchange(sequences_, whole.name).empty()) return;
    v1::Dimension& length = *builder_.graph().add_dims();
    length.set_name("seq");
    length.set_assumed(1);
    builder_.graph().add_warnings(absl::StrCat(
        Quote(rows.name), " holds sequences of any length; --seq gives their mean length"));
  }

  absl::Status AddSources() {
    std::vector<std::string> sources = program_.fed;
    absl::flat_hash_set<std::string> known(sources.begin(), sources.end());
    for (const PaddleOp& op : program_.ops) {
      for (const std::string& name : op.inputs | std::views::values | std::views::join) {
        if (known.insert(name).second) sources.push_back(name);
      }
      for (const auto& [slot, names] : op.outputs) known.insert(names.begin(), names.end());
    }
    for (const std::string& name : program_.fetched) {
      if (known.insert(name).second) sources.push_back(name);
    }
    // A program that was saved for serving may have frozen every weight.
    const bool any_trained = std::ranges::any_of(sources, [&](const std::string& name) {
      return Variable(name).stored && !Variable(name).frozen;
    });
    for (const std::string& name : sources) {
      const PaddleVariable& variable = Variable(name);
      if (!read_.contains(name)) continue;
      if (variable.stored) {
        SW_RETURN_IF_ERROR(builder_.AddParameter(variable, !variable.frozen || !any_trained));
      } else if (variable.ragged && !variable.type.shape.empty() && variable.type.shape[0] < 0) {
        AddRagged(variable);
      } else {
        builder_.AddInput(variable);
      }
    }
    return absl::OkStatus();
  }

  // Whether our operator has a place for all that this one takes, and all that is read of it.
  bool Covers(const PaddleSlots& slots, const PaddleOp& op) const {
    const auto lists = [](std::string_view list, const std::string& slot) {
      return std::ranges::any_of(SplitWords(list),
                                 [&](auto word) { return Sides(word).first == slot; });
    };
    const auto is_read = [&](const std::string& name) { return read_.contains(name); };
    for (const auto& [slot, names] : op.inputs) {
      if (!slot.starts_with(kAttributeSlot) && !lists(slots.inputs, slot)) return false;
    }
    return std::ranges::all_of(op.outputs, [&](const auto& slot) {
      return lists(slots.outputs, slot.first) || std::ranges::none_of(slot.second, is_read);
    });
  }

  void AddUnruled(const PaddleOp& op, bool control_flow) {
    std::vector<Declared> inputs;
    std::vector<Declared> results;
    for (const std::string& name : op.inputs | std::views::values | std::views::join) {
      inputs.push_back(Variable(name));
    }
    for (const std::string& name : op.outputs | std::views::values | std::views::join) {
      if (read_.contains(name)) results.push_back(Variable(name));
    }
    // The '?' keeps a known operator in a form that we do not know from being taken for it.
    const bool known = FindOperator("paddle:" + op.type, inputs.size()) != nullptr;
    builder_.AddUnruled({op.name.empty() ? results[0].name : op.name,
                         control_flow ? "control_flow" : "paddle:" + op.type + (known ? "?" : "")},
                        inputs, results);
  }

  void TakeInputs(const PaddleOp& from, const PaddleSlots& slots, OpSource& op) {
    std::vector<std::pair<std::string, const std::vector<std::string>*>> settings;
    for (const std::string_view word : SplitWords(slots.inputs)) {
      auto [slot, attribute] = Sides(word);
      const auto given = from.inputs.find(slot);
      if (given == from.inputs.end() || word.ends_with('=')) continue;
      const bool varies =
          absl::ConsumeSuffix(&attribute, "?") && builder_.ValuesOf(given->second[0]) == nullptr;
      if (varies) op.type = from.type == "fill_constant" ? "expand" : "elementwise";
      if (varies || attribute.empty()) {
        std::ranges::copy(given->second, std::back_inserter(op.inputs));
      } else {
        settings.emplace_back(attribute, &given->second);
      }
    }
    for (const auto& [slot, names] : from.inputs) {
      if (slot.starts_with(kAttributeSlot)) settings.emplace_back(slot.substr(1), &names);
    }
    if (op.type == "expand") op.attrs.erase("dtype");
    for (const auto& [attribute, names] : settings) builder_.SetFromTensors(op, attribute, *names);
  }

  // A small fill is a constant, which others may then take as an attribute.
  bool AddAsConstant(const OpSource& op) {
    const PaddleVariable& result = Variable(op.outputs[0]);
    const Numbers values = NumbersAt(op.attrs, op.attrs.contains("values") ? "values" : "value");
    const bool lists = op.type == "paddle:assign_value";
    if (!op.inputs.empty() || (!lists && op.type != "paddle:fill_constant") ||
        !CheckShape(result.type.shape).ok()) {
      return false;
    }
    const int64_t count = Elements(result.type.shape);
    if (count > kMostKeptValues && !lists) return false;
    std::optional<Numbers> kept;
    if (count == 0) kept.emplace();
    if (!values.empty() && count <= kMostKeptValues) {
      kept = lists ? values : Numbers(count, values[0]);
    }
    builder_.AddConstant(result, std::move(kept));
    return true;
  }

  void AddWithChannelsFirst(OpSource op) {
    Numbers forth(Variable(op.inputs[0]).type.shape.size());
    std::iota(forth.begin(), forth.end(), 0);
    Numbers back = forth;
    std::rotate(forth.begin() + 1, forth.end() - 1, forth.end());
    std::rotate(back.begin() + 1, back.begin() + 2, back.end());
    op.inputs[0] = builder_.Step(op.name, "transpose", {op.inputs[0]}, {{"perm", forth}});
    const std::string view = builder_.FreshName(op.name + "#view");
    const std::string inner = builder_.FreshName(op.name + "#result");
    const std::string result = std::exchange(op.outputs[0], inner);
    builder_.Add(std::move(op));
    builder_.Add({view, "transpose", {inner}, {result}, {{"perm", back}}});
  }

  // The operator takes [batch, steps, features], where the program has the steps of all in rows.
  absl::Status AddOnSequences(OpSource op, bool gives_steps) {
    if (sequences_.empty()) return BadInput("it needs sequences, but no input has a lod_level");
    const std::string shape = builder_.List(
        op.name, {builder_.SizeOf(op.name, sequences_, 0), builder_.Numbers(op.name, {-1}),
                  builder_.SizeOf(op.name, op.inputs[0], 1)});
    op.inputs[0] = builder_.Step(op.name, "reshape", {op.inputs[0], shape});
    std::vector<OpSource> views;
    for (std::string& result : op.outputs) {
      if (!gives_steps) break;
      const std::string inner = builder_.FreshName(op.name + "#result");
      views.push_back({inner, "flatten", {inner}, {result}, {{"axis", Numbers{2}}}});
      result = inner;
    }
    builder_.Add(std::move(op));
    for (OpSource& view : views) builder_.Add(std::move(view));
    return absl::OkStatus();
  }

  absl::Status Add(const PaddleOp& from) {
    const PaddleSlots& slots = SlotsOf(from.type);
    OpSource op{from.name, slots.type.empty() ? "paddle:" + from.type : std::string(slots.type)};
    const OperatorInfo* info = FindOperator(op.type, 0);
    if (info == nullptr || info->name == "control_flow" || !Covers(slots, from)) {
      AddUnruled(from, info != nullptr && info->name == "control_flow");
      return absl::OkStatus();
    }
    for (const std::string_view slot : SplitWords(slots.outputs)) {
      const auto given = from.outputs.find(slot);
      if (given != from.outputs.end()) {
        std::ranges::copy(given->second, std::back_inserter(op.outputs));
      }
    }
    if (op.name.empty()) op.name = op.outputs[0];
    SW_ASSIGN_OR_RETURN(op.attrs, AttributesOf(from, slots));
    TakeInputs(from, slots, op);
    if (AddAsConstant(op)) return absl::OkStatus();
    if (!op.inputs.empty() && (info->name == "recurrence" || info->name == "sequence_pool")) {
      return AddOnSequences(std::move(op), info->name == "recurrence");
    }
    const auto first = program_.variables.find(op.inputs.empty() ? "" : op.inputs[0]);
    const size_t rank = first == program_.variables.end() ? 0 : first->second.type.shape.size();
    SW_RETURN_IF_ERROR(RestateAttributes(from, rank, op));
    if (HasChannelsLast(from) && std::ranges::count(kSpatial, info->name) > 0 && rank > 2) {
      AddWithChannelsFirst(std::move(op));
    } else {
      builder_.Add(std::move(op));
    }
    return absl::OkStatus();
  }

  const PaddleProgram& program_;
  GraphBuilder builder_;
  absl::flat_hash_set<std::string> read_;
  std::string sequences_;  // An input of [batch, steps, ...].
};

}  // namespace

absl::StatusOr<v1::Graph> ImportPaddle(PaddleProgram program) {
  if (program.ops.size() > kMaxOperators) {
    return BadInput("the program has ", program.ops.size(), " operators; the limit is ",
                    FormatCount(kMaxOperators));
  }
  Warnings warnings;
  KeepForwardPart(program, warnings);
  if (program.fetched.empty()) {
    return BadInput("this Paddle program computes nothing; give the main program");
  }
  return Importer(program).Run(warnings);
}

}  // namespace shardwright
