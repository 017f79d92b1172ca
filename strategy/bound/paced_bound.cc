#include "strategy/bound/paced_bound.h"

#include <algorithm>

namespace shardwright {
namespace {

constexpr int kMostPacedRounds = 7;
constexpr double kPacedTolerance = 0.005;
// A block that waits for its host moves its weight this far toward 1. At 1, repeating all work on
// every device would be free.
constexpr double kPaceStride = 0.65;

}  // namespace

PacedBound::PacedBound(BoundSetting setting, std::shared_ptr<const Model> model)
    : model_(std::move(model)),
      setting_{setting.job.With(*model_), setting.rates, setting.alone, setting.offload},
      round_trip_(model_->micro_batches < setting_.ranks()),
      tree_(setting_, !round_trip_, ParameterMultipliers()),
      sides_(model_->blocks.size()) {
  const Cluster& cluster = setting_.job.cluster;
  for (const Kernels& block : KernelsByBlock(*model_, cluster, KernelsByRule(*model_, cluster))) {
    const double host = (block.count - setting_.passes()) * setting_.alone.host_seconds();
    paces_.push_back(host > setting_.Shared(block) ? kPaceStride : 0);
  }
}

// For one micro-batch. In a pipeline, a rank may wait for its parameters while it is idle anyway.
Loads PacedBound::ParameterMultipliers() const {
  Loads multipliers;
  if (round_trip_) return multipliers;
  const double each = 1 / setting_.micro_batches();
  multipliers[Load::kUpdate] = each;
  for (const bool backward : {false, true}) {
    multipliers[Going(backward, Load::kBlocking)] = each;
    if (setting_.ranks() == 1) multipliers[Going(backward, Load::kOnceBlocking)] = each;
  }
  return multipliers;
}

void PacedBound::Raise() {
  DegreeTree::Solution least = tree_.Least(paces_);
  // The first kernel of a pass is queued while the block before still runs.
  const double queued = setting_.passes() * setting_.alone.host_seconds();
  double more = 0;  // What this solution would cost more under its own best weights.
  for (size_t b = 0; b < paces_.size(); ++b) {
    DeviceAndHost own = least.blocks[b];
    own.host -= queued;
    least.cost -= paces_[b] * queued;
    more += std::max(own.host, own.device) - own.Mean(paces_[b]);
    auto& [host, device] = sides_[b];
    (own.host > own.device ? host : device) = own;
    if (!host) {
      paces_[b] = 0;
    } else if (!device) {
      paces_[b] += kPaceStride * (1 - paces_[b]);
    } else {
      const double slopes = (host->host - host->device) - (device->host - device->device);
      paces_[b] = std::clamp((device->device - host->device) / slopes, 0.0, 1.0);
    }
  }
  seconds_ = std::max(seconds_, least.cost);
  done_ = ++rounds_ == kMostPacedRounds || least.cost + more <= seconds_ * (1 + kPacedTolerance);
}

double PacedBound::Seconds(const ScheduleFacts& facts, const Loads& overhead,
                           double travelling) const {
  const double busy = overhead[Load::kBlocking] + overhead[Going(true, Load::kBlocking)];
  const double turns = facts.micro_batches / facts.ranks;
  if (round_trip_) return seconds_ + busy / turns + travelling;
  return turns * seconds_ + busy + overhead[Load::kIdle] + overhead[Load::kOnceBlocking];
}

}  // namespace shardwright
