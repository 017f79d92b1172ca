// What every part of a relaxation takes as given.
#pragma once

#include "costmodel/step/job.h"
#include "strategy/bound/link_rates.h"
#include "strategy/bound/loads.h"
#include "strategy/search/rule_kernels.h"
#include "strategy/space/savers.h"

namespace shardwright {

struct BoundSetting {
  double devices() const { return static_cast<double>(rates.devices()); }  // Of one stage.
  int ranks() const { return static_cast<int>(job.cluster.devices() / rates.devices()); }
  double micro_batches() const { return static_cast<double>(job.model.micro_batches); }
  double passes() const { return job.model.training ? 2 : 1; }
  const Runtime& runtime() const { return job.cluster.runtime; }
  // What a device takes for its part of kernels that are shared perfectly.
  double Shared(const Kernels& kernels) const {
    return kernels.seconds / devices() + kernels.count * alone.device().launch_seconds;
  }
  // What a collective still adds to the step, if that share of it runs inside kernels.
  double Unhidden(double share) const {
    return 1 - share * (1 - job.cluster.device.overlap_slowdown);
  }
  double UnhiddenOfActivations() const {
    return Unhidden(std::max(runtime().backward_overlap,
                             job.execution().overlap.tp ? runtime().tp_overlap : 0));
  }
  // Of an activation's bytes, what an all-gather moves at least.
  double GatherShare() const {
    return FactsOf(job.execution().recipe).bytes / FactsOf(Recipe::kWide).bytes;
  }

  Job job;  // With a model of one micro-batch.
  LinkRates& rates;
  const MeshTopology& alone;  // One device.
  Offload offload;            // What a plan may offload.
};

}  // namespace shardwright
