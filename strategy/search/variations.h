// What a search on the simulator tries around a plan. All of it obeys `fixed`.
#pragma once

#include <vector>

#include "strategy/intra_op/mesh_search.h"

namespace shardwright {

// Whether any block recomputes or offloads.
bool Saves(const Staging& staging);

// Those of one and of two axes. The first is cut where the nodes are.
std::vector<MeshChoice> PlainMeshes(int64_t devices, int64_t node);

// From the least to the most.
std::vector<Savings> SavingsToAssume(const Job& job, const Choices& fixed);

// Two that err in opposite ways, for a job whose best plan so far is `best`.
std::vector<Bias> FirstBiases(const EvaluatedSharding& best, Savings savings);

// `bias`, and those that differ from it in one way that matters on the plan's mesh.
std::vector<Bias> NearbyBiases(const Workload& workload, const Choices& fixed,
                               const EvaluatedSharding& plan, const Bias& bias);

// A start for MeshSearch::Partitioned, and the choices that it is held to.
struct Restaging {
  Staging staging;
  Choices fixed;
};

// Other pipelines. Where memory is short, also other depths of prefetch and fewer kinds of saver,
// since the choice among many is only estimated.
std::vector<Restaging> NearbyStagings(const Job& job, const Choices& fixed,
                                      const EvaluatedSharding& plan);

}  // namespace shardwright
