#include "service/cli/requests.h"

#include <algorithm>
#include <filesystem>
#include <limits>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/measurements/read.h"
#include "formats/import/model.h"
#include "formats/import/readers.h"
#include "formats/import/trainers/read.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/proto/graph.h"
#include "formats/proto/units.h"
#include "service/cli/compare.h"
#include "service/cli/progress.h"
#include "service/cli/time_limit.h"
#include "service/flags/flag_values.h"
#include "service/flags/options.h"

namespace shardwright {
namespace {

using Text = Arguments::Text;

// A captured graph has its batch and its mode written into its operators.
absl::Status FollowCapture(const v1::Graph& graph, v1::JobOptions& options) {
  if (options.inference() && !graph.capture().inference()) {
    return BadInput("the graph was captured for training; capture the module again for inference");
  }
  options.set_inference(graph.capture().inference());
  for (const v1::Dimension& dim : graph.dims()) {
    if (dim.name() != "batch") continue;
    SW_ASSIGN_OR_RETURN(const int64_t batch, BatchOf(options));
    if (batch > 0 && batch != dim.example()) {
      return BadInput("--batch is ", batch, ", but the graph was captured at ", dim.example(),
                      "; capture the module again with that batch");
    }
    if (options.batch_tokens() == 0) options.set_batch(dim.example());
  }
  return absl::OkStatus();
}

// A bare count of MiB, as nvidia-smi prints it, could be the bytes that a small model takes.
absl::Status CheckMemoryHasUnit(const std::string& text, const v1::Graph& graph) {
  constexpr double kMostMebibytes = 1 << 20;
  constexpr double kFarTooLittle = 1e-3;  // Bytes for each parameter.
  double parameters = 0;
  for (const v1::Tensor& tensor : graph.parameters()) {
    double elements = 1;
    for (const auto& size : tensor.shape()) elements *= std::max(size.number_value(), 1.0);
    parameters += elements;
  }
  return Size("--memory", text, std::min(kFarTooLittle * parameters, kMostMebibytes)).status();
}

absl::StatusOr<LoadedModel> LoadNamedModel(const Arguments& arguments,
                                           const v1::JobOptions& options, const v1::Plan* plan) {
  const auto on_wait = [](std::string_view task) {
    ShowProgress(task);
    HoldTimeLimit(!task.empty());
  };
  return LoadModel(arguments.model, options,
                   {.plan = plan, .assume_sizes = arguments.verb == "inspect", .on_wait = on_wait});
}

template <typename Request>
absl::Status AddGraph(const Arguments& arguments, Request& request, const v1::Plan* plan) {
  SW_ASSIGN_OR_RETURN(LoadedModel model, LoadNamedModel(arguments, request.options(), plan));
  *request.mutable_graph() = std::move(model.graph);
  if (model.captured) ClearCapturedOptions(*request.mutable_options());
  if (const Text memory = arguments.Option("memory")) {
    SW_RETURN_IF_ERROR(CheckMemoryHasUnit(*memory, request.graph()));
  }
  if (model.captured || !request.graph().has_capture()) return absl::OkStatus();
  return FollowCapture(request.graph(), *request.mutable_options());
}

template <typename Request>
absl::Status AddOptionsAndCluster(const Arguments& arguments, Request& request) {
  SW_RETURN_IF_ERROR(ReadOptions(arguments, *request.mutable_options()));
  if constexpr (requires { request.cluster(); }) {
    if (arguments.clusters.empty()) {
      SW_ASSIGN_OR_RETURN(*request.mutable_cluster(), ReadCluster(arguments.cluster));
    }
  }
  return absl::OkStatus();
}

template <typename Request>
absl::Status AddModel(const Arguments& arguments, Request& request,
                      const v1::Plan* plan = nullptr) {
  SW_RETURN_IF_ERROR(AddOptionsAndCluster(arguments, request));
  return AddGraph(arguments, request, plan);
}

absl::Status ReadFront(const std::string& path, google::protobuf::Message& front) {
  SW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  SW_ASSIGN_OR_RETURN(const JsonDocument json, JsonDocument::Parse(bytes));
  if (json.ListSize("points") == 0) return BadInput("it has no points, so it is not a front");
  return json.ReadInto(front);
}

// A layout has an equals sign, and names no file.
absl::Status ReadSide(const std::string& text, v1::DiffRequest::Side& side) {
  if (std::error_code error; absl::StrContains(text, '=') &&
                             !absl::EndsWithIgnoreCase(text, ".json") &&
                             !std::filesystem::exists(text, error)) {
    side.set_layout(Printable(text));
    return absl::OkStatus();
  }
  SW_ASSIGN_OR_RETURN(*side.mutable_plan(), ReadPlan(text));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::PlanRequest> MakePlanRequest(const Arguments& arguments) {
  v1::PlanRequest request;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, *request.mutable_search()));
  request.set_include_cost_graph(arguments.cost_graph.has_value());
  SW_RETURN_IF_ERROR(AddModel(arguments, request));
  return request;
}

absl::StatusOr<v1::FrontierRequest> MakeFrontierRequest(const Arguments& arguments) {
  v1::FrontierRequest request;
  SW_ASSIGN_OR_RETURN(const int64_t points, Whole("--points", arguments.points, 2));
  request.set_points(
      static_cast<int32_t>(std::min<int64_t>(points, std::numeric_limits<int32_t>::max())));
  SW_ASSIGN_OR_RETURN(*request.mutable_request(), MakePlanRequest(arguments));
  return request;
}

absl::StatusOr<v1::ScalingRequest> MakeScalingRequest(const Arguments& arguments) {
  v1::ScalingRequest request;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, request));
  SW_ASSIGN_OR_RETURN(*request.mutable_request(), MakePlanRequest(arguments));
  return request;
}

absl::StatusOr<v1::EvaluateRequest> MakeEvaluateRequest(const Arguments& arguments) {
  if (arguments.plan.has_value() == (arguments.layout || arguments.from)) {
    return BadInput("give either --plan FILE or --layout SPEC, or a trainer's file with --from");
  }
  v1::EvaluateRequest request;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, request));
  if (arguments.layout) request.set_layout(Printable(*arguments.layout));
  if (arguments.from) {
    SW_RETURN_IF_ERROR(AddOptionsAndCluster(arguments, request));
    const auto load = [&] { return AddGraph(arguments, request, nullptr); };
    SW_RETURN_IF_ERROR(ReadTrainerFile(*arguments.from, load, request));
    return request;
  }
  if (arguments.plan) {
    SW_ASSIGN_OR_RETURN(*request.mutable_plan(), ReadPlan(*arguments.plan));
  }
  SW_RETURN_IF_ERROR(AddModel(arguments, request, arguments.plan ? &request.plan() : nullptr));
  // A capture takes --dtype into its graph, and the plan's recipe must not stand in for it.
  if (arguments.Option("dtype") && request.plan().has_capture() &&
      RecipeOf(request.plan().options().dtype()) != Recipe::kWide) {
    request.mutable_plan()->mutable_options()->clear_dtype();
  }
  return request;
}

absl::StatusOr<v1::CalibrateRequest> MakeCalibrateRequest(const Arguments& arguments) {
  v1::CalibrateRequest request;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, request));
  if (!arguments.cluster.empty()) {
    SW_ASSIGN_OR_RETURN(*request.mutable_cluster(), ReadCluster(arguments.cluster));
  }
  LoggedJob job{.model = arguments.model, .from = arguments.from.value_or("")};
  SW_RETURN_IF_ERROR(ReadOptions(arguments, *job.given.mutable_options()));
  job.given.mutable_options()->clear_nic_gbps();  // That is the request's.
  if (request.has_cluster()) *job.given.mutable_cluster() = request.cluster();
  job.given.set_layout(Printable(arguments.layout.value_or("")));
  for (const std::string& file : arguments.files) {
    SW_ASSIGN_OR_RETURN(*request.add_measurements(), ReadMeasurements(file, job));
  }
  v1::JobOptions for_logs = job.given.options();
  for_logs.clear_trust_remote_code();
  if (arguments.model.empty() &&
      (arguments.from || arguments.layout || for_logs.ByteSizeLong() > 0)) {
    return BadInput(
        "--from, --layout and the job's flags describe a trainer's log, and need --model");
  }
  return request;
}

absl::StatusOr<v1::ExportRequest> MakeExportRequest(const Arguments& arguments) {
  v1::ExportRequest request;
  request.set_format(Printable(arguments.format));
  request.set_json(arguments.json);
  SW_RETURN_IF_ERROR(ReadOptions(arguments, *request.mutable_launch()));
  SW_ASSIGN_OR_RETURN(*request.mutable_plan(), ReadPlan(arguments.plan.value_or("")));
  if (arguments.model.empty()) return request;
  if (Keyword(arguments.format) == "onnx") {
    SW_ASSIGN_OR_RETURN(*request.mutable_onnx_model(),
                        At(Printable(arguments.model), ReadFile(arguments.model)));
  } else {
    v1::JobOptions options;
    SW_RETURN_IF_ERROR(ReadOptions(arguments, options));
    SW_ASSIGN_OR_RETURN(LoadedModel model, LoadNamedModel(arguments, options, &request.plan()));
    *request.mutable_graph() = std::move(model.graph);
  }
  return request;
}

absl::StatusOr<v1::ReportRequest> MakeReportRequest(const Arguments& arguments) {
  v1::ReportRequest request;
  SW_ASSIGN_OR_RETURN(*request.mutable_plan(), ReadPlan(arguments.plan.value_or("")));
  if (const Text& path = arguments.frontier) {
    SW_RETURN_IF_ERROR(At(Printable(*path), ReadFront(*path, *request.mutable_frontier())));
  }
  if (const Text& path = arguments.scaling) {
    SW_RETURN_IF_ERROR(At(Printable(*path), ReadFront(*path, *request.mutable_scaling())));
  }
  if (const Text& path = arguments.comparison) {
    SW_ASSIGN_OR_RETURN(*request.mutable_comparison(), At(Printable(*path), ReadComparison(*path)));
  }
  return request;
}

absl::StatusOr<v1::ExplainRequest> MakeExplainRequest(const Arguments& arguments) {
  if (arguments.Option("alternatives") && arguments.op.empty()) {
    return BadInput("--alternatives needs --op");
  }
  v1::ExplainRequest request;
  request.set_op(Printable(arguments.op));
  SW_RETURN_IF_ERROR(ReadOptions(arguments, request));
  SW_RETURN_IF_ERROR(ReadOptions(arguments, *request.mutable_search()));
  SW_ASSIGN_OR_RETURN(*request.mutable_plan(), ReadPlan(arguments.plan.value_or("")));
  return request;
}

absl::StatusOr<v1::DiffRequest> MakeDiffRequest(const Arguments& arguments) {
  if (arguments.second.has_value() == arguments.layout.has_value()) {
    return BadInput("give two plans, or a plan and a layout");
  }
  v1::DiffRequest request;
  SW_RETURN_IF_ERROR(ReadSide(arguments.plan.value_or(""), *request.mutable_before()));
  if (arguments.layout) request.mutable_after()->set_layout(Printable(*arguments.layout));
  if (arguments.second) SW_RETURN_IF_ERROR(ReadSide(*arguments.second, *request.mutable_after()));
  return request;
}

absl::StatusOr<v1::InspectRequest> MakeInspectRequest(const Arguments& arguments) {
  v1::InspectRequest request;
  SW_RETURN_IF_ERROR(AddModel(arguments, request));
  return request;
}

absl::StatusOr<v1::ListStrategiesRequest> MakeStrategiesRequest(const Arguments& arguments) {
  v1::ListStrategiesRequest request;
  request.set_op(Printable(arguments.op));
  SW_RETURN_IF_ERROR(ReadOptions(arguments, request));
  SW_RETURN_IF_ERROR(AddModel(arguments, request));
  return request;
}

}  // namespace shardwright
