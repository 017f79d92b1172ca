// The bucket size and the prefetch depth of a step: the job's settings, or else the plan's choices,
// or else the runtime's own.
//
// Plan.apply's buckets are estimated as they run (buckets.h). Another runtime's constants were
// fitted with its own buckets, and include what those cost. So there a bucket is charged for how it
// differs from them: a smaller one for its launches, and a larger one for the blocks that it makes
// wait for each other.
#pragma once

#include <algorithm>

#include "costmodel/step/job.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/sharding.h"

namespace shardwright {

struct TransfersInForce {
  explicit TransfersInForce(const Job& job, const Staging& staging = {})
      : applied(RunsAsModule(job)),
        // Without overlap, Plan.apply gathers each weight only where it is read.
        own_bucket_bytes(applied && !job.execution().overlap.dp ? 0
                                                                : job.cluster.runtime.bucket_bytes),
        bucket_bytes(job.execution().transfers.bucket_bytes.value_or(
            staging.transfers.bucket_bytes.value_or(own_bucket_bytes))),
        by_block(applied && bucket_bytes > 0),
        prefetch(
            job.execution().transfers.prefetch.value_or(staging.transfers.prefetch.value_or(1))) {}

  // For a parameter's collective that is estimated by itself: the size of the call that it is part
  // of, and its share of that call's launch.
  double SharedBytes() const { return applied ? 0 : bucket_bytes; }
  double LaunchShare(double bytes) const {
    if (applied) return 1;
    const auto share = [&](double bucket) { return bytes >= bucket ? 1 : bytes / bucket; };
    return std::max(share(bucket_bytes) - (own_bucket_bytes > 0 ? share(own_bucket_bytes) : 0),
                    0.0);
  }
  // Blocks travel together until they have so many bytes.
  double JoinedBytes() const {
    return applied ? bucket_bytes : std::max(bucket_bytes - own_bucket_bytes, 0.0);
  }
  // For the buffers that a runtime keeps for its buckets.
  double Growth() const { return own_bucket_bytes > 0 ? bucket_bytes / own_bucket_bytes : 1; }

  bool applied;  // The runtime is Plan.apply,
  double own_bucket_bytes, bucket_bytes;
  bool by_block;  // and it joins each block's collectives.
  int prefetch;
};

}  // namespace shardwright
