#include "strategy/correspondence.h"

#include <algorithm>
#include <map>

#include "base/status.h"

namespace shardwright {
namespace {

using ModuleNumbers = absl::flat_hash_map<std::string_view, int>;
// The origin, the module whose parameters it reads itself, the kernel, the type, and the size.
using OpKey = std::tuple<int, int, Kernel, std::string_view, int64_t>;

std::string_view ModuleOf(std::string_view parameter) {
  return parameter.substr(0, parameter.rfind('.'));
}

std::vector<int> OriginsOf(const Model& model, const ModuleNumbers& modules) {
  std::vector<int> origins(model.values.size(), kNone);
  for (int v = 0; v < model.values.size(); ++v) {
    const Tensor& tensor = model.tensor(model.values[v]);
    const auto module = modules.find(ModuleOf(tensor.name));
    if (tensor.role == Role::kParameter && module != modules.end()) origins[v] = module->second;
  }
  for (const Op& op : model.graph.ops) {
    int last = kNone;
    for (const TensorId t : op.inputs) last = std::max(last, origins[model.value_of[t]]);
    for (const TensorId t : op.outputs) origins[model.value_of[t]] = last;
  }
  return origins;
}

std::map<OpKey, std::vector<OpId>> OpsByKey(const Model& model, const std::vector<int>& origins) {
  std::map<OpKey, std::vector<OpId>> groups;
  for (OpId id = 0; id < model.op_count(); ++id) {
    const Op& op = model.graph.ops[id];
    const int origin = origins[model.value_of[op.outputs[0]]];
    if (model.is_view[id] || origin == kNone) continue;
    int read = kNone;
    for (const TensorId t : op.inputs) {
      if (!model.value(t).from_input) read = std::max(read, origins[model.value_of[t]]);
    }
    // A product is the same whether it is written as a matmul or as a linear layer.
    const Rule& rule = model.rule(id);
    const std::string_view type = rule.contracts() ? std::string_view() : op.type;
    groups[{origin, read, rule.traits.kernel, type, Elements(rule.output(0).type.shape)}].push_back(
        id);
  }
  return groups;
}

// The product of all sizes before the part, which no reshape changes.
int64_t FlatStart(const Part& part, const Shape& shape) {
  return Elements({shape.begin(), shape.begin() + part.dim}) * part.outer;
}

// The first result, or else the first operand, that has the factor; and where.
std::pair<int, int64_t> PlaceOf(const Rule& rule, const Factor& factor) {
  if (const std::optional<Part>& part = factor.parts[rule.input_count]) {
    return {kNone, FlatStart(*part, rule.output(0).type.shape)};
  }
  for (int i = 0; i < rule.operands.size(); ++i) {
    if (const std::optional<Part>& part = factor.parts[i]) {
      return {i, FlatStart(*part, rule.operands[i].type.shape)};
    }
  }
  return {kNone, 0};
}

// By factor of `from`: that of `to`. One with only the same size has been transposed, and one with
// only the same place has been cut otherwise.
std::vector<int> PairFactors(const Rule& from, const Rule& to) {
  std::vector<int> paired(from.factors.size(), kNone);
  for (const auto [by_place, by_size] : {std::pair(true, true), {false, true}, {true, false}}) {
    for (int f = 0; f < from.factors.size(); ++f) {
      for (int g = 0; g < to.factors.size() && paired[f] == kNone; ++g) {
        const Factor& a = from.factors[f];
        const Factor& b = to.factors[g];
        if (a.splittable() && b.splittable() && a.batch == b.batch && a.kind == b.kind &&
            (!by_size || a.size == b.size) && (!by_place || PlaceOf(from, a) == PlaceOf(to, b)) &&
            std::ranges::count(paired, g) == 0) {
          paired[f] = g;
        }
      }
    }
  }
  return paired;
}

}  // namespace

Correspondence::Correspondence(const Model& from, const Model& to)
    : from_(from), to_(to), alike_(to.op_count()), paired_(to.op_count(), kNone) {
  ModuleNumbers modules;
  for (int v = 0; v < from.values.size(); ++v) {
    const Tensor& tensor = from.tensor(from.values[v]);
    if (tensor.role != Role::kParameter) continue;
    parameters_.emplace(tensor.name, v);
    if (!from.values[v].uses.empty()) modules.emplace(ModuleOf(tensor.name), v);
  }
  from_origins_ = OriginsOf(from, modules);
  to_origins_ = OriginsOf(to, modules);
  const std::map<OpKey, std::vector<OpId>> known = OpsByKey(from, from_origins_);
  for (const auto& [key, ops] : OpsByKey(to, to_origins_)) {
    const auto like = known.find(key);
    for (size_t i = 0; like != known.end() && i < ops.size(); ++i) {
      if (like->second.size() == ops.size()) {
        alike_[ops[i]] = {paired_[ops[i]] = like->second[i]};
      } else {
        alike_[ops[i]] = {like->second.front(), like->second.back()};
      }
    }
  }
}

int Correspondence::Input(OpId op, int input, OpId like) const {
  const int v = to_.value_of[to_.graph.ops[op].inputs[input]];
  const std::vector<TensorId>& inputs = from_.graph.ops[like].inputs;
  int found = kNone;
  for (int i = 0; i < inputs.size(); ++i) {
    const int other = from_.value_of[inputs[i]];
    const bool same = from_origins_[other] == to_origins_[v] &&
                      from_.values[other].from_input == to_.values[v].from_input;
    if (same && (found == kNone || i == input)) found = i;
  }
  return found;
}

int Correspondence::ValueOf(int v) const {
  const Value& value = to_.values[v];
  if (to_.tensor(value).role == Role::kParameter) {
    const auto found = parameters_.find(to_.tensor(value).name);
    return found == parameters_.end() ? kNone : found->second;
  }
  if (value.producer == kNone || paired_[value.producer] == kNone) return kNone;
  const std::vector<TensorId>& results = from_.graph.ops[paired_[value.producer]].outputs;
  return value.result < results.size() ? from_.value_of[results[value.result]] : kNone;
}

std::optional<Strategy> Correspondence::Translate(const Strategy& strategy, OpId like, OpId op,
                                                  const Mesh& mesh) const {
  const Rule& rule = to_.rule(op);
  const std::vector<int> factors = PairFactors(from_.rule(like), rule);
  Strategy own = strategy;
  for (Choice& choice : own) {
    if (choice.splits()) {
      const int f = factors[choice.index];
      if (f == kNone) return std::nullopt;
      const int64_t size = rule.factors[f].size;
      if (size != from_.rule(like).factors[choice.index].size &&
          size % mesh.GroupSize(AxesSplitting(strategy, choice.index)) != 0) {
        return std::nullopt;
      }
      choice.index = f;
    } else if (choice.kind == Choice::kReplicated && !rule.has_backward()) {
      choice = {};
    } else if (choice.kind == Choice::kPartial && rule.traits.linearity == Linearity::kEach) {
      int input = 0;
      while (input < rule.input_count && Input(op, input, like) != choice.index) ++input;
      choice.index = input;
    }
  }
  return CheckStrategy(rule, own, mesh).ok() ? std::optional(own) : std::nullopt;
}

std::optional<Layout> Correspondence::Translate(Layout layout, int like, int v,
                                                const Mesh& mesh) const {
  const Shape& old_shape = from_.tensor(from_.values[like]).type.shape;
  const Shape& shape = to_.tensor(to_.values[v]).type.shape;
  if (!to_.values[v].gradient) layout = WithoutGradient(layout);
  if (shape == old_shape) return layout;
  const std::vector<TensorPart>& parts = to_.parts[to_.values[v].tensor];
  for (Placement& p : layout.axes) {
    if (!p.split()) continue;
    const auto found = std::ranges::find_if(parts, [&](const TensorPart& own) {
      return FlatStart(own.part, shape) == FlatStart(p.part, old_shape) &&
             own.part.Size(shape) == p.part.Size(old_shape);
    });
    if (found == parts.end()) return std::nullopt;
    p.part = found->part;
  }
  return Normalize(layout, shape, mesh);
}

absl::StatusOr<std::vector<Block>> Correspondence::Blocks() const {
  const auto count = static_cast<int>(from_.blocks.size());
  if (to_.op_count() < count) {
    return BadInput("it has ", count, " blocks, but the model only ", to_.op_count(), " operators");
  }
  std::vector<int> wanted(to_.op_count(), kNone);
  for (OpId op = 0; op < to_.op_count(); ++op) {
    const bool on_data = to_.value(to_.graph.ops[op].outputs[0]).from_input;
    if (paired_[op] != kNone && on_data) wanted[op] = from_.block_of[paired_[op]];
  }
  std::vector<Block> blocks = {{{0, to_.op_count()}, from_.blocks[0].layer}};
  blocks.reserve(count);
  for (int b = 1; b < count; ++b) {
    // Of the cuts that leave fewest operators on the wrong side, one that the model has itself.
    std::tuple<int, bool, OpId> best = {to_.op_count(), true, 0};
    int misplaced = 0;
    for (OpId cut = blocks.back().ops.begin + 1; cut <= to_.op_count() - (count - b); ++cut) {
      if (wanted[cut - 1] != kNone) misplaced += wanted[cut - 1] < b ? -1 : 1;
      best = std::min(best, {misplaced, to_.block_of[cut] == to_.block_of[cut - 1], cut});
    }
    blocks.back().ops.end = std::get<2>(best);
    blocks.push_back({{std::get<2>(best), to_.op_count()}, from_.blocks[b].layer});
  }
  return blocks;
}

}  // namespace shardwright
