// Puts a trace together from the play of its passes, its parameters' work, and its offload.
#include "base/status.h"
#include "costmodel/step/buckets.h"
#include "costmodel/step/offload.h"
#include "costmodel/step/tracer.h"
#include "costmodel/step/transfers.h"

namespace shardwright {

absl::StatusOr<std::vector<BlockTrace>> Tracer::Play(const Sharding& sharding,
                                                     CollectiveCounts* calls) {
  return Play(sharding, ShardingChange::kAnything, calls);
}

absl::StatusOr<std::vector<BlockTrace>> Tracer::Play(const Sharding& sharding,
                                                     ShardingChange change,
                                                     CollectiveCounts* calls) {
  SW_RETURN_IF_ERROR(reshardings_.Update(job_.model, sharding, change, paths_));
  KeepLastWeights(job_, sharding.staging, reshardings_);
  std::vector<BlockTrace> traces = PlayPasses(sharding, calls);
  const std::vector<BlockOffload> offload = OffloadInForce(job_, sharding.staging);
  if (change != ShardingChange::kRecomputation || calls != nullptr) {
    parameters_ = ListParameterWork(job_, topology_, sharding, reshardings_, offload, calls);
    common_bytes_ = CommonBytes(job_, sharding, reshardings_);
  }
  if (sharding.staging.pipeline.ranks > 1) AddBoundaryTensors(job_, sharding, traces, calls);
  const TransfersInForce transfers(job_, sharding.staging);
  const BucketCollectives buckets(job_, topology_, sharding, reshardings_);
  if (transfers.by_block) buckets.AddToPasses(traces);
  for (size_t b = 0; b < traces.size(); ++b) {
    BlockTrace& trace = traces[b];
    parameters_[b].PutInto(job_.model, trace);
    trace.forward.AddLaunches(parameters_[b].forward_host_seconds, true);
    trace.backward.AddLaunches(parameters_[b].backward_host_seconds, true);
    trace.PoolHostTime();
    trace.common_bytes = common_bytes_;
    trace.prefetch = transfers.prefetch;
    if (offload.empty()) continue;
    trace.offloaded_bytes = OffloadedBytes(job_, trace, offload[b].activations);
  }
  SizeBuckets(job_.model, transfers, traces);
  if (transfers.by_block && calls != nullptr) buckets.Count(traces, *calls);
  return traces;
}

std::vector<ParameterWork> Tracer::WorkWith(const Sharding& sharding, const BlockOffload& offload,
                                            const std::vector<bool>& wanted) const {
  return ListParameterWork(job_, topology_, sharding, reshardings_,
                           std::vector(wanted.size(), offload), nullptr, wanted);
}

}  // namespace shardwright
