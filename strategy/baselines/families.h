// The conventional layouts that exist for a job, and the families that baselines are named for.
#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <string_view>
#include <vector>

#include "strategy/space/layout_spec.h"
#include "strategy/space/workload.h"

namespace shardwright {

// `megatron` and `torchtitan` hold what those frameworks can run.
inline constexpr std::array<std::string_view, 6> kFamilies = {
    "data_parallel", "fsdp", "megatron", "fsdp_tp", "torchtitan", "best_conventional"};

std::bitset<kFamilies.size()> FamiliesOf(const LayoutSpec& spec, const Workload& workload);

// For each way to split the operators, its layouts by ascending count of micro-batches. `zero`,
// `recompute` and `vpp` are as fixed, or have their defaults. Where `dp` does not divide the batch,
// some ranks have a sample fewer.
std::vector<std::vector<LayoutSpec>> ListSplits(const Workload& workload, const Choices& fixed,
                                                const std::optional<Mesh>& mesh);

// What the layouts of one split and one count of micro-batches may still choose.
struct Variations {
  Variations(const Model& model, const Choices& fixed, const LayoutSpec& spec);

  int64_t size() const { return std::ssize(zeros) * std::ssize(levels) * std::ssize(vpps); }

  std::vector<int> zeros, vpps;
  std::vector<Recompute> levels;
};

}  // namespace shardwright
