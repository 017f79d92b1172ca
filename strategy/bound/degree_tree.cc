#include "strategy/bound/degree_tree.h"

#include <algorithm>
#include <numeric>

#include "costmodel/kernels/kernels.h"
#include "strategy/bound/operator_times.h"

namespace shardwright {
namespace {

constexpr double kWorkPerArc = 15, kWorkPerOption = 30, kWorkPerStatePair = 300;
constexpr double kWorkPerNewOption = 400, kWorkPerKernels = 2e4, kWorkPerStep = 2000;
constexpr double kArcsPerState = 50;  // That a search follows, about.

Ways WholeStage(const BoundSetting& setting) {
  return {setting.rates.devices() / setting.rates.node(), setting.rates.node()};
}

// The dimension of the value's own tensor whose splits are DegreeStates::kBatch.
int BatchDim(const Model& model, const Value& value) {
  const Tensor& tensor = model.tensor(value);
  if (value.producer == kNone) return tensor.batched() ? tensor.batch_dim : kNone;
  const std::vector<TensorPart>& parts = model.parts[value.tensor];
  const auto batch = std::ranges::find_if(parts, &TensorPart::batch);
  return batch == parts.end() ? kNone : batch->part.dim;
}

DegreeStates::Kind KindOf(const Model& model, TensorId tensor, const Placement& placement) {
  if (placement.state == State::kInvariant) return DegreeStates::kInvariant;
  if (placement.state == State::kReplicated) return DegreeStates::kReplicated;
  if (placement.state == State::kPartial) return DegreeStates::kPartial;
  const Value& value = model.value(tensor);
  int dim = placement.part.dim;
  for (size_t i = 0; tensor != value.tensor && i < model.parts[tensor].size(); ++i) {
    if (!model.parts[tensor][i].part.StartsWith(placement.part)) continue;
    dim = model.parts[value.tensor][i].part.dim;
    break;
  }
  return dim == BatchDim(model, value) ? DegreeStates::kBatch : DegreeStates::kOtherSplit;
}

}  // namespace

double DegreeTree::Work(const BoundSetting& setting) {
  const Model& model = setting.job.model;
  const Ways whole = WholeStage(setting);
  const double states = CountSharings(whole, DegreeStates::kKinds);
  double work = states * (kWorkPerStatePair * states +
                          kWorkPerArc * kArcsPerState * static_cast<double>(model.values.size()));
  for (const Rule& rule : model.rules) {
    work += kWorkPerNewOption * CountSharings(whole, LegalChoices(rule).size());
  }
  return work;
}

DegreeTree::DegreeTree(const BoundSetting& setting, bool deferred, const Loads& multipliers)
    : setting_(setting),
      model_(setting.job.model),
      deferred_(deferred),
      multipliers_(multipliers),
      whole_(WholeStage(setting)),
      states_(whole_),
      work_(kWorkPerStatePair * states_.size() * states_.size()) {
  std::vector<End> ends(model_.values.size());  // From which its readers take each.
  for (OpId op = 0; op <= model_.op_count(); ++op) {
    if (op == model_.op_count() || !model_.is_view[op]) AddReads(op, ends);
  }
  Root();
}

const std::vector<std::vector<Ways>>& DegreeTree::SharingsAmong(size_t choices) {
  const auto [entry, added] = sharings_.try_emplace(choices);
  if (added) entry->second = Sharings(whole_, choices);
  return entry->second;
}

// One for each way to share the devices among its choices. Its kernels depend only on the splits.
const DegreeTree::Times& DegreeTree::OptionsOf(OpId op) {
  const unsigned weights = WeightInputs(model_, op);
  const auto [entry, added] = options_.try_emplace({model_.rule_of[op], weights});
  if (!added) return entry->second;
  const Rule& rule = model_.rule(op);
  const std::vector<Choice> choices = LegalChoices(rule);
  using Sizes = absl::InlinedVector<int64_t, 8>;
  absl::flat_hash_map<Sizes, std::pair<OperatorTimes, std::vector<Exchange>>> known;
  for (const std::vector<Ways>& sharing : SharingsAmong(choices.size())) {
    Sizes sizes;
    absl::InlinedVector<size_t, 8> axes;  // The choice of each.
    for (size_t c = 0; c < choices.size() && choices[c].splits(); ++c) {
      if (sizes.emplace_back(sharing[c].all()) > 1) axes.push_back(c);
    }
    while (axes.size() > kMaxMeshAxes) axes.pop_back();  // No plan has more, so any cost will do.
    auto found = known.find(sizes);
    if (found == known.end()) {
      Mesh mesh;
      Strategy strategy;
      for (const size_t c : axes) {
        strategy[mesh.rank()] = choices[c];
        mesh.sizes.push_back(sizes[c]);
      }
      shardwright::Work work =
          LocalWork(rule, NestInMeshOrder(strategy), mesh, KernelOptionsOf(setting_.runtime()));
      const OperatorTimes kernels(setting_, rule, weights, work);
      found = known.try_emplace(sizes, kernels, std::move(work.exchanges)).first;
      work_ += kWorkPerKernels;
    }
    OperatorTimes times = found->second.first;
    for (const Exchange& exchange : found->second.second) {
      Ways group;
      for (int axis = 0; axis < axes.size(); ++axis) {
        if (Contains(exchange.axes, axis)) group *= sharing[axes[axis]];
      }
      times.AddExchange(setting_, exchange, group.all(), group.inner);
    }
    entry->second.push_back({times.seconds() - (deferred_ ? 0 : times.deferrable),
                             times.launches * setting_.alone.host_seconds()});
    work_ += kWorkPerNewOption;
  }
  return entry->second;
}

const DegreeTree::Port& DegreeTree::PortOf(OpId op, int operand) {
  const Rule& rule = model_.rule(op);
  const TensorId tensor = OperandTensor(model_.graph.ops[op], operand);
  std::vector<DegreeStates::Kind> kinds;
  for (const Choice& choice : LegalChoices(rule)) {
    kinds.push_back(KindOf(model_, tensor, FactorLayout(rule, {choice}, operand)[0]));
  }
  const auto [entry, added] = ports_.try_emplace(kinds);
  if (!added) return entry->second;
  for (const std::vector<Ways>& sharing : SharingsAmong(kinds.size())) {
    DegreeStates::Degrees degrees;
    for (size_t c = 0; c < kinds.size(); ++c) degrees[kinds[c]] *= sharing[c];
    entry->second.push_back(states_.Find(degrees));
    work_ += kWorkPerNewOption;
  }
  return entry->second;
}

DegreeTree::Parameter& DegreeTree::ParameterOf(const Value& value) {
  const bool first = model_.block_of[value.uses[0].op] == 0 && setting_.ranks() == 1;
  const ParameterLoads loads(setting_, value, first, true);
  return parameters_.try_emplace(loads.Key(), loads, value.gradient).first->second;
}

// What lies outside its block's kernels adds to both times.
const DegreeTree::Times& DegreeTree::CostsOf(Parameter& parameter, double pace) {
  const auto [entry, added] = parameter.costs.try_emplace(pace);
  if (!added) return entry->second;
  const double each = 1 / setting_.micro_batches();
  const Load adding = Going(true, Load::kKernels);
  Loads multipliers = multipliers_;
  multipliers[adding] = (1 - pace) * each;
  multipliers[Load::kPaced] = pace * each;
  std::map<Ways, DeviceAndHost> known;
  for (int state = 0; state < states_.size(); ++state) {
    Ways ways = states_[state][DegreeStates::kReplicated];
    if (!parameter.trained) ways *= states_[state][DegreeStates::kInvariant];
    const auto [cost, fresh] = known.try_emplace(ways);
    if (fresh) {
      Loads loads;
      LoadSum sum{multipliers, &loads, each};
      parameter.loads.AddLeast(ways.all(), ways.inner, sum);
      const double outside = loads.Dot(multipliers_) / each;
      cost->second = {loads[adding] + outside, loads[Load::kPaced] + outside};
      work_ += kWorkPerKernels;
    }
    entry->second.push_back(cost->second);
  }
  return entry->second;
}

int DegreeTree::AddNode(const Times& options, int block) {
  trees_.push_back(static_cast<int>(nodes_.size()));
  nodes_.push_back({&options, block});
  return trees_.back();
}

// A node that only chooses a state, at no cost.
template <typename Allows>
DegreeTree::End DegreeTree::AddLayouts(int block, Allows allows) {
  auto& [times, port] = layouts_.emplace_back();
  for (int state = 0; state < states_.size(); ++state) {
    if (allows(states_[state])) port.push_back(state);
  }
  times.resize(port.size());
  return {AddNode(times, block), &port};
}

// As ArrivalLayout has it on any mesh.
DegreeTree::End DegreeTree::AddSource(const Value& value) {
  const Tensor& tensor = model_.tensor(value);
  const int64_t samples = tensor.batched() ? tensor.type.shape[tensor.batch_dim] : 1;
  return AddLayouts(0, [&](const DegreeStates::Degrees& degrees) {
    const int64_t ways = degrees[DegreeStates::kBatch].all();
    return ways * degrees[DegreeStates::kInvariant].all() == whole_.all() &&
           (samples > 1 ? ways >= std::min(samples, whole_.all()) : ways == 1);
  });
}

// Its gradients are added up there, once the last has come back.
DegreeTree::End DegreeTree::AddHeld(const Value& value, End source) {
  const auto returns = std::ranges::find_if(value.uses, &Use::gradient);
  const auto count = static_cast<int>(std::ranges::count_if(value.uses, &Use::gradient));
  const End held =
      AddLayouts(count > 0 ? model_.block_of[returns->op] : 0, [](const auto&) { return true; });
  for (int state = 0; count > 1 && value.producer != kNone && state < states_.size(); ++state) {
    const double bytes =
        model_.tensor(value).type.bytes() / static_cast<double>(states_.Shards(state));
    const double seconds =
        AccumulationSeconds(setting_.alone.device(), count, bytes, SumTraffic(setting_.runtime()));
    if (seconds <= 0 || model_.rule(value.producer).output(value.result).chunked) break;
    layouts_.back().first[state] = {seconds, (count - 1) * setting_.alone.host_seconds()};
  }
  // That runs in the first reader's block, but for a gradient that the reader has no part in.
  Join(source, held, value, value.uses[0].gradient, model_.block_of[value.uses[0].op]);
  return held;
}

void DegreeTree::Join(End from, End to, const Value& value, bool gradient, int block) {
  const auto root = [&](int node) {
    while (trees_[node] != node) node = trees_[node] = trees_[trees_[node]];
    return node;
  };
  if (root(from.node) == root(to.node)) return;
  trees_[root(to.node)] = root(from.node);
  const double bytes = model_.tensor(value).type.bytes();
  const auto [steps, added] = steps_.try_emplace({bytes, gradient});
  if (added) {
    steps->second = states_.StepTimes(setting_, bytes, gradient);
    work_ += kWorkPerStep * static_cast<double>(steps->second.size());
  }
  for (const End& end : {from, to}) {
    nodes_[end.node].edges.push_back(static_cast<int>(edges_.size()));
  }
  edges_.push_back({from, to, block, &steps->second});
}

void DegreeTree::AddReads(OpId op, std::vector<End>& ends) {
  const int block = model_.block_of[op];
  const bool runs = op < model_.op_count();
  const int node = runs ? AddNode(OptionsOf(op), block) : kNone;
  // The edge that it keeps is that of the latest value.
  std::vector<std::pair<int, int>> reads = model_.reads[op];
  std::ranges::sort(reads, [&](const auto& a, const auto& b) {
    return std::pair(model_.values[b.first].producer, a) <
           std::pair(model_.values[a.first].producer, b);
  });
  for (const auto [v, u] : reads) {
    const Value& value = model_.values[v];
    const Use& use = value.uses[u];
    if (model_.tensor(value).role == Role::kParameter) {
      // A stall may hide what the readers of a shared one wait for.
      if (!runs || value.shared() || use.gradient != value.gradient) continue;
      nodes_[node].parameters.emplace_back(&PortOf(op, use.index), &ParameterOf(value));
      continue;
    }
    if (u == 0 && value.producer == kNone) ends[v] = AddSource(value);
    if (u == 0 && value.shared()) ends[v] = AddHeld(value, ends[v]);
    if (runs && setting_.runtime().ring_attention && use.index > 0 &&
        model_.rule(op).traits.kernel == Kernel::kAttention) {
      continue;  // A ring hides all that it moves.
    }
    const auto legal = [&](const DegreeStates::Degrees& degrees) {
      return degrees[DegreeStates::kReplicated].all() == 1 &&
             (degrees[DegreeStates::kPartial].all() == 1 || model_.IsLoss(use.tensor));
    };
    const End to = runs ? End{node, &PortOf(op, use.index)} : AddLayouts(block, legal);
    Join(ends[v], to, value, use.gradient, block);
  }
  for (int i = 0; runs && i < model_.rule(op).output_count(); ++i) {
    ends[model_.value_of[model_.graph.ops[op].outputs[i]]] = {
        node, &PortOf(op, model_.rule(op).input_count + i)};
  }
}

void DegreeTree::Root() {
  for (int root = 0; root < nodes_.size(); ++root) {
    if (nodes_[root].up != kNone) continue;
    order_.push_back(root);
    for (size_t next = order_.size() - 1; next < order_.size(); ++next) {
      const int node = order_[next];
      for (const int e : nodes_[node].edges) {
        if (e == nodes_[node].up) continue;
        const int child = edges_[e].from.node + edges_[e].to.node - node;
        nodes_[child].up = e;
        order_.push_back(child);
      }
    }
  }
}

// Shortest paths from all states at once, by Bellman and Ford's method.
void DegreeTree::Spread(const Edge& edge, bool turned, double pace,
                        std::vector<Message>& messages) {
  const Times& steps = *edge.steps;
  std::vector<double> costs(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) costs[i] = steps[i].Mean(pace);
  std::vector<char> changed(messages.size(), 1);
  for (bool more = true; std::exchange(more, false);) {
    for (int state = 0; state < states_.size(); ++state) {
      if (std::exchange(changed[state], 0) == 0 || messages[state].cost == kInfinity) continue;
      const Message from = messages[state];
      const std::vector<DegreeStates::Arc>& arcs = states_.Arcs(state, turned);
      work_ += kWorkPerArc * static_cast<double>(arcs.size());
      for (const auto [to, step] : arcs) {
        if (from.cost + costs[step] >= messages[to].cost) continue;
        messages[to] = {from.cost + costs[step], from.path, from.option};
        messages[to].path += steps[step];
        changed[to] = 1;
        more |= to < state;
      }
    }
  }
}

DegreeTree::Solution DegreeTree::Least(const std::vector<double>& paces) {
  Solution solution{.blocks = std::vector<DeviceAndHost>(paces.size())};
  std::vector<std::vector<Message>> messages(edges_.size());
  std::vector<int> chosen(nodes_.size());
  const auto end_at = [&](const Edge& edge, int node, bool own) {
    return (edge.from.node == node) == own ? edge.from : edge.to;
  };
  std::vector<double> costs;
  for (auto id = order_.rbegin(); id != order_.rend(); ++id) {
    const Node& node = nodes_[*id];
    costs.clear();
    for (const DeviceAndHost& times : *node.options) costs.push_back(times.Mean(paces[node.block]));
    for (const auto [port, parameter] : node.parameters) {
      const Times& by_state = CostsOf(*parameter, paces[node.block]);
      for (size_t i = 0; i < costs.size(); ++i) {
        costs[i] += by_state[(*port)[i]].Mean(paces[node.block]);
      }
    }
    for (const int e : node.edges) {
      const Port& port = *end_at(edges_[e], *id, true).port;
      for (size_t i = 0; e != node.up && i < costs.size(); ++i) {
        costs[i] += messages[e][port[i]].cost;
      }
    }
    work_ += kWorkPerOption * static_cast<double>(costs.size() * (node.edges.size() + 1));
    if (node.up == kNone) {
      chosen[*id] = static_cast<int>(std::ranges::min_element(costs) - costs.begin());
      solution.cost += costs[chosen[*id]];
      continue;
    }
    const Edge& edge = edges_[node.up];
    const Port& port = *end_at(edge, *id, true).port;
    std::vector<Message>& own = messages[node.up];
    own.resize(states_.size());
    for (int i = 0; i < costs.size(); ++i) {
      if (costs[i] < own[port[i]].cost) own[port[i]] = {costs[i], {}, i};
    }
    Spread(edge, edge.to.node == *id, paces[edge.block], own);
  }
  for (const int id : order_) {
    const Node& node = nodes_[id];
    if (node.up != kNone) {
      const End parent = end_at(edges_[node.up], id, false);
      const Message& message = messages[node.up][(*parent.port)[chosen[parent.node]]];
      chosen[id] = message.option;
      solution.blocks[edges_[node.up].block] += message.path;
    }
    solution.blocks[node.block] += (*node.options)[chosen[id]];
    for (const auto [port, parameter] : node.parameters) {
      solution.blocks[node.block] += CostsOf(*parameter, paces[node.block])[(*port)[chosen[id]]];
    }
  }
  return solution;
}

}  // namespace shardwright
