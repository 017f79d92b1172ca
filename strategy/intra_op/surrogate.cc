#include "strategy/intra_op/surrogate.h"

#include <algorithm>

#include "costmodel/kernels/comp_op_cost.h"
#include "costmodel/step/offload.h"
#include "costmodel/step/transfers.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

// This much of a block's time is shared equally among its parameters, and the rest by their work.
constexpr double kEqualShare = 0.1;
constexpr double kLeastKept = 0.01;
constexpr double kWithSecondForward = 4.0 / 3;
// By Schedule: its bubble against that of 1F1B, if a weight's gradient is half of a backward pass.
constexpr std::array kBubbleShares = {1.0, 1.0 / 3, 1.0 / 3, 2.0 / 3};

// Whether the block is in the bucket of the one before, as a head or the first layer is.
bool FollowsInBucket(const Job& job, const Pipeline& pipeline, int block) {
  const std::vector<Block>& blocks = job.model.blocks;
  return block > 0 && block < std::ssize(blocks) &&
         (!blocks[block].layer || (block == 1 && !blocks[0].layer)) && pipeline.ranks == 1 &&
         TransfersInForce(job).by_block;
}

}  // namespace

Surrogate::Surrogate(const Job& job, const Staging& staging, const MeshTopology& topology,
                     double hiding)
    : job_(job),
      model_(job.model),
      pipeline_(staging.pipeline),
      reruns_(RerunsByOp(job.model, staging.recompute)),
      hiding_(hiding),
      blocks_(job.model.blocks.size()) {
  const auto count = static_cast<double>(model_.micro_batches);
  const double ranks = pipeline_.ranks;
  const double bubble =
      kBubbleShares[static_cast<int>(pipeline_.schedule)] * (ranks - 1) / pipeline_.chunks;
  // With fewer micro-batches than ranks, each goes through all the stages without a rest.
  weight_ = std::max((count + bubble) / ranks, 1 + (count - 1) / pipeline_.stages());
  if (RunsForwardTwice(model_, pipeline_)) weight_ *= kWithSecondForward;
  in_flight_ = std::min(count, ranks + (pipeline_.chunks > 1 ? (ranks - 1) / pipeline_.chunks : 0));
  if (IsV(pipeline_.schedule)) in_flight_ = std::min(count, ranks);
  // What recomputes lies on the early ranks, which are then no fuller than the average.
  if (ranks > 1 && staging.RecomputedBlocks() > 0 &&
      staging.RecomputedBlocks() < model_.LayerCount()) {
    const double fewer = pipeline_.chunks > 1 ? (ranks - 1) / pipeline_.chunks : (ranks - 1) / 2;
    in_flight_ = std::max(in_flight_ - fewer, 1.0);
  }
  const std::vector<BlockOffload> offload = OffloadInForce(job, staging);
  const int layers = model_.LayerCount();
  for (size_t b = 0; b < offload.size(); ++b) {
    if (layers > 0 && !model_.blocks[b].layer) continue;
    const double share = 1.0 / static_cast<double>(layers > 0 ? layers : offload.size());
    kept_activations_ = std::max(kept_activations_ - share * offload[b].activations, 0.0);
    if (offload[b].optimizer) offloaded_state_ = std::min(offloaded_state_ + share, 1.0);
    if (offload[b].parameters) offloaded_weights_ = std::min(offloaded_weights_ + share, 1.0);
  }
  const auto devices = static_cast<double>(topology.mesh().devices());
  rules_.reserve(model_.rules.size());
  for (const Rule& rule : model_.rules) {
    const CompOpCost cost(rule, {}, topology);
    rules_.push_back(
        {cost.forward.compute_seconds / devices, cost.backward.compute_seconds / devices});
  }
  for (OpId op = 0; op < model_.op_count(); ++op) {
    if (model_.is_view[op]) continue;
    const Floor& own = rules_[model_.rule_of[op]];
    Floor& block = blocks_[model_.block_of[op]];
    block.forward += own.forward;
    block.backward += own.backward + (reruns_[op].empty() ? 0 : own.forward);
    for (const auto [v, u] : model_.reads[op]) {
      if (u > 0 || model_.tensor(model_.values[v]).role != Role::kParameter) continue;
      block.reading += own.forward;
      ++block.readers;
    }
  }
}

Readers Surrogate::ReadersOf(const Value& value, absl::Span<const Use> uses) const {
  Readers readers;
  for (const Use& use : uses) {
    const OpRange range = reruns_[use.op];
    readers.all.Add(use.op);
    if (use.gradient) readers.returning.Add(use.op);
    readers.gradients += use.gradient ? 1 : 0;
    readers.inner = range.contains(value.producer);
    readers.kept_from = readers.inner ? Replay(use.op) : use.op + 1;
    const bool replayed = !range.empty() && !readers.inner;
    if (!use.saved && !replayed) continue;
    readers.restore = replayed ? Replay(use.op) : Backward(use.op);
    if (!std::exchange(readers.saves, true)) {
      readers.release = Backward(replayed ? range.begin : use.op);
    }
  }
  return readers;
}

OverlapWindows Surrogate::OverlapWindowsAt(OpId op) const {
  if (!job_.execution().overlap.dp) return {};
  const int b = model_.block_of[op];
  OverlapWindows windows{.slowdown = job_.cluster.device.overlap_slowdown};
  if (pipeline_.ranks > 1) {  // A stage's first block has nothing to hide behind.
    windows.slowdown +=
        (1 - windows.slowdown) * pipeline_.stages() / static_cast<double>(blocks_.size());
  }
  if (b == 0 || op == model_.op_count()) return windows;
  const Floor& own = blocks_[b];
  const double share =
      kEqualShare / own.readers +
      (1 - kEqualShare) *
          (own.reading > 0 ? rules_[model_.rule_of[op]].forward / own.reading : 1.0 / own.readers);
  windows.forward_window = hiding_ * share * blocks_[b - 1].forward;
  windows.backward_window = hiding_ * share * blocks_[b - 1].backward;
  return windows;
}

double Surrogate::SendSeconds(double bytes) const {
  const double cuts = (pipeline_.stages() - 1) / static_cast<double>(blocks_.size() - 1);
  const bool hidden = job_.execution().overlap.pp && pipeline_.chunks > 1;
  return (model_.training ? 2 : 1) * cuts * (hidden ? job_.cluster.device.overlap_slowdown : 1) *
         shardwright::SendSeconds(job_.cluster, pipeline_.ranks, 0, 1, bytes);
}

int Surrogate::BlockStart(OpId op, int ahead) const {
  int block = model_.block_of[op];
  while (FollowsInBucket(job_, pipeline_, block)) --block;
  block = std::clamp(block + ahead, 0, static_cast<int>(blocks_.size()) - 1);
  while (FollowsInBucket(job_, pipeline_, block)) --block;
  return model_.blocks[block].ops.begin;
}

int Surrogate::BlockEnd(OpId op, int ahead) const {
  int block = model_.block_of[op];
  while (FollowsInBucket(job_, pipeline_, block + 1)) ++block;
  block += ahead;
  while (FollowsInBucket(job_, pipeline_, block + 1)) ++block;
  return block + 1 >= blocks_.size() ? model_.op_count() : model_.blocks[block].ops.end - 1;
}

void Surrogate::Hold(solver::Option& option, solver::TableId table, int first, int last,
                     double scale) {
  if (first <= last && scale > 0) option.usages.push_back({table, first, last + 1, scale});
}

void Surrogate::HoldSaved(solver::Option& option, solver::TableId table, int first,
                          int last) const {
  // The last block runs with one micro-batch in flight, on a stage that has little else.
  const int head = model_.blocks.back().ops.begin;
  if (first > head || last <= Backward(head)) {
    Hold(option, table, first, last);
    return;
  }
  if (pipeline_.ranks == 1) {
    Hold(option, table, first, last, kept_activations_);
    return;
  }
  const double ranks = pipeline_.ranks / std::max(kept_activations_, kLeastKept);
  const double at_head = 1 + in_flight_ * (pipeline_.chunks - 1) / (2 * pipeline_.chunks);
  Hold(option, table, first, head - 1, in_flight_ / ranks);
  Hold(option, table, head, Backward(head), std::min(at_head, in_flight_) / ranks);
  Hold(option, table, Backward(head) + 1, last, in_flight_ / ranks);
}

void Surrogate::HoldAlways(solver::Option& option, solver::TableId table, bool parameter,
                           double copies) const {
  Hold(option, table, 0, steps() - 1, copies / (parameter ? pipeline_.ranks : 1));
}

}  // namespace shardwright
