#include <algorithm>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/paddle/import.h"
#include "formats/import/paddle/slots.h"
#include "formats/io/json_fields.h"

namespace shardwright {
namespace {

using google::protobuf::Value;

int64_t WholeOf(const Value& value) { return SaturatingCast(NumberOf(value).value_or(0)); }

// "0.t_f32" and "1.matmul" start with their dialect's number.
std::string KindOf(const Value& item) {
  const std::string& text = FieldOf(item, "#").string_value();
  return Printable(text.substr(text.find('.') + 1));
}

const Value& Item(const Value& list, int index) {
  return index < ItemsOf(list).size() ? ItemsOf(list)[index] : Value::default_instance();
}

Attribute AttributeOf(const Value& typed) {
  const Value& data = FieldOf(typed, "D");
  if (data.has_string_value()) return Printable(data.string_value());
  std::vector<double> numbers;
  if (const std::optional<double> number = NumberOf(data)) numbers.push_back(*number);
  for (const Value& item : ItemsOf(data)) {
    const auto number = NumberOf(item.has_struct_value() ? FieldOf(item, "D") : item);
    if (number) numbers.push_back(*number);
  }
  return numbers;
}

Attributes AttributesOf(const Value& list) {
  Attributes attrs;
  for (const Value& each : ItemsOf(list)) {
    attrs[Printable(FieldOf(each, "N").string_value())] = AttributeOf(FieldOf(each, "AT"));
  }
  return attrs;
}

std::string TextOf(const Attributes& attrs, std::string_view name) {
  const auto found = attrs.find(name);
  const auto* text = found == attrs.end() ? nullptr : std::get_if<std::string>(&found->second);
  return text == nullptr ? "" : *text;
}

class PirReader {
 public:
  absl::StatusOr<PaddleProgram> Run(const Value& block) && {
    for (int i = 0; i < ItemsOf(FieldOf(block, "ops")).size(); ++i) {
      const Value& op = ItemsOf(FieldOf(block, "ops"))[i];
      SW_RETURN_IF_ERROR(At(absl::StrCat("operator ", i, " (", KindOf(op), ")"), Add(op)));
    }
    return std::move(to_);
  }

 private:
  using Names = std::vector<std::string>;  // A value is a tensor, a list of them, or nothing.

  absl::Status Declare(const Value& type, const std::string& stem, Names& names) {
    const Value& data = FieldOf(type, "D");
    if (KindOf(type) == "t_vec") {
      for (const Value& item : ItemsOf(data)) SW_RETURN_IF_ERROR(Declare(item, stem, names));
      return absl::OkStatus();
    }
    if (KindOf(type) == "t_dist_dtensor") return Declare(Item(data, 0), stem, names);
    if (!Item(data, 0).has_struct_value() || !Item(data, 1).has_list_value()) {
      return absl::OkStatus();
    }
    PaddleVariable variable{{stem}};
    while (to_.variables.contains(variable.name)) {
      variable.name = absl::StrCat(stem, ":", ++repeats_[stem]);
    }
    std::string element = KindOf(Item(data, 0));
    element.erase(0, element.find('_') + 1);
    if (element == "ui8") element = "u8";
    SW_ASSIGN_OR_RETURN(variable.type.dtype,
                        ParseDType(element.starts_with("f8") ? "f8" : element));
    for (const Value& size : ItemsOf(Item(data, 1))) variable.type.shape.push_back(WholeOf(size));
    names.push_back(variable.name);
    to_.variables.emplace(names.back(), std::move(variable));
    return absl::OkStatus();
  }

  absl::StatusOr<Names> Define(const Value& result, const std::string& stem) {
    Names names;
    SW_RETURN_IF_ERROR(Declare(FieldOf(result, "TT"), stem, names));
    return values_[WholeOf(FieldOf(result, "%"))] = names;
  }

  absl::StatusOr<std::vector<Names>> Operands(const Value& op) const {
    std::vector<Names> operands;
    for (const Value& operand : ItemsOf(FieldOf(op, "I"))) {
      const int64_t id = WholeOf(FieldOf(operand, "%"));
      const auto found = values_.find(id);
      if (id != 0 && found == values_.end()) return BadInput("the value %", id, " is not declared");
      operands.push_back(id == 0 ? Names() : found->second);
    }
    return operands;
  }

  // The values from outside that the operator's regions read.
  void Capture(const Value& owner, absl::flat_hash_set<int64_t>& seen, Names& names) const {
    for (const Value& region : ItemsOf(FieldOf(owner, "regions"))) {
      for (const Value& block : ItemsOf(FieldOf(region, "blocks"))) {
        for (const Value& op : ItemsOf(FieldOf(block, "ops"))) {
          for (const Value& operand : ItemsOf(FieldOf(op, "I"))) {
            const auto found = values_.find(WholeOf(FieldOf(operand, "%")));
            if (found == values_.end() || !seen.insert(found->first).second) continue;
            names.insert(names.end(), found->second.begin(), found->second.end());
          }
          Capture(op, seen, names);
        }
      }
    }
  }

  absl::Status AddSource(const Value& result, const std::string& name, bool stored, bool frozen) {
    SW_ASSIGN_OR_RETURN(const Names names, Define(result, name.empty() ? "input" : name));
    for (const std::string& own : names) {
      to_.variables[own].stored = stored;
      to_.variables[own].frozen = frozen;
      if (!stored) to_.fed.push_back(own);
    }
    return absl::OkStatus();
  }

  // Lists are made and taken apart here, and leave no operator.
  absl::Status Regroup(const Value& op, const std::vector<Names>& operands,
                       const Attributes& attrs) {
    Names all;
    for (const Names& names : operands) all.insert(all.end(), names.begin(), names.end());
    if (all.size() > kMaxOperators) return BadInput("its list is too long");
    const std::vector<double> index = NumbersAt(attrs, "index");
    size_t next = index.empty() ? 0 : SaturatingCast(index[0]);
    for (const Value& result : ItemsOf(FieldOf(op, "O"))) {
      const bool whole = KindOf(op) == "combine";
      if (!whole && next >= all.size()) return BadInput("its list has only ", all.size(), " items");
      values_[WholeOf(FieldOf(result, "%"))] = whole ? all : Names{all[next++]};
    }
    return absl::OkStatus();
  }

  absl::Status AddOperator(const Value& from, const std::vector<Names>& operands,
                           Attributes attrs) {
    const std::string kind(absl::StripSuffix(KindOf(from), "_"));  // Which marks one in place.
    const bool has_body = !ItemsOf(FieldOf(from, "regions")).empty();
    const PirForm form = PirFormOf(kind);
    PaddleOp op{.name = absl::StrCat(kind, "_", counts_[kind]++),
                .type = std::string(has_body ? kPaddleControlFlow : form.type),
                .attrs = std::move(attrs),
                .backward = kind.ends_with("_grad")};
    const auto put = [](std::string_view listed, size_t index, const Names& names, Slots& slots) {
      const std::vector<std::string> known = absl::StrSplit(listed, ' ');
      if (names.empty()) return;
      slots[index < known.size() ? known[index] : absl::StrCat("~", index)] = names;
    };
    for (size_t i = 0; i < operands.size(); ++i) put(form.operands, i, operands[i], op.inputs);
    absl::flat_hash_set<int64_t> seen;
    Names captured;
    Capture(from, seen, captured);
    if (!captured.empty()) op.inputs["~captured"] = captured;
    for (int i = 0; i < ItemsOf(FieldOf(from, "O")).size(); ++i) {
      SW_ASSIGN_OR_RETURN(const Names names, Define(Item(FieldOf(from, "O"), i), op.name));
      put(form.results, i, names, op.outputs);
    }
    to_.ops.push_back(std::move(op));
    return absl::OkStatus();
  }

  absl::Status Add(const Value& op) {
    const std::string kind = KindOf(op);
    if (kind.empty()) return BadInput("it has no type");
    if (kind == "p") {  // A parameter, in short: its name is last, and stop_gradient second.
      const auto& fields = ItemsOf(FieldOf(op, "A"));
      return AddSource(FieldOf(op, "O"),
                       fields.empty() ? "" : Printable(fields.rbegin()->string_value()), true,
                       WholeOf(Item(FieldOf(op, "OA"), 1)) != 0);
    }
    Attributes attrs = AttributesOf(FieldOf(op, "A"));
    if (kind == "data" || kind == "feed" || kind == "parameter") {
      const Attributes flags = AttributesOf(FieldOf(op, "OA"));
      const auto is_set = [&](const char* name) {
        return NumbersAt(flags, name) == std::vector{1.0};
      };
      return AddSource(Item(FieldOf(op, "O"), 0),
                       TextOf(attrs, kind == "parameter" ? "parameter_name" : "name"),
                       kind == "parameter" || is_set("persistable"), is_set("stop_gradient"));
    }
    SW_ASSIGN_OR_RETURN(const std::vector<Names> operands, Operands(op));
    if (kind == "fetch" || kind == "shadow_output") {
      for (const Names& names : operands) std::ranges::copy(names, std::back_inserter(to_.fetched));
      return absl::OkStatus();
    }
    const bool builtin = FieldOf(op, "#").string_value().starts_with("0.");
    if (builtin && (kind == "combine" || kind == "split" || kind == "slice")) {
      return Regroup(op, operands, attrs);
    }
    return AddOperator(op, operands, std::move(attrs));
  }

  PaddleProgram to_;
  absl::flat_hash_map<int64_t, Names> values_;
  absl::flat_hash_map<std::string, int> counts_, repeats_;
};

}  // namespace

absl::StatusOr<PaddleProgram> ReadPir(const google::protobuf::Struct& json) {
  const Value& region = Item(FieldOf(FieldOf(json, "program"), "regions"), 0);
  const Value& block = Item(FieldOf(region, "blocks"), 0);
  if (!FieldOf(block, "ops").has_list_value()) {
    return BadInput("this Paddle program lacks program.regions[0].blocks[0].ops");
  }
  return PirReader().Run(block);
}

}  // namespace shardwright
