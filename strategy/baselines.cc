#include "strategy/baselines.h"

#include <algorithm>

#include "base/status.h"
#include "strategy/conventional.h"
#include "strategy/meshes.h"

namespace shardwright {
namespace {

// Nobody runs Megatron's split over more devices than this.
constexpr int64_t kMaxTensorParallel = 64;
// A lead smaller than this share is rounding, and does not displace a simpler plan.
constexpr double kTie = 1e-9;
// Candidates priced at once; each holds a whole sharding.
constexpr int kBatch = 8;

std::vector<std::pair<std::string, LayoutSpec>> Candidates(int64_t devices) {
  std::vector<std::pair<std::string, LayoutSpec>> all = {{"data_parallel", {.dp = devices}}};
  if (devices > 1) all.emplace_back("fsdp", LayoutSpec{.dp = devices, .zero = 3});
  for (const int zero : {0, 3}) {
    for (int64_t tp = 2; tp <= std::min(devices, kMaxTensorParallel); ++tp) {
      if (devices % tp != 0 || (zero == 3 && tp == devices)) continue;
      for (const bool sp : {false, true}) {
        all.emplace_back(zero == 0 ? "megatron" : "fsdp_tp",
                         LayoutSpec{devices / tp, tp, sp, zero});
      }
    }
  }
  return all;
}

}  // namespace

bool PricedSharding::Beats(const PricedSharding& other) const {
  if (evaluation.fits != other.evaluation.fits) return evaluation.fits;
  if (!evaluation.fits) return evaluation.peak.total() < other.evaluation.peak.total();
  return evaluation.step_seconds() < other.evaluation.step_seconds() * (1 - kTie);
}

absl::StatusOr<std::vector<Baseline>> PriceBaselines(const Job& job,
                                                     const std::optional<Mesh>& mesh,
                                                     ThreadPool& pool,
                                                     const std::function<bool()>& should_stop) {
  const auto candidates = Candidates(job.cluster.devices());
  const auto price = [&](const LayoutSpec& spec) -> absl::StatusOr<std::optional<PricedSharding>> {
    Sharding sharding = ConventionalSharding(job.model, spec);
    if (mesh) {
      const std::optional<MeshChoice> choice = MeshChoice::Of(sharding.mesh, *mesh);
      if (!choice) return std::nullopt;
      sharding = choice->Lift(std::move(sharding));
      // A small batch fills fewer of the finer mesh's axes.
      for (size_t i = 0; i < sharding.outputs.size(); ++i) {
        sharding.outputs[i] =
            FixedEnding(job.model, job.model.graph.outputs[i], *mesh).value_or(sharding.outputs[i]);
      }
    }
    absl::StatusOr<Evaluation> evaluation = Evaluate(job, sharding);
    if (!evaluation.ok()) {
      return absl::InternalError(
          absl::StrCat(spec.ToString(), ": ", evaluation.status().message()));
    }
    return PricedSharding{std::move(sharding), *std::move(evaluation)};
  };
  std::vector<Baseline> baselines;
  for (size_t first = 0; first < candidates.size(); first += kBatch) {
    const int count = static_cast<int>(std::min<size_t>(kBatch, candidates.size() - first));
    std::vector<absl::StatusOr<std::optional<PricedSharding>>> results(count, std::nullopt);
    pool.ParallelFor(count, [&](int i) {
      // The first two are priced whatever the time, so that there is always a plan to return.
      if (first + i < 2 || !should_stop()) results[i] = price(candidates[first + i].second);
    });
    for (int i = 0; i < count; ++i) {
      SW_ASSIGN_OR_RETURN(std::optional<PricedSharding> priced, std::move(results[i]));
      if (!priced) continue;
      const auto& [name, spec] = candidates[first + i];
      if (baselines.empty() || baselines.back().name != name) {
        baselines.push_back({name, spec, *std::move(priced)});
      } else if (priced->Beats(baselines.back().priced)) {
        baselines.back() = {name, spec, *std::move(priced)};
      }
    }
  }
  return baselines;
}

}  // namespace shardwright
