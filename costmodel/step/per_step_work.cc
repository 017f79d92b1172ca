#include "costmodel/step/per_step_work.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "costmodel/step/block_timer.h"
#include "costmodel/step/buckets.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/offload.h"
#include "costmodel/step/optimizer_cost.h"
#include "costmodel/step/transfers.h"
#include "passes/kernel_choices.h"

namespace shardwright {
namespace {

using enum MemoryKind;

// PyTorch rounds a pinned buffer up to a power of two.
double PinnedBytes(double bytes) { return bytes > 0 ? std::exp2(std::ceil(std::log2(bytes))) : 0; }

class PerStepWorkWriter {
 public:
  PerStepWorkWriter(const Job& job, const MeshTopology& topology, const Sharding& sharding,
                    const ReshardingGraph& reshardings, const std::vector<BlockOffload>& offload,
                    CollectiveCounts* calls)
      : job_(job),
        model_(job.model),
        topology_(topology),
        sharding_(sharding),
        reshardings_(reshardings),
        offload_(offload),
        transfers_(job, sharding.staging),
        calls_(calls) {}

  void AddParameter(int v, std::vector<ParameterWork>& work) const {
    const Value& value = model_.values[v];
    const Pipeline& pipeline = sharding_.staging.pipeline;
    absl::InlinedVector<int, 4> readers;
    for (const Use& use : value.uses) {
      const int block = model_.block_of[use.op];
      if (readers.empty() || block != readers.back()) readers.push_back(block);
    }
    absl::InlinedVector<int, 4> blocks = readers;  // Those that keep it.
    if (blocks.empty() || pipeline.ranks == 1) blocks.resize(1);
    std::map<int, int> first_stages;  // By rank.
    for (const int block : blocks) {
      if (calls_ == nullptr) break;
      const int stage = sharding_.staging.stage_of[block];
      first_stages.emplace(pipeline.RankOf(stage), stage);
    }
    const bool copied = job_.execution().offload.parameters ||
                        (readers.size() == 1 && OffloadOf(readers[0]).parameters);
    for (const int block : readers) {
      if (copied) work[block].copied_bytes += reshardings_.held_values[v].bytes;
    }
    Offload offload{.optimizer = OffloadOf(blocks[0]).optimizer, .parameters = copied};
    PerStepWork per_step = Of(v, offload, first_stages);
    if (value.gradient && !InBucket(value)) AddLaunches(v, work[blocks[0]]);
    if (blocks.size() == 1) {
      if (topology_.runtime().fsdp2) KeepOnlyMasterShard(v, offload, per_step);
      work[blocks[0]].per_step.Add(per_step);
      return;
    }
    const double gradient = value.gradient ? OptimizerShardBytes(v) : 0;
    for (const int block : blocks) {
      const bool moved = OffloadOf(block).optimizer;
      if (std::exchange(offload.optimizer, moved) != moved) per_step = Of(v, offload, {});
      work[block].tied.push_back({value.tensor, per_step, gradient});
    }
    if (first_stages.size() < 2 || gradient == 0) return;
    std::vector<int> ranks;
    ranks.reserve(first_stages.size());
    for (const auto& [rank, stage] : first_stages) ranks.push_back(rank);
    for (const auto& [rank, stage] : first_stages) {
      calls_->Add({{CollectiveKind::kAllReduce, 0, gradient},
                   Phase::kUpdate,
                   value.tensor,
                   stage,
                   1,
                   TiedSeconds(job_.cluster, pipeline, ranks, gradient)});
    }
  }

 private:
  BlockOffload OffloadOf(int block) const {
    return offload_.empty() ? BlockOffload{} : offload_[block];
  }

  // BucketCollectives has the collectives of such a parameter.
  bool InBucket(const Value& value) const {
    return transfers_.by_block && !IsTiedInPipeline(model_, sharding_.staging, value);
  }

  double OptimizerShardBytes(int v) const {
    return LocalBytes(sharding_.values[v].optimizer, model_.tensor(model_.values[v]).type,
                      sharding_.mesh);
  }

  // FSDP2 casts a weight's fp32 shard as it gathers it, and reduces its gradient into a new shard
  // in fp32. Those take the bytes of the narrow shard and of its gradient.
  void KeepOnlyMasterShard(int v, const Offload& offload, PerStepWork& per_step) const {
    const Value& value = model_.values[v];
    const ValueSharding& own = sharding_.values[v];
    if (!value.gradient || own.optimizer != own.stored) return;
    // Replicas of a whole weight are DDP's, which keeps its buckets and autocast's copy.
    if (sharding_.mesh.devices() > 1 && own.stored.AxesIn(State::kSplit) == 0) return;
    const bool once = model_.micro_batches == 1;
    const bool widened = job_.execution().gradient_type == DType::kF32;
    if (DTypeBytes(model_.tensor(value).type.dtype) < DTypeBytes(DType::kF32) &&
        !offload.optimizer && !offload.parameters && (once || widened)) {
      const double narrow = per_step.resident[kParameters];
      if (!widened) per_step.resident[kGradients] += narrow;
      per_step.resident[kParameters] += narrow;  // Now the master shard.
      per_step.resident[kOptimizerState] -= 2 * narrow;
    }
    if (once) per_step.late_gradient_bytes = per_step.resident[kGradients];
  }

  // A runtime that casts a weight once a step keeps it for both directions, unless it is sharded.
  void AddNarrowCopies(int v, bool copied, PerStepWork& per_step) const {
    const Value& value = model_.values[v];
    const Runtime& runtime = topology_.runtime();
    const DType dtype = model_.tensor(value).type.dtype;
    if (!runtime.caches_narrow_weights || IsQuantized(dtype) || !IsNarrow(model_, value)) return;
    const double elements = reshardings_.held_values[v].bytes / DTypeBytes(dtype);
    const double copies = model_.training ? 2 : 1;
    const Recipe recipe = job_.execution().recipe;
    if (value.gradient) {
      per_step.update_seconds += runtime.cast_factor * topology_.device().MemorySeconds(
                                                           elements * CastBytes(recipe, copies));
    }
    const Use& use = value.uses[0];
    if (reshardings_.reads[use.op][use.index].hop.path->copies() || copied) return;
    // There are no parameters in four bits.
    if (runtime.stores_narrow_weights && recipe != Recipe::kNvFp4) {
      per_step.resident[kParameters] = 0;
    }
    per_step.resident[kParameters] += std::ceil(elements * copies * FactsOf(recipe).bytes);
  }

  // Those of a step, shared among its micro-batches.
  void AddLaunches(int v, ParameterWork& work) const {
    const double each = topology_.host_seconds() * topology_.runtime().collective_launches /
                        static_cast<double>(model_.micro_batches);
    const bool returns = !sharding_.values[v].gradient_with_optimizer;
    for (const Step& step : reshardings_.to_stored[v]->steps) {
      if (step.forward) {
        work.forward_host_seconds += each * transfers_.LaunchShare(step.forward->bytes);
      }
      if (step.backward && returns) {
        work.backward_host_seconds += each * transfers_.LaunchShare(step.backward->bytes);
      }
    }
  }

  // What Plan.apply has on the host beside the offloaded weights and state themselves.
  void AddHostCopies(int v, const Offload& offload, PerStepWork& per_step) const {
    const Value& value = model_.values[v];
    const double held = reshardings_.held_values[v].bytes;
    const double share = value.gradient ? OptimizerShardBytes(v) : 0;
    if (value.gradient && (offload.optimizer || offload.parameters)) {
      // A gradient that another is added to waits there, in at least fp32.
      const double own = DTypeBytes(model_.tensor(value).type.dtype);
      const double sum = share / own * std::max<double>(own, DTypeBytes(DType::kF32));
      per_step.host_bytes += std::max(sum - per_step.copied_gradient_bytes, 0.0);
    }
    if (!offload.parameters) return;
    per_step.host_bytes += PinnedBytes(held) - held;
    if (value.gradient && reshardings_.to_stored[v]->copies()) {
      // Once a step its shard comes to be gathered, and the result goes back.
      per_step.host_bytes += PinnedBytes(share);
      per_step.copied_weight_bytes += share + held;
    }
  }

  PerStepWork Of(int v, const Offload& offload, const std::map<int, int>& first_stages) const {
    PerStepWork per_step = InOwnType(v, offload, first_stages);
    if (RunsAsModule(job_)) AddHostCopies(v, offload, per_step);
    if (offload.parameters) per_step.host_bytes += std::exchange(per_step.resident[kParameters], 0);
    if (job_.execution().recipe != Recipe::kWide) AddNarrowCopies(v, offload.parameters, per_step);
    return per_step;
  }

  PerStepWork InOwnType(int v, const Offload& offload,
                        const std::map<int, int>& first_stages) const {
    const Value& value = model_.values[v];
    const ValueSharding& own = sharding_.values[v];
    PerStepWork per_step;
    per_step.resident[kParameters] = reshardings_.held_values[v].bytes;
    const DType dtype = model_.tensor(value).type.dtype;
    if (!value.gradient && model_.tensor(value).trainable && model_.training &&
        RunsAsModule(job_)) {
      // Plan.apply keeps it in fp32 all the same, since another call may train it.
      const double wider = std::max(0.0, 1.0 * DTypeBytes(DType::kF32) / DTypeBytes(dtype) - 1);
      per_step.resident[kOptimizerState] = wider * OptimizerShardBytes(v);
    }
    if (!value.gradient && model_.tensor(value).weight() && !value.uses.empty()) {
      per_step.update_seconds =
          RelayoutCost(job_, model_.tensor(value), own.optimizer, topology_).seconds *
          static_cast<double>(model_.micro_batches);
    }
    if (!value.gradient) return per_step;
    const double share = OptimizerShardBytes(v);
    const OptimizerCost optimizer(job_, model_.tensor(value), own.optimizer, topology_, offload);
    per_step.update_seconds = optimizer.compute_seconds;
    per_step.host_bytes = optimizer.host_bytes;
    per_step.host_update_seconds = optimizer.host_seconds;
    per_step.copied_gradient_bytes = optimizer.copied_gradient_bytes;
    per_step.copied_weight_bytes = optimizer.copied_weight_bytes;
    per_step.update_scratch_bytes = optimizer.scratch_bytes;
    for (const auto& [collective, count, seconds] : optimizer.collectives) {
      LoadOn(topology_, collective.axes, per_step.update_collectives) += seconds;
      const bool statistics = collective.kind == CollectiveKind::kAllReduce;
      for (const auto& [rank, stage] : first_stages) {
        calls_->Add({collective, Phase::kUpdate, value.tensor, stage, count, seconds, statistics});
      }
    }
    per_step.resident[kOptimizerState] = optimizer.state_bytes;
    per_step.resident[kGradients] =
        own.gradient_with_optimizer ? share : reshardings_.held_values[v].bytes;
    const Runtime& runtime = topology_.runtime();
    const bool sharded = share < reshardings_.held_values[v].bytes;
    const double kept = runtime.GradientBytes(sharded);
    const bool gathered = reshardings_.to_stored[v]->copies() && !own.gradient_with_optimizer;
    const bool widens =
        dtype == DType::kBF16 || (dtype == DType::kF16 && job_.execution().gradient_type);
    // Plan.apply otherwise has the room for a wide sum, since it keeps no narrow weights.
    const bool apart =
        gathered || (RunsAsModule(job_) && (offload.optimizer || offload.parameters));
    per_step.resident[kGradients] *=
        std::max(widens ? kept / DTypeBytes(dtype) : 1, apart ? SumWidening(job_, dtype) : 1);
    if ((model_.graph.plain_parameters || RunsAsModule(job_)) &&
        reshardings_.to_stored[v]->copies()) {
      // The module's own parameter and gradient are apart from the copies that the step works on.
      per_step.resident[kGatheredWeights] = own.gradient_with_optimizer ? share : 2 * share;
    }
    const RelayoutCost relayout(job_, model_.tensor(value), own.optimizer, topology_);
    per_step.resident[kGatheredWeights] += relayout.bytes;
    per_step.update_seconds += relayout.seconds;
    double& reduced = per_step.reduced_bytes;
    const auto call = [&](const std::optional<Collective>& collective, Phase phase,
                          NetworkLoad& load) {
      if (!collective) return;
      const Collective sent =
          AsSent(*collective, dtype, IsNarrow(model_, value), topology_.runtime());
      if (phase == Phase::kBackward) reduced = std::max(reduced, sent.bytes);
      if (InBucket(value)) return;
      const double seconds = topology_.BucketedSeconds(sent, transfers_.SharedBytes());
      LoadOn(topology_, collective->axes, load) += seconds;
      for (const auto& [rank, stage] : first_stages) {
        calls_->Add(
            {sent, phase, value.tensor, stage, 1, seconds, false, job_.execution().overlap.dp});
      }
    };
    for (const Step& step : reshardings_.to_stored[v]->steps) {
      if (!own.gradient_with_optimizer) {
        call(step.backward, Phase::kBackward, per_step.reductions);
        per_step.update_seconds += step.backward_copy_seconds;
      }
      call(step.forward, Phase::kUpdate, per_step.gathers);
      per_step.update_seconds += step.forward_copy_seconds;
    }
    return per_step;
  }

  const Job& job_;
  const Model& model_;
  const MeshTopology& topology_;
  const Sharding& sharding_;
  const ReshardingGraph& reshardings_;
  const std::vector<BlockOffload>& offload_;
  TransfersInForce transfers_;
  CollectiveCounts* calls_;
};

// The outputs of earlier micro-batches wait for the last. A pipeline hands them to every rank.
double OutputBytes(const Model& model, const Sharding& sharding) {
  const int64_t copies = model.micro_batches - (sharding.staging.pipeline.ranks > 1 ? 0 : 1);
  double bytes = 0;
  for (size_t i = 0; i < sharding.outputs.size(); ++i) {
    const TensorType& type = model.graph.tensors[model.graph.outputs[i]].type;
    if (!type.shape.empty()) bytes += LocalBytes(sharding.outputs[i], type, sharding.mesh);
  }
  return bytes * static_cast<double>(copies);
}

// All that crosses one cut goes in one batch of sends, and shares its time by size.
void ListSends(const Job& job, const Sharding& sharding, const std::vector<BlockTrace>& traces,
               int v, int block, double bytes, bool gradient, CollectiveCounts& calls) {
  const Pipeline& pipeline = sharding.staging.pipeline;
  const int stage = sharding.staging.stage_of[block];
  const int64_t count = job.model.micro_batches;
  for (const Phase phase : {Phase::kForward, Phase::kBackward}) {
    const bool forward = phase == Phase::kForward;
    const double all = forward ? traces[block].arriving_bytes : traces[block].returning_bytes;
    const bool stays = pipeline.RankOf(stage - 1) == pipeline.RankOf(stage);
    if (stays || bytes == 0 || (!forward && !gradient)) continue;
    const double seconds = SendSeconds(job.cluster, pipeline.ranks, pipeline.RankOf(stage - 1),
                                       pipeline.RankOf(stage), all * traces[block].sent_share());
    calls.Add({{CollectiveKind::kSendRecv, 0, bytes * traces[block].sent_share()},
               phase,
               job.model.values[v].tensor,
               forward ? stage - 1 : stage,
               count,
               seconds * static_cast<double>(count) * bytes / all,
               false,
               job.execution().overlap.pp});
  }
}

template <typename Visit>
void ForEachBoundaryTensor(const Model& model, const Sharding& sharding, Visit visit) {
  for (int v = 0; v < model.values.size(); ++v) {
    const Value& value = model.values[v];
    if (value.producer == kNone || value.uses.empty()) continue;
    const int last = model.block_of[value.uses.back().op];
    for (int block = model.block_of[value.producer] + 1; block <= last; ++block) {
      const BoundaryTensor boundary =
          BoundaryTensorAt(model, sharding, v, block).value_or(BoundaryTensor{});
      visit(v, block, LocalBytes(boundary.layout, model.tensor(value).type, sharding.mesh),
            boundary);
    }
  }
}

}  // namespace

void ParameterWork::PutInto(const Model& model, BlockTrace& trace) const {
  trace.per_step = per_step;
  trace.tied = tied;
  SetCopiedWeights(model, copied_bytes, trace);
}

std::vector<ParameterWork> ListParameterWork(const Job& job, const MeshTopology& topology,
                                             const Sharding& sharding,
                                             const ReshardingGraph& reshardings,
                                             const std::vector<BlockOffload>& offload,
                                             CollectiveCounts* calls,
                                             const std::vector<bool>& wanted) {
  const Model& model = job.model;
  const PerStepWorkWriter writer(job, topology, sharding, reshardings, offload, calls);
  std::vector<ParameterWork> work(model.blocks.size());
  const auto wants = [&](const Use& use) { return wanted[model.block_of[use.op]]; };
  for (int v = 0; v < model.values.size(); ++v) {
    const Value& value = model.values[v];
    if (value.producer != kNone || model.tensor(value).role != Role::kParameter) continue;
    if (wanted.empty() || value.uses.empty() || std::ranges::any_of(value.uses, wants)) {
      writer.AddParameter(v, work);
    }
  }
  work.back().per_step.update_collectives.between_nodes += ResultSeconds(job, sharding, topology);
  if (TransfersInForce(job, sharding.staging).by_block) {
    BucketCollectives(job, topology, sharding, reshardings).AddToStep(work);
  }
  return work;
}

double CommonBytes(const Job& job, const Sharding& sharding, const ReshardingGraph& reshardings) {
  const Model& model = job.model;
  double bytes = OutputBytes(model, sharding) + ResultBytes(model, sharding) +
                 FrozenRelayoutBytes(job, sharding);
  for (int v = 0; v < model.values.size(); ++v) {
    if (model.values[v].producer != kNone) continue;
    const Tensor& tensor = model.tensor(model.values[v]);
    if (tensor.role == Role::kParameter) continue;
    bytes += reshardings.held_values[v].bytes *
             static_cast<double>(tensor.batched() ? model.micro_batches : 1);
  }
  const auto shards = [](const ValueSharding& own) {
    return own.optimizer.AxesIn(State::kSplit) != own.stored.AxesIn(State::kSplit);
  };
  const double buffers = job.cluster.runtime.zero_buffer_bytes;
  if (buffers == 0 || std::ranges::none_of(sharding.values, shards)) return bytes;
  return bytes + std::ceil(buffers * TransfersInForce(job, sharding.staging).Growth());
}

void AddBoundaryTensors(const Job& job, const Sharding& sharding, std::vector<BlockTrace>& traces,
                        CollectiveCounts* calls) {
  const Model& model = job.model;
  ForEachBoundaryTensor(
      model, sharding, [&](int v, int block, double bytes, const BoundaryTensor& boundary) {
        const std::vector<Use>& uses = model.values[v].uses;
        const bool recomputes = sharding.staging.recompute[block] == Recompute::kFull;
        BlockTrace& trace = traces[block];
        trace.arriving_bytes += bytes;
        trace.returning_bytes += boundary.gradient ? bytes : 0;
        if (job.cluster.runtime.scatters_sends) {
          const AxisSet alike = boundary.layout.AxesIn(State::kInvariant);
          trace.spared_bytes += bytes - bytes / static_cast<double>(sharding.mesh.GroupSize(alike));
        }
        trace.dropped_bytes += recomputes || std::ranges::any_of(uses, &Use::saved) ? 0 : bytes;
      });
  if (calls == nullptr) return;
  const std::vector<int>& stage_of = sharding.staging.stage_of;
  ForEachBoundaryTensor(
      model, sharding, [&](int v, int block, double bytes, const BoundaryTensor& boundary) {
        if (stage_of[block] != stage_of[block - 1]) {
          ListSends(job, sharding, traces, v, block, bytes, boundary.gradient, *calls);
        }
      });
}

double TiedSeconds(const Cluster& cluster, const Pipeline& pipeline, const std::vector<int>& ranks,
                   double bytes) {
  const auto count = static_cast<double>(ranks.size());
  return 2 * SendSeconds(cluster, pipeline.ranks, ranks.front(), ranks.back(),
                         bytes * (count - 1) / count);
}

}  // namespace shardwright
