#include "strategy/verdict.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/routes.h"
#include "strategy/conventional.h"

namespace shardwright {
namespace {

// A plan that waits for its host for more of its step than this gets a warning.
constexpr double kMuchWaiting = 0.1;

bool WithinGap(double bound, double seconds, double gap) {
  return bound >= seconds * (1 - std::max(gap, solver::kOptimalGap));
}

// On the surrogate, over the meshes that were searched.
double LeastBound(const SearchState& found) {
  double bound = kInfinity;
  for (const Campaign& campaign : found.campaigns) {
    for (const Candidate& c : campaign.candidates) {
      if (c.searched && campaign.regime.bounds()) bound = std::min(bound, c.bound);
    }
  }
  return bound;
}

Warnings ListCaveats(const SearchState& found, const Workload& workload,
                     const PlannerOptions& options) {
  Warnings warnings;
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
        "the step waits for its host to launch kernels; more work for each device would use it "
        "better");
  }
  if (found.sweep.unreached > 0) warnings.push_back(found.sweep.Caveat());
  if (!found.too_large.empty()) {
    warnings.push_back(absl::StrCat("the meshes ", QuoteList(found.too_large, 4),
                                    " are too large to search ", "for this model"));
  }
  if (found.wide && !WithinGap(LeastBound(found), found.Objective(), options.gap)) {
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

// Whether the first campaign's regime is the only one that there is to choose.
bool HasOneRegime(const Workload& workload, const Choices& fixed) {
  const Model& model = workload.job().model;
  return (fixed.pp == 1 || model.blocks.size() == 1 || workload.job().cluster.devices() == 1) &&
         (fixed.micro_batches == 1 || workload.MicroBatchCounts().size() == 1) &&
         (fixed.recompute == 0 || !model.training);
}

// Whether the runtime only adds to the times that the surrogate has for an exact regime.
bool OnlyAddsTime(const Runtime& runtime) {
  return runtime.bucket_bytes == 0 && runtime.backward_overlap == 0 &&
         runtime.reduction_bytes >= Runtime().reduction_bytes;
}

// What the solver has proved of the step time: infinity if nothing fits, and 0 if nothing is
// proved. Its surrogate must be exact, and it must have covered the whole space.
double SolverBound(const SearchState& found, const Workload& workload, const Choices& fixed,
                   bool exact) {
  if (!exact || !HasOneRegime(workload, fixed) || found.campaigns.empty() ||
      !found.too_large.empty() || found.sweep.unreached > 0 ||
      !std::ranges::all_of(found.campaigns.front().candidates, &Candidate::visited)) {
    return 0;
  }
  const double bound = LeastBound(found);
  const bool none_fits = bound == kInfinity && !found.best->evaluation.fits;
  return none_fits || OnlyAddsTime(workload.job().cluster.runtime) ? bound : 0;
}

}  // namespace

PlannerResult Conclude(const SearchState& found, const Workload& workload,
                       const PlannerOptions& options, bool exact) {
  // The evaluator checks the bound as it checks plans: one that a plan refutes is not claimed.
  const bool refuted = found.bound.seconds > found.BestSeconds() * (1 + solver::kOptimalGap);
  const double proved = workload.TooLarge()
                            ? kInfinity
                            : std::max(refuted ? 0 : found.bound.seconds,
                                       SolverBound(found, workload, options.fixed, exact));
  PlannerResult result{.plan = *found.best,
                       // A conventional layout may lie outside the solver's space.
                       .lower_bound_seconds = std::min(proved, found.BestSeconds()),
                       .floor_seconds = found.bound.product_seconds,
                       .layouts_priced = found.sweep.priced,
                       .layouts_pruned = found.sweep.pruned,
                       .baselines = found.baselines,
                       .warnings = ListCaveats(found, workload, options)};
  if (found.best->evaluation.fits) {
    result.status = WithinGap(proved, found.BestSeconds(), options.gap) ? PlanStatus::kOptimal
                                                                        : PlanStatus::kFeasible;
  } else {
    result.status = proved == kInfinity ? PlanStatus::kInfeasible : PlanStatus::kUnknown;
  }
  for (const Campaign& campaign : found.campaigns) {
    const Staging& staging = campaign.regime.staging;
    for (const Candidate& c : campaign.candidates) {
      if (!c.searched || !campaign.regime.bounds()) continue;
      result.meshes.push_back({c.mesh.searched, staging.pipeline,
                               campaign.regime.model->micro_batches, staging.RecomputedBlocks(),
                               c.objective, c.bound});
    }
  }
  return result;
}

}  // namespace shardwright
