#include "strategy/bound/operator_times.h"

#include <limits>

#include "costmodel/kernels/kernels.h"

namespace shardwright {
namespace {

constexpr int kInputBits = std::numeric_limits<unsigned>::digits;

bool HasInput(unsigned inputs, int index) {
  return index >= 0 && index < kInputBits && (inputs >> index & 1) != 0;
}

}  // namespace

OperatorTimes::OperatorTimes(const BoundSetting& setting, const Rule& rule, unsigned weights,
                             const Work& work) {
  for (const bool backward : {false, true}) {
    for (const KernelWork& kernel : backward ? work.backward : work.forward) {
      const double seconds =
          KernelSeconds(setting.alone.device(), setting.runtime(), rule, kernel, backward);
      kernels[backward ? 1 : 0] += seconds;
      if (backward && HasInput(weights, kernel.gradient_of)) deferrable += seconds;
      if (seconds > 0) ++launches;
    }
  }
}

OperatorTimes::OperatorTimes(const BoundSetting& setting, const RuleKernels& whole,
                             unsigned weights, double repeats)
    : launches(whole.all.count) {
  const auto shared = [&](double seconds, double count) {
    return setting.Shared({repeats * seconds, count});
  };
  const double count = whole.all.count - whole.forward.count;
  kernels = {shared(whole.forward.seconds, whole.forward.count),
             shared(whole.all.seconds - whole.forward.seconds, count)};
  if (weights != 0) deferrable = shared(0, count);
  for (int i = 0; i < whole.gradient_seconds.size(); ++i) {
    if (HasInput(weights, i)) deferrable += shared(whole.gradient_seconds[i], 0);
  }
}

void OperatorTimes::AddExchange(const BoundSetting& setting, const Exchange& exchange, int64_t ways,
                                int64_t in_node) {
  const Runtime& runtime = setting.runtime();
  const bool paired = setting.job.execution().overlap.ep && exchange.routing.choices > 0;
  const auto kind = exchange.all_to_all ? CollectiveKind::kAllToAll : CollectiveKind::kAllReduce;
  exchanges[exchange.backward ? 1 : 0] +=
      setting.Unhidden(paired ? runtime.ep_overlap : 0) *
      setting.rates.Seconds({kind, 0, exchange.bytes, exchange.routing}, ways, in_node);
  launches += runtime.collective_launches;
}

void OperatorTimes::AddTo(const BoundSetting& setting, bool host_bound, LoadSum& sum) const {
  const double count = setting.micro_batches();
  for (const bool backward : {false, true}) {
    sum.Add(Going(backward, Load::kKernels), count * kernels[backward ? 1 : 0]);
    sum.Add(Going(backward, Load::kBlocking), count * exchanges[backward ? 1 : 0]);
  }
  sum.Add(Load::kDeferrable, count * deferrable);
  sum.Add(Load::kPaced, count * (host_bound ? launches * setting.alone.host_seconds() : seconds()));
}

unsigned WeightInputs(const Model& model, OpId op) {
  const std::vector<TensorId>& inputs = model.graph.ops[op].inputs;
  unsigned weights = 0;
  for (int i = 0;
       model.rule(op).contracts() && i < std::min<int64_t>(std::ssize(inputs), kInputBits); ++i) {
    if (!model.value(inputs[i]).from_input) weights |= 1U << i;
  }
  return weights;
}

}  // namespace shardwright
