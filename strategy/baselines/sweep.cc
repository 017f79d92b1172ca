#include "strategy/baselines/sweep.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "strategy/baselines/split_sweep.h"

namespace shardwright {
namespace {

// In the solver's units, of which a core does about 10^10 a second.
constexpr double kWorkBudget = 3e11;
// Splits evaluated at once. They do not see each other's results, whatever the threads.
constexpr size_t kWave = 16;
constexpr double kFurthestSeed = 1.15;  // Times the best.

// A guess at the step's length, which only orders the splits. Data parallelism comes first.
double Promise(const std::vector<LayoutSpec>& split, int64_t node) {
  const LayoutSpec& spec = split.back();
  if (spec.tp * spec.pp * spec.cp * spec.ep == 1) return 0;
  const auto number = [](int64_t value) { return static_cast<double>(value); };
  const double bubble = number(spec.pp - 1) / number(4 * spec.micro_batches);
  const double splitting = 0.03 * std::log2(number(spec.tp * spec.cp)) + (spec.tp > node ? 1 : 0);
  const double idle = number(spec.dp * spec.micro * spec.micro_batches);
  return (1 + bubble) * (1 + splitting) * idle;
}

}  // namespace

absl::StatusOr<Sweep> SweepLayouts(const Workload& workload, const SweepOptions& options,
                                   ThreadPool& pool) {
  std::vector<std::vector<LayoutSpec>> splits = ListSplits(workload, options.fixed, options.mesh);
  std::ranges::stable_sort(splits, {}, [&](const std::vector<LayoutSpec>& split) {
    return Promise(split, workload.job().cluster.levels[0].size);
  });
  SplitResults all;
  for (size_t first = 0; first < splits.size(); first += kWave) {
    const auto count = static_cast<int>(std::min(kWave, splits.size() - first));
    std::vector<SplitResults> found(count, {all.leaders});
    std::vector<absl::Status> statuses(count);
    pool.ParallelFor(count, [&](int i) {
      SweepOptions own = options;
      own.should_stop = [&] {
        const bool spent = all.work >= kWorkBudget || found[i].work >= kWorkBudget / kWave;
        return (spent && !options.full) || options.should_stop();
      };
      statuses[i] = SweepSplit(workload, own, splits[first + i], first + i == 0, found[i]);
    });
    for (int i = 0; i < count; ++i) {
      SW_RETURN_IF_ERROR(statuses[i]);
      all.Add(found[i]);
    }
  }
  VLOG(1) << "sweep: " << splits.size() << " splits, " << all.evaluated << " layouts evaluated, "
          << all.pruned << " pruned, work " << all.work;
  Sweep sweep{.evaluated = all.evaluated, .pruned = all.pruned, .unreached = all.unreached};
  EvaluatedLayout best;
  for (size_t family = 0; family < kFamilies.size(); ++family) {
    const EvaluatedLayout& leader = all.leaders[family];
    if (leader.bytes == kInfinity) continue;
    if (leader.Beats(best)) std::tie(best, sweep.leader) = std::pair(leader, sweep.winners.size());
    sweep.winners.emplace_back(kFamilies[family], leader.spec);
  }
  std::vector<EvaluatedLayout> seeds;
  seeds.reserve(all.seeds.size());
  for (const auto& [config, seed] : all.seeds) seeds.push_back(seed);
  std::ranges::stable_sort(
      seeds, {}, [](const EvaluatedLayout& seed) { return std::pair(seed.seconds, seed.bytes); });
  for (const EvaluatedLayout& seed : seeds) {
    if (seed.seconds <= seeds[0].seconds * kFurthestSeed) sweep.seeds.push_back(seed.spec);
  }
  return sweep;
}

}  // namespace shardwright
