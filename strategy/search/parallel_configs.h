// Which micro-batches, pipelines and recomputation are worth an operator-level search, and on which
// meshes.
#pragma once

#include <optional>
#include <vector>

#include "strategy/intra_op/mesh_search.h"
#include "strategy/search/seeds.h"

namespace shardwright {

// The first few that are near the best, preferring those of different pipeline depths. No two have
// the same depth and micro-batches.
std::vector<const Seed*> PromisingSeeds(const std::vector<Seed>& seeds);

// With one stage, one micro-batch and no recomputation, as far as `fixed` allows.
ParallelConfig SimplestConfig(const Workload& workload, const Choices& fixed);
// The same, with every layer recomputed if `fixed` allows that.
ParallelConfig LeanSimplestConfig(const Workload& workload, const Choices& fixed);

// Whether that is the only one that there is to choose.
bool HasOneConfig(const Workload& workload, const Choices& fixed);

// Those in which least memory is likely to be found. They do not depend on the job's limit.
std::vector<ParallelConfig> LeanestConfigs(const Workload& workload, const Choices& fixed);

// Around the configuration of a plan: with less recomputed, and with larger or smaller
// micro-batches.
std::vector<ParallelConfig> NearbyConfigs(const Workload& workload, const Choices& fixed,
                                          const EvaluatedSharding& plan);

// With so many ranks and micro-batches, if `fixed` allows them, and the plan's schedule if that can
// run them.
std::optional<ParallelConfig> ConfigLike(const Workload& workload, const Choices& fixed,
                                         const EvaluatedSharding& plan, int64_t ranks,
                                         int64_t micro_batches);

// The plan's own, under surrogates that err in other ways. With `all`, under each stage of ZeRO
// too.
std::vector<ParallelConfig> OtherSurrogates(const Job& job, const Choices& fixed,
                                            const EvaluatedSharding& plan, bool all);

// With the next larger and smaller number of stages at each rank, and with the other schedules.
std::vector<Pipeline> NearbyPipelines(const Choices& fixed, const EvaluatedSharding& plan);

}  // namespace shardwright
