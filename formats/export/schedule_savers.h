// What a schedule says of the operators that are replayed, of the state that lies on the host, and
// of the types of gradients and moments.
#pragma once

#include "costmodel/step/job.h"
#include "costmodel/step/resharding_graph.h"
#include "formats/export/exporters.h"

namespace shardwright {

// `schedule` has its values and operators already.
void AddSavers(const Job& job, const Sharding& sharding, const ReshardingGraph& reshardings,
               v1::Schedule& schedule);

}  // namespace shardwright
