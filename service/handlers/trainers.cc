#include "service/handlers/trainers.h"

#include "base/status.h"
#include "base/thread_pool.h"
#include "formats/export/torchtitan_model.h"
#include "formats/io/json.h"
#include "formats/proto/allocation.h"
#include "formats/text/plan_terms.h"
#include "strategy/trainer_search/trainer_search.h"

namespace shardwright {
namespace {

// By Trainer: its other runtime, which has the fused kernels of NVIDIA's recipes.
constexpr std::array<std::string_view, 2> kTunedRuntimes = {"nemo", "automodel"};

bool IsRuntimeOf(Trainer trainer, std::string_view runtime) {
  return Keyword(runtime) == NameOf(trainer) ||
         Keyword(runtime) == kTunedRuntimes[static_cast<int>(trainer)];
}

// For a list that has been checked.
Choices ListOf(std::string_view text) { return Choices::Parse(text, "").value_or(Choices{}); }

// All the job's settings, as keys that follow a layout's.
Choices SettingsOf(const v1::JobOptions& job, const PlannerResult& result) {
  return ListOf(job.settings()).With(ChosenSettings(result));
}

std::vector<LayoutSpec> LayoutsOfBaselines(const v1::Plan& plan) {
  std::vector<LayoutSpec> layouts;
  for (const v1::Baseline& baseline : plan.baselines()) {
    const Choices choices = ListOf(baseline.layout());
    LayoutSpec spec = choices.OrDefaults();
    spec.micro = choices.micro.value_or(CeilDiv(plan.batch(), spec.dp));
    if (baseline.fits() && std::ranges::count(layouts, spec) == 0) layouts.push_back(spec);
  }
  return layouts;
}

// Megatron's settings serve any script that builds the model. A recipe has to build it itself.
absl::Status CheckRecipeBuilds(const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(const JsonDocument json, JsonDocument::Parse(plan.source().config()));
  google::protobuf::Struct config;
  SW_RETURN_IF_ERROR(json.ReadInto(config));
  const absl::Status status = TorchtitanModel::From(config, plan.options().seq()).status();
  return status.ok() ? status : BadInput(status.message());
}

// What `plan` would give with this trainer as its framework. The runtime is the trainer's.
absl::StatusOr<v1::Baseline> EntryOf(Trainer trainer, const v1::PlanRequest& request,
                                     const v1::Plan& plan, const CallLimits& limits) {
  if (trainer == Trainer::kTorchtitan) SW_RETURN_IF_ERROR(CheckRecipeBuilds(plan));
  SW_ASSIGN_OR_RETURN(SearchSettings own, SearchSettings::Of(request.search(), request.options()));
  if (!IsRuntimeOf(trainer, own.job.runtime())) own.job.clear_runtime();
  Choices fixed = ListOf(own.search.fixed());
  fixed.runtime.reset();
  own.search.set_fixed(fixed.ToString());
  own.search.set_framework(NameOf(trainer));
  own.search.clear_full_sweep();
  SW_ASSIGN_OR_RETURN(own, SearchSettings::Of(own.search, own.job));
  const auto job = std::make_shared<PreparedJob>();
  SW_ASSIGN_OR_RETURN(*job, JobFromProto(request.graph(), request.cluster(), own.job));
  SW_ASSIGN_OR_RETURN(
      const PlannerResult result,
      SearchPrepared(job, own.search, limits, {.start = LayoutsOfBaselines(plan), .quick = true}));
  if (result.caveats.stopped != StopReason::kNone || result.status == PlanStatus::kUnknown) {
    return absl::CancelledError();
  }
  Choices keys = SettingsOf(own.job, result).With(ListOf("runtime=" + own.job.runtime()));
  keys.devices = result.allocation->baseline_devices[0];
  const Evaluation& cost = result.plan.evaluation;
  v1::Baseline entry;
  entry.set_name(NameOf(trainer));
  entry.set_layout(absl::StrCat(result.plan.layout, ",", keys.ToString()));
  entry.set_fits(cost.fits);
  entry.set_step_seconds(cost.step_seconds());
  entry.set_peak_memory_bytes(SaturatingCast(cost.reserved_bytes()));
  return entry;
}

// A trainer builds its own model from the config, so a captured module's plan has no entries.
bool MayHaveEntries(const v1::PlanRequest& request, const v1::Plan& plan) {
  const v1::SearchOptions& search = request.search();
  return request.graph().has_source() && !request.graph().has_capture() && Fits(plan.cost()) &&
         search.framework().empty() && search.pins().empty() && search.mesh_sizes().empty() &&
         !request.options().inference() && !HasFrozenWeights(plan);
}

}  // namespace

absl::StatusOr<SearchSettings> SearchSettings::Of(v1::SearchOptions search, v1::JobOptions job) {
  SW_ASSIGN_OR_RETURN(
      job, WithSettingsOf(search.fixed(), "--fix " + Quote(search.fixed()), std::move(job)));
  const std::optional<Trainer> trainer = ParseTrainer(search.framework());
  if (!trainer) return SearchSettings{std::move(search), std::move(job)};
  const std::string_view name = NameOf(*trainer);
  if (job.runtime().empty()) job.set_runtime(name);
  SW_ASSIGN_OR_RETURN(const Runtime runtime, FindRuntime(job.runtime()));
  if (!IsRuntimeOf(*trainer, runtime.name)) {
    return BadInput("--framework ", name, " has its own costs, and not those of the runtime ",
                    runtime.name, "; leave out --runtime, or give ", name, " or ",
                    kTunedRuntimes[static_cast<int>(*trainer)]);
  }
  job.set_runtime(runtime.name);
  const Choices stated = ListOf(job.settings());
  Choices fixed =
      ListOf(search.fixed()).With({.overlap = stated.overlap, .offload = stated.offload});
  if (job.no_overlap() && !fixed.overlap) fixed.overlap = 0;
  search.set_fixed(fixed.ToString());
  return SearchSettings{std::move(search), std::move(job)};
}

v1::Plan TrainerPlanToProto(PreparedJob job, const v1::Graph& graph, const SearchSettings& settings,
                            const PlannerResult& result) {
  const Choices keys = SettingsOf(settings.job, result);
  keys.Apply(job.cluster.runtime.execution);
  for (ClusterPart& part : job.mixed_parts) keys.Apply(part.cluster.runtime.execution);
  v1::JobOptions options = settings.job;
  options.set_settings(keys.ToString());
  v1::Plan plan = AllocatedPlanToProto(job.job(), job.Parts(), *result.allocation, result.plan,
                                       result.baselines);
  AddJob(job, graph, options, "runtime=" + options.runtime(), {}, plan);
  plan.set_trainer(result.baselines[0].name);
  if (ParseTrainer(plan.trainer()) == Trainer::kTorchtitan && plan.has_source()) {
    if (const absl::Status status = CheckRecipeBuilds(plan); !status.ok()) {
      plan.add_warnings(
          absl::StrCat(status.message(), ", so this layout needs a recipe of your own"));
    }
  }
  return plan;
}

void ReopenChosenSettings(v1::PlanRequest& request) {
  if (!ParseTrainer(request.search().framework())) return;
  Choices settings = ListOf(request.options().settings());
  settings.overlap.reset();
  settings.offload.reset();
  request.mutable_options()->set_settings(settings.ToString());
}

absl::StatusOr<v1::PlanResponse> SearchPlanAndTrainers(const v1::PlanRequest& request,
                                                       const CallLimits& limits,
                                                       const Api::ProgressObserver& observer,
                                                       const PlanObserver& on_best) {
  const CallLimits::Clock::time_point start = CallLimits::Clock::now();
  SW_ASSIGN_OR_RETURN(v1::PlanResponse response, SearchPlan(request, limits, observer, on_best));
  v1::Plan& plan = *response.mutable_plan();
  SW_ASSIGN_OR_RETURN(const CallLimits left, limits.Within(request.search(), start));
  // Each prepares the model again, which cannot be cut short, and takes less than that search did.
  const CallLimits::Clock::time_point now = CallLimits::Clock::now();
  if (!MayHaveEntries(request, plan) || left.OutOfTime() ||
      left.deadline - now < (now - start) / 4) {
    return response;
  }
  constexpr int kCount = kTrainerNames.size();
  const CallLimits each{.threads = std::max(left.threads / kCount, 1),
                        .cancelled = [&] { return left.OutOfTime(); }};
  std::array<absl::StatusOr<v1::Baseline>, kCount> entries;
  ThreadPool(std::min(left.threads, kCount)).ParallelFor(kCount, [&](int i) {
    entries[i] = left.OutOfTime() ? absl::CancelledError()
                                  : EntryOf(static_cast<Trainer>(i), request, plan, each);
  });
  for (const absl::StatusOr<v1::Baseline>& entry : entries) {
    // Bad input means that the trainer cannot run this job.
    if (absl::IsInvalidArgument(entry.status()) || absl::IsCancelled(entry.status())) continue;
    SW_ASSIGN_OR_RETURN(*plan.add_trainers(), entry);
  }
  plan.mutable_search()->set_wall_seconds(
      std::chrono::duration<double>(CallLimits::Clock::now() - start).count());
  return response;
}

}  // namespace shardwright
