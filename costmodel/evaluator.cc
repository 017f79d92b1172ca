#include "costmodel/evaluator.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "costmodel/comp_op_cost.h"
#include "costmodel/legality.h"
#include "costmodel/routes.h"
#include "graph/layout_text.h"

namespace shardwright {
namespace {

using enum MemoryKind;

// One change of layout, and what it left behind for backward.
struct Hop {
  const Route* route = nullptr;
  double bytes = 0;  // Of its result.
  bool regathers = false;
  Buffer saved;
};

struct ValueState {
  double bytes = 0;       // In its source layout.
  double held_bytes = 0;  // The same, unless it is shared.
  Hop to_held;            // If it is shared.
  std::vector<Hop> to_use;
  Buffer source, held, saved_result, gradient, held_gradient;
  // Readers still to come in the current direction.
  int readers = 0, savers = 0, gradients = 0;
  bool regathered = false;
};

class StepPlayer {
 public:
  StepPlayer(const Job& job, const Sharding& sharding)
      : job_(job),
        model_(job.model),
        sharding_(sharding),
        fabric_(job.cluster, sharding.mesh),
        routes_(job.model, fabric_),
        values_(model_.values.size()),
        extra_saved_(model_.op_count()) {}

  absl::StatusOr<Evaluation> Run() && {
    for (int v = 0; v < values_.size(); ++v) SW_RETURN_IF_ERROR(FindRoutes(v));
    for (int v = 0; v < values_.size(); ++v) SW_RETURN_IF_ERROR(Load(v));
    for (OpId op = 0; op <= model_.op_count(); ++op) Forward(op);
    for (OpId op = model_.op_count(); model_.training && op >= 0; --op) Backward(op);
    for (int v = 0; v < values_.size(); ++v) Update(v);
    result_.fits = result_.peak.total() <= job_.memory_limit_bytes;
    return std::move(result_);
  }

 private:
  const TensorType& Type(int v) const { return model_.tensor(model_.values[v]).type; }
  bool IsParameter(int v) const { return model_.tensor(model_.values[v]).role == Role::kParameter; }
  bool Runs(OpId op) const { return op < model_.op_count() && !model_.is_view[op]; }
  Buffer Allocate(MemoryKind kind, double bytes) {
    return std::make_shared<Allocation>(live_, kind, bytes);
  }

  absl::StatusOr<Hop> FindHop(int v, bool gradient, const Layout& from, const Layout& to,
                              bool regather) {
    const Route& route = routes_.Between(model_.values[v], gradient, from, to);
    if (route.seconds == kInfinity) {
      return BadInput("tensor ", Quote(model_.tensor(model_.values[v]).name), " cannot go from ",
                      FormatLayout(from, sharding_.mesh), " to ", FormatLayout(to, sharding_.mesh));
    }
    return Hop{&route, LocalBytes(to, Type(v), sharding_.mesh), regather && route.copies()};
  }

  absl::Status FindRoutes(int v) {
    const Value& value = model_.values[v];
    ValueState& state = values_[v];
    Layout layout = SourceLayout(model_, sharding_, value);
    state.bytes = LocalBytes(layout, Type(v), sharding_.mesh);
    state.readers = static_cast<int>(value.uses.size());
    state.savers = static_cast<int>(std::ranges::count_if(value.uses, &Use::saved));
    state.gradients = static_cast<int>(std::ranges::count_if(value.uses, &Use::gradient));
    if (value.shared()) {
      const ValueSharding& own = sharding_.values[v];
      SW_ASSIGN_OR_RETURN(state.to_held,
                          FindHop(v, state.gradients > 0, layout, own.held, own.regather));
      layout = own.held;
    }
    state.held_bytes = LocalBytes(layout, Type(v), sharding_.mesh);
    result_.compute_seconds +=
        AccumulationSeconds(fabric_.device(), state.gradients, state.held_bytes);
    for (int u = 0; u < value.uses.size(); ++u) {
      const Use& use = value.uses[u];
      const std::optional<Layout> wanted = UseLayout(model_, sharding_, use);
      if (!wanted) {
        return BadInput("tensor ", Quote(model_.graph.tensors[use.tensor].name),
                        " is split in a way that the tensor it is a view of cannot be");
      }
      const bool regather = use.saved && sharding_.ops[use.op].regather[use.index];
      SW_ASSIGN_OR_RETURN(state.to_use.emplace_back(),
                          FindHop(v, use.gradient, layout, *wanted, regather));
    }
    return absl::OkStatus();
  }

  // Allocates what lasts the whole step.
  absl::Status Load(int v) {
    const Value& value = model_.values[v];
    ValueState& state = values_[v];
    if (value.producer != kNone) return absl::OkStatus();
    state.source = Allocate(IsParameter(v) ? kParameters : kActivations, state.bytes);
    resident_.push_back(state.source);
    if (!IsParameter(v) || !value.gradient) return absl::OkStatus();
    const ValueSharding& own = sharding_.values[v];
    SW_ASSIGN_OR_RETURN(updates_[v], FindHop(v, true, own.optimizer, own.stored, false));
    const double share = LocalBytes(own.optimizer, Type(v), sharding_.mesh);
    const OptimizerCost optimizer(job_, Type(v).dtype, share / DTypeBytes(Type(v).dtype));
    result_.compute_seconds += optimizer.seconds;
    resident_.push_back(Allocate(kOptimizerState, optimizer.state_bytes));
    resident_.push_back(Allocate(kGradients, own.gradient_with_optimizer ? share : state.bytes));
    if (!own.gradient_with_optimizer) state.gradient = resident_.back();
    return absl::OkStatus();
  }

  void Call(const Collective& collective, Phase phase, TensorId tensor, bool statistics) {
    const auto [entry, added] = calls_.try_emplace(
        {tensor, collective.kind, collective.axes, collective.bytes, phase, statistics},
        result_.collectives.size());
    if (added) result_.collectives.push_back({collective, phase, tensor, statistics, 0, 0});
    const double seconds = fabric_.Seconds(collective);
    ++result_.collectives[entry->second].count;
    result_.collectives[entry->second].seconds += seconds;
    result_.communication_seconds += seconds;
  }

  void PayForward(int v, const Route& route, Phase phase) {
    for (const Step& step : route.steps) {
      if (step.forward) Call(*step.forward, phase, model_.values[v].tensor, false);
      result_.compute_seconds += step.forward_copy_seconds;
    }
  }

  void PayBackward(int v, const Route& route) {
    for (auto step = route.steps.rbegin(); step != route.steps.rend(); ++step) {
      if (step->backward) Call(*step->backward, Phase::kBackward, model_.values[v].tensor, false);
      result_.compute_seconds += step->backward_copy_seconds;
    }
  }

  // A buffer for the far end of a hop, held at least until the operator has run.
  Buffer AllocateCopy(int v, double bytes) {
    return during_.emplace_back(Allocate(IsParameter(v) ? kGatheredWeights : kTemporary, bytes));
  }

  Buffer Send(int v, const Hop& hop, const Buffer& from, Phase phase) {
    PayForward(v, *hop.route, phase);
    if (!hop.route->copies()) return from;
    AllocateCopy(v, hop.route->scratch_bytes);
    return AllocateCopy(v, hop.bytes);
  }

  static Buffer Save(Buffer buffer) {
    buffer->MarkSaved();
    return buffer;
  }

  const CompOpCost& RunKernels(OpId op, Phase phase) {
    const Strategy& strategy = sharding_.ops[op].strategy;
    std::vector<std::pair<Strategy, CompOpCost>>& known = op_costs_[model_.rule_of[op]];
    auto found = std::ranges::find(known, strategy, [](const auto& entry) { return entry.first; });
    if (found == known.end()) {
      found = known.emplace(known.end(), strategy, CompOpCost(model_.rule(op), strategy, fabric_));
    }
    const CompOpCost& cost = found->second;
    const CompOpCost::Pass& pass = phase == Phase::kForward ? cost.forward : cost.backward;
    result_.compute_seconds += pass.compute_seconds;
    for (const Collective& own : pass.collectives) {
      Call(own, phase, model_.graph.ops[op].inputs[0], true);
    }
    during_.push_back(Allocate(kTemporary, cost.scratch_bytes));
    return cost;
  }

  // The operator's inputs, results and scratch space are all live now.
  void EndOp(OpId op, Phase phase) {
    if (live_.total() > result_.peak.total()) {
      result_.peak = live_;
      result_.peak_op = op;
      result_.peak_phase = phase;
    }
    during_.clear();
  }

  void Read(int v, int u) {
    const Value& value = model_.values[v];
    ValueState& state = values_[v];
    if (u == 0) {
      const Buffer source = during_.emplace_back(std::move(state.source));
      state.held = value.shared() ? Send(v, state.to_held, source, Phase::kForward) : source;
      if (value.shared() && state.savers > 0) {
        state.to_held.saved = Save(state.to_held.regathers ? source : state.held);
      }
    }
    Hop& hop = state.to_use[u];
    const Buffer own = Send(v, hop, state.held, Phase::kForward);
    if (value.uses[u].saved) {
      const bool needs_own = hop.route->copies() && !hop.regathers;
      if (needs_own || !value.shared()) hop.saved = Save(needs_own ? own : state.held);
    }
    if (--state.readers == 0) during_.push_back(std::move(state.held));
  }

  void Forward(OpId op) {
    for (const auto [v, u] : model_.reads[op]) Read(v, u);
    if (Runs(op)) {
      extra_saved_[op] = Allocate(kActivations, RunKernels(op, Phase::kForward).extra_saved_bytes);
      for (int i = 0; i < model_.rule(op).output_count(); ++i) {
        ValueState& state = values_[model_.value_of[model_.graph.ops[op].outputs[i]]];
        const Buffer result = during_.emplace_back(Allocate(kTemporary, state.bytes));
        if (state.readers > 0) state.source = result;
        if (model_.rule(op).output(i).saved) state.saved_result = Save(result);
      }
    }
    EndOp(op, Phase::kForward);
  }

  // Gives a reader the input that it saved.
  void Restore(int v, Hop& hop) {
    ValueState& state = values_[v];
    if (state.to_held.regathers && !std::exchange(state.regathered, true)) {
      state.held = Send(v, state.to_held, nullptr, Phase::kBackward);
    }
    if (hop.regathers) Send(v, hop, nullptr, Phase::kBackward);
    during_.push_back(std::move(hop.saved));
    if (--state.savers == 0) {
      during_.push_back(std::move(state.to_held.saved));
      during_.push_back(std::move(state.held));
    }
  }

  // Takes a reader's gradient back to the held layout and, after the last reader, to the source.
  void ReturnGradient(int v, const Hop& hop) {
    ValueState& state = values_[v];
    PayBackward(v, *hop.route);
    if (hop.route->copies()) AllocateCopy(v, hop.bytes + hop.route->scratch_bytes);
    const Route* last = state.to_held.route;
    const bool apart = last != nullptr && last->copies();
    if (apart && state.held_gradient == nullptr) {
      state.held_gradient = AllocateCopy(v, state.held_bytes);
    }
    const bool done = --state.gradients == 0;
    if ((done || !apart) && state.gradient == nullptr) {
      state.gradient = AllocateCopy(v, state.bytes);
    }
    if (!done) return;
    if (last != nullptr) {
      PayBackward(v, *last);
      AllocateCopy(v, last->scratch_bytes);
      during_.push_back(std::move(state.held_gradient));
    }
    if (IsParameter(v)) {
      PayBackward(v, *updates_[v].route);
      during_.push_back(std::move(state.gradient));
    }
  }

  void Backward(OpId op) {
    for (const auto [v, u] : model_.reads[op]) {
      const Use& use = model_.values[v].uses[u];
      if (use.saved) Restore(v, values_[v].to_use[u]);
      if (use.gradient) ReturnGradient(v, values_[v].to_use[u]);
    }
    if (Runs(op) && model_.rule(op).has_backward()) {
      RunKernels(op, Phase::kBackward);
      during_.push_back(std::move(extra_saved_[op]));
      for (const TensorId output : model_.graph.ops[op].outputs) {
        during_.push_back(std::move(values_[model_.value_of[output]].saved_result));
        during_.push_back(std::move(values_[model_.value_of[output]].gradient));
      }
    }
    EndOp(op, Phase::kBackward);
  }

  void Update(int v) {
    const auto found = updates_.find(v);
    if (found != updates_.end()) PayForward(v, *found->second.route, Phase::kUpdate);
  }

  const Job& job_;
  const Model& model_;
  const Sharding& sharding_;
  Fabric fabric_;
  Routes routes_;
  MemoryByKind live_;  // Before every buffer, since they report to it as they go.
  std::vector<ValueState> values_;
  std::vector<Buffer> extra_saved_, resident_, during_;
  absl::flat_hash_map<int, Hop> updates_;  // By parameter: from the optimizer's layout to its own.
  absl::flat_hash_map<int, std::vector<std::pair<Strategy, CompOpCost>>> op_costs_;
  absl::flat_hash_map<std::tuple<TensorId, CollectiveKind, AxisSet, double, Phase, bool>, size_t>
      calls_;
  Evaluation result_;
};

}  // namespace

absl::StatusOr<Evaluation> Evaluate(const Job& job, const Sharding& sharding) {
  SW_RETURN_IF_ERROR(CheckMesh(sharding.mesh.sizes, job.cluster.devices()));
  SW_RETURN_IF_ERROR(CheckLegal(job.model, sharding));
  return StepPlayer(job, sharding).Run();
}

}  // namespace shardwright
