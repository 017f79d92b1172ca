// How fused kernels read their operands under one sharding. The estimate and the schedule that
// Plan.apply runs both ask here.
#pragma once

#include "costmodel/step/job.h"
#include "costmodel/step/resharding_graph.h"

namespace shardwright {

// Whether Plan.apply passes this attention's keys and values round a ring. That takes the place of
// their paths' last gather, which is of the sequence over the axes that split the queries.
bool PassesKeysRound(const Job& job, const Sharding& sharding, const ReshardingGraph& reshardings,
                     OpId op);

// The steps of a path before the gather that it ends with. Uneven shards may take two steps for
// that gather, so that their gradient is all-reduced.
int StepsBeforeGather(const OperandRead& read);
Layout LayoutBeforeGather(const Model& model, const Sharding& sharding, const Value& value,
                          const OperandRead& read);

// Whether only a chunk of the value exists at a time: it is scores of a fused linear cross-entropy,
// which reach the loss with no change of layout.
bool IsChunked(const Model& model, const Sharding& sharding, const Value& value);

// Whether its readers save a narrow copy in its place. Plan.apply does not if it gathers the value
// again.
bool IsSavedNarrow(const Job& job, const ReshardingGraph& reshardings, int held_value);

}  // namespace shardwright
