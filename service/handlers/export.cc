#include "absl/strings/str_join.h"
#include "base/status.h"
#include "formats/export/exporters.h"
#include "formats/export/trainer_job.h"
#include "formats/io/json.h"
#include "formats/proto/saved_plan.h"
#include "formats/report/report.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/warnings.h"
#include "service/handlers/local_api.h"
#include "service/handlers/trainer_exports.h"

namespace shardwright {
namespace {

v1::ExportResponse Plainly(std::string text) {
  v1::ExportResponse response;
  response.set_text(std::move(text));
  return response;
}

// Without `json`, a document that has a text of its own is that text.
template <typename Document>
absl::StatusOr<v1::ExportResponse> Respond(const absl::StatusOr<Document>& document,
                                           bool json = true) {
  SW_RETURN_IF_ERROR(At("plan", document.status()));
  v1::ExportResponse response;
  SW_ASSIGN_OR_RETURN(*response.mutable_text(), ToJson(*document));
  if constexpr (requires { document->text(); }) {
    if (!json) response.set_text(document->text());
  }
  if constexpr (requires { document->warnings(); }) {
    *response.mutable_warnings() = document->warnings();
  }
  return response;
}

absl::StatusOr<v1::ExportResponse> ExportTrace(const SavedPlan& saved) {
  constexpr int64_t kMostPasses = 1 << 16;
  SW_ASSIGN_OR_RETURN(const StepEvents step_events, saved.Events(kMostPasses));
  v1::ExportResponse response = Plainly(ToChromeTrace(saved.plan, step_events));
  if (step_events.micro_batches < saved.plan.micro_batches()) {
    response.add_warnings(
        DescribeShortTrace(step_events.micro_batches, saved.plan.micro_batches()));
  }
  return response;
}

absl::StatusOr<v1::ExportResponse> ExportStrategyFile(const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(const v1::MindSporeAnnotations all, At("plan", ToMindSpore(plan)));
  v1::ExportResponse response;
  SW_ASSIGN_OR_RETURN(*response.mutable_text(), ToJson(all.strategy_file()));
  *response.mutable_warnings() = all.warnings();
  return response;
}

absl::StatusOr<v1::Schedule> ScheduleOf(const SavedPlan& saved) {
  const Job job = saved.prepared.job();
  if (saved.allocation.groups.empty()) {
    return ToSchedule(saved.plan, saved.allocation.Narrow(job), *saved.evaluated.model,
                      saved.evaluated.sharding);
  }
  const std::vector<ClusterPart> parts = saved.prepared.Parts();
  v1::Schedule all;
  for (const auto& [group, spec, evaluation] : saved.allocation.groups) {
    const auto [part, first, count] = group.devices;
    const Cluster cluster = SubCluster(parts[part].cluster, first, count);
    v1::Schedule& own = *all.add_groups();
    SW_ASSIGN_OR_RETURN(own, ToSchedule(saved.plan, job.On(cluster), *group.model, group.sharding));
    own.set_peak_memory_bytes(static_cast<int64_t>(evaluation.peak.total()));
    own.set_memory_limit_bytes(static_cast<int64_t>(parts[part].memory_limit_bytes));
    all.set_format_version(own.format_version());
  }
  return all;
}

}  // namespace

TrainerExport* FindTrainerExport(std::string_view format) {
  constexpr std::pair<std::string_view, TrainerExport*> kTrainers[] = {
      {"megatron", ToMegatron},
      {"torchtitan", ToTorchtitan},
      {"deepspeed", ToDeepSpeed},
      {"accelerate", ToAccelerate},
  };
  for (const auto& [name, write] : kTrainers) {
    if (name == format) return write;
  }
  return nullptr;
}

namespace {

absl::Status CheckLaunch(const v1::LaunchOptions& launch, std::string_view format) {
  if (FindTrainerExport(format) == nullptr && launch.ByteSizeLong() > 0) {
    return BadInput("--launcher and its flags are for --format megatron, torchtitan, deepspeed or ",
                    "accelerate");
  }
  if (!launch.launcher().empty()) SW_RETURN_IF_ERROR(CheckLauncher(launch.launcher()));
  if (!launch.image().empty() && Keyword(launch.launcher()) != "kubeflow") {
    return BadInput("--image needs --launcher kubeflow");
  }
  if (launch.launcher().empty() && !(launch.script().empty() && launch.job_name().empty())) {
    return BadInput(launch.script().empty() ? "--job-name" : "--script", " needs --launcher");
  }
  return absl::OkStatus();
}

// A model that is given beside the plan lends it its config.
absl::StatusOr<v1::ExportResponse> ExportForTrainer(const v1::ExportRequest& request,
                                                    TrainerExport* write) {
  if (!request.graph().has_source()) {
    return Respond(write(request.plan(), request.launch()), request.json());
  }
  SW_RETURN_IF_ERROR(At("plan", CheckHasParametersOf(request.graph(), request.plan())));
  v1::Plan plan = request.plan();
  *plan.mutable_source() = request.graph().source();
  return Respond(write(plan, request.launch()), request.json());
}

// The formats that repeat what the plan itself says.
absl::StatusOr<v1::ExportResponse> ExportAsSaved(const v1::ExportRequest& request,
                                                 std::string_view format) {
  const v1::Plan& plan = request.plan();
  const bool places = format == "jax" || format == "torch" || format == "paddle" ||
                      format == "onnx" || format.starts_with("mindspore");
  if (places && !plan.allocation().groups().empty()) {
    return BadInput("the plan's groups of devices have meshes of their own, which --format ",
                    request.format(), " cannot express; plan with --fix groups=none");
  }
  if (format == "jax") return Respond(ToJax(plan));
  if (format == "torch") return Respond(ToTorch(plan));
  if (plan.options().lora() > 0 &&
      (format == "paddle" || format == "onnx" || format.starts_with("mindspore"))) {
    return BadInput(
        "the plan has adapters that the model's own program lacks; add them there, and ",
        "plan that program with --freeze");
  }
  if (format == "paddle") return Respond(ToPaddle(plan));
  if (format == "mindspore") return Respond(ToMindSpore(plan));
  if (format == "mindsporestrategy") return ExportStrategyFile(plan);
  if (format == "onnx") return AnnotateOnnx(plan, request.onnx_model());
  if (TrainerExport* write = FindTrainerExport(format)) return ExportForTrainer(request, write);
  const std::vector<std::string> known = {
      "jax",      "torch",      "paddle",    "mindspore",  "mindspore-strategy", "onnx",
      "megatron", "torchtitan", "deepspeed", "accelerate", "schedule",           "inputs",
      "trace",    "dot",        "json",      "summary"};
  return BadInput("--format is ", Quote(request.format()), "; use ",
                  absl::StrJoin(known.begin(), known.end() - 1, ", "), " or ", known.back(),
                  Suggestion(format, known));
}

absl::StatusOr<v1::ExportResponse> ExportOpened(const v1::ExportRequest& request,
                                                std::string_view format, const SavedPlan& saved) {
  if (format == "trace") return ExportTrace(saved);
  if (format == "dot") return Plainly(ToDot(saved.plan));
  if (format == "inputs") return Respond<v1::Capture>(ToInputs(saved.prepared.model));
  if (format == "schedule") return Respond(ScheduleOf(saved));
  return ExportAsSaved(request, format);
}

}  // namespace

absl::StatusOr<v1::ExportResponse> LocalApi::Export(const v1::ExportRequest& request) {
  const v1::Plan& plan = request.plan();
  SW_RETURN_IF_ERROR(At("plan", CheckIsPlan(plan)));
  const std::string format = Keyword(request.format());
  SW_RETURN_IF_ERROR(CheckLaunch(request.launch(), format));
  // These two show the file as it is, so that a plan can be looked at while it is being edited.
  if (format == "json") {
    SW_ASSIGN_OR_RETURN(std::string json, ToJson(WithUnits(plan)));
    return Plainly(std::move(json));
  }
  if (format == "summary") {
    return Plainly(plan.has_search() && !Fits(plan.cost()) ? ExplainNoFit(plan)
                                                           : SummarizePlan(WithUnits(plan)));
  }
  const bool trains = FindTrainerExport(format) != nullptr;
  const bool lends_config = trains && request.graph().has_source();
  const v1::Graph* graph = request.has_graph() && !lends_config ? &request.graph() : nullptr;
  const bool needs_graph =
      format == "trace" || format == "dot" || format == "schedule" || format == "inputs";
  if (plan.graph_gzip().empty() && !needs_graph) return ExportAsSaved(request, format);
  SW_ASSIGN_OR_RETURN(const auto saved, At("plan", SavedPlan::Open(plan, graph)));
  SW_ASSIGN_OR_RETURN(v1::ExportResponse response, ExportOpened(request, format, *saved));
  AddWarnings(saved->warnings, response);
  if (!saved->warnings.empty() && trains) {
    response.add_warnings(kOldSettingsWarning);
  }
  return response;
}

}  // namespace shardwright
