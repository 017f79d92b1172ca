#include "strategy/verdict.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/routes.h"
#include "ops_info/work.h"
#include "strategy/conventional.h"
#include "strategy/phrases.h"

namespace shardwright {
namespace {

// A plan that waits for its host for more of its step than this gets a warning.
constexpr double kMuchWaiting = 0.1;

// What the hosts take to launch the regime's kernels, however they are split.
double LaunchSeconds(const Regime& regime, const Cluster& cluster) {
  const Model& model = *regime.model;
  std::vector<std::pair<size_t, size_t>> kernels;  // By rule, forward and backward.
  kernels.reserve(model.rules.size());
  for (const Rule& rule : model.rules) {
    const Work work = LocalWork(rule, {}, Mesh{});
    kernels.emplace_back(work.forward.size(), work.backward.size());
  }
  size_t launches = 0;
  for (const Block& block : model.blocks) {
    size_t forward = 0;
    size_t backward = 0;
    for (OpId op = block.ops.begin; op < block.ops.end; ++op) {
      if (model.is_view[op]) continue;
      forward += kernels[model.rule_of[op]].first;
      backward += kernels[model.rule_of[op]].second;
    }
    launches += std::max<size_t>(forward, 1) + std::max<size_t>(backward, 1) - 2;
  }
  const Pipeline& pipeline = regime.staging.pipeline;
  const double turns =
      static_cast<double>(model.micro_batches) + (pipeline.ranks - 1.0) / pipeline.chunks;
  return cluster.runtime.host_seconds * static_cast<double>(launches) *
         std::max(turns / pipeline.ranks, 1.0);
}

Warnings ListCaveats(const SearchState& found, const Workload& workload,
                     const PlannerOptions& options, bool closed) {
  Warnings warnings;
  if (options.OutOfTime()) {
    std::string_view cause = "the time limit stopped the search";
    if (options.hurried()) cause = kHurried;
    if (options.cancelled()) cause = kInterrupted;
    warnings.push_back(absl::StrCat(cause, "; this is the best plan so far"));
  }
  if (found.best->evaluation.fits) {
    for (const std::string& idle : WarnOfIdleDevices(*found.best->model, found.best->sharding)) {
      warnings.push_back(idle + "; no plan that was searched is faster for using them");
    }
  } else if (!workload.parts().ok()) {
    warnings.push_back(absl::StrCat("the batch cannot run as micro-batches: ",
                                    workload.parts().status().message()));
  }
  const Evaluation& cost = found.best->evaluation;
  if (cost.fits && cost.host_seconds > kMuchWaiting * cost.step_seconds()) {
    warnings.emplace_back(
        "the step waits for its host to launch kernels, and the search does not prove that it "
        "makes the fewest launches; more work for each device would use it better");
  }
  if (found.sweep.unreached > 0) warnings.push_back(found.sweep.Caveat());
  if (!found.too_large.empty()) {
    warnings.push_back(absl::StrCat("the meshes ", QuoteList(found.too_large, 4),
                                    " are too large to search ",
                                    "for this model, so the bound is loose"));
  }
  if (found.wide && !closed) {
    warnings.emplace_back(
        "the graph is too wide for exact search on some meshes, and the work budget ended before "
        "the gap closed");
  }
  if (found.few_runs) {
    warnings.push_back(absl::StrCat("the search and its bound cover the plans in which each ",
                                    "operator treats the mesh's axes as at most ", kLeanAxes,
                                    " runs of adjacent ones"));
  }
  const int most_axes = MostSearchedAxes(options.mesh);
  if (options.mesh && !CoarseningsOfRank(*options.mesh, most_axes + 1).empty()) {
    warnings.push_back(absl::StrCat("the search and its bound cover the plans in which the mesh's ",
                                    "axes act as at most ", most_axes, " runs of adjacent ones"));
  }
  return warnings;
}

// Whether the search has shown that no plan at all fits.
bool ProvesNoFit(const SearchState& found, const Workload& workload, const Choices& fixed,
                 bool exact) {
  if (workload.TooLarge()) return true;
  const Model& model = workload.job().model;
  const bool alone = (fixed.pp == 1 || model.blocks.size() == 1) &&
                     (fixed.micro_batches == 1 || workload.MicroBatchCounts().size() == 1) &&
                     (fixed.recompute == 0 || !model.training);
  const auto refuted = [](const Candidate& c) {
    return c.visited && (!c.searched || c.bound == kInfinity);
  };
  return alone && exact && found.too_large.empty() &&
         std::ranges::all_of(found.campaigns.front().candidates, refuted);
}

}  // namespace

PlannerResult Conclude(const SearchState& found, const Workload& workload,
                       const PlannerOptions& options, bool exact) {
  PlannerResult result{.plan = *found.best,
                       .objective_seconds = found.BestSeconds(),
                       .floor_seconds = workload.FloorSeconds(),
                       .layouts_priced = found.sweep.priced,
                       .layouts_pruned = found.sweep.pruned,
                       .baselines = found.baselines};
  double bound = kInfinity;
  for (const Campaign& campaign : found.campaigns) {
    const Staging& staging = campaign.regime.staging;
    const double launching = LaunchSeconds(campaign.regime, workload.job().cluster);
    if (found.best->evaluation.fits && campaign.regime.bounds() && found.Leads(campaign)) {
      result.objective_seconds =
          std::min(result.objective_seconds, std::max(campaign.objective, launching));
    }
    for (const Candidate& c : campaign.candidates) {
      if (!c.searched || !campaign.regime.bounds()) continue;
      result.meshes.push_back({c.mesh.searched, staging.pipeline,
                               campaign.regime.model->micro_batches, staging.RecomputedBlocks(),
                               std::max(c.objective, launching),
                               std::max({c.bound, launching, result.floor_seconds})});
      bound = std::min(bound, result.meshes.back().lower_bound_seconds);
    }
  }
  const bool fits = found.best->evaluation.fits;
  const bool refuted = !fits && ProvesNoFit(found, workload, options.fixed, exact);
  if (!refuted && (bound == kInfinity || options.OutOfTime() || !found.too_large.empty())) {
    bound = result.floor_seconds;
  }
  const bool proved = bound >= result.objective_seconds * (1 - solver::kOptimalGap);
  if (fits) {
    result.status = proved ? PlanStatus::kOptimal : PlanStatus::kFeasible;
  } else {
    result.status = refuted ? PlanStatus::kInfeasible : PlanStatus::kUnknown;
  }
  result.lower_bound_seconds = proved ? result.objective_seconds : bound;
  const bool closed = proved || bound >= result.objective_seconds * (1 - options.gap);
  result.warnings = ListCaveats(found, workload, options, closed);
  return result;
}

}  // namespace shardwright
