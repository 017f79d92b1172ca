#include "strategy/bound/parameter_loads.h"

#include <algorithm>

#include "costmodel/kernels/kernels.h"
#include "costmodel/step/buckets.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/optimizer_cost.h"
#include "passes/kernel_choices.h"

namespace shardwright {

ParameterLoads::ParameterLoads(const BoundSetting& setting, const Value& value, bool exposed,
                               bool host_bound)
    : setting_(setting),
      bytes_(setting.job.model.tensor(value).type.bytes()),
      least_bytes_(bytes_ / setting.devices()),
      trained_(value.gradient),
      saved_(!value.uses.empty() && value.uses[0].saved),
      exposed_(exposed),
      host_bound_(host_bound) {
  const Job& job = setting.job;
  const Runtime& runtime = setting.runtime();
  const Tensor& tensor = job.model.tensor(value);
  const DType dtype = tensor.type.dtype;
  const bool narrow = IsNarrow(job.model, value);
  const auto sent = [&](CollectiveKind kind) {
    return AsSent({kind, 0, 1}, dtype, narrow, runtime).bytes;
  };
  gather_share_ = sent(CollectiveKind::kAllGather);
  // A reader may take a shared parameter from its held layout as it would an activation.
  if (value.shared()) unhidden_ = setting.UnhiddenOfActivations();
  if (!value.shared()) reduction_share_ = sent(CollectiveKind::kReduceScatter);
  if (host_bound && !value.shared() && RunsAsModule(job)) {
    launch_seconds_ =
        kBucketMemberShare * runtime.collective_launches * setting.alone.host_seconds();
  }
  if (narrow && runtime.stores_narrow_weights && !IsQuantized(dtype)) {
    kept_share_ = std::min(FactsOf(job.execution().recipe).bytes / DTypeBytes(dtype), 1.0);
  }
  if (!trained_) return;
  if (dtype == DType::kBF16) {
    gradient_share_ = std::min(runtime.GradientBytes(false), runtime.GradientBytes(true)) / 2;
  }
  sum_share_ = SumWidening(job, dtype);
  const OptimizerCost own(job, tensor, {}, setting.alone, {});
  state_bytes_ = own.state_bytes;
  update_seconds_ = own.compute_seconds;
  // A weight that lies on the host too is not sent back after its update.
  const OptimizerCost offloaded(job, tensor, {}, setting.alone,
                                {.optimizer = true, .parameters = setting.offload.parameters});
  offloaded_bytes_ = offloaded.host_bytes + offloaded.copied_gradient_bytes;
  offloaded_update_seconds_ = offloaded.seconds();
  // FSDP2 keeps the master weights in the others' place, and may make the gradient late.
  if (runtime.fsdp2 && DTypeBytes(dtype) < DTypeBytes(DType::kF32)) {
    state_bytes_ = std::max(state_bytes_ - 2 * bytes_, 0.0);
  }
  if (runtime.fsdp2 && job.model.micro_batches == 1) gradient_share_ = 0;
}

void ParameterLoads::AddTraffic(const Transfer& transfer, const Held& more, const Held& less,
                                LoadSum& sum) const {
  const auto [backward, once, times, rate, early] = transfer;
  const double all = unhidden_ * times * std::max(more.bytes - less.bytes, 0.0);
  const double between =
      unhidden_ * times * std::max(more.in_node - less.in_node, 0.0) * rate.network;
  if (all == 0 && between == 0) return;
  const Load blocking = Going(backward, once ? Load::kOnceBlocking : Load::kBlocking);
  if (!setting_.job.execution().overlap.dp) {
    const double seconds = std::max(all * rate.any, between);
    sum.Add(blocking, seconds);
    if (backward && !once) sum.Add(Load::kDeferrable, seconds);
    return;
  }
  sum.Add(Going(backward, once ? Load::kOnceNetwork : Load::kNetwork), between);
  sum.Add(Going(backward, once ? Load::kOnceBothLinks : Load::kBothLinks), all * rate.both);
  // The two links run side by side, so only one of them counts.
  if (exposed_ && !early) sum.Add(blocking, rate.network > 0 ? between : all * rate.any);
}

void ParameterLoads::AddLaunches(double count, const Held& more, const Held& less,
                                 LoadSum& sum) const {
  if (more.bytes > less.bytes) sum.Add(Load::kPaced, count * launch_seconds_);
}

void ParameterLoads::AddWeights(const Held& needed, const Held& kept, const Held& state,
                                LoadSum& sum) const {
  const double count = setting_.micro_batches();
  const ByteSeconds& ring = setting_.rates.ring();
  AddTraffic({false, false, gather_share_ * count, ring}, needed, kept, sum);
  if (saved_) AddTraffic({true, false, gather_share_ * count, ring, true}, needed, kept, sum);
  if (trained_) AddTraffic({false, true, gather_share_, ring}, kept, state, sum);
  if (trained_) AddLaunches(1, needed, state, sum);
  const auto stays = [&](LoadSum& own) { own.Add(Load::kMemory, kept.bytes * kept_share_); };
  const auto offloaded = [&](LoadSum& own) {
    const double seconds = setting_.job.cluster.device.HostLinkSeconds(kept.bytes * count);
    own.Add(Load::kHostLink, seconds);
    if (setting_.job.model.training) own.Add(Going(true, Load::kHostLink), seconds);
    own.Add(Load::kHostMemory, kept.bytes);
  };
  setting_.offload.parameters ? sum.AddCheaper(stays, offloaded) : stays(sum);
}

void ParameterLoads::AddGradient(const Held& needed, const Held& kept, const Held& state,
                                 LoadSum& sum) const {
  const double count = setting_.micro_batches();
  const ByteSeconds& ring = setting_.rates.ring();
  AddTraffic({true, false, reduction_share_ * count, ring}, needed, kept, sum);
  AddTraffic({true, true, reduction_share_, ring}, kept, state, sum);
  AddLaunches(1, needed, {least_bytes_, least_bytes_}, sum);
  const double widening = state.bytes < kept.bytes ? sum_share_ : 1;
  sum.Add(Load::kMemory, kept.bytes * (widening > 1 ? widening : gradient_share_));
  if (count == 1 || setting_.runtime().fuses_accumulation) return;
  const double adding =
      count * AccumulationSeconds(setting_.alone.device(), 2, kept.bytes, widening);
  sum.Add(Going(true, Load::kKernels), adding);
  const double launching = launch_seconds_ > 0 ? count * setting_.alone.host_seconds() : 0;
  sum.Add(Load::kPaced, host_bound_ ? launching : adding);
}

// The replicas of a state all need its whole gradient.
void ParameterLoads::AddState(const Held& state, LoadSum& sum) const {
  AddTraffic({true, true, reduction_share_ + gather_share_, setting_.rates.summing()}, state,
             {least_bytes_, least_bytes_}, sum);
  const double share = state.bytes / bytes_;
  const auto stays = [&](LoadSum& own) {
    own.Add(Load::kMemory, share * state_bytes_);
    own.Add(Load::kUpdate, share * update_seconds_);
  };
  const auto offloaded = [&](LoadSum& own) {
    own.Add(Load::kHostMemory, share * offloaded_bytes_);
    own.Add(Load::kUpdate, share * offloaded_update_seconds_);
  };
  setting_.offload.optimizer ? sum.AddCheaper(stays, offloaded) : stays(sum);
}

void ParameterLoads::AddLeast(int64_t ways, int64_t in_node, LoadSum& sum) const {
  if (bytes_ == 0) return;
  const double all = least_bytes_ * static_cast<double>(ways);
  const double node = least_bytes_ * (static_cast<double>(ways) / static_cast<double>(in_node));
  const Held needed{all, node}, within{node, node}, sharded{least_bytes_, least_bytes_};
  // Only a state gains by being sharded between nodes and not inside them.
  const std::array<Held, 5> states = {
      {sharded, within, needed, {node, least_bytes_}, {all, least_bytes_}}};
  double least = kInfinity;
  std::array<Held, 3> best = {needed, needed, needed};  // The weights, the gradient and the state.
  for (const Held& state : absl::MakeConstSpan(states).first(trained_ && ways > 1 ? 5 : 1)) {
    std::array<Held, 3> chosen = {needed, needed, state};
    double weights = kInfinity;
    double gradient = trained_ ? kInfinity : 0;
    for (const Held& kept : {needed, within, sharded}) {
      const double own = sum.CostOf([&](LoadSum& s) { AddWeights(needed, kept, state, s); });
      if (own < weights) std::tie(weights, chosen[0]) = std::pair(own, kept);
      if (!trained_ || kept.bytes < state.bytes) continue;
      const double other = sum.CostOf([&](LoadSum& s) { AddGradient(needed, kept, state, s); });
      if (other < gradient) std::tie(gradient, chosen[1]) = std::pair(other, kept);
    }
    const double cost =
        weights + gradient + (trained_ ? sum.CostOf([&](LoadSum& s) { AddState(state, s); }) : 0);
    if (cost < least) std::tie(least, best) = std::pair(cost, chosen);
  }
  AddWeights(needed, best[0], best[2], sum);
  if (!trained_) return;
  AddGradient(needed, best[1], best[2], sum);
  AddState(best[2], sum);
}

}  // namespace shardwright
