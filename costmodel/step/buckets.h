// Which parameters travel together.
//
// A bucket is a run of one stage's blocks. Plan.apply joins its parameters' collectives into one of
// each kind. A bucket then has a layer at least, so that an embedding or a head rides with its
// neighbour. Another runtime's own buckets are part of its constants (transfers.h).
#pragma once

#include <vector>

#include "costmodel/step/collective_counts.h"
#include "costmodel/step/per_step_work.h"
#include "costmodel/step/resharding_graph.h"
#include "costmodel/step/transfers.h"

namespace shardwright {

// What the host takes for each tensor of a bucket, as a share of a collective of its own. From
// bench/launch_cost.py.
inline constexpr double kBucketMemberShare = 0.4;

// Where the buckets of the blocks from `begin` to before `end` are cut.
class BucketCuts {
 public:
  BucketCuts(Traces traces, int begin, int end) : traces_(traces), begin_(begin), end_(end) {}

  // Whether the next block is in this one's bucket.
  [[gnu::always_inline]] bool Joins(int b) {
    const BlockTrace& own = *traces_[b];
    if (own.joined_bytes == 0 || b + 1 == end_) return false;
    if (own.joined_bytes == kInfinity) return Rides(b);
    const double bytes = own.bucketed_bytes();
    return bytes > 0 && bytes < own.joined_bytes && Fills(b);
  }

 private:
  // A longer bucket would keep on the device what is offloaded next to it.
  bool Rides(int b) const {
    const auto copies = [&](int at) {
      return traces_[at]->offloaded_bytes + traces_[at]->forward.copied_bytes > 0;
    };
    return !copies(b) && (b == begin_ || !copies(b - 1));
  }
  bool Fills(int b);  // Whether its bucket still has room.

  Traces traces_;
  int begin_, end_;
  std::vector<bool> joins_;  // From `begin_`, as far as it has been needed.
  double bytes_ = 0;         // Of the bucket that those end in.
};

// Sets each trace's `joined_bytes`. They are infinite where the next block always joins.
void SizeBuckets(const Model& model, const TransfersInForce& transfers,
                 std::vector<BlockTrace>& traces);

// The first block of each bucket.
std::vector<int> BucketStarts(const std::vector<BlockTrace>& traces, const Staging& staging);

// Without a pipeline, the backward pass starts with the layer and the head that the forward pass
// has ended with. So Plan.apply's buckets leave their weights gathered. This is that layer, or else
// the number of blocks.
int FirstKeptBlock(const Job& job, const Staging& staging);
void KeepLastWeights(const Job& job, const Staging& staging, ReshardingGraph& reshardings);

// In a pipeline, a parameter that several blocks read is in no bucket for what it does once a step.
bool IsTiedInPipeline(const Model& model, const Staging& staging, const Value& parameter);

// The collectives of Plan.apply's buckets. It must not outlive its arguments.
class BucketCollectives {
 public:
  BucketCollectives(const Job& job, const MeshTopology& topology, const Sharding& sharding,
                    const ReshardingGraph& reshardings)
      : job_(job), topology_(topology), sharding_(sharding), reshardings_(reshardings) {}

  // Each block takes its own parameters' share: of each micro-batch's, and of the step's.
  void AddToPasses(std::vector<BlockTrace>& traces) const;
  void AddToStep(std::vector<ParameterWork>& work) const;
  // Lists a bucket's call under its largest tensor. The traces must be complete.
  void Count(const std::vector<BlockTrace>& traces, CollectiveCounts& calls) const;

 private:
  struct Call;
  using Calls = std::vector<std::vector<Call>>;  // By block.

  Calls OfPasses() const;
  Calls OfStep() const;
  void Estimate(Calls& calls) const;

  const Job& job_;
  const MeshTopology& topology_;
  const Sharding& sharding_;
  const ReshardingGraph& reshardings_;
};

}  // namespace shardwright
