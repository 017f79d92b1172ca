#include "strategy/space/savers.h"

#include <algorithm>

#include "costmodel/step/module_storage.h"
#include "costmodel/step/transfers.h"
#include "passes/picked_reruns.h"

namespace shardwright {
namespace {

constexpr double kLargestBucketGrowth = 4;
// Plan.apply's are not tied to its own size, and may hold a whole stage.
constexpr double kLargestOwnBucketBytes = int64_t{1} << 40;

Recompute Both(Recompute a, Recompute b) {
  return static_cast<Recompute>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

// Those of Megatron's modules that cost little to run again, and then with the feed-forward
// network.
void AddModuleSets(const Model& model, std::vector<Recompute>& levels) {
  using enum Recompute;
  const bool experts =
      std::ranges::any_of(model.rules, [](const Rule& rule) { return rule.experts() != nullptr; });
  Recompute cheap = kLayerNorm;
  if (experts) {
    std::vector<Recompute> probe(model.blocks.size());
    probe[probe.size() / 2] = kMlaUpProjection;
    const auto reruns = [](Rerun rerun) { return rerun != Rerun::kNo; };
    if (std::ranges::any_of(PickReruns(model, probe), reruns)) {
      cheap = Both(cheap, kMlaUpProjection);
    }
  }
  levels.push_back(experts ? Both(cheap, kMoeActivation) : cheap);
  levels.push_back(Both(cheap, experts ? Both(kMlp, kMoe) : kMlp));
}

std::vector<Recompute> FreeLevels(const Job& job) {
  std::vector<Recompute> levels = {Recompute::kNone};
  if (!job.model.training) return levels;
  const Runtime& runtime = job.cluster.runtime;
  const bool all = runtime.name == Runtime().name || RunsAsModule(job);
  levels.push_back(Recompute::kSelective);
  if (all || runtime.name == "megatron" || runtime.name == "nemo") {
    AddModuleSets(job.model, levels);
  }
  if (all || runtime.fsdp2) levels.push_back(Recompute::kPerOp);
  levels.push_back(Recompute::kFull);
  return levels;
}

}  // namespace

Savers FreeSavers(const Job& job, const Choices& fixed) {
  Savers savers{fixed.recompute ? std::vector{fixed.OrDefaults().recompute} : FreeLevels(job)};
  if (fixed.offload || job.execution().FixesOffload()) return savers;
  const Model& model = job.model;
  // A graph that holds its own optimizer step changes its parameters on the device.
  const bool state = !model.graph.holds_backward;
  savers.offload = {model.training, model.training && state, state};
  return savers;
}

double LargestBucketBytes(const Job& job, const Choices& fixed) {
  if (const auto stated = job.execution().transfers.bucket_bytes) return *stated;
  const TransfersInForce own(job);
  if (fixed.bucket) return own.bucket_bytes;
  return own.by_block ? kLargestOwnBucketBytes : own.bucket_bytes * kLargestBucketGrowth;
}

}  // namespace shardwright
