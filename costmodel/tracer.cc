#include "costmodel/tracer.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/upkeep.h"
#include "costmodel/wiring.h"

namespace shardwright {
namespace {

using enum MemoryKind;

// What a hop has left for later.
struct HopState {
  Buffer prefetched, saved;
};

struct HoldingState {
  HopState to_held;
  Buffer source, held, saved_result, gradient, held_gradient;
  // Readers still to come in the current direction.
  int readers = 0, savers = 0, gradients = 0;
  bool regathered = false;
};

// An operator that is recomputed runs forward twice.
enum class Run : uint8_t { kOnly, kFirst, kSecond };

}  // namespace

class Tracer::Player {
 public:
  Player(Tracer& tracer, const Sharding& sharding, const Wiring& wiring, CallList* calls)
      : tracer_(tracer),
        job_(tracer.job_),
        model_(job_.model),
        fabric_(tracer.fabric_),
        sharding_(sharding),
        wiring_(wiring),
        calls_(calls),
        traces_(model_.blocks.size()),
        starts_(model_.blocks.size()),
        states_(wiring.holdings.size()),
        extra_saved_(model_.op_count()) {
    hops_.reserve(wiring.readings.size());
    for (const auto& readings : wiring.readings) hops_.emplace_back(readings.size());
  }

  std::vector<BlockTrace> Play() && {
    for (int h = 0; h < states_.size(); ++h) Load(h);
    for (block_ = 0; block_ < traces_.size(); ++block_) PlayForward();
    phase_ = Phase::kBackward;
    while (model_.training && block_-- > 0) PlayBackward();
    return std::move(traces_);
  }

 private:
  const Value& ValueOf(int h) const { return model_.values[wiring_.holdings[h].value]; }
  bool IsParameter(int h) const { return model_.tensor(ValueOf(h)).role == Role::kParameter; }
  bool Runs(OpId op) const { return op < model_.op_count() && !model_.is_view[op]; }
  PassTrace& Pass() {
    return phase_ == Phase::kForward ? traces_[block_].forward : traces_[block_].backward;
  }
  // The graph's outputs are read in the last block.
  OpRange Ops() const {
    const OpRange own = model_.blocks[block_].ops;
    return {own.begin, own.end + (block_ + 1 == traces_.size() ? 1 : 0)};
  }
  Buffer Allocate(MemoryKind kind, double bytes) {
    return std::make_shared<Allocation>(live_, kind, bytes);
  }
  // Whether the hop is the first that a parameter takes, which may run in the background.
  bool Leads(int h, const Hop& hop) const {
    const Hop& to_held = wiring_.holdings[h].to_held;
    return IsParameter(h) && (to_held.route == nullptr || &hop == &to_held);
  }

  // What lasts the whole step is counted by AddUpkeep, and stands here as an empty buffer.
  void Load(int h) {
    const Holding& holding = wiring_.holdings[h];
    HoldingState& state = states_[h];
    state.readers = holding.readers;
    state.savers = holding.savers;
    state.gradients = holding.gradients;
    if (ValueOf(h).producer != kNone) return;
    state.source = lasting_;
    if (!sharding_.values[holding.value].gradient_with_optimizer) state.gradient = lasting_;
  }

  // A runtime with buckets launches little for its parameters.
  void Launch(double count, bool upkeep) {
    if (upkeep && fabric_.runtime().bucket_bytes > 0) return;
    Pass().AddLaunches(count * fabric_.host_seconds(), upkeep);
  }

  void Call(Collective collective, TensorId tensor, NetworkLoad& load, bool statistics) {
    const bool upkeep = &load != &Pass().blocking;
    if (upkeep) {
      collective = AsSent(collective, model_.graph.tensors[tensor].type.dtype, fabric_.runtime());
    }
    const double seconds =
        upkeep ? fabric_.BucketedSeconds(collective) : fabric_.Seconds(collective);
    Launch(fabric_.runtime().collective_launches, upkeep);
    const bool shaded = !upkeep && phase_ == Phase::kBackward && !replaying_;
    (fabric_.LeavesNodes(collective.axes) ? load.between_nodes : load.in_node) +=
        seconds * (shaded ? 1 - fabric_.runtime().backward_overlap : 1);
    if (calls_ == nullptr) return;
    const bool twice =
        phase_ == Phase::kForward && RunsForwardTwice(model_, sharding_.staging.pipeline);
    const int64_t count = model_.micro_batches * (twice ? 2 : 1);
    calls_->Add({collective, phase_, tensor, sharding_.staging.stage_of[block_], count,
                 seconds * static_cast<double>(count), statistics, job_.overlap && upkeep});
  }

  void Compute(double seconds, bool upkeep, int kernels = 1) {
    if (seconds > 0) Launch(kernels, upkeep);
    Pass().compute_seconds += seconds;
    if (upkeep) Pass().upkeep_seconds += seconds;
  }

  void PayForward(int h, const Route& route, bool leads) {
    for (const Step& step : route.steps) {
      if (step.forward) {
        Call(*step.forward, ValueOf(h).tensor, leads ? Pass().gathers : Pass().blocking, false);
      }
      Compute(step.forward_copy_seconds, leads);
    }
  }

  void PayBackward(int h, const Route& route, bool leads) {
    for (auto step = route.steps.rbegin(); step != route.steps.rend(); ++step) {
      if (step->backward) {
        Call(*step->backward, ValueOf(h).tensor, leads ? Pass().reductions : Pass().blocking,
             false);
      }
      Compute(step->backward_copy_seconds, leads);
    }
  }

  // A buffer for the far end of a hop, held at least until the operator has run.
  Buffer AllocateCopy(int h, double bytes) {
    return during_.emplace_back(Allocate(IsParameter(h) ? kGatheredWeights : kTemporary, bytes));
  }

  Buffer Send(int h, const Hop& hop, HopState& state, const Buffer& from) {
    PayForward(h, *hop.route, Leads(h, hop));
    if (!hop.route->copies()) return from;
    AllocateCopy(h, hop.route->scratch_bytes);
    if (state.prefetched == nullptr) return AllocateCopy(h, hop.bytes);
    return during_.emplace_back(std::move(state.prefetched));
  }

  // The gathers of a block's parameters have all begun before it does.
  void Prefetch() {
    const bool forward = phase_ == Phase::kForward;
    for (OpId op = Ops().begin; job_.overlap && op < Ops().end; ++op) {
      for (size_t i = 0; i < wiring_.readings[op].size(); ++i) {
        const Reading& reading = wiring_.readings[op][i];
        if (!IsParameter(reading.holding)) continue;
        const Holding& holding = wiring_.holdings[reading.holding];
        const bool shared = holding.to_held.route != nullptr;
        const Hop& hop = shared ? holding.to_held : reading.hop;
        HopState& state = shared ? states_[reading.holding].to_held : hops_[op][i];
        const bool due =
            forward ? op == holding.first_reader : hop.regathers && op == holding.last_saver;
        if (!due || hop.route->gather_seconds == 0 || state.prefetched != nullptr) continue;
        state.prefetched = Allocate(kGatheredWeights, hop.bytes);
        Pass().gathered_bytes += hop.bytes;
      }
    }
  }

  static Buffer Save(Buffer buffer) {
    buffer->MarkSaved();
    return buffer;
  }

  const CompOpCost& RunKernels(OpId op, bool backward) {
    const CompOpCost& cost = tracer_.CostOf(op, sharding_.ops[op].strategy);
    const CompOpCost::Pass& pass = backward ? cost.backward : cost.forward;
    Compute(pass.compute_seconds, false, pass.kernels);
    for (const Collective& own : pass.collectives) {
      Call(own, model_.graph.ops[op].inputs[0], Pass().blocking,
           own.kind == CollectiveKind::kAllReduce);
    }
    during_.push_back(Allocate(kTemporary, cost.scratch_bytes));
    return cost;
  }

  // The operator's inputs, results and scratch space are all live now.
  void EndOp(OpId op) {
    if (live_.total() > highest_) {
      highest_ = live_.total();
      Pass().peak = MemoryByKind(live_).Add(starts_[block_], -1);
      Pass().peak_op = op - Ops().begin;
    }
    during_.clear();
  }

  void Read(const Reading& reading, HopState& hop, bool saves) {
    const int h = reading.holding;
    const Holding& holding = wiring_.holdings[h];
    HoldingState& state = states_[h];
    const bool shared = holding.to_held.route != nullptr;
    if (state.readers == holding.readers) {
      const Buffer source = during_.emplace_back(std::move(state.source));
      state.held = shared ? Send(h, holding.to_held, state.to_held, source) : source;
      if (shared && saves && holding.savers > 0) {
        state.to_held.saved = Save(holding.to_held.regathers ? source : state.held);
      }
    }
    const Buffer own = Send(h, reading.hop, hop, state.held);
    if (saves && reading.saved) {
      const bool needs_own = reading.hop.route->copies() && !reading.hop.regathers;
      if (needs_own || !shared) hop.saved = Save(needs_own ? own : state.held);
    }
    if (--state.readers == 0) during_.push_back(std::move(state.held));
  }

  void Forward(OpId op, Run run) {
    for (size_t i = 0; i < hops_[op].size(); ++i) {
      const Reading& reading = wiring_.readings[op][i];
      if (reading.inner || run != Run::kSecond) {
        Read(reading, hops_[op][i], !reading.inner || run == Run::kSecond);
      }
    }
    if (Runs(op)) {
      const double extra = RunKernels(op, false).extra_saved_bytes;
      during_.push_back(Allocate(run == Run::kFirst ? kTemporary : kActivations, extra));
      if (run != Run::kFirst) extra_saved_[op] = during_.back();
      for (int i = 0; i < model_.rule(op).output_count(); ++i) Produce(op, i, run);
    }
    EndOp(op);
  }

  void Produce(OpId op, int index, Run run) {
    const int h = model_.value_of[model_.graph.ops[op].outputs[index]];
    const Holding& holding = wiring_.holdings[h];
    HoldingState& state = states_[h];
    const Buffer result = during_.emplace_back(Allocate(kTemporary, holding.bytes));
    const bool inner = run != Run::kOnly &&
                       (holding.readers == 0 || wiring_.reruns[op].contains(holding.first_reader));
    if (run == Run::kSecond && !inner) return;
    state.readers = holding.readers;
    if (state.readers > 0) state.source = result;
    if (model_.rule(op).output(index).saved && (!inner || run == Run::kSecond)) {
      state.saved_result = Save(result);
    }
  }

  // Gives a reader the input that it saved.
  void Restore(const Reading& reading, HopState& hop) {
    const int h = reading.holding;
    const Hop& to_held = wiring_.holdings[h].to_held;
    HoldingState& state = states_[h];
    if (to_held.regathers && !std::exchange(state.regathered, true)) {
      state.held = Send(h, to_held, state.to_held, nullptr);
    }
    if (reading.hop.regathers) Send(h, reading.hop, hop, nullptr);
    during_.push_back(std::move(hop.saved));
    if (--state.savers == 0) {
      during_.push_back(std::move(state.to_held.saved));
      during_.push_back(std::move(state.held));
    }
  }

  // A gradient that is reduced in the background stays until the block ends, and through the next.
  void Reduce(int h, const Route& route, bool leads, double bytes, Buffer gradient) {
    PayBackward(h, route, leads);
    if (leads && job_.overlap && route.reduce_seconds > 0) {
      reducing_.push_back(gradient != nullptr ? gradient : Allocate(kGatheredWeights, bytes));
      Pass().unreduced_bytes += bytes;
    }
    during_.push_back(std::move(gradient));
  }

  // Takes a reader's gradient back to the held layout and, after the last reader, to the source.
  void ReturnGradient(const Reading& reading) {
    const int h = reading.holding;
    const Holding& holding = wiring_.holdings[h];
    const Hop& hop = reading.hop;
    HoldingState& state = states_[h];
    AllocateCopy(h, hop.route->scratch_bytes);
    Reduce(h, *hop.route, Leads(h, hop), hop.bytes,
           hop.route->copies() ? AllocateCopy(h, hop.bytes) : nullptr);
    const Route* last = holding.to_held.route;
    const bool apart = last != nullptr && last->copies();
    if (apart && state.held_gradient == nullptr) {
      state.held_gradient = AllocateCopy(h, holding.held_bytes);
    }
    const bool done = --state.gradients == 0;
    if ((done || !apart) && state.gradient == nullptr) {
      state.gradient = AllocateCopy(h, holding.bytes);
    }
    if (!done) return;
    Compute(AccumulationSeconds(fabric_.device(), holding.gradients, holding.held_bytes),
            IsParameter(h), holding.gradients - 1);
    if (last != nullptr) {
      AllocateCopy(h, last->scratch_bytes);
      Reduce(h, *last, IsParameter(h), holding.held_bytes, std::move(state.held_gradient));
    }
    if (IsParameter(h)) Deposit(h);
  }

  // Adds a parameter's gradient to those of the micro-batches before.
  void Deposit(int h) {
    const Holding& holding = wiring_.holdings[h];
    const ValueSharding& own = sharding_.values[holding.value];
    const TensorType& type = model_.tensor(ValueOf(h)).type;
    double bytes = holding.bytes;
    double widening = 1;
    if (own.gradient_with_optimizer) {
      Reduce(h, *wiring_.to_stored[holding.value], true, bytes, std::move(states_[h].gradient));
      bytes = LocalBytes(own.optimizer, type, sharding_.mesh);
    } else if (wiring_.to_stored[holding.value]->copies()) {
      widening = SumWidening(job_, type.dtype);
    }
    if (model_.micro_batches > 1 && !fabric_.runtime().fuses_accumulation) {
      Compute(AccumulationSeconds(fabric_.device(), 2, bytes, widening), true);
    }
  }

  void Backward(OpId op) {
    const bool rerun = !wiring_.reruns[op].empty();
    for (size_t i = 0; i < hops_[op].size(); ++i) {
      const Reading& reading = wiring_.readings[op][i];
      if (reading.saved && (reading.inner || !rerun)) Restore(reading, hops_[op][i]);
      if (reading.gradient) ReturnGradient(reading);
    }
    if (Runs(op) && model_.rule(op).has_backward()) {
      RunKernels(op, true);
      for (const TensorId output : model_.graph.ops[op].outputs) {
        during_.push_back(std::move(states_[model_.value_of[output]].saved_result));
        during_.push_back(std::move(states_[model_.value_of[output]].gradient));
      }
    }
    if (Runs(op)) during_.push_back(std::move(extra_saved_[op]));
    EndOp(op);
  }

  // Restores all that the operators read from outside, for as long as their backward pass takes.
  void Replay(OpRange range) {
    for (OpId op = range.begin; op < range.end; ++op) {
      for (size_t i = 0; i < hops_[op].size(); ++i) {
        if (!wiring_.readings[op][i].inner) Restore(wiring_.readings[op][i], hops_[op][i]);
      }
    }
    replayed_ = std::exchange(during_, {});
    replaying_ = true;
    for (OpId op = range.begin; op < range.end; ++op) Forward(op, Run::kSecond);
    replaying_ = false;
  }

  void Begin() {
    highest_ = -kInfinity;
    Launch(-1, false);  // The first is queued while the block before still runs.
    Prefetch();
  }

  void PlayForward() {
    starts_[block_] = live_;
    Begin();
    for (OpId op = Ops().begin; op < Ops().end; ++op) {
      Forward(op, wiring_.reruns[op].empty() ? Run::kOnly : Run::kFirst);
    }
    traces_[block_].held = MemoryByKind(live_).Add(starts_[block_], -1);
  }

  void PlayBackward() {
    Begin();
    for (OpId op = Ops().end - 1; op >= Ops().begin; --op) {
      const OpRange rerun = wiring_.reruns[op];
      if (op + 1 == rerun.end) Replay(rerun);
      Backward(op);
      if (op == rerun.begin) replayed_.clear();
    }
    reducing_.clear();
  }

  Tracer& tracer_;
  const Job& job_;
  const Model& model_;
  const Fabric& fabric_;
  const Sharding& sharding_;
  const Wiring& wiring_;
  CallList* calls_;
  std::vector<BlockTrace> traces_;
  size_t block_ = 0;
  Phase phase_ = Phase::kForward;
  bool replaying_ = false;
  double highest_ = 0;                // In this block's pass.
  std::vector<MemoryByKind> starts_;  // What was live when each block's forward pass began.
  MemoryByKind live_;                 // Before every buffer, since they report to it as they go.
  Buffer lasting_ = Allocate(kParameters, 0);
  std::vector<HoldingState> states_;
  std::vector<std::vector<HopState>> hops_;
  std::vector<Buffer> extra_saved_, during_, reducing_, replayed_;
};

const CompOpCost& Tracer::CostOf(OpId op, const Strategy& strategy) {
  auto& known = op_costs_[job_.model.rule_of[op]];
  const auto found =
      std::ranges::find(known, strategy, [](const auto& entry) { return entry.first; });
  if (found != known.end()) return found->second;
  return known.emplace_back(strategy, CompOpCost(job_.model.rule(op), strategy, fabric_)).second;
}

absl::StatusOr<std::vector<BlockTrace>> Tracer::Play(const Sharding& sharding, CallList* calls) {
  SW_ASSIGN_OR_RETURN(const Wiring wiring, Wiring::Of(job_.model, sharding, routes_));
  std::vector<BlockTrace> traces = Player(*this, sharding, wiring, calls).Play();
  AddUpkeep(job_, fabric_, sharding, wiring, traces, calls);
  if (sharding.staging.pipeline.ranks > 1) AddCrossings(job_, sharding, traces, calls);
  for (BlockTrace& trace : traces) trace.PoolHostTime();
  return traces;
}

}  // namespace shardwright
