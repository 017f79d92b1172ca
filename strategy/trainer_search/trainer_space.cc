#include "strategy/trainer_search/trainer_space.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/step/optimizer_cost.h"
#include "strategy/space/layout_check.h"

namespace shardwright {

int64_t KeyOf(const Overlap& overlap) {
  return (overlap.tp ? 1 : 0) + (overlap.dp ? 2 : 0) + (overlap.ep ? 4 : 0) + (overlap.pp ? 8 : 0);
}

JobByOverlap::JobByOverlap(const Job& job, const Offload& offload) : job_(job) {
  for (size_t i = 0; i < clusters_.size(); ++i) {
    clusters_[i] = job.cluster;
    Choices{.overlap = i}.Apply(clusters_[i].runtime.execution);
    clusters_[i].runtime.execution.offload = offload;
  }
}

Job JobByOverlap::With(const Overlap& overlap) const { return job_.On(clusters_[KeyOf(overlap)]); }

TrainerSpace::Variant::Variant(const TrainerSpace& space, const Offload& offload)
    : space(space),
      offload(offload),
      jobs(space.workload().job(), offload),
      whole_level(jobs.With({}), {Recompute::kNone}, {}),
      some_layers(jobs.With({}), {Recompute::kNone, Recompute::kFull}, {}) {
  if (!offload.optimizer) return;
  const Job job = jobs.With({});
  const MeshTopology alone(job.cluster, Mesh::Of({1}));
  const Model& model = space.workload().FoldedMicroModel(1).model;
  double least = kInfinity;
  for (const Value& value : model.values) {
    const Tensor& tensor = model.tensor(value);
    if (tensor.role != Role::kParameter || !value.gradient) continue;
    least = std::min(least, OptimizerCost(job, tensor, {}, alone).seconds() / tensor.type.bytes());
  }
  if (least < kInfinity) host_update_seconds = least;
}

TrainerSpace::TrainerSpace(Trainer trainer, const Job& whole, DeviceAllocation devices,
                           const Choices& fixed)
    : trainer_(trainer),
      rules_(TrainerRules::Of(trainer)),
      devices_(std::move(devices)),
      fixed_(fixed),
      workload_(devices_.Narrow(whole), fixed.attention == 1),
      facts_(JobFacts::Of(workload_)),
      layouts_(workload_, WithoutMootKeys(fixed, workload_), std::nullopt, StageSplits::kWeighted),
      unoffloaded_(workload_.job(), {}),
      levels_({fixed.OrDefaults().recompute}) {
  if (facts_.has_experts()) experts_ = FindExperts(workload_.FoldedMicroModel(1).model);
  if (!fixed.recompute) std::ranges::copy(rules_.Levels(facts_), std::back_inserter(levels_));
  for (const std::vector<LayoutSpec>& splits : layouts_.groups()) {
    Group group;
    for (const LayoutSpec& spec : splits) AddSplit(spec, group);
    if (!group.empty()) groups_.push_back(std::move(group));
  }
  Execution execution = workload_.job().execution();
  variants_.emplace_back(*this, execution.offload);
  if (execution.FixesOffload()) return;
  for (const Offload& offload : rules_.Offloads()) {
    execution.offload = offload;
    if (CheckJob(trainer, facts_, execution).ok()) variants_.emplace_back(*this, offload);
  }
}

bool TrainerSpace::Passes(const Objection& objection, int depth) {
  if (objection && depth > objection_depth_) {
    std::tie(objection_, objection_depth_) = std::pair(objection, depth);
  }
  return !objection;
}

void TrainerSpace::AddSplit(const LayoutSpec& spec, Group& group) {
  if (!Passes(rules_.ToSplit(facts_, spec), 0) ||
      !Passes(rules_.ToSettingsOfSplit(spec, workload_.job().execution()), 0)) {
    return;
  }
  if (const int64_t batch = workload_.job().model.Batch(); batch % spec.dp != 0) {
    Passes({"the batch of $0 does not divide among dp=$1 ranks", batch, spec.dp}, 1);
    return;
  }
  Split split{spec, layouts_.ZeroChoicesOf(spec), {}, layouts_.CountsOf(spec)};
  Objection to_zero;
  std::erase_if(split.choices, [&](ZeroChoice own) {
    // Megatron's FSDP has other checkpoints, and no step of it was measured: so only on request.
    if (trainer_ == Trainer::kMegatron && own.zero > 1 && !fixed_.zero) return true;
    to_zero = rules_.ToZero(facts_, spec, own.zero);
    return static_cast<bool>(to_zero);
  });
  if (split.choices.empty()) {
    Passes(to_zero, 2);
    return;
  }
  split.leanest = {split.choices[0].replicate,
                   std::ranges::max(split.choices, {}, &ZeroChoice::zero).zero};
  std::erase_if(split.counts, [&](int64_t count) {
    const auto [entry, added] = stage_layouts_.try_emplace({spec.pp, count});
    for (const RunnableStages& stages :
         added ? layouts_.StagesOf(spec.pp, count) : absl::Span<const RunnableStages>()) {
      entry->second += Passes(rules_.ToPipeline(stages.layout->pipeline, count), 3) ? 1 : 0;
    }
    return entry->second == 0;
  });
  if (!split.counts.empty()) group.push_back(std::move(split));
}

int64_t TrainerSpace::SizeOf(const Split& split, int64_t count) const {
  return std::ssize(split.choices) * stage_layouts_.at({split.spec.pp, count});
}

int64_t TrainerSpace::SizeOf(const Group& group) const {
  int64_t size = 0;
  for (const Split& split : group) {
    for (const int64_t count : split.counts) size += SizeOf(split, count);
  }
  return size;
}

absl::InlinedVector<Overlap, 2> TrainerSpace::OverlapsOf(const LayoutSpec& split) const {
  const Execution& execution = workload_.job().execution();
  if (fixed_.overlap) return {execution.overlap};
  LayoutSpec interleaved = split;
  interleaved.vpp = 2;
  const OverlapSupports supports = rules_.Overlaps(facts_, interleaved, execution);
  const Overlap usual{.tp = supports.tp.possible(), .dp = supports.dp.possible()};
  if (!supports.ep.possible() || split.micro_batches == 1) return {usual};
  return {usual, {usual.tp, usual.dp, true}};
}

Overlap TrainerSpace::Completed(Overlap overlap, const LayoutSpec& spec) const {
  if (fixed_.overlap) return overlap;
  overlap.pp = rules_.Overlaps(facts_, spec, workload_.job().execution()).pp.possible();
  return overlap;
}

absl::StatusOr<SplitProfile> TrainerSpace::Profile(const LayoutSpec& split, int64_t count,
                                                   size_t levels) const {
  std::vector<Recompute> own = levels_;
  own.resize(levels);
  double work = 0;
  absl::StatusOr<SplitProfile> profile = SplitProfile::Of(
      workload_, unoffloaded_.With(OverlapsOf(split)[0]), split, count, own, experts_, work);
  work_ += static_cast<int64_t>(work);
  return profile;
}

absl::StatusOr<const LevelLoads*> TrainerSpace::LoadsOf(const Group& group, bool all_levels) const {
  const absl::StatusOr<LevelLoads>& loads =
      group_loads_.Get({&group, all_levels}, [&]() -> absl::StatusOr<LevelLoads> {
        SW_ASSIGN_OR_RETURN(const SplitProfile profile,
                            Profile(group[0].spec, 1, all_levels ? levels_.size() : 1));
        return profile.WithIdealExperts();
      });
  if (!loads.ok()) return loads.status();
  return &*loads;
}

absl::StatusOr<const LevelLoads*> TrainerSpace::LoadsOf(const Group& group, const LayoutSpec& split,
                                                        const Overlap& overlap) const {
  const int64_t parts = workload_.job().model.Batch() / split.micro;
  if (!workload_.CheckMicroBatches(parts).ok()) return nullptr;
  const absl::StatusOr<LevelLoads>& loads = split_loads_.Get(
      {&group, split.micro, split.ep, split.etp, overlap.ep}, [&]() -> absl::StatusOr<LevelLoads> {
        const absl::StatusOr<SplitProfile>& profile = profiles_.Get(
            {&group, split.micro}, [&] { return Profile(group[0].spec, parts, levels_.size()); });
        SW_RETURN_IF_ERROR(profile.status());
        const ConventionalAxes axes(split);
        return profile->WithExperts(workload_.FoldedMicroModel(split.micro_batches).model, axes,
                                    {unoffloaded_.With(overlap).cluster, axes.mesh});
      });
  if (!loads.ok()) return loads.status();
  return &*loads;
}

}  // namespace shardwright
