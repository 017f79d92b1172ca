#include "costmodel/step/block_timer.h"

#include <algorithm>

#include "costmodel/step/fused_reads.h"
#include "passes/kernel_choices.h"
#include "passes/picked_reruns.h"

namespace shardwright {
namespace {

// Plan.apply's fused loss makes its gradients in the forward pass, unless each row has its own
// loss, or they could underflow in fp16. The backward pass then runs the head's product again.
bool RemakesScores(const Job& job, const Sharding& sharding, OpId head) {
  const Model& model = job.model;
  const Value* value = &model.value(model.graph.ops[head].outputs[0]);
  if (!RunsAsModule(job) || !IsChunked(model, sharding, *value)) return false;
  const bool underflows = model.tensor(*value).type.dtype == DType::kF16;
  while (IsChunked(model, sharding, *value)) {
    value = &model.value(model.graph.ops[value->uses[0].op].outputs[0]);
  }
  return underflows || !model.tensor(*value).type.shape.empty();
}

// Under overlap=tp, Plan.apply hides a collective only inside linear layers that it neither fuses
// with the loss nor picks to run again. Those are all the readers of a value that it `gathers`, or
// else the maker of one that it reduces, and they must be in one block with the other side.
bool RunsInLinearLayers(const Model& model, const Sharding& sharding, const Value& value,
                        bool gathers, bool recomputing) {
  if (value.producer == kNone) return false;
  const int block = model.block_of[value.producer];
  std::vector<Rerun> picked;
  if (const Recompute choice = sharding.staging.recompute[block]; PicksOperators(choice)) {
    if (recomputing) return false;
    std::vector<Recompute> by_block(model.blocks.size(), Recompute::kNone);
    by_block[block] = choice;
    picked = PickReruns(model, by_block);
  }
  const auto is_layer = [&](OpId op) {
    const Rule& rule = model.rule(op);
    const Op& own = model.graph.ops[op];
    return rule.traits.kernel == Kernel::kMatmul && rule.input_count > 1 &&
           !model.value(own.inputs[1]).from_input &&
           !IsChunked(model, sharding, model.value(own.outputs[0])) &&
           (picked.empty() || picked[op] < Rerun::kKeepsResults);
  };
  // LoRA's first matrix reads the shard, for example, and the layer beside it the whole.
  const auto shares_gather = [&](const Use& use) {
    const Layout& held = sharding.values[model.value_of[value.tensor]].held;
    const Value& result = model.value(model.graph.ops[use.op].outputs[0]);
    return (!value.shared() || UseLayout(model, sharding, use) == held) &&
           SourceLayout(model, sharding, result).AxesIn(State::kPartial) == 0;
  };
  const auto suits = [&](const Use& use) {
    return use.op < model.op_count() && model.block_of[use.op] == block &&
           (!gathers || (use.index == 0 && is_layer(use.op) && shares_gather(use)));
  };
  return std::ranges::all_of(value.uses, suits) &&
         (gathers || (is_layer(value.producer) &&
                      model.rule(value.producer).traits.epilogue == Epilogue::kNone));
}

}  // namespace

BlockTimer::BlockTimer(const Job& job, const MeshTopology& topology, const Sharding& sharding,
                       std::vector<BlockTrace>& traces, CollectiveCounts* calls)
    : job_(job),
      topology_(topology),
      sharding_(sharding),
      traces_(traces),
      calls_(calls),
      transfers_(job, sharding.staging),
      pairs_(job.execution().overlap.ep && job.model.training && job.model.micro_batches > 1),
      dispatches_(pairs_ ? traces.size() : 0) {}

void BlockTimer::BeginPass(int block, Phase phase) {
  block_ = block;
  phase_ = phase;
  tensor_parallel_ = ring_ = {};
  Launch(-1, false);  // The first is queued while the block before still runs.
}

// Another runtime with buckets launches little for its parameters.
void BlockTimer::Launch(double count, bool per_step) {
  if (per_step && !transfers_.applied && topology_.runtime().bucket_bytes > 0) return;
  Pass().AddLaunches(count * topology_.host_seconds(), per_step);
}

void BlockTimer::Compute(double seconds, bool per_step, int kernels) {
  if (seconds <= 0) return;
  Launch(kernels, per_step);
  Pass().compute_seconds += seconds;
  if (per_step) Pass().per_step_seconds += seconds;
  if (recomputing_ && !per_step) Pass().recompute_seconds += seconds;
}

// `calls` are those of one micro-batch.
void BlockTimer::Count(CollectiveCalls calls) {
  if (calls_ == nullptr) return;
  const bool twice =
      phase_ == Phase::kForward && RunsForwardTwice(job_.model, sharding_.staging.pipeline);
  const int64_t runs = job_.model.micro_batches * (twice ? 2 : 1);
  calls.stage = sharding_.staging.stage_of[block_];
  calls.count *= runs;
  calls.seconds *= static_cast<double>(runs);
  calls_->Add(calls);
}

void BlockTimer::RunOperator(OpId op, const CompOpCost& cost, bool backward, bool dispatches) {
  const Model& model = job_.model;
  const Runtime& runtime = topology_.runtime();
  const CompOpCost::Pass& pass = backward ? cost.backward : cost.forward;
  const std::vector<TensorId>& inputs = model.graph.ops[op].inputs;
  const Kernel kernel = model.rule(op).traits.kernel;
  Compute(pass.compute_seconds, false, pass.kernels);
  if (!backward && !recomputing_ && !model.runs_ahead.empty() && model.runs_ahead[op]) {
    Compute(pass.compute_seconds, false, pass.kernels);
  }
  if (backward && kernel == Kernel::kMatmul && model.rule(op).output(0).chunked &&
      RemakesScores(job_, sharding_, op)) {
    Compute(cost.forward.compute_seconds, false, cost.forward.kernels);
  }
  if (kernel == Kernel::kMatmul) tensor_parallel_.room += pass.compute_seconds;
  if (kernel == Kernel::kExperts) {
    Pass().AddLaunches(runtime.routing_seconds * runtime.HostShare(), false);
  }
  if (cost.ring != 0) {  // The last keys to arrive have nothing after them.
    const auto ways = static_cast<double>(topology_.mesh().GroupSize(cost.ring));
    ring_.room += pass.compute_seconds * (ways - 1) / ways;
  }
  for (size_t i = 0; backward && kernel > Kernel::kMemory && i < inputs.size(); ++i) {
    if (model.value(inputs[i]).from_input) continue;
    Pass().weight_gradient_seconds += cost.gradient_seconds[i];
  }
  for (const Collective& own : pass.collectives) {
    if (!dispatches && kernel == Kernel::kExperts) break;
    const double seconds = topology_.Seconds(own);
    const bool paired = pairs_ && own.routing.choices > 0;
    Launch(runtime.collective_launches, false);
    LoadOn(topology_, own.axes, Pass().blocking) += seconds;
    if (paired) {
      LoadOn(topology_, own.axes, dispatches_[block_][static_cast<int>(phase_)]) += seconds;
    }
    // Plan.apply counts the labels of all micro-batches together, beforehand.
    const bool counts_labels =
        calls_ != nullptr && !backward && model.graph.outputs_like_inputs &&
        model.batch_parts > 1 && model.rule(op).traits.counts_rows &&
        (own.axes & SourceLayout(model, sharding_, model.value(model.graph.ops[op].outputs[0]))
                        .AxesIn(State::kPartial)) != 0;
    if (!counts_labels) {
      Count(
          {own, phase_, inputs[0], 0, 1, seconds, own.kind == CollectiveKind::kAllReduce, paired});
    } else if (!recomputing_) {
      calls_->Add({own, phase_, inputs[0], sharding_.staging.stage_of[block_], 1, seconds, true});
    }
  }
}

// Only the half of an all-reduce that scatters has a product before it to hide in.
double BlockTimer::TensorParallelShare(CollectiveKind kind) const {
  return topology_.runtime().tp_overlap * (kind == CollectiveKind::kAllReduce ? 0.5 : 1);
}

// An activation, or its gradient, that only narrow products read is cast before it is gathered.
// Without one scale for the whole tensor, that takes a runtime with narrow tensors of its own.
double BlockTimer::NarrowShare(const Value& value, bool gradient) const {
  const Runtime& runtime = topology_.runtime();
  const Recipe recipe = job_.execution().recipe;
  const bool can = runtime.gathers_narrow_weights && recipe == Recipe::kFp8;
  if (recipe == Recipe::kWide || !(can || runtime.caches_narrow_weights) ||
      value.producer == kNone) {
    return 1;
  }
  const bool narrow =
      gradient ? job_.model.rule(value.producer).operands[0].narrow : IsNarrow(job_.model, value);
  return narrow ? FactsOf(recipe).bytes / FactsOf(Recipe::kWide).bytes : 1;
}

void BlockTimer::Reshard(const Move& move, Collective collective, bool backward) {
  const Runtime& runtime = topology_.runtime();
  const Overlap& overlap = job_.execution().overlap;
  CollectiveCalls calls{collective, phase_, move.value.tensor, 0, 1};
  const AxisSet axes = collective.axes;
  const bool whole = collective.kind == CollectiveKind::kAllGather ||
                     collective.kind == CollectiveKind::kReduceScatter;
  const bool returns_round =
      backward && runtime.attends_in_blocks && collective.kind == CollectiveKind::kAllReduce;
  if (move.leads) {
    if (transfers_.by_block) return;  // BucketCollectives has it.
    const bool narrow = runtime.gathers_narrow_weights && IsNarrow(job_.model, move.value);
    calls.collective =
        AsSent(collective, job_.model.tensor(move.value).type.dtype, narrow, runtime);
    calls.seconds = topology_.BucketedSeconds(calls.collective, transfers_.SharedBytes());
    Pass().AddLaunches(runtime.collective_launches * topology_.host_seconds() *
                           transfers_.LaunchShare(calls.collective.bytes),
                       true);
    calls.background = overlap.dp;
    LoadOn(topology_, axes, backward ? Pass().reductions : Pass().gathers) += calls.seconds;
  } else if ((whole || returns_round) && (axes & ~move.ring) == 0) {
    calls.count = topology_.mesh().GroupSize(axes) - 1;
    const auto steps = static_cast<double>(calls.count);
    if (move.trades) {
      Reshard({move.value}, {CollectiveKind::kAllToAll, axes, collective.bytes / (steps + 1) / 2},
              backward);
    }
    calls.collective = {CollectiveKind::kSendRecv, axes, collective.bytes / (steps + 1)};
    calls.seconds = steps * topology_.Seconds(calls.collective);
    calls.background = true;
    LoadOn(topology_, axes, Pass().blocking) += calls.seconds;
    LoadOn(topology_, axes, ring_.load) += calls.seconds;
  } else {
    if (collective.kind == CollectiveKind::kAllGather) {
      calls.collective.bytes *= NarrowShare(move.value, backward);
    }
    calls.seconds = topology_.Seconds(calls.collective);
    const bool gathers = (collective.kind == CollectiveKind::kAllGather) != backward;
    calls.background = overlap.tp && collective.kind != CollectiveKind::kAllToAll &&
                       (!transfers_.applied || RunsInLinearLayers(job_.model, sharding_, move.value,
                                                                  gathers, recomputing_));
    double hidden = phase_ == Phase::kBackward && !recomputing_ ? runtime.backward_overlap : 0;
    if (calls.background) hidden = std::max(hidden, TensorParallelShare(collective.kind));
    LoadOn(topology_, axes, Pass().blocking) += calls.seconds;
    LoadOn(topology_, axes, tensor_parallel_.load) += calls.seconds * hidden;
  }
  if (!move.leads) Launch(runtime.collective_launches * static_cast<double>(calls.count), false);
  Count(calls);
}

void BlockTimer::MoveForward(const Move& move, const ReshardingPath& path) {
  for (const Step& step : path.steps) {
    if (step.forward) Reshard(move, *step.forward, false);
    Compute(step.forward_copy_seconds, move.leads);
  }
}

void BlockTimer::MoveBackward(const Move& move, const ReshardingPath& path) {
  for (auto step = path.steps.rbegin(); step != path.steps.rend(); ++step) {
    if (step->backward) Reshard(move, *step->backward, true);
    Compute(step->backward_copy_seconds, move.leads);
  }
}

void BlockTimer::Hide(PassTrace& pass, const NetworkLoad& load, NetworkLoad& into) const {
  pass.blocking = {std::max(pass.blocking.in_node - load.in_node, 0.0),
                   std::max(pass.blocking.between_nodes - load.between_nodes, 0.0)};
  into = into + load;
  pass.contention_seconds += topology_.device().overlap_slowdown * load.total();
}

// One micro-batch's rows travel while another's kernels run, in the other direction. So a block
// holds what both its passes do.
void BlockTimer::PairDispatches() {
  BlockTrace& trace = traces_[block_];
  const auto& [forward, backward] = dispatches_[block_];
  const double room = trace.forward.compute_seconds + trace.backward.compute_seconds -
                      (trace.forward.inside + trace.backward.inside).total();
  const Hidable both{forward + backward, std::max(room, 0.0)};
  if (both.load.total() == 0) return;
  const double share = topology_.runtime().ep_overlap * both.Share();
  Hide(trace.forward, forward * share, trace.forward.paired);
  Hide(trace.backward, backward * share, trace.backward.paired);
  trace.backward.peak[MemoryKind::kActivations] += std::max(trace.held.total(), 0.0);
}

void BlockTimer::EndPass() {
  for (const Hidable& own : {tensor_parallel_, ring_}) {
    if (own.load.total() > 0) Hide(Pass(), own.load * own.Share(), Pass().inside);
  }
  if (pairs_ && phase_ == Phase::kBackward) PairDispatches();
}

}  // namespace shardwright
