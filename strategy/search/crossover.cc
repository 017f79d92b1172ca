#include "strategy/search/crossover.h"

#include <algorithm>
#include <boost/pending/disjoint_sets.hpp>
#include <map>
#include <set>

#include "absl/hash/hash.h"

namespace shardwright {
namespace {

auto DecisionsOf(const ValueSharding& own) {
  return std::tie(own.stored, own.optimizer, own.gradient_with_optimizer, own.held, own.regather);
}

struct Component {
  int block = kNone;
  ShardingPart part;
  std::vector<int> form;  // Alike for the same part of like blocks.
};

// Its nodes are the operators, and after them the values.
class ComponentFinder {
 public:
  ComponentFinder(const Model& model, const Sharding& own, const Sharding& donor)
      : model_(model), own_(own), donor_(donor), sets_(model.op_count() + model.values.size()) {}

  std::vector<Component> Run() && {
    for (int v = 0; v < model_.values.size(); ++v) JoinAround(v);
    std::map<size_t, Component> by_root;
    const auto add = [&](int node, OpId place, int index) -> ShardingPart& {
      Component& component = by_root[sets_.find_set(node)];
      const int block = model_.block_of[place];
      if (component.block == kNone) component.block = block;
      const int rule = place < model_.op_count() ? model_.rule_of[place] : kNone;
      component.form.insert(component.form.end(),
                            {place - model_.blocks[block].ops.begin, rule, index});
      return component.part;
    };
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (OpDiffers(op)) add(op, op, kNone).ops.push_back(op);
    }
    for (int v = 0; v < model_.values.size(); ++v) {
      if (!ValueDiffers(v)) continue;
      const std::vector<Use>& uses = model_.values[v].uses;
      const Use first = uses.empty() ? Use{} : uses[0];
      add(model_.op_count() + v, first.op, first.index).values.push_back(v);
    }
    std::vector<Component> components;
    components.reserve(by_root.size());
    for (auto& [root, component] : by_root) components.push_back(std::move(component));
    return components;
  }

 private:
  bool StrategyDiffers(OpId op) const {
    return op != kNone && op < model_.op_count() && !model_.is_view[op] &&
           own_.ops[op].strategy != donor_.ops[op].strategy;
  }
  bool OpDiffers(OpId op) const {
    return op < model_.op_count() && !model_.is_view[op] &&
           (StrategyDiffers(op) || own_.ops[op].regather != donor_.ops[op].regather);
  }
  bool ValueDiffers(int v) const {
    const auto ends_otherwise = [&](const Use& use) {
      return use.op == model_.op_count() && own_.outputs[use.index] != donor_.outputs[use.index];
    };
    return DecisionsOf(own_.values[v]) != DecisionsOf(donor_.values[v]) ||
           std::ranges::any_of(model_.values[v].uses, ends_otherwise);
  }

  void JoinAround(int v) {
    const Value& value = model_.values[v];
    if (value.uses.empty() || (value.shared() && !ValueDiffers(v))) return;
    const bool parameter = model_.tensor(value).role == Role::kParameter;
    const int block = model_.block_of[value.uses[0].op];
    const auto join = [&](OpId op) {
      if (parameter || model_.block_of[op] == block) sets_.union_set(model_.op_count() + v, op);
    };
    if (StrategyDiffers(value.producer)) join(value.producer);
    for (const Use& use : value.uses) {
      if (parameter ? OpDiffers(use.op) : StrategyDiffers(use.op)) join(use.op);
    }
  }

  const Model& model_;
  const Sharding &own_, &donor_;
  boost::disjoint_sets_with_storage<> sets_;
};

}  // namespace

std::vector<ShardingPart> DifferingParts(const Model& model, const Sharding& own,
                                         const Sharding& donor, Grain grain) {
  const std::vector<Component> components = ComponentFinder(model, own, donor).Run();
  std::vector<ShardingPart> parts;
  std::set<std::vector<size_t>> listed;
  const auto add = [&](auto wanted) {
    std::vector<size_t> members;
    for (size_t i = 0; i < components.size(); ++i) {
      if (wanted(components[i])) members.push_back(i);
    }
    if (members.empty() || members.size() == components.size() || !listed.insert(members).second) {
      return;
    }
    ShardingPart& all = parts.emplace_back();
    for (const size_t i : members) {
      const ShardingPart& part = components[i].part;
      all.ops.insert(all.ops.end(), part.ops.begin(), part.ops.end());
      all.values.insert(all.values.end(), part.values.begin(), part.values.end());
    }
  };
  std::set<int> differing;
  for (const Component& each : components) {
    if (model.blocks[each.block].layer) differing.insert(each.block);
  }
  const std::vector<int> layers(differing.begin(), differing.end());
  const auto add_blocks = [&](int begin, int end) {
    add([&](const Component& each) { return begin <= each.block && each.block < end; });
  };
  const int first = layers.empty() ? 1 : layers.front();
  const int after = layers.empty() ? 1 : layers.back() + 1;
  if (grain == Grain::kSections) {
    add_blocks(0, first);
    add_blocks(first, after);
    add_blocks(after, static_cast<int>(model.blocks.size()));
  } else if (grain == Grain::kComponents) {
    std::set<std::vector<int>> forms;
    for (const Component& each : components) {
      if (!forms.insert(each.form).second) continue;
      add([&](const Component& other) { return other.form == each.form; });
    }
  } else if (!layers.empty()) {
    const int middle = layers[layers.size() / 2];
    add_blocks(first, middle);
    add_blocks(middle, after);
    add_blocks(first, first + 1);
    add_blocks(after - 1, after);
  }
  return parts;
}

Sharding WithPart(const Model& model, Sharding own, const Sharding& donor,
                  const ShardingPart& part) {
  for (const OpId op : part.ops) own.ops[op] = donor.ops[op];
  for (const int v : part.values) {
    own.values[v] = donor.values[v];
    for (const Use& use : model.values[v].uses) {
      if (use.op == model.op_count()) own.outputs[use.index] = donor.outputs[use.index];
    }
  }
  return own;
}

size_t HashOfLayouts(const Sharding& sharding) {
  size_t hash = absl::HashOf(sharding.outputs, sharding.direct_routes);
  for (const OpSharding& op : sharding.ops) {
    for (int axis = 0; axis < sharding.mesh.rank(); ++axis) {
      const Choice& choice = op.strategy[axis];
      hash = absl::HashOf(hash, choice.kind, choice.index, choice.order);
    }
    hash = absl::HashOf(hash, op.regather);
  }
  for (const ValueSharding& value : sharding.values) hash = absl::HashOf(hash, DecisionsOf(value));
  return hash;
}

}  // namespace shardwright
