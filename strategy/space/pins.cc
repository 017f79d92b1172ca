#include "strategy/space/pins.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace shardwright {
namespace {

constexpr std::string_view kUnsatisfiablePayload = "shardwright/unsatisfiable";

// The last '=' outside parentheses: names may hold one, and so may "S(1,outer=3)".
size_t FindSeparator(std::string_view text) {
  int depth = 0;
  for (size_t i = text.size(); i-- > 0;) {
    depth += text[i] == ')' ? 1 : text[i] == '(' ? -1 : 0;
    if (text[i] == '=' && depth <= 0) return i;
  }
  return std::string::npos;
}

std::vector<std::string> AllNames(const Model& model) {
  std::vector<std::string> names;
  for (const Tensor& tensor : model.graph.tensors) {
    if (tensor.role == Role::kParameter) names.push_back(tensor.name);
  }
  for (const Op& op : model.graph.ops) {
    names.push_back(op.name);
    names.insert(names.end(), op.fused.begin(), op.fused.end());
  }
  return names;
}

}  // namespace

absl::Status Unsatisfiable(std::string_view subject, std::string_view rest) {
  absl::Status status = BadInput(subject, " cannot hold", rest);
  status.SetPayload(kUnsatisfiablePayload, {});
  return status;
}

bool IsUnsatisfiable(const absl::Status& status) {
  return status.GetPayload(kUnsatisfiablePayload).has_value();
}

absl::StatusOr<Pins> Pins::Resolve(const Model& model, const std::vector<std::string>& texts,
                                   TargetFramework framework) {
  Pins pins;
  pins.framework_ = framework;
  pins.texts_ = texts;
  for (const std::string& text : texts) {
    const std::string place = "pin " + Quote(text);
    const size_t separator = FindSeparator(text);
    if (separator == std::string::npos) {
      return BadInput(place, ": write GLOB=LAYOUT, as in '*.q_proj.weight=I,S(0)'");
    }
    SW_ASSIGN_OR_RETURN(pins.patterns_.emplace_back(),
                        At(place, LayoutPattern::Parse(text.substr(separator + 1))));
    const std::string glob(absl::StripAsciiWhitespace(text.substr(0, separator)));
    SW_ASSIGN_OR_RETURN(const NamePattern named, NamePattern::Among(AllNames(model), glob, place));
    pins.Attach(model, named);
    const int rank = pins.patterns_.back().rank();
    if (rank != 0 && pins.rank_ != 0 && rank != pins.rank_) {
      return Unsatisfiable(
          place, absl::StrCat(": it has ", rank, " placements, and an earlier pin has ", pins.rank_,
                              "; each needs one for each mesh axis"));
    }
    pins.rank_ = std::max(pins.rank_, rank);
  }
  return pins;
}

void Pins::Attach(const Model& model, const NamePattern& named) {
  const Graph& graph = model.graph;
  const int pin = static_cast<int>(patterns_.size()) - 1;
  for (TensorId t = 0; t < graph.tensors.size(); ++t) {
    if (graph.tensors[t].role != Role::kParameter || !named(graph.tensors[t].name)) {
      continue;
    }
    on_parameter_[t].push_back({pin, 0, t, t});
  }
  // By view: the pinned views that it is, or is a view of.
  absl::flat_hash_map<TensorId, std::vector<TensorId>> pinned;
  for (OpId id = 0; id < model.op_count(); ++id) {
    const Op& op = graph.ops[id];
    const TensorId result = op.outputs[0];
    if (model.is_view[id] && pinned.contains(op.inputs[0])) {
      pinned.emplace(result, std::vector(pinned[op.inputs[0]]));
    }
    if (!named(op.name) && std::ranges::none_of(op.fused, std::cref(named))) continue;
    if (model.is_view[id]) pinned[result].push_back(result);
    if (!model.is_view[id]) on_op_[id].push_back({pin, model.rule(id).input_count, result, result});
  }
  for (const Value& value : model.values) {
    for (const Use& use : value.uses) {
      if (!pinned.contains(use.tensor)) continue;
      for (const TensorId view : pinned[use.tensor]) {
        on_op_[use.op].push_back({pin, use.index, use.tensor, view});
      }
    }
  }
}

const std::vector<Constraint>& Pins::Lookup(const Constraints& all, int key) const {
  const auto found = all.find(key);
  return found == all.end() ? none_ : found->second;
}

bool Pins::Allows(const Model& model, const Constraint& constraint, const Layout& layout,
                  const MeshChoice& mesh) const {
  const std::optional<Layout> translated =
      model.TranslateLayout(layout, constraint.tensor, constraint.as, mesh.searched);
  return translated &&
         patterns_[constraint.pin].Matches(
             mesh.Lift(*translated), model.graph.tensors[constraint.as].type.shape, mesh.target);
}

bool Pins::HoldIn(const Model& model, const Sharding& sharding) const {
  if (rank_ != 0 && rank_ != sharding.mesh.rank()) return false;
  if (!CanExpress(framework_, model, sharding)) return false;
  const auto holds = [&](const Constraint& constraint, const Layout& layout) {
    const auto translated =
        model.TranslateLayout(layout, constraint.tensor, constraint.as, sharding.mesh);
    return translated &&
           patterns_[constraint.pin].Matches(
               *translated, model.graph.tensors[constraint.as].type.shape, sharding.mesh);
  };
  for (const auto& [tensor, constraints] : on_parameter_) {
    for (const Constraint& constraint : constraints) {
      const ValueSharding& own = sharding.values[model.value_of[tensor]];
      if (!holds(constraint, WithoutGradient(own.stored)) || !holds(constraint, own.optimizer)) {
        return false;
      }
    }
  }
  for (const auto& [op, constraints] : on_op_) {
    for (const Constraint& c : constraints) {
      if (!holds(c, op == model.op_count()
                        ? sharding.outputs[c.operand]
                        : FactorLayout(model.rule(op), sharding.ops[op].strategy, c.operand))) {
        return false;
      }
    }
  }
  return true;
}

absl::Status Pins::CannotHold(const Model& model, const std::vector<Constraint>& constraints,
                              const std::string& subject, const Mesh& mesh) const {
  std::vector<std::string> texts;
  texts.reserve(constraints.size());
  for (const Constraint& constraint : constraints) texts.push_back(texts_[constraint.pin]);
  const Tensor& tensor = model.graph.tensors[constraints[0].as];
  return Unsatisfiable(
      "pin " + QuoteList(texts),
      absl::StrCat(": on mesh ", mesh.ToString(), ", ", subject, " has no such layout for ",
                   Quote(tensor.name), " of shape ", FormatShape(tensor.type.shape)));
}

}  // namespace shardwright
