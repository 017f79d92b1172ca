#include "strategy/search_result.h"

#include <algorithm>

#include "costmodel/collectives/resharding_cache.h"
#include "costmodel/step/transfers.h"
#include "strategy/space/savers.h"

namespace shardwright {
namespace {

// A plan that waits for its host for more of its step than this is host-bound.
constexpr double kMuchWaiting = 0.1;

bool WithinGap(double bound, double seconds, double gap) {
  return bound >= seconds * (1 - std::max(gap, solver::kOptimalGap));
}

// On the surrogate, over the meshes that were searched.
double LeastBound(const SearchState& found) {
  double bound = kInfinity;
  for (const ConfigSearch& config_search : found.config_searches) {
    for (const Candidate& c : config_search.candidates) {
      if (c.searched && config_search.config.bounds()) bound = std::min(bound, c.bound);
    }
  }
  return bound;
}

SearchCaveats CaveatsOf(const SearchState& found, const Workload& workload,
                        const PlannerOptions& options) {
  const Evaluation& cost = found.best->evaluation;
  SearchCaveats caveats{
      .host_bound = cost.fits && cost.host_seconds > kMuchWaiting * cost.step_seconds(),
      .unreached_layouts = found.sweep.unreached,
      .skipped_meshes = found.too_large,
      .gap_left_open = found.wide && !WithinGap(LeastBound(found), found.Objective(), options.gap)};
  if (cost.fits) {
    caveats.idle_axes = FindIdleAxes(*found.best->model, found.best->sharding);
  } else {
    caveats.micro_batching = workload.parts().status();
  }
  if (found.few_runs) caveats.operator_runs = kLeanAxes;
  const int most_axes = MostSearchedAxes(options.mesh);
  if (options.mesh && !CoarseningsOfRank(*options.mesh, most_axes + 1).empty()) {
    caveats.mesh_runs = most_axes;
  }
  return caveats;
}

// Whether the runtime only adds to the times that the surrogate has for an exact configuration.
bool OnlyAddsTime(const Job& job) {
  const Runtime& runtime = job.cluster.runtime;
  return TransfersInForce(job).bucket_bytes == 0 && runtime.backward_overlap == 0 &&
         runtime.ReductionBytes() >= Runtime().ReductionBytes();
}

// What the solver has proved of the step time: infinity if nothing fits, and 0 if nothing is
// proved. Its surrogate must be exact, and it must have covered the whole space.
double SolverBound(const SearchState& found, const Workload& workload, const Choices& fixed,
                   bool exact) {
  if (!exact || !HasOneConfig(workload, fixed) || found.config_searches.empty() ||
      !found.too_large.empty() || found.sweep.unreached > 0 ||
      std::ranges::any_of(found.config_searches.front().candidates,
                          [](const Candidate& c) { return !c.visited || c.batch_axes > 0; })) {
    return 0;
  }
  // The solver knows nothing of what offload saves.
  if (FreeSavers(workload.job(), fixed).offload != Offload{} &&
      std::ranges::any_of(found.config_searches.front().candidates, &Candidate::limited)) {
    return 0;
  }
  const double bound = LeastBound(found);
  const bool none_fits = bound == kInfinity && !found.best->evaluation.fits;
  return none_fits || OnlyAddsTime(workload.job()) ? bound : 0;
}

}  // namespace

PlannerResult MakeResult(const SearchState& found, const Workload& workload,
                         const PlannerOptions& options, bool exact) {
  // The evaluator checks the bound as it checks plans: one that a plan refutes is not claimed.
  const bool refuted = found.bound.seconds > found.BestSeconds() * (1 + solver::kOptimalGap);
  const double proved = workload.TooLarge(options.fixed)
                            ? kInfinity
                            : std::max(refuted ? 0 : found.bound.seconds,
                                       SolverBound(found, workload, options.fixed, exact));
  PlannerResult result{.plan = *found.best,
                       // A conventional layout may lie outside the solver's space.
                       .lower_bound_seconds = std::min(proved, found.BestSeconds()),
                       .floor_seconds = found.bound.product_seconds,
                       .layouts_evaluated = found.sweep.evaluated,
                       .layouts_pruned = found.sweep.pruned,
                       .baselines = found.baselines,
                       .caveats = CaveatsOf(found, workload, options)};
  for (const Seed& seed : found.seeds) result.seeds.push_back(seed.spec);
  if (found.best->evaluation.fits) {
    result.status = WithinGap(proved, found.BestSeconds(), options.gap) ? PlanStatus::kOptimal
                                                                        : PlanStatus::kFeasible;
  } else {
    result.status = proved == kInfinity ? PlanStatus::kInfeasible : PlanStatus::kUnknown;
  }
  for (const ConfigSearch& config_search : found.config_searches) {
    const Staging& staging = config_search.config.staging;
    for (const Candidate& c : config_search.candidates) {
      if (!c.searched || !config_search.config.bounds()) continue;
      result.meshes.push_back({c.mesh.searched, staging.pipeline,
                               config_search.config.model->micro_batches,
                               staging.RecomputedBlocks(), c.objective, c.bound});
    }
  }
  return result;
}

}  // namespace shardwright
