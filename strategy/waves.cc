#include "strategy/waves.h"

#include <glog/logging.h>

#include <algorithm>

#include "base/status.h"
#include "costmodel/step/transfers.h"

namespace shardwright {
namespace {

// In the solver's units.
constexpr double kMeshWorkBudget = 4e10, kLeastMeshWorkBudget = 1.5e10;
// A surrogate this far above the best step may still stand for a better one.
constexpr double kSurrogateSlack = 1.04;

}  // namespace

solver::SolveOptions WaveRunner::SolveOptions() const {
  return {.gap = options_.gap,
          .branching_budget = 0,
          .work_budget = kMeshWorkBudget,
          .schedule = {.seed = options_.seed},
          .should_stop = [this] { return ShouldStop(); }};
}

absl::Status WaveRunner::Note(const absl::Status& status, const MeshChoice& mesh) {
  const std::string name = mesh.searched.ToString();
  if (absl::IsResourceExhausted(status)) {
    if (std::ranges::count(found_.too_large, name) == 0) found_.too_large.push_back(name);
    first_refusal_.Update(BadInput("mesh ", name, " is too large to search for this model"));
    return absl::OkStatus();
  }
  if (absl::IsCancelled(status)) return absl::OkStatus();
  if (!absl::IsInvalidArgument(status)) return status;
  first_refusal_.Update(status);
  return absl::OkStatus();
}

solver::SolveOptions WaveRunner::OptionsFor(const ConfigSearch& config_search, size_t wave_size,
                                            double branching_budget) const {
  const ParallelConfig& config = config_search.config;
  solver::SolveOptions options = SolveOptions();
  options.branching_budget = branching_budget;
  options.multipliers = config_search.multipliers;
  // A wave overruns the budget by little. A pipeline's meshes get only a share in any case.
  if (found_.BestSeconds() < kInfinity && branching_budget == 0 &&
      config.staging.pipeline.ranks == 1) {
    const double each = (found_.budget - found_.work) / static_cast<double>(wave_size);
    options.work_budget = std::clamp(each, kLeastMeshWorkBudget, kMeshWorkBudget);
  }
  if (options_.point_budget && ToBeat() < kInfinity) {
    options.work_budget = std::min(options.work_budget, *options_.point_budget);
  }
  const Job& job = workload_.job();
  const bool plain =
      TransfersInForce(job).bucket_bytes == 0 && job.cluster.runtime.backward_overlap == 0;
  const double slack = plain && search_.IsExact(config) ? 1 : kSurrogateSlack;
  options.cutoff = config_search.objective;
  if (config.bias.hiding > 0) {
    options.cutoff = std::min(
        options.cutoff, ToBeat() * slack * config_search.slack * (1 + config.bias.host_weight));
  }
  return options;
}

absl::Status WaveRunner::Fastest(const Wave& wave, bool lean, double branching_budget) {
  std::vector<absl::StatusOr<MeshAttempt>> attempts(wave.size());
  pool_.ParallelFor(static_cast<int>(wave.size()), [&](int i) {
    const auto [config_search, c] = wave[i];
    const Mesh& mesh = c->mesh.searched;
    c->batch_axes =
        lean && mesh.rank() >= kLeanAxes ? BatchAxes(*config_search->config.model, mesh) : 0;
    attempts[i] = search_.Fastest(config_search->config, c->mesh, c->batch_axes,
                                  OptionsFor(*config_search, wave.size(), branching_budget));
  });
  for (size_t i = 0; i < wave.size(); ++i) {
    const auto [config_search, c] = wave[i];
    if (absl::IsCancelled(attempts[i].status())) continue;
    c->visited = true;
    SW_RETURN_IF_ERROR(Note(attempts[i].status(), c->mesh));
    if (attempts[i].ok()) Record(*config_search, *c, *attempts[i], branching_budget > 0);
  }
  return absl::OkStatus();
}

void WaveRunner::Record(ConfigSearch& config_search, Candidate& candidate,
                        const MeshAttempt& attempt, bool branched) {
  const double seconds = attempt.plan ? attempt.plan->evaluation.step_seconds() : kInfinity;
  const Staging& staging = config_search.config.staging;
  VLOG(1) << (config_search.config.bounds() ? "" : "biased, ") << "pp " << staging.pipeline.ranks
          << ", vpp " << staging.pipeline.chunks << ", "
          << config_search.config.model->micro_batches << " micro-batches, "
          << staging.RecomputedBlocks() << " recomputed, mesh "
          << candidate.mesh.searched.ToString() << ": best " << attempt.objective << " s, bound "
          << attempt.bound << " s, step " << seconds << " s, work " << attempt.work;
  found_.work += attempt.work;
  found_.wide |= !attempt.exact;
  found_.few_runs |= attempt.few_runs;
  candidate.searched = true;
  candidate.work = attempt.work;
  candidate.objective = std::min(candidate.objective, attempt.objective);
  // An earlier search may have had fewer strategies.
  candidate.bound = std::max(candidate.whole ? candidate.bound : 0, attempt.bound);
  candidate.whole = candidate.batch_axes == 0;
  candidate.limited |= !attempt.multipliers.empty() || branched;
  if (config_search.config.bounds() && seconds <= ToBeat() * kNearTheBest &&
      attempt.objective < config_search.objective * (1 - options_.gap / 4)) {
    config_search.Want(found_.NewNeighbours(config_search.config, candidate.mesh.searched.sizes,
                                            workload_.job().cluster.Tiers().front().size),
                       seconds);
  }
  if (attempt.objective < config_search.objective || config_search.multipliers.empty()) {
    config_search.multipliers = attempt.multipliers;
  }
  config_search.objective = std::min(config_search.objective, attempt.objective);
  config_search.seconds = std::min(config_search.seconds, seconds);
  if (attempt.plan) found_.Offer(*attempt.plan);
}

absl::Status WaveRunner::Smallest(const ParallelConfig& config, const MeshChoice& mesh) {
  const absl::StatusOr<MeshAttempt> attempt = search_.Smallest(config, mesh, SolveOptions());
  if (!attempt.ok()) return Note(attempt.status(), mesh);
  found_.work += attempt->work;
  if (attempt->plan) found_.Offer(*attempt->plan);
  return absl::OkStatus();
}

}  // namespace shardwright
