#include "strategy/intra_op/cost_graph.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/kernels/comp_op_cost.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/optimizer_cost.h"
#include "strategy/intra_op/resharding_terms.h"
#include "strategy/intra_op/surrogate.h"
#include "strategy/intra_op/tables.h"

namespace shardwright {
namespace {

using solver::kNoVariable;
using solver::Option;
using solver::TableId;
using Domain = CostGraph::Domain;

// At eight bytes each, and as much again for the solver, about 1 GB for one mesh.
constexpr double kMaxTableEntries = 64e6;
// Against one min-plus operation.
constexpr double kWorkPerEntry = 100;
constexpr double kWorkPerTerm = 10000;
constexpr int kOpsBetweenChecks = 256;

class Builder {
 public:
  Builder(const Job& job, const Space& space, const Staging& staging, ThreadPool& pool,
          const StopCheck& should_stop, double hiding)
      : job_(job),
        model_(job.model),
        space_(space),
        pool_(pool),
        should_stop_(should_stop),
        topology_(job.cluster, space.mesh.searched),
        surrogate_(job, staging, topology_, hiding),
        graph_{.staging = staging, .weight = surrogate_.weight()},
        tables_(topology_, graph_.problem.tables),
        links_(job, space, surrogate_, tables_) {}

  absl::StatusOr<CostGraph> Run() && {
    graph_.mesh = topology_.mesh();
    graph_.few_runs = space_.max_runs < graph_.mesh.rank();
    graph_.problem.steps = surrogate_.steps();
    graph_.problem.limit = job_.memory_limit_bytes;
    graph_.ops.resize(model_.op_count());
    graph_.outputs.resize(model_.graph.outputs.size());
    graph_.values.resize(model_.values.size());
    SW_RETURN_IF_ERROR(BuildLayoutGraphs());
    for (OpId op = 0; op <= model_.op_count(); ++op) {
      if (op % kOpsBetweenChecks == 0 && should_stop_()) return Stopped();
      SW_RETURN_IF_ERROR(AddStep(op));
      if (tables_.entry_count() > kMaxTableEntries) return TooLarge();
    }
    for (int v = 0; v < model_.values.size(); ++v) SW_RETURN_IF_ERROR(AddSource(v));
    tables_.FillLinks(pool_, should_stop_);
    if (should_stop_()) return Stopped();
    graph_.work = kWorkPerEntry * tables_.entry_count() +
                  kWorkPerTerm * static_cast<double>(graph_.problem.terms.size());
    KeepLayoutsForDecoding();
    return std::move(graph_);
  }

 private:
  using Key = absl::InlinedVector<int64_t, 6>;

  // Operators that are alike in rule and pins share these.
  struct OpClass {
    int list;
    TableId seconds, scratch_bytes, extra_saved_bytes;
  };

  static absl::Status TooLarge() {
    return absl::ResourceExhaustedError("its tables are too large");
  }
  static absl::Status Stopped() { return absl::CancelledError("the search has stopped"); }
  int Backward(OpId op) const { return surrogate_.Backward(op); }
  int LayoutGraphOf(int v, bool gradient) const { return layout_graphs_[v][gradient ? 1 : 0]; }

  absl::Status BuildLayoutGraphs() {
    for (const Value& value : model_.values) {
      std::array<int, 2>& ids = layout_graphs_.emplace_back(std::array{-1, -1});
      const auto need = [&](bool gradient) {
        int& id = ids[gradient ? 1 : 0];
        if (id >= 0) return;
        id = tables_.LayoutGraphFor({model_, value, gradient, space_.skip_minor},
                                    space_.FirstLayout(value));
      };
      if (value.producer == kNone) need(value.gradient);
      for (const Use& use : value.uses) need(use.gradient);
    }
    if (tables_.PathCount() > kMaxTableEntries) return TooLarge();
    tables_.BuildLayoutGraphs(pool_, should_stop_);
    return should_stop_() ? Stopped() : absl::OkStatus();
  }

  int NewVariable(size_t size) {
    graph_.problem.domains.push_back(static_cast<int>(size));
    return static_cast<int>(graph_.problem.domains.size()) - 1;
  }

  void AddOwnTerm(int variable, Option option) {
    graph_.problem.terms.emplace_back(variable).options.push_back(std::move(option));
  }

  Domain NewLayoutVariable(SideId side) { return {NewVariable(tables_.side(side).size()), side}; }

  // `compute` runs once for each distinct key.
  template <typename Compute>
  int Once(const Key& key, Compute compute) {
    const auto found = known_.find(key);
    return found != known_.end() ? found->second : known_.emplace(key, compute()).first->second;
  }
  enum Purpose : uint8_t { kOpClass, kOperand, kAllLayouts, kStored, kVector };

  // The same number for tensors that are alike in type and parts.
  int64_t ShapeClass(TensorId t) {
    int64_t& known = shape_class_of_[t];
    if (known != kNone) return known;
    std::vector<Part> parts;
    parts.reserve(model_.parts[t].size());
    for (const TensorPart& own : model_.parts[t]) parts.push_back(own.part);
    return known = shape_classes_
                       .try_emplace({model_.graph.tensors[t].type, std::move(parts)},
                                    shape_classes_.size())
                       .first->second;
  }

  absl::StatusOr<int> ClassOf(OpId op) {
    const bool rerun = !surrogate_.rerun(op).empty();
    Key key = {kOpClass, model_.rule_of[op], space_.IsSmallConstant(op) ? 1 : 0,
               space_.WeightsOf(op), rerun ? 1 : 0};
    if (space_.pins.framework() != TargetFramework::kAny) {
      const Op& own = model_.graph.ops[op];
      key.push_back(MindSporeSplitsStatistics(own.type) ? 1 : 0);
      for (const TensorId t : own.inputs) key.push_back(ShapeClass(model_.value(t).tensor));
    }
    for (const Constraint& c : space_.pins.OnOp(op)) {
      key.insert(key.end(), {c.pin, c.operand, ShapeClass(c.tensor), ShapeClass(c.as)});
    }
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    SW_ASSIGN_OR_RETURN(std::vector<Strategy> strategies, space_.Strategies(op));
    std::vector<double> seconds;
    std::vector<double> scratch;
    std::vector<double> extra;
    for (const Strategy& strategy : strategies) {
      const CompOpCost cost(model_.rule(op), strategy, topology_);
      const double forward = cost.forward.compute_seconds + cost.forward.communication_seconds;
      seconds.push_back(cost.seconds() + (rerun ? forward : 0));
      scratch.push_back(cost.scratch_bytes);
      extra.push_back(cost.extra_saved_bytes);
    }
    const int list = static_cast<int>(graph_.strategies.size());
    graph_.strategies.push_back(std::move(strategies));
    op_classes_.push_back({list, tables_.AddVector(std::move(seconds)),
                           tables_.AddVector(std::move(scratch)),
                           tables_.AddVector(std::move(extra))});
    return known_[key] = list;
  }

  // An operator's variable, seen as the layout of one operand's value.
  Domain Operand(OpId op, int operand) {
    const TensorId tensor = OperandTensor(model_.graph.ops[op], operand);
    const TensorId root = model_.value(tensor).tensor;
    const Domain own = graph_.ops[op];
    return {own.variable,
            Once({kOperand, own.list, operand, ShapeClass(tensor), ShapeClass(root)}, [&] {
              std::vector<Layout> layouts;
              for (const Strategy& strategy : graph_.strategies[own.list]) {
                const Layout layout = FactorLayout(model_.rule(op), strategy, operand);
                layouts.push_back(
                    model_.TranslateLayout(layout, tensor, root, topology_.mesh()).value());
              }
              return tables_.AddSide(std::move(layouts));
            })};
  }

  // A table of `function` of the value's layout. `use` tells functions apart.
  template <typename Function>
  TableId OfLayouts(int v, SideId side, int64_t use, Function function) {
    const Value& value = model_.values[v];
    const int alike = model_.tensor(value).like_matrices;
    return Once({kVector, side, ShapeClass(value.tensor), use, alike}, [&] {
      std::vector<double> entries;
      for (const Layout& layout : tables_.side(side)) entries.push_back(function(layout));
      return tables_.AddVector(std::move(entries));
    });
  }

  // The same, of its local bytes.
  template <typename Function>
  TableId OfBytes(int v, SideId side, int64_t use, Function function) {
    const TensorType& type = model_.tensor(model_.values[v]).type;
    return OfLayouts(v, side, use, [&](const Layout& layout) {
      return function(LocalBytes(layout, type, topology_.mesh()));
    });
  }

  absl::StatusOr<SideId> SourceSide(int v) {
    const Value& value = model_.values[v];
    const Tensor& tensor = model_.tensor(value);
    if (tensor.role != Role::kParameter) {
      return tables_.AddSide({ArrivalLayout(tensor, topology_.mesh())});
    }
    Key key = {kStored, LayoutGraphOf(v, value.gradient), tensor.frozen ? 1 : 0};
    for (const Constraint& constraint : space_.pins.OnParameter(value.tensor)) {
      key.push_back(constraint.pin);
    }
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    SW_ASSIGN_OR_RETURN(
        std::vector<Layout> layouts,
        space_.StoredLayouts(value, tables_.layout_graph(LayoutGraphOf(v, value.gradient))));
    return known_[key] = tables_.AddSide(std::move(layouts));
  }

  // A parameter, input or constant, with all that stays in memory for it. Does nothing twice.
  absl::Status AddSource(int v) {
    Domain& source = graph_.values[v].source;
    if (source.variable != kNoVariable) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(const SideId side, SourceSide(v));
    source = NewLayoutVariable(side);
    const bool trained = model_.values[v].gradient;
    const Tensor& tensor = model_.tensor(model_.values[v]);
    const double offloaded = surrogate_.offloaded_state();
    const auto updating = [&](const Layout& layout) {
      const auto seconds = [&](bool on_host) {
        return OptimizerCost(job_, tensor, layout, topology_, {.optimizer = on_host}).seconds();
      };
      return surrogate_.once_weight() *
             ((1 - offloaded) * seconds(false) + (offloaded > 0 ? offloaded * seconds(true) : 0) +
              RelayoutCost(job_, tensor, layout, topology_).seconds);
    };
    const auto resident = [&](const Layout& layout) {
      return (2 - surrogate_.offloaded_weights()) *
                 LocalBytes(layout, tensor.type, topology_.mesh()) +
             (1 - offloaded) * OptimizerCost(job_, tensor, layout, topology_, {}).state_bytes +
             RelayoutCost(job_, tensor, layout, topology_).bytes;
    };
    const auto copying = [&](const Layout& layout) {
      return RelayoutCost(job_, tensor, layout, topology_).seconds;
    };
    const bool copied = tensor.weight() && RunsAsModule(job_) && !model_.values[v].uses.empty();
    Option option{trained  ? OfLayouts(v, side, -1, updating)
                  : copied ? OfLayouts(v, side, std::numeric_limits<int64_t>::min(), copying)
                           : Zero()};
    surrogate_.HoldAlways(
        option, trained ? OfLayouts(v, side, -2, resident) : OfBytes(v, side, 0, std::identity()),
        tensor.role == Role::kParameter,
        tensor.weight() && !trained
            ? 1 - surrogate_.offloaded_weights()
            : static_cast<double>(tensor.batched() ? model_.micro_batches : 1));
    AddOwnTerm(source.variable, std::move(option));
    return absl::OkStatus();
  }

  TableId Zero() { return tables_.AddVector({0}); }

  absl::Status AddOp(OpId op) {
    SW_ASSIGN_OR_RETURN(const int id, ClassOf(op));
    const OpClass own = op_classes_[id];
    graph_.ops[op] = {NewVariable(graph_.strategies[own.list].size()), own.list};
    const Rule& rule = model_.rule(op);
    const OpRange rerun = surrogate_.rerun(op);
    Option option{own.seconds};
    const Traits& traits = rule.traits;
    const bool buffers = rule.experts() != nullptr || traits.kernel == Kernel::kScan;
    const bool dequantizes = std::ranges::any_of(
        rule.operands, [](const auto& operand) { return IsQuantized(operand.type.dtype); });
    if (traits.scratch_bytes > 0 || traits.unfused || traits.sinks || traits.softcap || buffers ||
        dequantizes) {
      Surrogate::Hold(option, own.scratch_bytes, op, op);
      if (rule.has_backward()) {
        Surrogate::Hold(option, own.scratch_bytes, Backward(op), Backward(op));
      }
    }
    if (rule.has_backward() && (traits.extra_saved_bytes > 0 || buffers)) {
      surrogate_.HoldSaved(option, own.extra_saved_bytes,
                           rerun.empty() ? op : surrogate_.Replay(op), Backward(op));
    }
    for (int i = 0; i < rule.output_count(); ++i) AddResult(op, i, option);
    AddOwnTerm(graph_.ops[op].variable, std::move(option));
    return absl::OkStatus();
  }

  void AddResult(OpId op, int index, Option& option) {
    const Rule& rule = model_.rule(op);
    const int v = model_.value_of[model_.graph.ops[op].outputs[index]];
    const Domain result = graph_.values[v].source = Operand(op, rule.input_count + index);
    const TableId bytes = OfBytes(v, result.list, 0, std::identity());
    const Readers readers = surrogate_.ReadersOf(model_.values[v], model_.values[v].uses);
    const bool saved = rule.output(index).saved;
    if (saved) {
      surrogate_.HoldSaved(option, bytes, readers.inner ? surrogate_.Replay(op) : op, Backward(op));
    }
    if (!saved || readers.inner) {
      Surrogate::Hold(option, bytes, op, std::max(op, readers.all.first));
    }
    if (readers.returning) {
      Surrogate::Hold(option, bytes, Backward(readers.returning.first), Backward(op));
    }
    const int cuts = readers.all ? model_.block_of[readers.all.last] - model_.block_of[op] : 0;
    if (cuts == 0 || surrogate_.pipeline().ranks == 1) return;
    const TableId sending = OfBytes(v, result.list, -2 - cuts,
                                    [&](double b) { return cuts * surrogate_.SendSeconds(b); });
    AddOwnTerm(result.variable, {sending});
  }

  // The term for one change of layout on behalf of `uses`. The first starts where the value does.
  CostGraph::Link AddLink(int v, Domain from, Domain to, absl::Span<const Use> uses, bool first) {
    const Value& value = model_.values[v];
    const int layout_graph = LayoutGraphOf(v, std::ranges::any_of(uses, &Use::gradient));
    CostGraph::Link link{static_cast<int>(graph_.problem.terms.size())};
    solver::Term& term = graph_.problem.terms.emplace_back(from.variable, to.variable);
    auto options =
        links_.Options(value, tables_.AddLink(layout_graph, from.list, to.list), uses, first);
    term.options.reserve(options.size());
    for (auto& [policy, option] : options) {
      link.options.push_back(policy);
      term.options.push_back(std::move(option));
    }
    return link;
  }

  // One gather and one reduction then serve all of a shared value's readers.
  void AddHub(int v) {
    const Value& value = model_.values[v];
    CostGraph::ValueTerms& own = graph_.values[v];
    const Readers readers = surrogate_.ReadersOf(value, value.uses);
    const int layout_graph = LayoutGraphOf(v, readers.gradients > 0);
    const std::optional<Layout> fixed = space_.FixedHeldLayout(value);
    own.held = NewLayoutVariable(
        fixed ? tables_.AddSide({*fixed}) : Once({kAllLayouts, layout_graph}, [&] {
          return tables_.AddSide(space_.HeldLayouts(tables_.layout_graph(layout_graph)));
        }));
    own.to_held = AddLink(v, own.source, own.held, value.uses, true);
    if (readers.gradients < 2) return;
    const TableId adding = OfBytes(v, own.held.list, readers.gradients, [&](double bytes) {
      return AccumulationSeconds(topology_.device(), readers.gradients, bytes);
    });
    AddOwnTerm(own.held.variable, {adding});
  }

  // The next value of a parameter must end where the parameter is stored.
  absl::StatusOr<Domain> AddEnding(int v, const Use& use) {
    if (const auto updated = updated_.find(use.tensor); updated != updated_.end()) {
      SW_RETURN_IF_ERROR(AddSource(updated->second));
      const Domain stored = graph_.values[updated->second].source;
      Layout unreachable;  // Stands for a layout that the update cannot take.
      unreachable.axes.fill({State::kPartial});
      std::vector<Layout> layouts;
      for (const Layout& layout : tables_.side(stored.list)) {
        layouts.push_back(
            model_.TranslateLayout(layout, use.tensor, model_.values[v].tensor, topology_.mesh())
                .value_or(unreachable));
      }
      return Domain{stored.variable, tables_.AddSide(std::move(layouts))};
    }
    SW_ASSIGN_OR_RETURN(std::vector<Layout> layouts,
                        space_.Endings(use, tables_.layout_graph(LayoutGraphOf(v, use.gradient))));
    return NewLayoutVariable(tables_.AddSide(std::move(layouts)));
  }

  absl::Status AddStep(OpId op) {
    const bool is_end = op == model_.op_count();
    if (!is_end && model_.is_view[op]) return absl::OkStatus();
    for (const auto [v, u] : model_.reads[op]) {
      SW_RETURN_IF_ERROR(AddSource(v));
      if (u == 0 && model_.values[v].shared()) AddHub(v);
    }
    if (!is_end) SW_RETURN_IF_ERROR(AddOp(op));
    for (const auto [v, u] : model_.reads[op]) {
      const Value& value = model_.values[v];
      const Use& use = value.uses[u];
      if (is_end) {
        SW_ASSIGN_OR_RETURN(graph_.outputs[use.index], AddEnding(v, use));
      }
      CostGraph::ValueTerms& own = graph_.values[v];
      own.to_use.push_back(AddLink(v, value.shared() ? own.held : own.source,
                                   is_end ? graph_.outputs[use.index] : Operand(op, use.index),
                                   {&use, 1}, !value.shared()));
    }
    return absl::OkStatus();
  }

  void KeepLayoutsForDecoding() {
    const auto keep = [&](const Domain& domain) {
      if (domain.variable == kNoVariable) return;
      if (graph_.layouts.size() <= domain.list) graph_.layouts.resize(domain.list + 1);
      if (graph_.layouts[domain.list].empty()) {
        graph_.layouts[domain.list] = tables_.side(domain.list);
      }
    };
    for (const CostGraph::ValueTerms& own : graph_.values) {
      keep(own.source);
      keep(own.held);
    }
    std::ranges::for_each(graph_.outputs, keep);
  }

  static absl::flat_hash_map<TensorId, int> UpdatedParameters(const Model& model) {
    absl::flat_hash_map<TensorId, int> updated;
    for (int v = 0; v < model.values.size(); ++v) {
      const TensorId next = model.tensor(model.values[v]).updated_by;
      if (next != kNone) updated[next] = v;
    }
    return updated;
  }

  const Job& job_;
  const Model& model_;
  const Space& space_;
  ThreadPool& pool_;
  const StopCheck& should_stop_;
  MeshTopology topology_;
  Surrogate surrogate_;
  CostGraph graph_;
  Tables tables_;
  LinkTerms links_;
  std::vector<std::array<int, 2>> layout_graphs_;  // By value: without a gradient, and with.
  std::vector<OpClass> op_classes_;
  absl::flat_hash_map<Key, int> known_;
  absl::flat_hash_map<std::pair<TensorType, std::vector<Part>>, int64_t> shape_classes_;
  std::vector<int64_t> shape_class_of_ = std::vector<int64_t>(model_.graph.tensors.size(), kNone);
  absl::flat_hash_map<TensorId, int> updated_ = UpdatedParameters(model_);
};

}  // namespace

Sharding CostGraph::Decode(const Model& model, const solver::Assignment& assignment) const {
  Sharding sharding(model, mesh);
  sharding.staging = staging;
  const auto policy = [&](const Link& link) { return link.options[assignment.options[link.term]]; };
  const auto layout = [&](const Domain& domain) {
    return layouts[domain.list][assignment.values[domain.variable]];
  };
  for (OpId op = 0; op < model.op_count(); ++op) {
    if (model.is_view[op]) continue;
    sharding.ops[op].strategy = strategies[ops[op].list][assignment.values[ops[op].variable]];
  }
  for (int v = 0; v < values.size(); ++v) {
    const Value& value = model.values[v];
    ValueSharding& own = sharding.values[v];
    if (value.shared()) {
      own.held = layout(values[v].held);
      own.regather = policy(values[v].to_held) == GatherPolicy::kRegather;
    }
    for (int u = 0; u < value.uses.size(); ++u) {
      const Use& use = value.uses[u];
      if (use.op < model.op_count()) {
        sharding.ops[use.op].regather[use.index] =
            policy(values[v].to_use[u]) == GatherPolicy::kRegather;
      } else {
        sharding.outputs[use.index] =
            model.TranslateLayout(layout(outputs[use.index]), value.tensor, use.tensor, mesh)
                .value();
      }
    }
    if (model.tensor(value).role != Role::kParameter) continue;
    own.stored = own.optimizer = layout(values[v].source);
    if (!value.gradient || value.uses.empty()) continue;
    const Layout needed =
        value.shared() ? own.held : UseLayout(model, sharding, value.uses[0]).value_or(Layout{});
    const GatherPolicy chosen = policy(value.shared() ? values[v].to_held : values[v].to_use[0]);
    if (chosen >= GatherPolicy::kZero1) {
      own.stored = needed;
    } else if (model.micro_batches > 1) {
      own.stored = AccumulationLayout(own.optimizer, needed);
    }
    own.gradient_with_optimizer = chosen == GatherPolicy::kZero2;
  }
  return sharding;
}

absl::StatusOr<CostGraph> BuildCostGraph(const Job& job, const Space& space, const Staging& staging,
                                         ThreadPool& pool, const StopCheck& should_stop,
                                         double hiding) {
  return Builder(job, space, staging, pool, should_stop, hiding).Run();
}

}  // namespace shardwright
