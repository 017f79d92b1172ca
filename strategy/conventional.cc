#include "strategy/conventional.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "strategy/meshes.h"

namespace shardwright {
namespace {

constexpr int kDp = 0;
constexpr int kTp = 1;

template <typename Predicate>
std::optional<Choice> SplitFirst(const Rule& rule, Predicate wanted) {
  // A minor factor, such as a head's own size, is the last resort.
  for (const bool minor : {false, true}) {
    for (int f = 0; f < rule.factors.size(); ++f) {
      const Factor& factor = rule.factors[f];
      if (factor.splittable() && factor.minor == minor && wanted(factor)) {
        return Choice{Choice::kSplit, f};
      }
    }
  }
  return std::nullopt;
}

class Conventional {
 public:
  Conventional(const Model& model, const LayoutSpec& spec)
      : model_(model),
        spec_(spec),
        sharding_(model, Mesh{{spec.dp, spec.tp}, {"dp", "tp"}}),
        tensor_parallel_(model.values.size()) {}

  Sharding Run() && {
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (!model_.is_view[op]) ChooseStrategy(op);
    }
    for (const Value& value : model_.values) {
      if (model_.tensor(value).role == Role::kParameter) Store(value);
    }
    for (int i = 0; i < model_.graph.outputs.size(); ++i) End(i);
    for (const Tensor& tensor : model_.graph.tensors) {
      if (tensor.updated_by != kNone) EndAsStored(tensor);
    }
    for (const Value& value : model_.values) Hold(value);
    return std::move(sharding_);
  }

 private:
  const Mesh& mesh() const { return sharding_.mesh; }
  ValueSharding& Own(const Value& value) { return sharding_.values[model_.value_of[value.tensor]]; }
  const Value& Input(OpId op, int i) const { return model_.value(model_.graph.ops[op].inputs[i]); }
  bool IsParameter(const Value& value) const {
    return model_.tensor(value).role == Role::kParameter;
  }
  Layout Source(const Value& value) const { return SourceLayout(model_, sharding_, value); }
  Layout Needed(const Use& use) const {
    return UseLayout(model_, sharding_, use).value_or(Layout{});
  }

  Choice DataParallel(OpId op) const {
    const Rule& rule = model_.rule(op);
    if (auto split = SplitFirst(rule, std::mem_fn(&Factor::batch))) return *split;
    // Work on parameters alone leaves its gradient to be reduced at the parameter.
    const bool on_data = model_.value(model_.graph.ops[op].outputs[0]).from_input;
    return {!on_data && rule.has_backward() ? Choice::kReplicated : Choice::kInvariant};
  }

  // The factor on which an input arrives split from an earlier tensor-parallel operator.
  std::optional<Choice> Follow(OpId op, bool has_parameter) const {
    for (int i = 0; i < model_.rule(op).input_count; ++i) {
      const Value& value = Input(op, i);
      if (!tensor_parallel_[model_.value_of[value.tensor]]) continue;
      const Placement arriving =
          model_.Restate(Source(value), value.tensor, model_.graph.ops[op].inputs[i], mesh())
              .value_or(Layout{})[kTp];
      const auto same = [&](const Factor& f) {
        const bool is_norm = has_parameter && f.kind == FactorKind::kStatistics;
        return arriving.split() && f.parts[i] && f.parts[i]->StartsWith(arriving.part) && !is_norm;
      };
      if (auto split = SplitFirst(model_.rule(op), same)) return split;
    }
    return std::nullopt;
  }

  // A weight splits by columns, unless its input arrives split, in which case it splits by rows.
  // A table that the data looks up splits by vocabulary.
  std::optional<Choice> TensorParallel(OpId op) const {
    const Rule& rule = model_.rule(op);
    int weight = kNone;
    for (int i = 0; i < rule.input_count; ++i) {
      if (i != rule.traits.addend && Input(op, i).from_parameter && !Input(op, i).from_input) {
        weight = i;
      }
    }
    if (auto follow = Follow(op, weight != kNone)) return follow;
    if (weight == kNone || !model_.value(model_.graph.ops[op].outputs[0]).from_input) {
      return std::nullopt;
    }
    if (!rule.contracts() && rule.traits.sparse_input != weight) return std::nullopt;
    const FactorKind kind = rule.contracts() ? FactorKind::kFree : FactorKind::kSummed;
    return SplitFirst(
        rule, [&](const Factor& f) { return f.parts[weight] && f.kind == kind && !f.batch; });
  }

  std::optional<Choice> SequenceParallel(OpId op) const {
    const Rule& rule = model_.rule(op);
    const Value& result = model_.value(model_.graph.ops[op].outputs[0]);
    if (!spec_.sp || !result.from_input || !result.from_parameter) return std::nullopt;
    return SplitFirst(rule, [&](const Factor& f) {
      const std::optional<Part>& part = f.parts[rule.input_count];
      return !f.batch && f.kind == FactorKind::kFree && part &&
             part->dim + 1 < rule.output(0).type.shape.size();
    });
  }

  void ChooseStrategy(OpId op) {
    Strategy strategy;
    if (spec_.dp > 1) strategy[kDp] = DataParallel(op);
    if (spec_.tp > 1) {
      const std::optional<Choice> split = TensorParallel(op);
      strategy[kTp] = split ? *split : SequenceParallel(op).value_or(Choice{});
      for (const TensorId t : model_.graph.ops[op].outputs) {
        tensor_parallel_[model_.value_of[t]] = split.has_value();
      }
    }
    sharding_.ops[op].strategy = NestInMeshOrder(strategy);
  }

  // On the first dimension, as FSDP does, unless that is too short or tensor parallelism has it.
  std::optional<Layout> ShardOverDp(const Layout& layout, const Shape& shape) const {
    if (spec_.dp == 1 || Elements(shape) == 1) return std::nullopt;
    const auto merit = [&](int dim) {
      const bool taken = layout[kTp].split() && layout[kTp].part.dim == dim;
      return std::tuple(shape[dim] > 1, !taken, std::min(shape[dim], spec_.dp), -dim);
    };
    int best = 0;
    for (int dim = 1; dim < shape.size(); ++dim) best = merit(dim) > merit(best) ? dim : best;
    const bool nested = layout[kTp].split() && layout[kTp].part.dim == best;
    return WithSplit(layout, kDp, nested ? layout[kTp].part : Part{best}, shape, mesh());
  }

  void Store(const Value& value) {
    ValueSharding& own = Own(value);
    const Shape& shape = model_.tensor(value).type.shape;
    if (!value.uses.empty() && Needed(value.uses[0])[kTp].split()) {
      own.stored =
          WithSplit({}, kTp, Needed(value.uses[0])[kTp].part, shape, mesh()).value_or(Layout{});
    }
    if (model_.graph.plain_parameters) own.stored = Plain(own.stored);
    own.optimizer = own.stored;
    std::optional<Layout> sharded = ShardOverDp(own.stored, shape);
    if (!sharded || !model_.tensor(value).trainable) return;
    if (model_.graph.plain_parameters) sharded = Plain(*sharded);
    if (spec_.zero == 3) {
      own.stored = own.optimizer = *sharded;
    } else if (spec_.zero > 0 && value.gradient) {
      own.optimizer = *sharded;
      own.stored[kDp] = {State::kReplicated};
      own.gradient_with_optimizer = spec_.zero == 2;
    }
  }

  void End(int index) {
    const TensorId output = model_.graph.outputs[index];
    const Value& value = model_.value(output);
    Layout layout = WithoutGradient(
        model_.Restate(Source(value), value.tensor, output, mesh()).value_or(Layout{}));
    if (!IsLegalEnding(model_, output, layout, mesh())) {
      for (Placement& p : layout.axes) p = p.split() ? p : Placement{};
    }
    sharding_.outputs[index] = FixedEnding(model_, output, mesh()).value_or(layout);
  }

  void EndAsStored(const Tensor& parameter) {
    const std::vector<TensorId>& outputs = model_.graph.outputs;
    const Value& next = model_.value(parameter.updated_by);
    ValueSharding& own =
        Own(model_.value(static_cast<TensorId>(&parameter - model_.graph.tensors.data())));
    if (!model_.Restate(own.stored, parameter.updated_by, next.tensor, mesh())) {
      own.stored = own.optimizer = {};
    }
    sharding_.outputs[std::ranges::find(outputs, parameter.updated_by) - outputs.begin()] =
        own.stored;
  }

  // A shared value is held as most of its readers need it. Frameworks gather again what ZeRO 3 or
  // sequence parallelism has sharded, except a tied weight.
  void Hold(const Value& value) {
    const Layout source = Source(value);
    const bool regather = IsParameter(value)
                              ? spec_.zero == 3 && !value.shared()
                              : spec_.sp && value.from_parameter && source[kTp].split();
    std::vector<std::pair<Layout, int>> votes;
    for (const Use& use : value.uses) {
      if (use.saved && !value.shared()) sharding_.ops[use.op].regather[use.index] = regather;
      if (!value.shared() || use.gradient != value.gradient) continue;
      const Layout needed = Needed(use);
      auto vote = std::ranges::find(votes, needed, &std::pair<Layout, int>::first);
      if (vote == votes.end()) vote = votes.insert(vote, {needed, needed == source ? 1 : 0});
      vote->second += 2;
    }
    if (!value.shared()) return;
    Own(value).held =
        votes.empty() ? source
                      : std::ranges::max_element(votes, {}, &std::pair<Layout, int>::second)->first;
    Own(value).regather = regather;
  }

  const Model& model_;
  const LayoutSpec& spec_;
  Sharding sharding_;
  std::vector<bool> tensor_parallel_;  // By value: its producer is split by tensor parallelism.
};

}  // namespace

Sharding ConventionalSharding(const Model& model, const LayoutSpec& spec) {
  Sharding sharding = Conventional(model, spec).Run();
  if (spec.dp > 1 && spec.tp > 1) return sharding;
  const int kept = spec.tp > 1 ? kTp : kDp;
  const Mesh single{{sharding.mesh.sizes[kept]}, {sharding.mesh.names[kept]}};
  return MeshChoice{sharding.mesh, single, {kept}}.Lift(std::move(sharding));
}

Warnings WarnOfIdleDevices(const Model& model, const Sharding& sharding) {
  Warnings warnings;
  for (int axis = 0; axis < sharding.mesh.rank(); ++axis) {
    const int64_t ways = sharding.mesh.sizes[axis];
    int64_t fewest = kSaturated;
    OpId worst = kNone;
    for (OpId op = 0; op < model.op_count(); ++op) {
      const Choice& choice = sharding.ops[op].strategy[axis];
      if (!model.rule(op).contracts() || choice.kind != Choice::kSplit) continue;
      const int64_t size = model.rule(op).factors[choice.index].size;
      const int64_t busy = CeilDiv(size, CeilDiv(size, ways));
      if (busy < fewest) std::tie(fewest, worst) = std::pair(busy, op);
    }
    const std::string degree = absl::StrCat(sharding.mesh.names[axis], "=", ways);
    if (worst == kNone && ways > 1) {
      warnings.push_back(degree +
                         " splits no matrix product, so its devices repeat each other's work");
    } else if (fewest < ways) {
      warnings.push_back(absl::StrCat(degree, " leaves devices idle: only ", fewest,
                                      " have a share of ", Quote(model.graph.ops[worst].name)));
    }
  }
  return warnings;
}

}  // namespace shardwright
