// What one operator takes for one micro-batch, given only how many devices share each factor.
#pragma once

#include <array>

#include "ops_info/work.h"
#include "strategy/bound/setting.h"

namespace shardwright {

struct OperatorTimes {
  // Of its kernels. Each bit of `weights` is an input whose gradient may be deferred.
  OperatorTimes(const BoundSetting& setting, const Rule& rule, unsigned weights, const Work& work);
  // At least, if they are shared perfectly among the devices, of which so many do the same.
  OperatorTimes(const BoundSetting& setting, const RuleKernels& whole, unsigned weights,
                double repeats = 1);

  // One of the operator's own collectives, with `ways` and `in_node` as in LinkRates.
  void AddExchange(const BoundSetting& setting, const Exchange& exchange, int64_t ways,
                   int64_t in_node);
  double seconds() const { return kernels[0] + kernels[1] + exchanges[0] + exchanges[1]; }
  void AddTo(const BoundSetting& setting, bool host_bound, LoadSum& sum) const;  // For the step.

  std::array<double, 2> kernels = {}, exchanges = {};  // Forward and backward.
  double deferrable = 0;                               // Of the backward kernels.
  double launches = 0;
};

// A bit for each input of a product that does not depend on the model's inputs.
unsigned WeightInputs(const Model& model, OpId op);

}  // namespace shardwright
