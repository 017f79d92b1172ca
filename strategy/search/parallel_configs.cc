#include "strategy/search/parallel_configs.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "strategy/baselines/conventional.h"
#include "strategy/baselines/layout_space.h"

namespace shardwright {
namespace {

constexpr size_t kMostConfigs = 4;
constexpr double kNearTheBestSeed = 1.1;
// Where a plan waits for its host for this share of its step, that weight is tried too.
constexpr std::pair<double, double> kHostWeights[] = {{0.01, 1}, {0.25, 10}};
constexpr double kHidings[] = {4, 0};

ParallelConfig ConfigOf(const Workload& workload, const Pipeline& pipeline, int64_t micro_batches,
                        Recompute level) {
  ParallelConfig config{workload.MicroModel(micro_batches)};
  config.staging = EvenStaging(*config.model, pipeline);
  config.staging.recompute = RecomputeLayers(*config.model, level);
  return config;
}

// The counts of micro-batches that `fixed` allows with this pipeline, ascending.
std::vector<int64_t> Counts(const Workload& workload, const Choices& fixed,
                            const Pipeline& pipeline) {
  const int64_t batch = workload.job().model.Batch();
  const int64_t devices = workload.job().cluster.devices() / pipeline.ranks;
  std::vector<int64_t> counts = workload.MicroBatchCounts();
  std::erase_if(counts, [&](int64_t count) {
    const int64_t samples = batch / count;
    const int64_t dp = fixed.micro ? samples / *fixed.micro : fixed.dp.value_or(1);
    const bool micro = !fixed.micro || (samples % *fixed.micro == 0 && devices % dp == 0 &&
                                        dp == fixed.dp.value_or(dp));
    return !micro || !pipeline.CanRun(count) || count != fixed.micro_batches.value_or(count) ||
           (count > 1 && samples < std::max(dp, fixed.ep.value_or(1)));
  });
  return counts;
}

Pipeline SimplestPipeline(const Workload& workload, const Choices& fixed) {
  const LayoutSpec spec = fixed.OrDefaults();
  Pipeline pipeline = spec.pipeline();
  const std::vector<int64_t> depths =
      Divisors(workload.job().cluster.devices() / (spec.dp * spec.tp * spec.cp));
  if ((pipeline.chunks > 1 || pipeline.schedule != Schedule::k1F1B) && !fixed.pp &&
      depths.size() > 1) {
    pipeline.ranks = static_cast<int>(depths[1]);
  }
  return pipeline;
}

}  // namespace

std::vector<const Seed*> PromisingSeeds(const std::vector<Seed>& seeds) {
  std::vector<const Seed*> chosen;
  for (const bool any_depth : {false, true}) {
    for (const Seed& seed : seeds) {
      if (chosen.size() == kMostConfigs ||
          seed.partition.seconds > seeds[0].partition.seconds * kNearTheBestSeed) {
        break;
      }
      const auto like = [&](const Seed* other) {
        return other->spec.pp == seed.spec.pp &&
               (!any_depth || other->spec.micro_batches == seed.spec.micro_batches);
      };
      if (std::ranges::none_of(chosen, like)) chosen.push_back(&seed);
    }
  }
  return chosen;
}

ParallelConfig SimplestConfig(const Workload& workload, const Choices& fixed) {
  const Pipeline pipeline = SimplestPipeline(workload, fixed);
  const std::vector<int64_t> counts = Counts(workload, fixed, pipeline);
  const auto enough = std::ranges::lower_bound(counts, pipeline.ranks);
  const int64_t count = counts.empty() ? 1 : (enough == counts.end() ? counts.back() : *enough);
  return ConfigOf(workload, pipeline, count, fixed.OrDefaults().recompute);
}

ParallelConfig LeanSimplestConfig(const Workload& workload, const Choices& fixed) {
  ParallelConfig config = SimplestConfig(workload, fixed);
  if (!fixed.recompute) config.staging.recompute = RecomputeLayers(*config.model, Recompute::kFull);
  return config;
}

bool HasOneConfig(const Workload& workload, const Choices& fixed) {
  const Model& model = workload.job().model;
  return (fixed.pp == 1 || model.blocks.size() == 1 || workload.job().cluster.devices() == 1) &&
         (fixed.micro_batches == 1 || workload.MicroBatchCounts().size() == 1) &&
         (fixed.recompute == 0 || !model.training);
}

std::vector<ParallelConfig> LeanestConfigs(const Workload& workload, const Choices& fixed) {
  const Pipeline pipeline = SimplestPipeline(workload, fixed);
  const std::vector<int64_t> counts = Counts(workload, fixed, pipeline);
  const Recompute level = fixed.recompute ? fixed.OrDefaults().recompute : Recompute::kFull;
  // The smallest micro-batches, and the smallest that still have a sample for every node.
  const Cluster& cluster = workload.job().cluster;
  const int64_t nodes = CeilDiv(cluster.devices() / pipeline.ranks, cluster.levels[0].size);
  std::set<int64_t> chosen;
  for (const int64_t least : {int64_t{1}, nodes}) {
    const auto beyond = std::ranges::upper_bound(counts, workload.job().model.Batch() / least);
    if (!counts.empty()) chosen.insert(beyond == counts.begin() ? counts[0] : *(beyond - 1));
  }
  std::vector<ParallelConfig> configs;
  configs.reserve(chosen.size());
  for (const int64_t count : chosen) configs.push_back(ConfigOf(workload, pipeline, count, level));
  return configs;
}

std::vector<ParallelConfig> NearbyConfigs(const Workload& workload, const Choices& fixed,
                                          const EvaluatedSharding& plan) {
  const Staging& staging = plan.sharding.staging;
  std::vector<ParallelConfig> configs;
  if (!fixed.recompute && staging.RecomputedBlocks() > 0) {
    Staging half = staging;
    int kept = staging.RecomputedBlocks() / 2;
    for (Recompute& level : half.recompute) {
      if (level != Recompute::kNone && kept-- <= 0) level = Recompute::kNone;
    }
    configs.push_back({plan.model, half});
    half.recompute.assign(half.recompute.size(), Recompute::kNone);
    configs.push_back({plan.model, half});
  }
  const std::vector<int64_t> counts = Counts(workload, fixed, staging.pipeline);
  const auto own = std::ranges::lower_bound(counts, plan.model->micro_batches);
  if (own != counts.begin()) configs.push_back({workload.MicroModel(*(own - 1)), staging});
  if (own != counts.end() && own + 1 != counts.end()) {
    configs.push_back({workload.MicroModel(*(own + 1)), staging});
    if (!fixed.recompute) configs.back().staging.recompute.assign(staging.recompute.size(), {});
  }
  return configs;
}

std::optional<ParallelConfig> ConfigLike(const Workload& workload, const Choices& fixed,
                                         const EvaluatedSharding& plan, int64_t ranks,
                                         int64_t micro_batches) {
  const Model& model = workload.job().model;
  const LayoutSpec spec = fixed.OrDefaults();
  const int64_t most = model.graph.holds_backward ? 1 : std::max(model.LayerCount(), 1);
  if (ranks > fixed.pp.value_or(most) ||
      workload.job().cluster.devices() / ranks % (spec.dp * spec.tp * spec.cp) != 0) {
    return std::nullopt;
  }
  for (Pipeline pipeline : {plan.sharding.staging.pipeline, spec.pipeline()}) {
    pipeline.ranks = static_cast<int>(ranks);
    if ((ranks > 1 || pipeline == Pipeline{}) && pipeline.stages() <= std::ssize(model.blocks) &&
        std::ranges::binary_search(Counts(workload, fixed, pipeline), micro_batches)) {
      return ConfigOf(workload, pipeline, micro_batches, spec.recompute);
    }
  }
  return std::nullopt;
}

std::vector<ParallelConfig> OtherSurrogates(const Job& job, const Choices& fixed,
                                            const EvaluatedSharding& plan, bool all) {
  std::vector<Bias> biases;
  double host_weight = 0;
  for (const auto& [share, weight] : kHostWeights) {
    if (plan.evaluation.host_seconds <= share * plan.evaluation.step_seconds()) continue;
    biases.push_back({.host_weight = host_weight = weight});
  }
  const bool shards = job.model.training && plan.sharding.mesh.devices() > 1;
  for (const double hiding : kHidings) {
    if (shards && job.execution().overlap.dp && (all || hiding > 1)) {
      biases.push_back({.host_weight = host_weight, .hiding = hiding});
    }
  }
  for (int zero = 0; all && shards && !fixed.zero && zero <= 3; ++zero) {
    biases.push_back({.zero = zero});
    if (host_weight == 0) continue;
    biases.push_back({.host_weight = host_weight, .zero = zero});
    biases.push_back({.host_weight = kHostWeights[0].second, .hiding = 0, .zero = zero});
  }
  std::vector<ParallelConfig> configs;
  configs.reserve(biases.size());
  for (const Bias& bias : biases) configs.push_back({plan.model, plan.sharding.staging, bias});
  return configs;
}

std::vector<Pipeline> NearbyPipelines(const Choices& fixed, const EvaluatedSharding& plan) {
  const Pipeline& own = plan.sharding.staging.pipeline;
  std::vector<Pipeline> pipelines = {{own.ranks, own.chunks - 1, own.schedule},
                                     {own.ranks, own.chunks + 1, own.schedule}};
  for (size_t i = 0; i < kScheduleNames.size(); ++i) {
    const auto schedule = static_cast<Schedule>(i);
    pipelines.push_back({own.ranks, IsV(schedule) ? 2 : own.chunks, schedule});
  }
  std::erase_if(pipelines, [&](const Pipeline& other) {
    return other == own || own.ranks == 1 || other.chunks == 0 ||
           other.chunks != fixed.vpp.value_or(other.chunks) ||
           !MayUseSchedule(*plan.model, fixed, other.schedule) ||
           other.stages() > std::ssize(plan.model->blocks) ||
           !other.CanRun(plan.model->micro_batches);
  });
  return pipelines;
}

}  // namespace shardwright
