#include "base/status.h"
#include "formats/proto/graph.h"
#include "formats/proto/plan.h"
#include "formats/proto/saved_plan.h"
#include "formats/proto/sharding.h"
#include "formats/proto/units.h"
#include "formats/text/warnings.h"
#include "service/handlers/local_api.h"
#include "strategy/allocation/allocate.h"
#include "strategy/baselines/conventional.h"
#include "strategy/carry_over.h"
#include "strategy/space/layout_check.h"

namespace shardwright {
namespace {

absl::StatusOr<AllocatedPlan> EvaluateListed(const Job& job, ClusterParts parts,
                                             const std::string& text, int threads,
                                             Warnings& warnings) {
  const std::string place = "layout " + Quote(text);
  SW_ASSIGN_OR_RETURN(const Choices given, Choices::Parse(text, place));
  SW_ASSIGN_OR_RETURN(const DeviceChoices devices, At(place, DeviceChoices::From(parts, given)));
  if (devices.grouped) return At(place, EvaluateGroupedLayout(job, parts, given, threads));
  DeviceAllocation allocation = DeviceAllocation::Of(parts, CountByPart(parts, devices.ranges));
  const Workload workload(allocation.Narrow(job), given.attention == 1);
  SW_ASSIGN_OR_RETURN(const LayoutSpec spec, At(place, CompleteLayout(given, workload)));
  SW_ASSIGN_OR_RETURN(EvaluatedSharding evaluated, EvaluateLayout(workload, spec));
  for (const IdleAxis& axis : FindIdleAxes(*evaluated.model, evaluated.sharding)) {
    warnings.push_back(Describe(axis));
  }
  return AllocatedPlan{std::move(allocation), std::move(evaluated)};
}

// Without what shaped the plan's own graph, and is part of any module that has been captured.
v1::JobOptions OptionsForModule(const v1::Plan& plan, const v1::JobOptions& given) {
  v1::Plan module;
  v1::JobOptions& options = *module.mutable_options() = plan.options();
  options.clear_seq();
  options.clear_dims();
  if (RecipeOf(options.dtype()) == Recipe::kWide) options.clear_dtype();
  options.clear_lora();
  options.clear_lora_targets();
  options.clear_freeze();
  options.clear_frozen_dtype();
  options.clear_mtp();
  return WithDefaultsOf(module, given);
}

// Each group keeps its conventional layout, and each block its stage and its recomputation.
absl::StatusOr<AllocatedPlan> CarryGroups(const Job& job, ClusterParts parts,
                                          const SavedPlan& saved) {
  if (saved.prepared.Parts().size() != parts.size()) {
    return BadInput("its groups of devices are those of another cluster");
  }
  SW_RETURN_IF_ERROR(CheckDevices(parts, saved.allocation.devices));
  std::vector<PlannedGroup> groups = saved.allocation.groups;
  for (auto& [group, spec, evaluation] : groups) {
    const Workload workload(job.On(parts[group.devices.part].cluster));
    SW_ASSIGN_OR_RETURN(group.model, CarryBlocks(*group.model, workload));
    const Staging staging = group.sharding.staging;
    spec.fsdp2 = workload.job().cluster.runtime.fsdp2;
    group.sharding = GroupSharding(*group.model, spec, staging.pipeline.ranks > 1);
    group.sharding.staging = staging;
  }
  return EvaluateGroupedPlan(parts, job.optimizer, saved.allocation.grouping, std::move(groups));
}

// The groups that are too full recompute more, a level at a time.
absl::StatusOr<AllocatedPlan> RecoverGroups(const Job& job, ClusterParts parts,
                                            AllocatedPlan plan) {
  for (const Recompute level : {Recompute::kSelective, Recompute::kFull}) {
    if (plan.plan.evaluation.fits || !job.model.training) break;
    const bool chained = plan.allocation.grouping == Grouping::kStages;
    std::vector<PlannedGroup> groups = plan.allocation.groups;
    for (size_t g = 0; g < groups.size(); ++g) {
      const PlannedGroup& full = plan.allocation.groups[g];
      const Staging& staging = full.group.sharding.staging;
      for (size_t b = 0; b < staging.stage_of.size(); ++b) {
        const double bytes = full.evaluation.stages[staging.stage_of[b]].peak_bytes;
        if (bytes <= parts[full.group.devices.part].memory_limit_bytes) continue;
        for (size_t other = 0; other < groups.size(); ++other) {
          Recompute& own = groups[other].group.sharding.staging.recompute[b];
          if ((chained || other == g) && own != Recompute::kFull) own = level;
        }
      }
    }
    SW_ASSIGN_OR_RETURN(plan, EvaluateGroupedPlan(parts, job.optimizer, plan.allocation.grouping,
                                                  std::move(groups)));
  }
  return plan;
}

// A plan that fits the job's memory is kept within it, if that can be done.
absl::StatusOr<AllocatedPlan> CarrySaved(const Job& whole, ClusterParts parts,
                                         const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(const auto saved, SavedPlan::Open(plan));
  if (!plan.allocation().groups().empty()) {
    SW_ASSIGN_OR_RETURN(AllocatedPlan carried, CarryGroups(whole, parts, *saved));
    if (!saved->evaluated.evaluation.fits) return carried;
    return RecoverGroups(whole, parts, std::move(carried));
  }
  SW_ASSIGN_OR_RETURN(DeviceAllocation allocation, DevicesFromProto(parts, plan));
  const Job job = allocation.Narrow(whole);
  SW_RETURN_IF_ERROR(StageMeshFromProto(plan, job.cluster.devices()).status());
  const bool fits = static_cast<double>(plan.cost().peak_memory_bytes()) <= job.memory_limit_bytes;
  SW_ASSIGN_OR_RETURN(EvaluatedSharding carried, CarryOver(saved->evaluated, Workload(job), fits));
  return AllocatedPlan{std::move(allocation), std::move(carried)};
}

}  // namespace

absl::StatusOr<v1::EvaluateResponse> LocalApi::Evaluate(const v1::EvaluateRequest& request) {
  if (!request.has_plan() && !request.has_layout()) {
    return BadInput("give a plan or a layout to evaluate");
  }
  constexpr std::array kTrainers = {"", "megatron", "torchtitan", "deepspeed", "accelerate"};
  if (std::ranges::count(kTrainers, request.trainer()) == 0) {
    return BadInput("trainer is ", Quote(request.trainer()),
                    "; use megatron, torchtitan, deepspeed or accelerate");
  }
  const bool carries =
      request.has_plan() && request.graph().has_capture() && !request.plan().has_capture();
  SW_ASSIGN_OR_RETURN(v1::JobOptions options,
                      WithSettingsOf(request.layout(), "layout " + Quote(request.layout()),
                                     (carries ? OptionsForModule : WithDefaultsOf)(
                                         request.plan(), request.options())));
  Warnings warnings;
  for (const std::string& each : request.warnings()) warnings.push_back(Printable(each));
  if (request.options().dtype().empty() && request.has_plan() &&
      ReplaceFp8(request.plan(), options)) {
    warnings.emplace_back(kFp8Warning);
  }
  SW_ASSIGN_OR_RETURN(const PreparedJob prepared,
                      JobFromProto(request.graph(), request.cluster(), options));
  SW_RETURN_IF_ERROR(InheritBudget(request.plan(), prepared, options));
  const Job job = prepared.job();
  const std::vector<ClusterPart> parts = prepared.Parts();
  SW_ASSIGN_OR_RETURN(
      AllocatedPlan found,
      request.has_plan()
          ? At("plan", (carries ? CarrySaved : EvaluateSaved)(job, parts, request.plan()))
          : EvaluateListed(job, parts, request.layout(), limits_.threads, warnings));
  DeviceAllocation& allocation = found.allocation;
  std::vector<Baseline> baselines;
  if ((request.has_plan() && !carries) || request.baselines()) {
    ThreadPool pool(limits_.threads);
    const DeviceAllocation same = DeviceAllocation::Of(parts, allocation.devices);
    const Workload workload(same.Narrow(job));
    const auto stop = [&] { return limits_.OutOfTime(); };
    SW_ASSIGN_OR_RETURN(const Sweep sweep, SweepLayouts(workload, {.should_stop = stop}, pool));
    SW_ASSIGN_OR_RETURN(baselines, EvaluateBaselines(workload, sweep, std::nullopt, pool, stop));
    if (parts.size() > 1 || same.devices != DevicesByPart(parts)) {
      allocation.baseline_devices.assign(baselines.size(), same.devices);
    }
    std::ranges::move(WarningsOf(SearchCaveats{.unreached_layouts = sweep.unreached}),
                      std::back_inserter(warnings));
  }
  v1::EvaluateResponse response;
  *response.mutable_plan() = AllocatedPlanToProto(job, parts, allocation, found.plan, baselines);
  KeepExactParallelism(request.plan(), *response.mutable_plan());
  AddJob(prepared, request.graph(), options, request.layout(), warnings, *response.mutable_plan());
  if (!request.trainer().empty()) response.mutable_plan()->set_trainer(request.trainer());
  return response;
}

}  // namespace shardwright
