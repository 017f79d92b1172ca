#include "costmodel/step/tracer.h"

#include <algorithm>
#include <cmath>
#include <memory_resource>

#include "costmodel/step/block_timer.h"
#include "costmodel/step/deferred_bytes.h"
#include "costmodel/step/fused_reads.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/picked_buffers.h"
#include "ops_info/work.h"

namespace shardwright {
namespace {

using enum MemoryKind;

// What a hop has left for later.
struct HopState {
  Buffer prefetched, saved;
};

struct HeldValueState {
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
  Player(Tracer& tracer, const Sharding& sharding, const ReshardingGraph& reshardings,
         CollectiveCounts* calls)
      : tracer_(tracer),
        job_(tracer.job_),
        model_(job_.model),
        topology_(tracer.topology_),
        sharding_(sharding),
        reshardings_(reshardings),
        ahead_(job_.execution().overlap.dp || TransfersInForce(job_, sharding.staging).by_block),
        traces_(model_.blocks.size()),
        timer_(job_, topology_, sharding, traces_, calls),
        deferred_(model_, reshardings),
        starts_(model_.blocks.size()),
        states_(reshardings.held_values.size()),
        picked_(reshardings.picked.empty() ? 0 : traces_.size()),
        extra_saved_(model_.op_count()) {
    hops_.reserve(reshardings.reads.size());
    size_t count = 0;
    for (const auto& reads : reshardings.reads) count += reads.size();
    all_hops_.resize(count);
    HopState* next = all_hops_.data();
    for (const auto& reads : reshardings.reads) {
      hops_.emplace_back(std::exchange(next, next + reads.size()), reads.size());
    }
  }

  std::vector<BlockTrace> Play() && {
    for (int h = 0; h < states_.size(); ++h) Load(h);
    for (block_ = 0; block_ < traces_.size(); ++block_) PlayForward();
    phase_ = Phase::kBackward;
    while (model_.training && block_-- > 0) TraceBackward();
    return std::move(traces_);
  }

 private:
  const Value& ValueOf(int h) const { return model_.values[reshardings_.held_values[h].value]; }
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
    return std::allocate_shared<Allocation>(std::pmr::polymorphic_allocator<>(&arena_), live_, kind,
                                            bytes);
  }
  // Holds a buffer, if there is one, until the operator has run.
  void Hold(Buffer&& buffer) {
    if (buffer != nullptr) during_.push_back(std::move(buffer));
  }
  // Whether the hop is the first that a parameter takes, which may run in the background.
  bool Leads(int h, const Hop& hop) const {
    const Hop& to_held = reshardings_.held_values[h].to_held;
    return IsParameter(h) && (to_held.path == nullptr || &hop == &to_held);
  }

  // What lasts the whole step is counted by ListParameterWork, and stands here as an empty buffer.
  void Load(int h) {
    const HeldValue& held_value = reshardings_.held_values[h];
    HeldValueState& state = states_[h];
    state.readers = held_value.readers;
    state.savers = held_value.savers;
    state.gradients = held_value.gradients;
    if (ValueOf(h).producer != kNone) return;
    state.source = lasting_;
    if (!sharding_.values[held_value.value].gradient_with_optimizer) state.gradient = lasting_;
  }

  Move MoveOf(int h, const Hop& hop) const {
    return {ValueOf(h), Leads(h, hop), &hop == ring_hop_ ? ring_ : 0, trades_};
  }
  // Notes whether the operand that is read next goes round a ring. Keys that are kept whole do not.
  void NoteRing(OpId op, size_t input) {
    const OperandRead& read = reshardings_.reads[op][input];
    const bool passed = (input == 1 || input == 2) && Runs(op) &&
                        (read.hop.regathers || !read.saved) &&
                        model_.rule(op).traits.kernel == Kernel::kAttention;
    const bool own = passed && topology_.runtime().attends_in_blocks;
    const bool circles = own ? PassesKeysRound(job_, sharding_, reshardings_, op) : passed;
    ring_ = circles ? CostOf(op).ring : 0;
    trades_ = own && BalancesQueries(model_.rule(op), sharding_.ops[op].strategy, sharding_.mesh);
    ring_hop_ = &read.hop;
  }
  // A ring holds the part that it works on, and the next.
  double BytesOf(const Hop& hop) const {
    if (&hop != ring_hop_ || ring_ == 0) return hop.bytes;
    return std::ceil(2 * hop.bytes / static_cast<double>(sharding_.mesh.GroupSize(ring_)));
  }

  // A buffer for the far end of a hop, held at least until the operator has run.
  Buffer AllocateCopy(int h, double bytes) {
    return during_.emplace_back(Allocate(IsParameter(h) ? kGatheredWeights : kTemporary, bytes));
  }

  void AllocateScratch(int h, const ReshardingPath& path) {
    const bool passed =
        ring_ != 0 && &path == ring_hop_->path && topology_.runtime().attends_in_blocks;
    if (path.scratch_bytes > 0 && !passed) AllocateCopy(h, path.scratch_bytes);
  }

  Buffer Send(int h, const Hop& hop, HopState& state, const Buffer& from) {
    timer_.MoveForward(MoveOf(h, hop), *hop.path);
    if (!hop.path->copies()) return from;
    AllocateScratch(h, *hop.path);
    if (state.prefetched == nullptr) return AllocateCopy(h, BytesOf(hop));
    return during_.emplace_back(std::move(state.prefetched));
  }

  // The gathers of a block's parameters have all begun before it does.
  void Prefetch() {
    const bool forward = phase_ == Phase::kForward;
    for (OpId op = Ops().begin; ahead_ && op < Ops().end; ++op) {
      for (size_t i = 0; i < reshardings_.reads[op].size(); ++i) {
        const OperandRead& read = reshardings_.reads[op][i];
        if (!IsParameter(read.held_value)) continue;
        const HeldValue& held_value = reshardings_.held_values[read.held_value];
        const bool shared = held_value.to_held.path != nullptr;
        const Hop& hop = shared ? held_value.to_held : read.hop;
        HopState& state = shared ? states_[read.held_value].to_held : hops_[op][i];
        const bool due =
            forward ? op == held_value.first_reader : hop.regathers && op == held_value.last_saver;
        if (!due || hop.path->gather_seconds == 0 || state.prefetched != nullptr) continue;
        state.prefetched = Allocate(kGatheredWeights, hop.bytes);
        Pass().gathered_bytes += hop.bytes;
      }
    }
  }

  static Buffer Save(Buffer buffer) {
    buffer->MarkSaved();
    return buffer;
  }

  // A narrow product keeps the copy that it has cast.
  Buffer SaveInput(int h, const Buffer& buffer) {
    const HeldValue& held_value = reshardings_.held_values[h];
    if (!IsSavedNarrow(job_, reshardings_, h)) return Save(buffer);
    const double elements = buffer->bytes() / DTypeBytes(model_.tensor(ValueOf(h)).type.dtype);
    Buffer copy =
        Allocate(kActivations, std::ceil(elements * FactsOf(job_.execution().recipe).bytes));
    if (held_value.remade || held_value.reread) picked_[block_].Drop(copy);
    return copy;
  }

  const CompOpCost& CostOf(OpId op) { return tracer_.CostOf(op, sharding_.ops[op].strategy); }

  const CompOpCost& RunKernels(OpId op, bool backward) {
    const CompOpCost& cost = CostOf(op);
    timer_.RunOperator(op, cost, backward);
    if (cost.scratch_bytes > 0) Hold(Allocate(kTemporary, cost.scratch_bytes));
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

  void Read(const OperandRead& read, HopState& hop, bool saves) {
    const int h = read.held_value;
    const HeldValue& held_value = reshardings_.held_values[h];
    HeldValueState& state = states_[h];
    const bool shared = held_value.to_held.path != nullptr;
    if (state.readers == held_value.readers) {
      Buffer source = std::move(state.source);
      state.held = shared ? Send(h, held_value.to_held, state.to_held, source) : source;
      if (shared) PlanRerun(h, held_value.to_held, source, state.held);
      if (shared && saves && held_value.savers > 0) {
        state.to_held.saved = SaveInput(h, held_value.to_held.regathers ? source : state.held);
      }
      Hold(std::move(source));
    }
    const Buffer own = Send(h, read.hop, hop, nullptr);
    if (!shared) PlanRerun(h, read.hop, state.held, own);
    if (saves && read.saved) {
      const bool needs_own = read.hop.path->copies() && !read.hop.regathers;
      if (needs_own || !shared) hop.saved = SaveInput(h, needs_own ? own : state.held);
    }
    if (--state.readers == 0) Hold(std::move(state.held));
  }

  bool PerOp() const { return sharding_.staging.recompute[block_] == Recompute::kPerOp; }
  // Without a compiler, PyTorch's checkpoint keeps all that the policy saves, whether or not it is
  // read again. Plan.apply does not.
  bool Caches() const { return PerOp() && !job_.execution().compile && !RunsAsModule(job_); }

  void PlanRerun(int h, const Hop& hop, const Buffer& from, const Buffer& to) {
    if (picked_.empty() || ValueOf(h).producer == kNone) return;
    const bool summed = !hop.path->steps.empty() && hop.path->steps[0].from == State::kPartial;
    picked_[block_].AddHop(reshardings_.held_values[h], hop, MoveOf(h, hop), from, to,
                           summed && Caches());
  }

  // What an operator that runs again need not keep of its own. torchtitan saves the rows that
  // travel to the experts and back.
  double UnsavedBytes(Rerun rerun, const CompOpCost& cost) const {
    if (rerun == Rerun::kActivation) return cost.activation_bytes;
    double bytes = cost.extra_saved_bytes;
    for (const Collective& own : cost.forward.collectives) {
      if (PerOp() && own.routing.choices > 0) bytes -= std::ceil(own.bytes);
    }
    return std::max(bytes, 0.0);
  }

  void Forward(OpId op, Run run) {
    for (size_t i = 0; i < hops_[op].size(); ++i) {
      const OperandRead& read = reshardings_.reads[op][i];
      if (read.inner || run != Run::kSecond) {
        NoteRing(op, i);
        Read(read, hops_[op][i], !read.inner || run == Run::kSecond);
      }
    }
    if (Runs(op)) {
      const CompOpCost& cost = RunKernels(op, false);
      const double extra = cost.extra_saved_bytes;
      if (extra > 0 && run == Run::kFirst) Hold(Allocate(kTemporary, extra));
      if (extra > 0 && run != Run::kFirst) extra_saved_[op] = Allocate(kActivations, extra);
      if (const Rerun rerun = reshardings_.Picked(op); rerun >= Rerun::kActivation) {
        picked_[block_].DropBytes(UnsavedBytes(rerun, cost));
      }
      for (int i = 0; i < model_.rule(op).output_count(); ++i) Produce(op, i, run);
    }
    EndOp(op);
  }

  void Produce(OpId op, int index, Run run) {
    const int h = model_.value_of[model_.graph.ops[op].outputs[index]];
    const HeldValue& held_value = reshardings_.held_values[h];
    HeldValueState& state = states_[h];
    const Buffer& result = during_.emplace_back(Allocate(kTemporary, held_value.bytes));
    if (held_value.remade) picked_[block_].Drop(result);
    if (reshardings_.Picked(op) == Rerun::kSaved && Caches()) picked_[block_].Keep(result);
    traces_[block_].largest_bytes = std::max(traces_[block_].largest_bytes, held_value.bytes);
    const bool inner =
        run != Run::kOnly &&
        (held_value.readers == 0 || reshardings_.reruns[op].contains(held_value.first_reader));
    if (run == Run::kSecond && !inner) return;
    state.readers = held_value.readers;
    if (state.readers > 0) state.source = result;
    if (model_.rule(op).output(index).saved && (!inner || run == Run::kSecond)) {
      state.saved_result = Save(result);
    }
  }

  // Gives a reader the input that it saved.
  void Restore(const OperandRead& read, HopState& hop) {
    const int h = read.held_value;
    const Hop& to_held = reshardings_.held_values[h].to_held;
    HeldValueState& state = states_[h];
    if (to_held.regathers && !std::exchange(state.regathered, true)) {
      state.held = Send(h, to_held, state.to_held, nullptr);
    }
    if (read.hop.regathers) Send(h, read.hop, hop, nullptr);
    Hold(std::move(hop.saved));
    if (--state.savers == 0) {
      Hold(std::move(state.to_held.saved));
      Hold(std::move(state.held));
    }
  }

  // A gradient that is reduced in the background stays until the block ends, and through the next.
  void Reduce(const Move& move, const ReshardingPath& path, double bytes, Buffer gradient) {
    timer_.MoveBackward(move, path);
    if (move.leads && ahead_ && path.reduce_seconds > 0) {
      reducing_.push_back(gradient != nullptr ? gradient : Allocate(kGatheredWeights, bytes));
      Pass().unreduced_bytes += bytes;
    }
    Hold(std::move(gradient));
  }

  // Takes a reader's gradient back to the held layout and, after the last reader, to the source.
  void ReturnGradient(const OperandRead& read) {
    const int h = read.held_value;
    const HeldValue& held_value = reshardings_.held_values[h];
    const Hop& hop = read.hop;
    HeldValueState& state = states_[h];
    AllocateScratch(h, *hop.path);
    Reduce(MoveOf(h, hop), *hop.path, hop.bytes,
           hop.path->copies() ? AllocateCopy(h, BytesOf(hop)) : nullptr);
    const ReshardingPath* last = held_value.to_held.path;
    const bool apart = last != nullptr && last->copies();
    if (apart && state.held_gradient == nullptr) {
      state.held_gradient = AllocateCopy(h, held_value.held_bytes);
    }
    const bool done = --state.gradients == 0;
    if ((done || !apart) && state.gradient == nullptr) {
      state.gradient = AllocateCopy(h, held_value.bytes);
    }
    if (!done) return;
    timer_.Compute(AccumulationSeconds(topology_.device(), held_value.gradients,
                                       held_value.held_bytes, SumTraffic(topology_.runtime())),
                   IsParameter(h), held_value.gradients - 1);
    if (last != nullptr) {
      AllocateScratch(h, *last);
      Reduce({ValueOf(h), IsParameter(h)}, *last, held_value.held_bytes,
             std::move(state.held_gradient));
    }
    if (IsParameter(h)) Deposit(h);
  }

  // Adds a parameter's gradient to those of the micro-batches before.
  void Deposit(int h) {
    const HeldValue& held_value = reshardings_.held_values[h];
    const ValueSharding& own = sharding_.values[held_value.value];
    const TensorType& type = model_.tensor(ValueOf(h)).type;
    double bytes = held_value.bytes;
    double widening = 1;
    if (own.gradient_with_optimizer) {
      Reduce({ValueOf(h), true}, *reshardings_.to_stored[held_value.value], bytes,
             std::move(states_[h].gradient));
      bytes = LocalBytes(own.optimizer, type, sharding_.mesh);
    } else if (reshardings_.to_stored[held_value.value]->copies()) {
      widening = SumWidening(job_, type.dtype);
    }
    if (model_.micro_batches > 1 && !topology_.runtime().fuses_accumulation) {
      timer_.Compute(AccumulationSeconds(topology_.device(), 2, bytes, widening), true);
    }
  }

  void Backward(OpId op) {
    const bool rerun = !reshardings_.reruns[op].empty();
    for (size_t i = 0; i < hops_[op].size(); ++i) {
      const OperandRead& read = reshardings_.reads[op][i];
      NoteRing(op, i);
      if (read.saved && (read.inner || !rerun)) Restore(read, hops_[op][i]);
      if (read.gradient) ReturnGradient(read);
    }
    if (Runs(op) && model_.rule(op).has_backward()) {
      const CompOpCost& cost = RunKernels(op, true);
      if (model_.rule(op).contracts()) traces_[block_].deferred_bytes += deferred_.Of(op, cost);
      for (const TensorId output : model_.graph.ops[op].outputs) {
        Hold(std::move(states_[model_.value_of[output]].saved_result));
        Hold(std::move(states_[model_.value_of[output]].gradient));
      }
    }
    if (Runs(op)) Hold(std::move(extra_saved_[op]));
    EndOp(op);
  }

  // Restores all that the operators read from outside, for as long as their backward pass takes.
  void Replay(OpRange range) {
    for (OpId op = range.begin; op < range.end; ++op) {
      for (size_t i = 0; i < hops_[op].size(); ++i) {
        if (!reshardings_.reads[op][i].inner) Restore(reshardings_.reads[op][i], hops_[op][i]);
      }
    }
    replayed_.clear();
    replayed_.swap(during_);
    timer_.SetRecomputing(true);
    for (OpId op = range.begin; op < range.end; ++op) Forward(op, Run::kSecond);
    timer_.SetRecomputing(false);
  }

  void RerunPicked() {
    timer_.SetRecomputing(true);
    picked_[block_].RepeatGathers(timer_);
    for (OpId op = Ops().begin; op < Ops().end; ++op) {
      const Rerun rerun = reshardings_.Picked(op);
      if (rerun == Rerun::kActivation) timer_.Compute(CostOf(op).activation_seconds, false);
      if (rerun > Rerun::kActivation) timer_.RunOperator(op, CostOf(op), false, !PerOp());
    }
    timer_.SetRecomputing(false);
  }

  // Whatever is live between two blocks counts as an activation.
  MemoryByKind Between() const {
    MemoryByKind bytes = live_;
    bytes[kActivations] += std::exchange(bytes[kTemporary], 0);
    return bytes;
  }

  void Begin() {
    highest_ = -kInfinity;
    timer_.BeginPass(static_cast<int>(block_), phase_);
    Prefetch();
  }

  void PlayForward() {
    starts_[block_] = Between();
    Begin();
    for (OpId op = Ops().begin; op < Ops().end; ++op) {
      Forward(op, reshardings_.reruns[op].empty() ? Run::kOnly : Run::kFirst);
    }
    timer_.EndPass();
    MemoryByKind& held = traces_[block_].held = Between().Add(starts_[block_], -1);
    if (picked_.empty()) return;
    // What is dropped stays live here, since the backward pass starts by making it again.
    held[kActivations] -= picked_[block_].DroppedBytes();
  }

  void TraceBackward() {
    Begin();
    if (!picked_.empty()) RerunPicked();
    for (OpId op = Ops().end - 1; op >= Ops().begin; --op) {
      const OpRange rerun = reshardings_.reruns[op];
      if (op + 1 == rerun.end) Replay(rerun);
      Backward(op);
      if (op == rerun.begin) replayed_.clear();
    }
    reducing_.clear();
    if (!picked_.empty()) picked_[block_] = {};
    timer_.EndPass();
  }

  Tracer& tracer_;
  const Job& job_;
  const Model& model_;
  const MeshTopology& topology_;
  const Sharding& sharding_;
  const ReshardingGraph& reshardings_;
  bool ahead_;  // A block's weights are whole before it starts, and its gradients until it ends.
  std::vector<BlockTrace> traces_;
  BlockTimer timer_;
  DeferredBytes deferred_;
  size_t block_ = 0;
  Phase phase_ = Phase::kForward;
  AxisSet ring_ = 0;
  bool trades_ = false;
  const Hop* ring_hop_ = nullptr;
  double highest_ = 0;                // In this block's pass.
  std::vector<MemoryByKind> starts_;  // What was live when each block's forward pass began.
  MemoryByKind live_;                 // Before every buffer, since they report to it as they go.
  std::pmr::monotonic_buffer_resource arena_;
  Buffer lasting_ = Allocate(kParameters, 0);
  std::vector<HeldValueState> states_;
  std::vector<HopState> all_hops_;
  std::vector<absl::Span<HopState>> hops_;  // As ReshardingGraph::reads.
  std::vector<PickedBuffers> picked_;
  std::vector<Buffer> extra_saved_, during_, reducing_, replayed_;
};

const CompOpCost& Tracer::CostOf(OpId op, const Strategy& strategy) {
  auto& known = op_costs_[job_.model.rule_of[op]];
  const auto found =
      std::ranges::find(known, strategy, [](const auto& entry) { return entry.first; });
  if (found != known.end()) return found->second;
  return known.emplace_back(strategy, CompOpCost(job_.model.rule(op), strategy, topology_)).second;
}

std::vector<BlockTrace> Tracer::PlayPasses(const Sharding& sharding, CollectiveCounts* calls) {
  return Player(*this, sharding, reshardings_, calls).Play();
}

}  // namespace shardwright
