#include "strategy/search/seeds.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/status.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {
namespace {

constexpr size_t kMostSeeds = 24, kMostQuickSeeds = 6;
// With frozen weights many interleavings come close, and each is a hard choice of what to
// recompute.
constexpr int kMostInterleavingsIfFrozen = 2;

}  // namespace

absl::StatusOr<std::vector<Seed>> PartitionSeeds(const Workload& workload,
                                                 absl::Span<const LayoutSpec> layouts,
                                                 const Choices& fixed, bool quick, ThreadPool& pool,
                                                 const StopCheck& should_stop) {
  const bool frozen = std::ranges::any_of(workload.job().model.graph.tensors, &Tensor::frozen);
  std::vector<LayoutSpec> specs;
  std::map<std::pair<int64_t, int64_t>, int> interleavings;
  for (const LayoutSpec& spec : layouts.subspan(0, quick ? kMostQuickSeeds : kMostSeeds)) {
    const int alike = ++interleavings[{spec.pp, spec.micro_batches}];
    if (!frozen || alike <= kMostInterleavingsIfFrozen) specs.push_back(spec);
  }
  const auto count = static_cast<int>(specs.size());
  std::vector<absl::StatusOr<StagePartition>> partitioned(count, StagePartition{});
  pool.ParallelFor(count, [&](int i) {
    if (should_stop()) return;
    LayoutSpec spec = specs[i];
    if (!fixed.recompute) {
      spec.recompute = Recompute::kFull;  // So that ZeRO 3 regathers all that it reads.
    }
    const FoldedModel& folded = workload.FoldedMicroModel(spec.micro_batches);
    partitioned[i] =
        PartitionSharding(workload.job().With(folded.model), workload.job().model, &folded,
                          ConventionalSharding(folded.model, spec), fixed, should_stop);
  });
  std::vector<Seed> seeds;
  for (int i = 0; i < count; ++i) {
    SW_RETURN_IF_ERROR(partitioned[i].status());
    if (partitioned[i]->excess_bytes > 0) continue;
    seeds.push_back({specs[i], *std::move(partitioned[i])});
    if (!fixed.recompute) seeds.back().spec.recompute = Recompute::kFull;
  }
  std::ranges::stable_sort(seeds, {}, [](const Seed& seed) { return seed.partition.seconds; });
  std::set<std::pair<Pipeline, int64_t>> configs;
  std::erase_if(seeds, [&](const Seed& seed) {
    return !configs.emplace(seed.spec.pipeline(), seed.spec.micro_batches).second;
  });
  return seeds;
}

}  // namespace shardwright
