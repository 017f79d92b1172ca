#include "tests/fuzz/seeds.h"

#include <google/protobuf/text_format.h>
#include <onnx/onnx_pb.h>

#include <fstream>
#include <iostream>
#include <set>

#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "foreign/mindir.pb.h"
#include "foreign/paddle.pb.h"
#include "formats/import/measurements/read.h"
#include "formats/import/readers.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "service/cli/requests.h"
#include "service/handlers/local_api.h"
#include "tests/fuzz/findings.h"
#include "tests/fuzz/targets.h"

namespace shardwright::fuzz {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> FilesIn(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

std::vector<std::string> LinesOf(const fs::path& file) {
  return absl::StrSplit(ReadFile(file).value(), '\n',
                        [](std::string_view line) { return !line.empty() && line[0] != '#'; });
}

// Keeps it as a seed, if its target accepts it.
absl::Status Add(std::string_view target, std::string_view name, std::string_view input) {
  static int count = 0;
  Blame(input);
  if (!std::ranges::find(kTargets, target, &Target::name)->run(input)) {
    return BadInput(target, " refuses the seed ", name, ": ", LastRefusal().message());
  }
  const fs::path folder = fs::path("seeds") / target;
  fs::create_directories(folder);
  std::ofstream(folder / absl::StrCat(absl::Dec(count++, absl::kZeroPad4))) << input;
  return absl::OkStatus();
}

absl::Status AddCall(std::string_view method, const google::protobuf::Message& request) {
  return Add("requests", method, absl::StrCat(method, "\n", Encode(request)));
}

template <typename Message>
absl::StatusOr<std::string> FromText(const std::string& text) {
  Message message;
  if (google::protobuf::TextFormat::ParseFromString(text, &message)) return Encode(message);
  return BadInput("a seed is no ", message.GetTypeName());
}

// Binary formats are kept as text, in files such as perceptron.onnx.txtpb.
absl::Status CopyModel(const fs::path& file) {
  SW_ASSIGN_OR_RETURN(std::string bytes, ReadFile(file));
  const fs::path name = file.extension() == ".txtpb" ? file.stem() : file.filename();
  if (name.extension() == ".onnx") {
    SW_ASSIGN_OR_RETURN(bytes, FromText<onnx::ModelProto>(bytes));
  } else if (name.extension() == ".mindir") {
    SW_ASSIGN_OR_RETURN(bytes, FromText<foreign::mindir::Model>(bytes));
    bytes.insert(0, "\x0a\x01v\x12\x09MindSpore");
  } else if (name.extension() == ".pdmodel") {
    std::ofstream(name.string() + ".pbtxt") << bytes;
    SW_ASSIGN_OR_RETURN(bytes, FromText<foreign::paddle::Program>(bytes));
  }
  std::ofstream(name) << bytes;
  return absl::OkStatus();
}

absl::Status AddModels(const fs::path& source) {
  for (const fs::path& file : FilesIn(source / "models")) SW_RETURN_IF_ERROR(CopyModel(file));
  for (const fs::path& file : FilesIn(".")) {
    if (!fs::is_regular_file(file)) continue;
    SW_RETURN_IF_ERROR(Add("models", file.string(), ReadFile(file).value()));
    v1::InspectRequest request;
    *request.mutable_graph() = ReadModel(file).value();
    request.mutable_options()->set_batch(4);
    SW_RETURN_IF_ERROR(At(file.string(), AddCall("Inspect", request)));
  }
  return absl::OkStatus();
}

// With `constant`, the inputs have values, so that the operator is folded if it can be.
v1::Graph GraphOf(const v1::DescribeOperatorRequest& request, bool constant) {
  v1::Graph graph;
  graph.set_name("one");
  v1::Op& op = *graph.add_ops() = request.op();
  op.set_name("op");
  for (v1::Tensor tensor : request.inputs()) {
    tensor.set_name(absl::StrCat("x", op.inputs_size()));
    int64_t elements = 1;
    for (google::protobuf::Value& size : *tensor.mutable_shape()) {
      size.set_number_value(std::stoi(size.string_value()));
      elements *= SaturatingCast(size.number_value());
    }
    if (constant) tensor.mutable_values()->resize(static_cast<int>(elements), 1);
    const bool fed = op.inputs().empty() || tensor.dtype().starts_with('i');
    op.add_inputs(tensor.name());
    *(constant ? graph.add_constants()
      : fed    ? graph.add_inputs()
               : graph.add_parameters()) = tensor;
  }
  if (op.outputs().empty()) op.add_outputs();
  for (int i = 0; i < op.outputs_size(); ++i) {
    op.set_outputs(i, absl::StrCat("y", i));
    graph.add_outputs(op.outputs(i));
  }
  return graph;
}

// Such as "conv 1x4x9x9 6x2x3x3 group=2 >1", where the last is the number of results.
absl::Status AddOperator(const std::string& line) {
  Arguments arguments{.cluster = "2x2xH100"};
  for (const std::string_view word : absl::StrSplit(line, ' ')) {
    if (arguments.op.empty()) {
      arguments.op = word;
    } else if (word.starts_with('>')) {
      arguments.outputs = word.substr(1);
    } else if (word.starts_with('(')) {
      arguments.strategy = word;
    } else {
      (word.find('=') == std::string::npos ? arguments.inputs : arguments.attrs).emplace_back(word);
    }
  }
  SW_ASSIGN_OR_RETURN(const v1::DescribeOperatorRequest request, MakeOperatorRequest(arguments));
  SW_RETURN_IF_ERROR(AddCall("DescribeOperator", request));
  SW_RETURN_IF_ERROR(Add("models", "with constants", Encode(GraphOf(request, true))));
  v1::PlanRequest plan;
  *plan.mutable_graph() = GraphOf(request, false);
  *plan.mutable_cluster() = request.cluster();
  SW_RETURN_IF_ERROR(Add("models", "with inputs", Encode(plan.graph())));
  return AddCall("Plan", plan);
}

// A model and a layout, such as "gpt2 dp=2,tp=2".
absl::Status AddLayout(const std::string& line) {
  const std::pair<std::string, std::string> words = absl::StrSplit(line, ' ');
  v1::EvaluateRequest request;
  *request.mutable_graph() = KnownGraph(words.first);
  *request.mutable_cluster() = ReadCluster("2x2xH100").value();
  request.mutable_options()->set_batch(8);
  if (request.graph().dims_size() > 1) request.mutable_options()->set_seq(8);
  request.set_layout(words.second);
  SW_RETURN_IF_ERROR(AddCall("Evaluate", request));
  const v1::Plan plan = LocalApi(BriefLimits()).Evaluate(request).value().plan();
  *request.mutable_plan() = plan;
  SW_RETURN_IF_ERROR(AddCall("Evaluate", request));
  SW_RETURN_IF_ERROR(Add("plans", "plan", ToJson(plan).value()));
  std::ofstream(words.first + ".plan.json") << ToJson(plan).value();
  v1::ReportRequest report;
  *report.mutable_plan() = plan;
  report.mutable_scaling()->add_points()->set_fits(true);
  v1::CompareResponse::Row& row = *report.mutable_comparison()->add_clusters();
  *row.mutable_cost() = plan.cost();
  row.set_devices(plan.devices());
  row.set_price(2);
  row.set_fits(true);
  SW_RETURN_IF_ERROR(AddCall("Report", report));
  v1::DiffRequest diff;
  *diff.mutable_before()->mutable_plan() = plan;
  diff.mutable_after()->set_layout(words.second);
  SW_RETURN_IF_ERROR(AddCall("Diff", diff));
  for (const std::string_view format : kExportFormats) {
    v1::ExportRequest call;
    *call.mutable_plan() = plan;
    call.set_format(format);
    if (format == "schedule") *call.mutable_graph() = request.graph();
    if (format == "onnx") call.set_onnx_model(ReadFile("perceptron.onnx").value());
    AddCall("Export", call).IgnoreError();  // No format can express every plan.
  }
  return absl::OkStatus();
}

absl::Status AddSearches() {
  v1::PlanRequest plan;
  *plan.mutable_graph() = KnownGraph("mlp");
  *plan.mutable_cluster() = ReadCluster("2x2xH100").value();
  v1::FrontierRequest frontier;
  *frontier.mutable_request() = plan;
  frontier.set_points(2);
  SW_RETURN_IF_ERROR(AddCall("Frontier", frontier));
  v1::ScalingRequest scaling;
  *scaling.mutable_request() = plan;
  scaling.add_nodes(2);
  SW_RETURN_IF_ERROR(AddCall("Scaling", scaling));
  v1::CompareRequest comparison;
  *comparison.mutable_request()->mutable_graph() = plan.graph();
  *comparison.add_offers()->mutable_cluster() = plan.cluster();
  comparison.mutable_offers(0)->set_price(2);
  SW_RETURN_IF_ERROR(AddCall("Compare", comparison));
  v1::ListStrategiesRequest strategies;
  *strategies.mutable_graph() = plan.graph();
  *strategies.mutable_cluster() = plan.cluster();
  strategies.set_op("fc");
  SW_RETURN_IF_ERROR(AddCall("ListStrategies", strategies));
  v1::ExplainRequest explain;
  *explain.mutable_plan() = LocalApi(BriefLimits()).Plan(plan, [](const auto&) {}).value().plan();
  SW_RETURN_IF_ERROR(AddCall("Explain", explain));
  explain.set_op("fc");
  SW_RETURN_IF_ERROR(AddCall("Explain", explain));
  plan.set_include_cost_graph(true);
  plan.mutable_search()->mutable_mesh_sizes()->resize(2, 2);
  plan.mutable_search()->add_pins("w*=S(1),*");
  plan.mutable_search()->set_framework("paddle");
  SW_RETURN_IF_ERROR(AddCall("Plan", plan));
  *plan.mutable_graph() = KnownGraph("gpt2");
  plan.mutable_options()->set_batch(4);
  plan.mutable_options()->set_seq(8);
  plan.clear_search();
  plan.mutable_search()->set_fixed("pp=2,recompute=full");
  SW_RETURN_IF_ERROR(AddCall("Plan", plan));
  SW_RETURN_IF_ERROR(AddCall("ListDevices", v1::ListDevicesRequest()));
  return AddCall("ListOps", v1::ListOpsRequest());
}

absl::Status AddProblem(const fs::path& file) {
  const std::string text = ReadFile(file).value();
  for (const std::string& bytes : {text, Gzip(StreamOf(text)).value(), AsUtf16(text)}) {
    SW_RETURN_IF_ERROR(Add("problems", file.string(), bytes));
  }
  v1::SolveRequest request;
  request.set_problem(text);
  request.mutable_options()->set_work_budget(0.001);
  return AddCall("Solve", request);
}

absl::Status AddMeasurements(const fs::path& file) {
  const std::string text = ReadFile(file).value();
  for (const std::string& bytes : {text, AsUtf16(text)}) {
    SW_RETURN_IF_ERROR(Add("measurements", file.string(), bytes));
  }
  v1::CalibrateRequest request;
  *request.mutable_cluster() = ReadCluster("2x2xH100").value();
  *request.add_measurements() = ReadMeasurements(AsFile(text)).value();
  return AddCall("Calibrate", request);
}

}  // namespace

absl::Status WriteSeeds(const fs::path& source) {
  absl::Status first;
  const auto note = [&](std::string_view place, const absl::Status& status) {
    if (!status.ok()) std::cerr << At(place, status).message() << "\n";
    first.Update(status);
  };
  SW_RETURN_IF_ERROR(AddModels(source));
  for (const std::string& line : LinesOf(source / "operators.txt")) note(line, AddOperator(line));
  for (const std::string& line : LinesOf(source / "layouts.txt")) note(line, AddLayout(line));
  for (const std::string& line : LinesOf(source / "texts.txt")) note(line, Add("texts", "", line));
  for (const fs::path& file : FilesIn(source / "jobs")) {
    const std::string text = ReadFile(file).value();
    for (const std::string& bytes : {text, AsUtf16(text)}) {
      note(file.string(), Add("texts", "", bytes));
    }
  }
  for (const auto& [folder, target] :
       {std::pair("trainers", "texts"), std::pair("logs", "measurements")}) {
    for (const fs::path& file : FilesIn(source / folder)) {
      note(file.string(), Add(target, "", ReadFile(file).value()));
    }
  }
  for (const fs::path& file : FilesIn(source / "clusters")) {
    note(file.string(), Add("plans", "", ReadFile(file).value()));
  }
  for (const fs::path& file : FilesIn(source / "problems")) note(file.string(), AddProblem(file));
  for (const fs::path& file : FilesIn(source / "measurements")) {
    note(file.string(), AddMeasurements(file));
  }
  note("searches", AddSearches());
  return first;
}

}  // namespace shardwright::fuzz
