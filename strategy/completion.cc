#include "strategy/completion.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/collectives/resharding_cache.h"
#include "costmodel/kernels/comp_op_cost.h"
#include "strategy/solver/solver.h"

namespace shardwright {
namespace {

constexpr size_t kMostPropagated = 8;  // Strategies for an operator, from each direction.
constexpr double kCompletionBudget = 1e9;

template <typename T>
void AddOnce(std::vector<T>& list, const T& item) {
  if (std::ranges::count(list, item) == 0) list.push_back(item);
}

// The strategy that has the operand in this layout, on every axis on which the rule allows that.
Strategy Following(const Rule& rule, int operand, const Layout& layout) {
  const std::vector<Choice> legal = LegalChoices(rule);
  Strategy strategy;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    const Placement& wanted = layout[axis];
    if (wanted.state == State::kInvariant) continue;
    if (wanted.state == State::kReplicated) {
      if (rule.has_backward()) strategy[axis] = {Choice::kReplicated};
      continue;
    }
    const auto found = std::ranges::find_if(legal, [&](const Choice& choice) {
      const Placement own = FactorLayout(rule, {choice}, operand)[0];
      return own.state == wanted.state && own.part.StartsWith(wanted.part);
    });
    if (found == legal.end()) continue;
    strategy[axis] = *found;
    strategy[axis].order = wanted.order;
  }
  return strategy;
}

// `first`, with the splits of `second` on the axes that it leaves whole.
Strategy Merged(Strategy first, const Strategy& second) {
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (!first[axis].splits() && second[axis].splits()) first[axis] = second[axis];
  }
  return NestInMeshOrder(first);
}

class Completer {
 public:
  Completer(const Job& job, PartialSharding partial)
      : model_(job.model),
        sharding_(std::move(partial.sharding)),
        ops_(std::move(partial.ops)),
        held_(std::move(partial.held)),
        topology_(job.cluster, sharding_.mesh),
        paths_(model_, topology_, sharding_.direct_routes),
        variables_(model_.op_count(), solver::kNoVariable) {}

  absl::StatusOr<Sharding> Run() && {
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (IsOpen(op)) FollowInputs(op);
    }
    for (OpId op = model_.op_count() - 1; op >= 0; --op) {
      if (IsOpen(op)) FollowReaders(op);
    }
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (IsOpen(op)) AddOp(op);
    }
    std::vector<End> held;
    held.reserve(model_.values.size());
    for (int v = 0; v < model_.values.size(); ++v) held.push_back(AddValue(v));

    SW_ASSIGN_OR_RETURN(const std::vector<int> chosen, Solve());
    const auto index = [&](int variable) {
      return variable == solver::kNoVariable ? 0 : chosen[variable];
    };
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (model_.is_view[op]) continue;
      sharding_.ops[op].strategy = ops_[op].strategies[index(variables_[op])];
    }
    for (int v = 0; v < model_.values.size(); ++v) {
      if (!model_.values[v].shared()) continue;
      sharding_.values[v].held = held[v].layouts[index(held[v].variable)].value_or(Layout{});
    }
    return std::move(sharding_);
  }

 private:
  // One end of a change of layout: that of the value's own tensor, by the variable's value.
  struct End {
    int variable = solver::kNoVariable;
    std::vector<std::optional<Layout>> layouts;
  };

  const Mesh& mesh() const { return topology_.mesh(); }
  bool IsOpen(OpId op) const { return !model_.is_view[op] && !ops_[op].fixed; }

  End OperandEnd(OpId op, int operand) const {
    const TensorId tensor = OperandTensor(model_.graph.ops[op], operand);
    End end{variables_[op]};
    end.layouts.reserve(ops_[op].strategies.size());
    for (const Strategy& strategy : ops_[op].strategies) {
      end.layouts.push_back(model_.TranslateLayout(FactorLayout(model_.rule(op), strategy, operand),
                                                   tensor, model_.value(tensor).tensor, mesh()));
    }
    return end;
  }

  End SourceEnd(const Value& value) const {
    if (value.producer == kNone) return {.layouts = {SourceLayout(model_, sharding_, value)}};
    return OperandEnd(value.producer, model_.rule(value.producer).input_count + value.result);
  }

  End UseEnd(const Use& use) const {
    if (use.op < model_.op_count()) return OperandEnd(use.op, use.index);
    return {.layouts = {UseLayout(model_, sharding_, use)}};
  }

  // The strategies that follow the layouts at `end`, or the one that the operand is held in.
  std::vector<Strategy> FollowingEnd(OpId op, int operand, End end) const {
    const TensorId tensor = OperandTensor(model_.graph.ops[op], operand);
    if (const std::optional<Layout>& held = held_[model_.value_of[tensor]]) {
      end.layouts.push_back(held);
    }
    std::vector<Strategy> strategies;
    for (const std::optional<Layout>& layout : end.layouts) {
      if (!layout) continue;
      const std::optional<Layout> own =
          model_.TranslateLayout(*layout, model_.value(tensor).tensor, tensor, mesh());
      if (own) AddOnce(strategies, Following(model_.rule(op), operand, *own));
    }
    return strategies;
  }

  void Offer(OpId op, const std::vector<Strategy>& strategies) {
    std::vector<Strategy>& own = ops_[op].strategies;
    const size_t most = own.size() + kMostPropagated;
    for (const Strategy& strategy : strategies) {
      if (own.size() < most && CheckStrategy(model_.rule(op), strategy, mesh()).ok()) {
        AddOnce(own, strategy);
      }
    }
  }

  // Those that suit all inputs come first, and then those that suit the largest.
  void FollowInputs(OpId op) {
    const Rule& rule = model_.rule(op);
    std::vector<int> inputs(rule.input_count);
    for (int i = 0; i < rule.input_count; ++i) inputs[i] = i;
    std::ranges::stable_sort(inputs, std::greater(), [&](int i) {
      return std::pair(model_.value(model_.graph.ops[op].inputs[i]).from_input,
                       Elements(rule.operands[i].type.shape));
    });
    std::vector<Strategy> strategies(1);
    for (const int i : inputs) {
      const std::vector<Strategy> own =
          FollowingEnd(op, i, SourceEnd(model_.value(model_.graph.ops[op].inputs[i])));
      if (!own.empty()) strategies[0] = Merged(strategies[0], own[0]);
      strategies.insert(strategies.end(), own.begin(), own.end());
    }
    Offer(op, strategies);
  }

  void FollowReaders(OpId op) {
    const Rule& rule = model_.rule(op);
    std::vector<Strategy> strategies;
    for (int i = 0; i < rule.output_count(); ++i) {
      for (const Use& use : model_.value(model_.graph.ops[op].outputs[i]).uses) {
        for (const Strategy& own : FollowingEnd(op, rule.input_count + i, UseEnd(use))) {
          AddOnce(strategies, own);
        }
      }
    }
    Offer(op, strategies);
    if (ops_[op].strategies.empty()) ops_[op].strategies.emplace_back();
  }

  int NewVariable(size_t size) {
    if (size == 1) return solver::kNoVariable;
    problem_.domains.push_back(static_cast<int>(size));
    return static_cast<int>(problem_.domains.size()) - 1;
  }

  // `seconds` are by the first variable, and then by the second.
  void AddTerm(int row, int column, std::vector<double> seconds) {
    if (row == solver::kNoVariable) std::swap(row, column);
    const int rows = problem_.domains[row];
    const int columns = static_cast<int>(seconds.size()) / rows;
    problem_.terms.push_back({row, column, {{static_cast<int>(problem_.tables.size())}}});
    problem_.tables.push_back({rows, columns, std::move(seconds)});
  }

  void AddOp(OpId op) {
    variables_[op] = NewVariable(ops_[op].strategies.size());
    if (variables_[op] == solver::kNoVariable) return;
    std::vector<double> seconds;
    seconds.reserve(ops_[op].strategies.size());
    for (const Strategy& strategy : ops_[op].strategies) {
      seconds.push_back(CompOpCost(model_.rule(op), strategy, topology_).seconds());
    }
    AddTerm(variables_[op], solver::kNoVariable, std::move(seconds));
  }

  void AddLink(const Value& value, bool gradient, const End& from, const End& to) {
    if (from.variable == solver::kNoVariable && to.variable == solver::kNoVariable) return;
    std::vector<double> seconds;
    seconds.reserve(from.layouts.size() * to.layouts.size());
    for (const std::optional<Layout>& a : from.layouts) {
      for (const std::optional<Layout>& b : to.layouts) {
        seconds.push_back(a && b ? paths_.Between(value, gradient, *a, *b).seconds : kInfinity);
      }
    }
    AddTerm(from.variable, to.variable, std::move(seconds));
  }

  // As it starts, or as a reader needs it.
  End HeldEnd(int v, const End& source) {
    if (held_[v]) return {.layouts = {held_[v]}};
    const Value& value = model_.values[v];
    End held;
    const auto add = [&](const End& end) {
      for (const std::optional<Layout>& layout : end.layouts) {
        if (layout) AddOnce(held.layouts, {value.gradient ? *layout : WithoutGradient(*layout)});
      }
    };
    add(source);
    for (const Use& use : value.uses) add(UseEnd(use));
    held.variable = NewVariable(held.layouts.size());
    return held;
  }

  // Returns where its readers take it from.
  End AddValue(int v) {
    const Value& value = model_.values[v];
    End start = SourceEnd(value);
    if (value.shared()) {
      End held = HeldEnd(v, start);
      AddLink(value, std::ranges::any_of(value.uses, &Use::gradient), start, held);
      start = std::move(held);
    }
    for (const Use& use : value.uses) AddLink(value, use.gradient, start, UseEnd(use));
    return start;
  }

  absl::StatusOr<std::vector<int>> Solve() const {
    if (problem_.domains.empty()) return std::vector<int>();
    ThreadPool pool(1);
    solver::SolveResult result =
        solver::Solve(problem_, {.branching_budget = 0, .work_budget = kCompletionBudget}, pool);
    if (!result.best) return BadInput("no strategies join those that it gives");
    return std::move(result.best->assignment.values);
  }

  const Model& model_;
  Sharding sharding_;
  std::vector<PartialSharding::Op> ops_;
  std::vector<std::optional<Layout>> held_;
  MeshTopology topology_;
  ReshardingCache paths_;
  solver::Problem problem_;
  std::vector<int> variables_;  // By operator.
};

}  // namespace

absl::StatusOr<Sharding> CompleteSharding(const Job& job, PartialSharding partial) {
  return Completer(job, std::move(partial)).Run();
}

}  // namespace shardwright
