// Short texts, and the job file of a batch. Each is given to every parser of them.
#include <set>

#include "absl/strings/match.h"
#include "base/text.h"
#include "formats/import/jobs.h"
#include "formats/import/offers.h"
#include "formats/import/readers.h"
#include "formats/import/trainers/read.h"
#include "formats/io/file.h"
#include "formats/proto/graph.h"
#include "formats/proto/job.h"
#include "graph/layout_text.h"
#include "service/cli/requests.h"
#include "service/flags/options.h"
#include "service/handlers/local_api.h"
#include "strategy/space/layout_spec.h"
#include "strategy/space/pins.h"
#include "tests/fuzz/findings.h"
#include "tests/fuzz/targets.h"

namespace shardwright::fuzz {
namespace {

absl::StatusOr<Model> PrepareModel(const v1::Graph& graph, const v1::JobOptions& options,
                                   bool use_examples) {
  SW_ASSIGN_OR_RETURN(ModelOptions own, ModelOptionsFromProto(options));
  own.dimensions.use_examples = use_examples;
  SW_ASSIGN_OR_RETURN(const GraphSource source, GraphFromProto(graph));
  return Prepare(source, own);
}

bool AsLayout(const std::string& text) {
  const Shape shape = {12, 8, 0, 1};
  bool accepted = false;
  for (const Mesh& mesh : {Mesh::Of({2}), Mesh::Of({2, 3}), Mesh::Of({2, 1, 2})}) {
    const absl::StatusOr<Layout> layout = ParseLayout(text, shape, mesh);
    if (!Accepted(layout)) continue;
    accepted = true;
    const absl::StatusOr<Layout> again = ParseLayout(FormatLayout(*layout, mesh), shape, mesh);
    if (!again.ok() || *again != *layout) Report("a layout is printed as another");
    TensorMap(*layout, shape, mesh);
  }
  return accepted;
}

bool AsPin(const std::string& text) {
  static const Model model = PrepareModel(KnownGraph("mlp"), {}, true).value();
  return Accepted(Pins::Resolve(model, {text}));
}

bool AsChoices(const std::string& text) {
  const absl::StatusOr<Choices> choices = Choices::Parse(text, "layout");
  if (!Accepted(choices)) return false;
  if (!Choices::Parse(choices->ToString(), "layout").ok()) Report("choices are printed wrongly");
  v1::EvaluateRequest request;
  *request.mutable_graph() = KnownGraph("mixtral");
  *request.mutable_cluster() = ReadCluster("2x4xH100").value();
  request.mutable_options()->set_batch(8);
  request.mutable_options()->set_seq(8);
  request.set_layout(Printable(text));
  Accepted(LocalApi(BriefLimits()).Evaluate(request));
  return true;
}

bool AsNumbers(const std::string& text) {
  const bool mesh = Accepted(ParseMeshSizes(text));
  const bool bytes = Accepted(ParseBytes(text));
  bool option = false;
  for (const char* name :
       {"dim", "dtype", "optimizer", "nic-gbps", "reserve", "batch", "tokens", "price"}) {
    v1::JobOptions options;
    option |= Accepted(ReadOptions({.options = {{name, {text}}}}, options));
  }
  v1::CompareRequest comparison;
  option |= Accepted(ReadOptions({.options = {{"deadline", {text}}}}, comparison));
  return option || mesh || bytes;
}

bool AsCluster(const std::string& text) {
  if (absl::StrContains(text, '/')) return false;  // It would be a path.
  const absl::StatusOr<v1::CompareRequest::Offer> offer = ReadOffer(text);
  return Accepted(offer) && Accepted(JobFromProto(KnownGraph("mlp"), offer->cluster(), {}));
}

// Arithmetic on symbolic dimensions.
bool AsSize(const std::string& text) {
  v1::Graph graph = KnownGraph("mlp");
  graph.mutable_inputs(0)->mutable_shape(0)->set_string_value(Printable(text));
  v1::JobOptions options;
  options.set_batch(6);
  return Accepted(PrepareModel(graph, options, true));
}

bool AsOperator(Arguments arguments) {
  arguments.cluster = "8xH100";
  const absl::StatusOr<v1::DescribeOperatorRequest> request = MakeOperatorRequest(arguments);
  return Accepted(request) && Accepted(LocalApi(BriefLimits()).DescribeOperator(*request));
}

bool AsPartOfOperator(const std::string& text) {
  const std::vector<std::string> inputs = {"2x4x6", "6x8"};
  bool accepted = AsOperator({.op = "relu", .inputs = {text}});
  accepted |= AsOperator({.op = "matmul", .inputs = inputs, .strategy = text});
  for (const std::string& attribute : {text, "equation=" + text, "rule=" + text}) {
    accepted |= AsOperator({.op = "einsum", .inputs = inputs, .attrs = {attribute}});
  }
  return accepted;
}

bool AsJobs(const std::string& text) {
  const absl::StatusOr<JobFile> file = ParseJobs(text);
  if (!Accepted(file)) return false;
  bool accepted = false;
  std::set<std::string> names;
  for (const JobLine& job : file->jobs) {
    accepted |= Accepted(job.status);
    if (job.status.ok() && !job.owns_name) Report("a job would run without a name of its own");
    if (!job.owns_name) continue;
    if (job.name.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
        !names.insert(job.name).second) {
      Report("a job would write elsewhere than its own file:", job.name);
    }
  }
  return accepted;
}

// A script may name other files, and those must be the working folder's.
bool AsTrainerFile(const std::string& text) {
  if (absl::StrContains(DecodeText(text), '/')) return false;
  v1::EvaluateRequest request;
  *request.mutable_graph() = KnownGraph("mixtral");
  *request.mutable_cluster() = ReadCluster("2x4xH100").value();
  request.mutable_options()->set_seq(8);
  if (!Accepted(ReadTrainerFile(AsFile(text), absl::OkStatus, request))) return false;
  Accepted(LocalApi(BriefLimits()).Evaluate(request));
  return true;
}

}  // namespace

bool RunText(std::string_view input) {
  const std::string printable = Printable(input);
  if (Printable(printable) != printable) Report("Printable() leaves what it would escape");
  bool accepted = false;
  for (const auto parse : {AsLayout, AsPin, AsChoices, AsNumbers, AsCluster, AsSize,
                           AsPartOfOperator, AsJobs, AsTrainerFile}) {
    accepted |= parse(std::string(input));
  }
  return accepted;
}

}  // namespace shardwright::fuzz
