#include "service/requests.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/file.h"
#include "formats/json.h"
#include "formats/measured/read.h"
#include "formats/readers.h"
#include "graph/mesh.h"
#include "service/flag_values.h"

namespace shardwright {
namespace {

using Text = Arguments::Text;

// A captured graph has its batch and its mode written into its operators.
absl::Status FollowCapture(const Arguments& arguments, const v1::Graph& graph,
                           v1::JobOptions& options) {
  if (arguments.inference && !graph.capture().inference()) {
    return BadInput("the graph was captured for training; capture the module again for inference");
  }
  options.set_inference(graph.capture().inference());
  for (const v1::Dimension& dim : graph.dims()) {
    if (dim.name() != "batch") continue;
    if (arguments.batch && options.batch() != dim.example()) {
      return BadInput("--batch is ", options.batch(), ", but the graph was captured at ",
                      dim.example(), "; capture the module again with that batch");
    }
    options.set_batch(dim.example());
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

template <typename Request>
absl::Status AddModel(const Arguments& arguments, Request& request) {
  SW_ASSIGN_OR_RETURN(*request.mutable_options(), MakeJobOptions(arguments));
  if constexpr (requires { request.cluster(); }) {
    SW_ASSIGN_OR_RETURN(*request.mutable_cluster(), ReadCluster(arguments.cluster));
  }
  SW_ASSIGN_OR_RETURN(*request.mutable_graph(), ReadModel(arguments.model));
  if (arguments.memory) SW_RETURN_IF_ERROR(CheckMemoryHasUnit(*arguments.memory, request.graph()));
  if (!request.graph().has_capture()) return absl::OkStatus();
  return FollowCapture(arguments, request.graph(), *request.mutable_options());
}

template <typename Message>
absl::Status AddMesh(const Arguments& arguments, Message& message) {
  if (!arguments.mesh) return absl::OkStatus();
  SW_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes,
                      At("--mesh", ParseMeshSizes(*arguments.mesh)));
  message.mutable_mesh_sizes()->Assign(sizes.begin(), sizes.end());
  return absl::OkStatus();
}

template <typename Options>
absl::Status AddSearchLimits(const Arguments& arguments, Options& search) {
  if (arguments.time_limit) {
    SW_ASSIGN_OR_RETURN(const double seconds, Number("--time-limit", *arguments.time_limit));
    search.set_time_limit_seconds(seconds);
  }
  if (arguments.gap) {
    SW_ASSIGN_OR_RETURN(const double gap, Number("--gap", *arguments.gap));
    search.set_gap(gap);
  }
  SW_ASSIGN_OR_RETURN(const int64_t threads, Whole("--threads", arguments.threads, 1));
  SW_ASSIGN_OR_RETURN(const int64_t seed, Whole("--seed", arguments.seed, 0));
  search.set_threads(
      static_cast<int32_t>(std::min<int64_t>(threads, std::numeric_limits<int32_t>::max())));
  search.set_seed(seed);
  return absl::OkStatus();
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

absl::StatusOr<v1::JobOptions> MakeJobOptions(const Arguments& arguments) {
  v1::JobOptions options;
  SW_ASSIGN_OR_RETURN(const int64_t batch, Whole("--batch", arguments.batch, 1));
  SW_ASSIGN_OR_RETURN(const int64_t seq, Whole("--seq", arguments.seq, 1));
  options.set_batch(batch);
  options.set_seq(seq);
  for (const std::string& dim : arguments.dims) {
    const size_t equals = dim.rfind('=');
    if (equals == std::string::npos) return BadInput("--dim is ", Quote(dim), "; write NAME=N");
    const std::string name = Printable(dim.substr(0, equals));
    if (options.dims().contains(name)) return BadInput("--dim ", Quote(name), " is given twice");
    SW_ASSIGN_OR_RETURN((*options.mutable_dims())[name],
                        Whole("--dim " + name, dim.substr(equals + 1), 1));
  }
  options.set_dtype(Printable(arguments.dtype.value_or("")));
  options.set_inference(arguments.inference);
  if (arguments.optimizer) {
    const std::string name = Keyword(*arguments.optimizer);
    if (name != "adamw" && name != "sgd") {
      return BadInput("--optimizer is ", Quote(*arguments.optimizer), "; use adamw or sgd");
    }
    options.set_optimizer(name == "sgd" ? v1::OPTIMIZER_SGD : v1::OPTIMIZER_ADAMW);
  }
  if (arguments.memory) {
    SW_ASSIGN_OR_RETURN(const int64_t bytes, Size("--memory", *arguments.memory));
    options.set_memory_limit_bytes(bytes);
  }
  if (arguments.reserve) {
    SW_ASSIGN_OR_RETURN(const int64_t bytes, SizeOrZero("--reserve", *arguments.reserve));
    options.set_reserve_bytes(bytes);
  }
  options.set_runtime(Printable(arguments.runtime.value_or("")));
  options.set_no_overlap(arguments.no_overlap);
  options.set_no_fusion(arguments.no_fusion);
  if (arguments.nic_gbps) {
    SW_ASSIGN_OR_RETURN(const double gbps, Number("--nic-gbps", *arguments.nic_gbps));
    if (gbps == 0) return BadInput("--nic-gbps is 0; give a positive number");
    options.set_nic_gbps(gbps);
  }
  return options;
}

absl::StatusOr<v1::PlanRequest> MakePlanRequest(const Arguments& arguments) {
  v1::PlanRequest request;
  v1::SearchOptions& search = *request.mutable_search();
  SW_RETURN_IF_ERROR(AddMesh(arguments, search));
  for (const std::string& pin : arguments.pins) search.add_pins(Printable(pin));
  SW_RETURN_IF_ERROR(AddSearchLimits(arguments, search));
  search.set_fixed(Printable(arguments.fix.value_or("")));
  search.set_framework(Printable(arguments.framework.value_or("")));
  search.set_full_sweep(arguments.full_sweep);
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
  const std::string list = arguments.nodes.value_or("");
  for (const std::string_view item : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    SW_ASSIGN_OR_RETURN(const int64_t nodes, Whole("--nodes", std::string(item), 1));
    request.add_nodes(nodes);
  }
  SW_ASSIGN_OR_RETURN(*request.mutable_request(), MakePlanRequest(arguments));
  return request;
}

absl::StatusOr<v1::EvaluateRequest> MakeEvaluateRequest(const Arguments& arguments) {
  if (arguments.plan.has_value() == arguments.layout.has_value()) {
    return BadInput("give either --plan FILE or --layout SPEC");
  }
  v1::EvaluateRequest request;
  SW_RETURN_IF_ERROR(AddModel(arguments, request));
  request.set_baselines(arguments.baselines);
  if (arguments.layout) request.set_layout(Printable(*arguments.layout));
  if (arguments.plan) {
    SW_ASSIGN_OR_RETURN(*request.mutable_plan(), ReadPlan(*arguments.plan));
  }
  return request;
}

absl::StatusOr<v1::CalibrateRequest> MakeCalibrateRequest(const Arguments& arguments) {
  v1::CalibrateRequest request;
  SW_ASSIGN_OR_RETURN(const v1::JobOptions options, MakeJobOptions(arguments));
  request.set_nic_gbps(options.nic_gbps());
  if (!arguments.cluster.empty()) {
    SW_ASSIGN_OR_RETURN(*request.mutable_cluster(), ReadCluster(arguments.cluster));
  }
  for (const std::string& file : arguments.files) {
    SW_ASSIGN_OR_RETURN(*request.add_measurements(), ReadMeasurements(file));
  }
  return request;
}

absl::StatusOr<v1::ExportRequest> MakeExportRequest(const Arguments& arguments) {
  v1::ExportRequest request;
  request.set_format(Printable(arguments.format));
  request.set_json(arguments.json);
  SW_ASSIGN_OR_RETURN(*request.mutable_plan(), ReadPlan(arguments.plan.value_or("")));
  if (arguments.model.empty()) return request;
  if (Keyword(arguments.format) == "onnx") {
    SW_ASSIGN_OR_RETURN(*request.mutable_onnx_model(),
                        At(Printable(arguments.model), ReadFile(arguments.model)));
  } else {
    SW_ASSIGN_OR_RETURN(*request.mutable_graph(), ReadModel(arguments.model));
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
  return request;
}

absl::StatusOr<v1::ExplainRequest> MakeExplainRequest(const Arguments& arguments) {
  if (arguments.alternatives && arguments.op.empty()) return BadInput("--alternatives needs --op");
  v1::ExplainRequest request;
  request.set_op(Printable(arguments.op));
  SW_ASSIGN_OR_RETURN(const int64_t count, Whole("--alternatives", arguments.alternatives, 1));
  request.set_alternatives(
      static_cast<int32_t>(std::min<int64_t>(count, std::numeric_limits<int32_t>::max())));
  SW_RETURN_IF_ERROR(AddSearchLimits(arguments, *request.mutable_search()));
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
  SW_RETURN_IF_ERROR(AddMesh(arguments, request));
  SW_RETURN_IF_ERROR(AddModel(arguments, request));
  return request;
}

absl::StatusOr<v1::SolveOptions> MakeSolveOptions(const Arguments& arguments) {
  v1::SolveOptions options;
  SW_RETURN_IF_ERROR(AddSearchLimits(arguments, options));
  if (arguments.work_budget) {
    SW_ASSIGN_OR_RETURN(const double budget, Number("--work-budget", *arguments.work_budget));
    options.set_work_budget(budget);
  }
  return options;
}

}  // namespace shardwright
