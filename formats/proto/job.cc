#include "formats/proto/job.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "costmodel/profiles/runtimes.h"
#include "costmodel/step/sharding.h"
#include "formats/proto/cluster.h"
#include "formats/proto/graph.h"
#include "formats/proto/runnable.h"
#include "formats/proto/units.h"
#include "formats/text/plan_settings.h"
#include "formats/text/warnings.h"
#include "passes/micro_batch.h"
#include "strategy/space/layout_spec.h"

namespace shardwright {
namespace {

// Only the ranges that make sense: a file may have been edited.
CalibrationRecord CalibrationFromProto(const v1::Calibration& given) {
  CalibrationRecord record;
  for (const v1::Calibration::Figure& each : given.figures()) {
    record.constants.push_back({each.owner(), each.field(), each.value()});
  }
  for (const v1::Calibration::Fit& fit : given.fits()) {
    // The subject of steps on another device names it.
    record.fits.push_back(
        {fit.runtime(), fit.subject() == "steps", fit.timings(), fit.expected_error()});
    for (const v1::Calibration::Range& range : fit.ranges()) {
      if (range.least() > 0 && range.least() <= range.most() &&
          std::isfinite(range.least() + range.most())) {
        record.fits.back().ranges.push_back({range.quantity(), range.least(), range.most()});
      }
    }
  }
  if (given.steps().empty()) return record;
  const auto [least, most] =
      std::ranges::minmax(given.steps(), {}, &v1::Calibration::Step::measured_seconds);
  if (least.measured_seconds() > 0) {
    record.step_seconds = Range{"step time", least.measured_seconds(), most.measured_seconds()};
  }
  return record;
}

absl::StatusOr<Choices> ParseSettings(const std::string& text) {
  const std::string place = "--settings " + Quote(text);
  SW_ASSIGN_OR_RETURN(const Choices settings, Choices::Parse(text, place));
  if (settings.ToString() == settings.Settings().ToString()) return settings;
  return BadInput(place, ": its keys are overlap, offload, bucket, prefetch, compile, ",
                  "cuda_graphs and fused_loss; give the others in --fix or --layout");
}

absl::StatusOr<std::optional<DType>> StateType(std::string_view flag, const std::string& text) {
  if (text.empty()) return std::nullopt;
  const absl::StatusOr<DType> type = ParseDType(text);
  if (type.ok() && (*type == DType::kF32 || *type == DType::kBF16)) return *type;
  return BadInput(flag, " is ", Quote(text), "; use fp32 or bf16",
                  type.ok() ? "" : Suggestion(text, {"fp32", "bf16"}));
}

// The largest published batches have about 2^27 tokens, and 2^16 samples that are sequences.
void WarnIfBatchIsInTokens(const v1::JobOptions& options, v1::Plan& plan) {
  constexpr double kMostTokens = 1 << 28, kMostSamples = 1 << 17;
  const auto samples = static_cast<double>(options.batch());
  const double tokens = samples * static_cast<double>(options.seq());
  if (samples < kMostSamples || tokens < kMostTokens) return;
  plan.add_warnings(absl::StrCat("--batch counts samples, so a step has ", FormatCount(tokens),
                                 " tokens; for a batch of ", FormatCount(samples),
                                 " tokens, give --batch-tokens ", options.batch()));
}

bool HasOwnMoments(v1::Optimizer optimizer) {
  return optimizer == v1::OPTIMIZER_ADAFACTOR || optimizer == v1::OPTIMIZER_ADAMW_8BIT;
}

absl::StatusOr<Execution> ExecutionOf(const v1::JobOptions& options, const Runtime& runtime) {
  Execution execution{.overlap = {runtime.overlaps_tp, runtime.overlaps, false, runtime.overlaps},
                      .recipe = RecipeOf(options.dtype())};
  SW_ASSIGN_OR_RETURN(const Choices settings, ParseSettings(options.settings()));
  if (options.no_overlap() && settings.overlap.value_or(0) != 0) {
    return BadInput("give --no-overlap or the key overlap, not both");
  }
  settings.Apply(execution);
  if (options.no_overlap()) execution.overlap = {};
  SW_ASSIGN_OR_RETURN(execution.gradient_type, StateType("--grad-dtype", options.grad_dtype()));
  SW_ASSIGN_OR_RETURN(const auto moments,
                      StateType("--optimizer-state", options.optimizer_state()));
  execution.moment_type = moments.value_or(DType::kF32);
  if (execution.moment_type != DType::kF32 && HasOwnMoments(options.optimizer())) {
    return BadInput(
        "--optimizer-state is for adamw and muon; adafactor and adamw-8bit have moments of their "
        "own");
  }
  if (const double ratio = options.expert_imbalance(); ratio != 0) {
    if (!(ratio >= 1 && std::isfinite(ratio))) {
      return BadInput("--expert-imbalance is ", ratio,
                      "; give the busiest device's tokens over the mean, which is 1 or more");
    }
    execution.expert_imbalance = ratio;
  }
  return execution;
}

absl::Status ApplyOptions(const v1::JobOptions& options, Runtime& runtime) {
  SW_ASSIGN_OR_RETURN(runtime.execution, ExecutionOf(options, runtime));
  if (options.inference()) runtime = runtime.ForInference();
  return absl::OkStatus();
}

// None, if the cluster is uniform.
absl::StatusOr<std::vector<ClusterPart>> MixedPartsOfJob(const v1::Cluster& cluster,
                                                         const v1::JobOptions& options) {
  if (cluster.parts().empty()) return std::vector<ClusterPart>();
  if (!options.runtime().empty()) SW_RETURN_IF_ERROR(FindRuntime(options.runtime()).status());
  SW_ASSIGN_OR_RETURN(
      std::vector<ClusterPart> parts,
      At("cluster", PartsFromProto(cluster, options.nic_gbps(), options.runtime())));
  for (ClusterPart& part : parts) SW_RETURN_IF_ERROR(ApplyOptions(options, part.cluster.runtime));
  return parts;
}

// The error of a plan on several parts is the largest of theirs.
void AddAccuracy(const PreparedJob& job, v1::Plan& plan) {
  v1::Accuracy& accuracy = *plan.mutable_accuracy();
  if (job.mixed_parts.empty()) accuracy = AccuracyToProto(job, job.cluster, plan);
  int used = 0;
  for (int i = 0; i < job.mixed_parts.size(); ++i) {
    if (plan.allocation().devices(i) == 0) continue;
    const v1::Accuracy own = AccuracyToProto(job, job.mixed_parts[i].cluster, plan);
    if (++used == 1 || own.expected_error() > accuracy.expected_error()) accuracy = own;
  }
  if (used < 2 && plan.allocation().groups().empty()) return;
  accuracy.set_measured(false);
  *accuracy.mutable_basis() += "; no step on unlike groups of devices was measured";
}

}  // namespace

absl::StatusOr<v1::JobOptions> WithSettingsOf(std::string_view list, const std::string& place,
                                              v1::JobOptions options) {
  SW_ASSIGN_OR_RETURN(const Choices choices, Choices::Parse(list, place));
  SW_ASSIGN_OR_RETURN(const Choices earlier, ParseSettings(options.settings()));
  options.set_settings(earlier.With(choices).Settings().ToString());
  if (!choices.runtime) return options;
  const std::string& name = KnownRuntimes()[*choices.runtime].name;
  if (!options.runtime().empty() && Keyword(options.runtime()) != Keyword(name)) {
    return BadInput(place, " names one runtime, and --runtime names ", Quote(options.runtime()));
  }
  options.set_runtime(name);
  return options;
}

v1::JobOptions WithDefaultsOf(const v1::Plan& plan, const v1::JobOptions& given) {
  v1::JobOptions options = plan.options();
  options.clear_memory_limit_bytes();
  options.clear_reserve_bytes();
  options.clear_nic_gbps();
  options.clear_tokens();
  options.clear_price();
  if (given.batch_tokens() != 0) options.clear_batch();
  if (!given.lora_targets().empty()) options.clear_lora_targets();
  if (!given.freeze().empty()) options.clear_freeze();
  if (HasOwnMoments(given.optimizer())) options.clear_optimizer_state();
  options.MergeFrom(given);
  absl::StatusOr<Choices> saved = ParseSettings(plan.options().settings());
  const absl::StatusOr<Choices> later = ParseSettings(given.settings());
  if (!saved.ok() || !later.ok()) return options;  // The job refuses them.
  if (given.no_overlap()) saved->overlap.reset();
  if (later->overlap) options.set_no_overlap(given.no_overlap());
  options.set_settings(saved->With(*later).ToString());
  return options;
}

absl::StatusOr<Cluster> ClusterOfJob(const v1::Cluster& cluster, const v1::JobOptions& options) {
  if (!options.runtime().empty()) SW_RETURN_IF_ERROR(FindRuntime(options.runtime()).status());
  SW_ASSIGN_OR_RETURN(
      Cluster own, At("cluster", ClusterFromProto(cluster, options.nic_gbps(), options.runtime())));
  SW_RETURN_IF_ERROR(ApplyOptions(options, own.runtime));
  return own;
}

absl::StatusOr<PreparedJob> JobFromProto(const v1::Graph& graph, const v1::Cluster& cluster,
                                         const v1::JobOptions& options, const PreparedJob* like) {
  if (options.memory_limit_bytes() < 0) return BadInput("memory_limit_bytes must be positive");
  SW_RETURN_IF_ERROR(CheckBudget(options));
  if (!v1::Optimizer_IsValid(options.optimizer())) {
    return BadInput("the optimizer must be adamw, sgd, muon, adafactor or adamw-8bit");
  }
  SW_ASSIGN_OR_RETURN(std::vector<ClusterPart> parts, MixedPartsOfJob(cluster, options));
  SW_ASSIGN_OR_RETURN(Cluster own_cluster,
                      parts.empty() ? ClusterOfJob(cluster, options) : parts[0].cluster);
  JobOptions own;
  SW_ASSIGN_OR_RETURN(own.model, ModelOptionsFromProto(options));
  // A model that computes in bf16 already keeps its parts in fp32.
  const bool from_config = graph.has_source() && !graph.has_capture();
  if ((from_config && own.model.float_type == DType::kBF16) ||
      (RecipeOf(options.dtype()) != Recipe::kWide && graph.capture().dtype() == "bf16")) {
    own.model.float_type.reset();
  }
  own.model.fine_tuning.wide_adapters = own_cluster.runtime.wide_adapters;
  static_assert(v1::OPTIMIZER_ADAMW_8BIT == static_cast<int>(Optimizer::kAdamW8Bit) + 1);
  own.optimizer = static_cast<Optimizer>(std::max(options.optimizer() - 1, 0));
  if (options.memory_limit_bytes() > 0) own.memory_limit_bytes = options.memory_limit_bytes();
  if (options.has_reserve_bytes()) own.reserve_bytes = options.reserve_bytes();
  if (like != nullptr) return PreparedJob::From(like->model, std::move(own_cluster), own);

  SW_ASSIGN_OR_RETURN(const GraphSource source, At("graph", GraphFromProto(graph)));
  SW_ASSIGN_OR_RETURN(PreparedJob job, PreparedJob::From(source, std::move(own_cluster), own));
  SW_RETURN_IF_ERROR(CheckHasSequence(job.model, options));
  job.calibration = CalibrationFromProto(cluster.calibration());
  if (!parts.empty()) SW_RETURN_IF_ERROR(job.Mix(std::move(parts), own));
  return job;
}

v1::Accuracy AccuracyToProto(const PreparedJob& job, Cluster cluster, const v1::Plan& plan) {
  cluster.runtime.execution.offload = OffloadedKinds(plan);
  const bool fused = job.optimizer != Optimizer::kMuon && job.optimizer != Optimizer::kAdafactor;
  const Accuracy accuracy =
      AccuracyOf(job.model, cluster, job.calibration, plan.cost().step_seconds(), fused);
  v1::Accuracy proto;
  proto.set_expected_error(accuracy.expected_error);
  proto.set_measured(accuracy.measured);
  proto.set_basis(DescribeBasis(accuracy, cluster));
  return proto;
}

void AddJob(const PreparedJob& job, const v1::Graph& graph, const v1::JobOptions& options,
            std::string_view list, const Warnings& more, v1::Plan& plan) {
  *plan.mutable_options() = options;
  plan.mutable_options()->set_batch(BatchOf(options).value_or(0));
  plan.mutable_options()->clear_batch_tokens();
  AddUnits(job, options, *plan.mutable_cost());
  RestateParallelism(plan);
  Choices keys = Choices::Parse(options.settings(), "").value_or(Choices{});
  keys.runtime = Choices::Parse(list, "").value_or(Choices{}).runtime;
  if (const std::string settings = keys.ToString(); !settings.empty()) {
    if (!plan.layout().empty()) absl::StrAppend(plan.mutable_layout(), ",", settings);
    for (v1::Baseline& each : *plan.mutable_baselines()) {
      absl::StrAppend(each.mutable_layout(), ",", settings);
    }
  }
  if (absl::StatusOr<std::string> packed = PackGraph(graph); packed.ok()) {
    plan.set_graph_gzip(*std::move(packed));
  } else {
    plan.add_warnings(At(kNoGraphWarning, packed.status()).message());
  }
  if (graph.has_source()) *plan.mutable_source() = graph.source();
  AddAccuracy(job, plan);
  WarnIfBatchIsInTokens(plan.options(), plan);
  AddWarnings(WarningsOf(job.job()), plan);
  for (const ClusterPart& part : job.mixed_parts) {
    for (const std::string& warning : WarningsOf(part.cluster)) {
      plan.add_warnings(absl::StrCat(ClusterToProto(part.cluster).name(), ": ", warning));
    }
  }
  if (plan.allocation().idle_devices() > 0) plan.add_warnings(DescribeIdleDevices(plan));
  AddWarnings(more, plan);
  if (const absl::Status runnable = CheckRunnable(job.job());
      !runnable.ok() && job.cluster.runtime.name == kDefaultRuntime) {
    plan.add_warnings(runnable.message());
  }
  if (!graph.has_capture()) return;
  *plan.mutable_capture() = graph.capture();
  const bool staged = plan.micro_batches() > 1 || plan.has_pipeline();
  if (staged && RunsForwardTwice(job.model, {.ranks = 2})) plan.add_warnings(kForwardTwiceWarning);
  if (plan.micro_batches() > 1 && SeparateSamples(job.model).value_or(BatchParts{}).needs_totals) {
    plan.add_warnings(
        "the loss is not linear in its sums over the batch, so the micro-batches run forward once "
        "more to find them; the step time includes that");
  }
}

}  // namespace shardwright
