// The degrees of a plan's parallelism. A searched plan may split each operator in its own way, so
// there each degree is the one that most of the work has.
#include <algorithm>
#include <array>
#include <map>

#include "formats/proto/units.h"
#include "ops_info/work.h"

namespace shardwright {
namespace {

template <typename Key>
class WeightedVote {
 public:
  void Add(const Key& key, double weight) { weights_[key] += weight; }
  bool empty() const { return weights_.empty(); }
  Key Winner(Key otherwise) const {
    if (empty()) return otherwise;
    return std::ranges::max_element(weights_, {}, [](const auto& e) { return e.second; })->first;
  }

 private:
  std::map<Key, double> weights_;
};

// As --fix counts them: the parts of an operator's batch, its weights and its other dimensions.
struct SplitWays {
  int64_t dp = 1, tp = 1, cp = 1;
  auto operator<=>(const SplitWays&) const = default;
};

bool ReadsWeightAt(const Model& model, OpId op, int input) {
  const Value& value = model.value(model.graph.ops[op].inputs[input]);
  return value.from_parameter && !value.from_input;
}

bool AppliesWeights(const Model& model, OpId op) {
  if (model.is_view[op] || !model.value(model.graph.ops[op].outputs[0]).from_input) return false;
  for (int i = 0; i < model.rule(op).input_count; ++i) {
    if (ReadsWeightAt(model, op, i)) return true;
  }
  return false;
}

SplitWays SplitWaysOf(const Model& model, const Sharding& sharding, OpId op) {
  const Rule& rule = model.rule(op);
  SplitWays ways;
  for (int f = 0; f < std::ssize(rule.factors); ++f) {
    const Factor& factor = rule.factors[f];
    bool in_weight = false;
    for (int i = 0; i < rule.input_count; ++i) {
      in_weight |= factor.parts[i].has_value() && ReadsWeightAt(model, op, i);
    }
    int64_t& degree = factor.batch ? ways.dp : (in_weight ? ways.tp : ways.cp);
    degree *= sharding.mesh.GroupSize(AxesSplitting(sharding.ops[op].strategy, f));
  }
  return ways;
}

int64_t ExpertWays(const Rule& rule, const Strategy& strategy, const Mesh& mesh) {
  const auto factor = static_cast<int>(rule.experts() - rule.factors.data());
  return mesh.GroupSize(RoutedAxes(strategy) | AxesSplitting(strategy, factor));
}

// 3 if most weights, frozen ones too, are gathered to be read. Else that of most trained ones.
int ZeroStageOf(const Model& model, const Sharding& sharding) {
  WeightedVote<bool> gathered;
  WeightedVote<int> stage;
  for (size_t v = 0; v < model.values.size(); ++v) {
    const Value& value = model.values[v];
    const Tensor& tensor = model.tensor(value);
    if (!tensor.weight() || value.uses.empty()) continue;
    const ValueSharding& own = sharding.values[v];
    const Layout read = UseLayout(model, sharding, value.uses[0]).value_or(own.stored);
    const auto elements = static_cast<double>(Elements(tensor.type.shape));
    const bool gathers = sharding.mesh.GroupSize(own.stored.AxesIn(State::kSplit)) >
                         sharding.mesh.GroupSize(read.AxesIn(State::kSplit));
    gathered.Add(gathers, elements);
    if (gathers || !tensor.trainable || !model.training) continue;
    stage.Add(own.optimizer == own.stored ? 0 : (own.gradient_with_optimizer ? 2 : 1), elements);
  }
  return gathered.Winner(false) ? 3 : stage.Winner(0);
}

v1::Parallelism ParallelismOfMost(const Model& model, const Sharding& sharding) {
  WeightedVote<SplitWays> products, others;
  WeightedVote<int64_t> experts, norms;
  for (OpId op = 0; op < model.op_count(); ++op) {
    if (!AppliesWeights(model, op)) continue;
    const Rule& rule = model.rule(op);
    const SplitWays ways = SplitWaysOf(model, sharding, op);
    const bool routes = rule.experts() != nullptr;
    if (routes) {
      experts.Add(ExpertWays(rule, sharding.ops[op].strategy, sharding.mesh), MatmulFlops(rule));
    }
    (rule.contracts() && !routes ? products : others).Add(ways, 1 + MatmulFlops(rule));
    if (!rule.contracts()) norms.Add(ways.dp * ways.cp, 1);
  }
  const SplitWays ways = products.Winner(others.Winner({}));
  v1::Parallelism parallelism;
  parallelism.set_dp(ways.dp);
  parallelism.set_tp(ways.tp);
  parallelism.set_cp(ways.cp);
  parallelism.set_pp(sharding.staging.pipeline.ranks);
  parallelism.set_vpp(sharding.staging.pipeline.chunks);
  parallelism.set_ep(experts.Winner(1));
  parallelism.set_zero(ZeroStageOf(model, sharding));
  parallelism.set_sp(ways.tp > 1 && norms.Winner(1) > ways.dp * ways.cp);
  parallelism.set_approximate(true);
  return parallelism;
}

// It leaves `parallelism` as it is, unless `layout` is that of so many devices.
void TakeDegrees(const std::string& layout, int64_t devices, v1::Parallelism& parallelism) {
  const absl::StatusOr<Choices> choices = Choices::Parse(layout, "");
  if (layout.empty() || !choices.ok() || !choices->by_group.empty()) return;
  const LayoutSpec spec = choices->OrDefaults();
  const int64_t replica = SaturatingProduct(SaturatingProduct(spec.tp, spec.cp), spec.pp);
  if (replica < 1 || devices % replica != 0) return;
  parallelism.set_dp(devices / replica);
  parallelism.set_tp(spec.tp);
  parallelism.set_cp(spec.cp);
  parallelism.set_ep(spec.ep);
  parallelism.set_zero(spec.zero);
  parallelism.set_sp(spec.sp && spec.tp > 1);
  parallelism.set_approximate(false);
}

}  // namespace

v1::Parallelism ParallelismOf(const EvaluatedSharding& evaluated) {
  const Sharding& sharding = evaluated.sharding;
  v1::Parallelism parallelism = ParallelismOfMost(*evaluated.model, sharding);
  TakeDegrees(evaluated.layout, sharding.mesh.devices() * sharding.staging.pipeline.ranks,
              parallelism);
  return parallelism;
}

void RestateParallelism(v1::Plan& plan) {
  v1::Parallelism& parallelism = *plan.mutable_parallelism();
  const v1::Allocation& allocation = plan.allocation();
  if (allocation.groups().empty()) {
    TakeDegrees(plan.layout(), plan.devices(), parallelism);
    return;
  }
  const v1::Allocation::Group& largest =
      *std::ranges::max_element(allocation.groups(), {}, &v1::Allocation::Group::devices);
  TakeDegrees(largest.layout(), largest.devices(), parallelism);
  parallelism.set_approximate(true);
  if (allocation.grouping() != v1::Allocation::GROUPING_REPLICAS) return;
  const int64_t ranks = largest.has_pipeline() ? largest.mesh().axes(0).size() : 1;
  parallelism.set_pp(ranks);
  parallelism.set_vpp(std::max<int64_t>(largest.pipeline().stages_size() / ranks, 1));
  int64_t replicas = 0;
  for (const v1::Allocation::Group& group : allocation.groups()) {
    v1::Parallelism own;
    TakeDegrees(group.layout(), group.devices(), own);
    replicas += own.dp();
  }
  parallelism.set_dp(replicas);
}

void KeepExactParallelism(const v1::Plan& saved, v1::Plan& plan) {
  const auto degrees = [](const v1::Parallelism& p) {
    return std::array{p.dp(), p.tp(), p.pp(), p.vpp(), p.cp(), p.ep()};
  };
  const v1::Parallelism& stated = saved.parallelism();
  v1::Parallelism& found = *plan.mutable_parallelism();
  // ZeRO over one rank shards nothing, so there the parameters do not show its stage.
  const bool same_zero = stated.zero() == found.zero() || found.dp() * found.cp() == 1;
  if (!stated.approximate() && degrees(stated) == degrees(found) && same_zero) found = stated;
}

}  // namespace shardwright
