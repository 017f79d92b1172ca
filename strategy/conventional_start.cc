#include "strategy/conventional_start.h"

#include <glog/logging.h>

#include "base/status.h"
#include "strategy/search/layout_climb.h"

namespace shardwright {
namespace {

absl::Status SweepForBaselines(const Workload& workload, const Pins& pins, PlannerOptions& options,
                               ThreadPool& pool, SearchState& found,
                               const std::function<void()>& report) {
  const auto offer_baselines = [&](Sweep sweep, bool all, const StopCheck& stop) -> absl::Status {
    found.sweep = sweep;
    if (!all && !sweep.winners.empty()) {
      sweep.winners = {sweep.winners[std::exchange(sweep.leader, 0)]};
    }
    SW_ASSIGN_OR_RETURN(found.baselines,
                        EvaluateBaselines(workload, sweep, options.mesh, pool, stop));
    const std::optional<EvaluatedSharding> earlier = std::exchange(found.best, std::nullopt);
    for (const Baseline& baseline : found.baselines) {
      const EvaluatedSharding& plan = *baseline.evaluated;
      if (pins.HoldIn(*plan.model, plan.sharding)) found.Offer(plan);
    }
    if (earlier) found.Offer(*earlier);  // Last, so that it wins no tie.
    if (found.best) report();
    return absl::OkStatus();
  };
  const StopCheck stop = [&] { return options.OutOfTime(); };
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::pair<std::string, LayoutSpec>> guessed;
  // The guesses come alone, so that there is a plan to return during the sweep.
  const auto on_guess = [&](Sweep sweep) -> absl::Status {
    guessed = sweep.winners;
    SW_RETURN_IF_ERROR(offer_baselines(std::move(sweep), !options.quick, [] { return true; }));
    // Whatever is in hand when the search stops takes about as long as they did to evaluate.
    options.deadline -= std::chrono::steady_clock::now() - start;
    return absl::OkStatus();
  };
  SW_ASSIGN_OR_RETURN(Sweep sweep,
                      SweepLayouts(workload,
                                   {options.fixed, options.mesh, options.full_sweep, stop,
                                    options.quick, options.known_seconds, on_guess},
                                   pool));
  if (sweep.winners == guessed && (stop() || found.baselines.size() == guessed.size())) {
    found.sweep = std::move(sweep);
    return absl::OkStatus();
  }
  return offer_baselines(std::move(sweep), !options.quick, stop);
}

// Of the sweep's layouts, and of those that a climb from `starts` reaches.
absl::Status FindSeeds(const Workload& workload, const PlannerOptions& options,
                       const std::vector<LayoutSpec>& starts, ThreadPool& pool,
                       SearchState& found) {
  const StopCheck stop = [&] { return options.OutOfTime(); };
  const bool swept = !found.sweep.seeds.empty();
  SW_ASSIGN_OR_RETURN(
      std::vector<LayoutSpec> specs,
      ClimbLayouts(workload, starts, {options.fixed, options.mesh, swept, stop}, pool));
  for (const LayoutSpec& spec : found.sweep.seeds) {
    if (std::ranges::count(specs, spec) == 0) specs.push_back(spec);
  }
  SW_ASSIGN_OR_RETURN(found.seeds,
                      PartitionSeeds(workload, specs, options.fixed, options.quick, pool, stop));
  for (const Seed& seed : found.seeds) {
    VLOG(1) << "seed " << seed.spec.ToString() << ": " << seed.partition.seconds << " s";
  }
  return absl::OkStatus();
}

absl::Status OfferBestSeed(const Workload& workload, const Pins& pins,
                           const PlannerOptions& options, ThreadPool& pool, SearchState& found) {
  const StopCheck done = [&] { return found.best ? options.OutOfTime() : options.cancelled(); };
  if (found.seeds.empty() || found.seeds[0].partition.seconds >= found.BestSeconds() || done()) {
    return absl::OkStatus();
  }
  const Seed& seed = found.seeds[0];
  const std::shared_ptr<const Model> model = workload.MicroModel(seed.spec.micro_batches);
  Sharding sharding = LayoutSharding(*model, seed.spec, options.mesh);
  if (!pins.HoldIn(*model, sharding)) return absl::OkStatus();
  sharding.staging = seed.partition.staging;
  SW_ASSIGN_OR_RETURN(EvaluatedSharding plan, workload.EvaluateSharding(model, sharding));
  if (!plan.evaluation.fits) {  // The whole model may need a little more than the folded one.
    double work = 0;
    SW_ASSIGN_OR_RETURN(plan, MeshSearch(workload, pins, options.fixed, pool, done)
                                  .Partitioned({model}, std::move(sharding), work));
  }
  found.Offer(plan);
  return absl::OkStatus();
}

}  // namespace

absl::Status StartFromConventions(const Workload& workload, const Pins& pins,
                                  PlannerOptions& options, ThreadPool& pool, SearchState& found,
                                  const std::function<void()>& report) {
  if (!options.start.empty()) {
    SW_RETURN_IF_ERROR(FindSeeds(workload, options, options.start, pool, found));
    SW_RETURN_IF_ERROR(OfferBestSeed(workload, pins, options, pool, found));
    if (found.BestSeconds() < kInfinity) return absl::OkStatus();
    if (options.known_seconds < kInfinity) {  // The result needs a plan, though it is not wanted.
      const LayoutSpec& spec = options.start[0];
      const std::shared_ptr<const Model> model = workload.MicroModel(spec.micro_batches);
      SW_ASSIGN_OR_RETURN(
          const EvaluatedSharding plan,
          workload.EvaluateSharding(model, LayoutSharding(*model, spec, options.mesh)));
      if (pins.HoldIn(*model, plan.sharding)) {
        found.Offer(plan);
        return absl::OkStatus();
      }
    }
  }
  SW_RETURN_IF_ERROR(SweepForBaselines(workload, pins, options, pool, found, report));
  SW_RETURN_IF_ERROR(FindSeeds(workload, options, found.sweep.seeds, pool, found));
  return OfferBestSeed(workload, pins, options, pool, found);
}

}  // namespace shardwright
