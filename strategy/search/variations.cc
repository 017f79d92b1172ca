#include "strategy/search/variations.h"

#include <algorithm>
#include <numeric>

#include "strategy/baselines/conventional.h"
#include "strategy/search/parallel_configs.h"
#include "strategy/space/savers.h"

namespace shardwright {
namespace {

constexpr double kSomeWaiting = 0.01;  // For the host, as a share of the step.
constexpr double kNearlyFull = 0.9;    // Of the memory limit.

bool WaitsForHost(const EvaluatedSharding& plan) {
  return plan.evaluation.host_seconds > kSomeWaiting * plan.evaluation.step_seconds();
}

bool IsShortOfMemory(const Job& job, const EvaluatedSharding& plan) {
  return Saves(plan.sharding.staging) ||
         plan.evaluation.peak.total() > kNearlyFull * job.memory_limit_bytes;
}

}  // namespace

bool Saves(const Staging& staging) {
  return staging.RecomputedBlocks() > 0 || !staging.offload.empty();
}

std::vector<MeshChoice> PlainMeshes(int64_t devices, int64_t node) {
  std::vector<MeshChoice> meshes = MeshesOfRank(devices, 1);
  for (MeshChoice& mesh : MeshesOfRank(devices, 2)) {
    const bool by_node = mesh.searched.sizes.back() == std::gcd(devices, node);
    meshes.insert(by_node ? meshes.begin() : meshes.end(), std::move(mesh));
  }
  return meshes;
}

std::vector<Savings> SavingsToAssume(const Job& job, const Choices& fixed) {
  const Savers savers = FreeSavers(job, fixed);
  std::vector<Savings> all = {Savings::kAsGiven};
  if (savers.offload.activations) all.push_back(Savings::kOffloadedActivations);
  if (savers.levels.size() > 1) all.push_back(Savings::kRecomputation);
  if (savers.offload.parameters) all.push_back(Savings::kOffloadedState);
  return all;
}

std::vector<Bias> FirstBiases(const EvaluatedSharding& best, Savings savings) {
  const double host_weight = WaitsForHost(best) ? 1 : 0;
  return {{.host_weight = host_weight, .savings = savings},
          {.host_weight = host_weight, .hiding = 0, .savings = savings}};
}

std::vector<Bias> NearbyBiases(const Workload& workload, const Choices& fixed,
                               const EvaluatedSharding& plan, const Bias& bias) {
  const Job& job = workload.job();
  const Mesh& mesh = plan.sharding.mesh;
  std::vector<Bias> biases;
  if (mesh.devices() == 1) return biases;
  biases.push_back(bias);
  const auto vary = [&]<typename T>(T Bias::* field, bool matters, const std::vector<T>& values) {
    for (const T& value : values) {
      Bias other = bias;
      other.*field = value;
      if (matters && std::ranges::count(biases, other) == 0) biases.push_back(other);
    }
  };
  const bool trains = job.model.training;
  const bool short_of_memory = IsShortOfMemory(job, plan);
  const int64_t experts = workload.extents().experts;
  vary(&Bias::host_weight, job.cluster.runtime.host_seconds > 0, {0, 0.3, 1});
  vary(&Bias::host_weight, WaitsForHost(plan), {3, 10});
  vary(&Bias::hiding, job.execution().overlap.dp && (trains || short_of_memory), {0, 0.4, 1, 4});
  vary(&Bias::link_slowness, true, {1, 3, 10});
  vary(&Bias::zero, trains && !fixed.zero, {{}, 0, 1, 2, 3});
  vary(&Bias::savings, short_of_memory, SavingsToAssume(job, fixed));
  vary(&Bias::memory_share, short_of_memory, {0.8, 0.93, 1, 1.15});
  vary(&Bias::ep, experts > 1 && !fixed.ep, {{}, 1, std::gcd(experts, mesh.sizes.back())});
  vary(&Bias::tp, !fixed.tp, {{}, 1, mesh.sizes.back()});
  vary(&Bias::cp, !fixed.cp, {{}, 1});
  vary(&Bias::replicate, trains && !fixed.replicate && mesh.rank() > 1, {{}, 1, mesh.sizes[0]});
  return biases;
}

std::vector<Restaging> NearbyStagings(const Job& job, const Choices& fixed,
                                      const EvaluatedSharding& plan) {
  const Staging& own = plan.sharding.staging;
  std::vector<Restaging> all;
  for (const Pipeline& pipeline : NearbyPipelines(fixed, plan)) {
    Staging& staging = all.emplace_back(EvenStaging(*plan.model, pipeline), fixed).staging;
    staging.recompute = own.recompute;
    staging.transfers = own.transfers;
  }
  if (own.pipeline.ranks > 1 || Saves(own)) all.push_back({own, fixed});
  if (!IsShortOfMemory(job, plan)) return all;
  for (const int depth : {0, 1, 2}) {
    if (job.execution().transfers.prefetch || fixed.prefetch) break;
    if (depth == own.transfers.prefetch.value_or(1)) continue;
    all.emplace_back(own, fixed).staging.transfers.prefetch =
        depth == 1 ? std::nullopt : std::optional(depth);
  }
  const Savers savers = FreeSavers(job, fixed);
  if (!own.offload.empty() && savers.offload != Offload{}) {
    all.emplace_back(own, fixed).fixed.offload = 0;
  }
  if (!Saves(own) || savers.levels.size() == 1) return all;
  for (const Recompute level : savers.levels) {
    Restaging& way = all.emplace_back(own, fixed);
    way.fixed.recompute = static_cast<int64_t>(level);
    way.staging.recompute = RecomputeLayers(*plan.model, level);
  }
  return all;
}

}  // namespace shardwright
