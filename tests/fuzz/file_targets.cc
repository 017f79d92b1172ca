// Models, clusters, plans and measurements: from a file to what a verb would print.
#include <onnx/onnx_pb.h>

#include "absl/strings/match.h"
#include "base/limits.h"
#include "foreign/mindir.pb.h"
#include "foreign/paddle.pb.h"
#include "formats/import/measurements/read.h"
#include "formats/import/mindspore/import.h"
#include "formats/import/onnx/import.h"
#include "formats/import/paddle/import.h"
#include "formats/import/readers.h"
#include "formats/io/csv.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/text/summaries.h"
#include "service/handlers/local_api.h"
#include "tests/fuzz/findings.h"
#include "tests/fuzz/targets.h"

namespace shardwright::fuzz {
namespace {

// Larger graphs take long by right, and would show nothing new.
constexpr int kMostPreparedOps = 2000;
constexpr int kMostEvaluatedOps = 40;

bool Evaluates(const v1::EvaluateRequest& request) {
  const auto response = LocalApi(BriefLimits()).Evaluate(request);
  return Accepted(response) && !SummarizePlan(response->plan()).empty();
}

bool RunCluster(const v1::Cluster& cluster) {
  v1::EvaluateRequest request;
  *request.mutable_graph() = KnownGraph("mlp");
  *request.mutable_cluster() = cluster;
  request.set_layout("zero=1");
  int64_t devices = 1;
  for (const v1::Level& level : cluster.levels()) {
    devices = SaturatingProduct(devices, level.size());
  }
  request.mutable_options()->set_batch(devices);
  return Evaluates(request);
}

bool RunPlan(const v1::Plan& plan) {
  v1::ExportRequest request;
  *request.mutable_plan() = plan;
  *request.mutable_graph() = KnownGraph(plan.model_name());
  request.set_onnx_model(ReadFile("perceptron.onnx").value());
  for (const char* format : kExportFormats) {
    request.set_format(format);
    Accepted(LocalApi(BriefLimits()).Export(request));
  }
  v1::ExportRequest launch;
  *launch.mutable_plan() = plan;
  launch.set_format("megatron");
  launch.mutable_launch()->set_launcher("kubeflow");
  launch.mutable_launch()->set_data(plan.model_name());
  Accepted(LocalApi(BriefLimits()).Export(launch));
  v1::ReportRequest report;
  *report.mutable_plan() = plan;
  Accepted(LocalApi(BriefLimits()).Report(report));
  v1::EvaluateRequest again;
  *again.mutable_plan() = plan;
  *again.mutable_graph() = request.graph();
  *again.mutable_cluster() = plan.cluster();
  return Evaluates(again);
}

}  // namespace

bool RunModel(std::string_view input) {
  const absl::StatusOr<v1::Graph> graph = ReadModel(AsFile(input));
  if (!Accepted(graph) || graph->ops_size() > kMostPreparedOps) return false;
  v1::InspectRequest request;
  *request.mutable_graph() = *graph;
  bool accepted = false;
  for (const bool resized : {false, true}) {
    if (resized) request.mutable_options()->set_batch(4);
    const auto found = LocalApi(BriefLimits()).Inspect(request);
    if (Accepted(found) && !Summarize(*found).empty()) accepted = true;
  }
  if (!accepted || graph->ops_size() > kMostEvaluatedOps) return accepted;
  v1::EvaluateRequest evaluated;
  *evaluated.mutable_graph() = *graph;
  *evaluated.mutable_cluster() = ReadCluster("2xH100").value();
  evaluated.set_layout(input.size() % 2 == 0 ? "tp=2" : "dp=2,zero=3");
  Evaluates(evaluated);
  return true;
}

void ChangeModel(Mutator& mutator, std::string& input) {
  if (LooksLikeMindIr(input)) {
    // Its mark is in fields that we do not read, and that would move to the end.
    const size_t mark = input.find("MindSpore") + std::string_view("MindSpore").size();
    std::string rest = input.substr(mark);
    mutator.ChangeEncoded(foreign::mindir::Model::default_instance(), rest);
    input = input.substr(0, mark) + rest;
  } else if (LooksLikeProgramDesc(input) && input.starts_with('\x0a')) {
    mutator.ChangeEncoded(foreign::paddle::Program::default_instance(), input);
  } else if (LooksLikeProgramDesc(input) || LooksLikeJson(input)) {
    mutator.ChangeText(input);
  } else if (LooksLikeOnnx(input)) {
    mutator.ChangeEncoded(onnx::ModelProto::default_instance(), input);
  } else {
    mutator.ChangeEncoded(v1::Graph::default_instance(), input);
  }
}

bool RunPlanOrCluster(std::string_view input) {
  const std::string path = AsFile(input);
  if (const auto cluster = ReadCluster(path); Accepted(cluster)) return RunCluster(*cluster);
  const absl::StatusOr<v1::Plan> plan = ReadPlan(path);
  return Accepted(plan) && RunPlan(*plan);
}

bool RunMeasurements(std::string_view input) {
  // A table of steps names files, and those must be the working folder's.
  const std::string text = DecodeText(input);
  if (absl::StrContains(text, '/') && FindStepsHeader(text)) return false;
  LoggedJob job{.model = "mixtral.json"};
  *job.given.mutable_cluster() = ReadCluster("2x2xH100").value();
  job.given.set_layout("zero=1");
  const absl::StatusOr<v1::Measurements> measurements = ReadMeasurements(AsFile(input), job);
  if (!Accepted(measurements)) return false;
  v1::CalibrateRequest request;
  *request.add_measurements() = *measurements;
  auto response = LocalApi(BriefLimits()).Calibrate(request);
  if (!Accepted(response)) {
    *request.mutable_cluster() = ReadCluster("2x2xH100").value();
    response = LocalApi(BriefLimits()).Calibrate(request);
  }
  if (!Accepted(response) || SummarizeCalibration(response->cluster()).empty()) return false;
  const absl::StatusOr<std::string> saved = ToJson(response->cluster());
  if (!Accepted(saved)) return false;
  const absl::StatusOr<v1::Cluster> cluster = ReadCluster(AsFile(*saved));
  if (!Accepted(cluster) || !RunCluster(*cluster)) {
    Report("a calibrated cluster is refused:", LastRefusal().message());
  }
  return true;
}

}  // namespace shardwright::fuzz
