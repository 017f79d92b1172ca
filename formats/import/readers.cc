#include "formats/import/readers.h"

#include <re2/re2.h>

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/quantities/parse.h"
#include "base/text.h"
#include "formats/import/huggingface/import.h"
#include "formats/import/local_cluster.h"
#include "formats/import/mindspore/import.h"
#include "formats/import/onnx/import.h"
#include "formats/import/paddle/import.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/proto/version.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

// The version comes first: a later one may well have keys that this release lacks.
template <typename Message>
absl::StatusOr<Message> FromJson(const JsonDocument& json) {
  SW_RETURN_IF_ERROR(CheckFormatVersion(json.Integer("format_version").value_or(0)));
  Message message;
  SW_RETURN_IF_ERROR(json.ReadInto(message));
  return message;
}

absl::StatusOr<JsonDocument> ReadJson(const std::string& path) {
  SW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  return JsonDocument::Parse(bytes);
}

absl::StatusOr<google::protobuf::Struct> AsStruct(const JsonDocument& json) {
  google::protobuf::Struct fields;
  SW_RETURN_IF_ERROR(json.ReadInto(fields));
  return fields;
}

bool IsConfig(const JsonDocument& json) {
  return json.Has("model_type") || json.Has("architectures");
}

absl::StatusOr<v1::Graph> ModelFromJson(const JsonDocument& json, int mtp, const NamedSizes& dims) {
  if (IsConfig(json)) {
    SW_ASSIGN_OR_RETURN(const google::protobuf::Struct config, AsStruct(json));
    return ImportHuggingFace(config, mtp, dims);
  }
  if (json.Has("base_code") || json.Has("program")) {
    SW_ASSIGN_OR_RETURN(const google::protobuf::Struct fields, AsStruct(json));
    SW_ASSIGN_OR_RETURN(PaddleProgram program, ReadPir(fields));
    return ImportPaddle(std::move(program));
  }
  if (json.Has("mesh")) return BadInput("this is a plan, not a model");
  if (!json.Has("ops") && !json.Has("inputs") && !json.Has("outputs")) {
    return BadInput(
        "this JSON is not a model: a graph has 'ops', and a config.json has 'model_type'");
  }
  if (json.ListSize("ops") > kMaxOperators) {
    return BadInput("the graph has ", json.ListSize("ops"), " operators; the limit is ",
                    FormatCount(kMaxOperators));
  }
  return FromJson<v1::Graph>(json);
}

// Before release 5, transformers saved configs with Python's Infinity and NaN, which JSON lacks.
// They are given the form that it saves now.
absl::StatusOr<JsonDocument> ParseModelJson(std::string_view bytes) {
  absl::StatusOr<JsonDocument> json = JsonDocument::Parse(bytes);
  if (json.ok()) return json;
  static const LazyRE2 kUpToNumber = {R"(((?:"(?:[^"\\]|\\.)*"|[^"])*?)(-?Infinity|NaN))"};
  const std::string text = DecodeText(bytes);
  std::string_view rest = text;
  std::string strict;
  for (std::string_view before, number; RE2::Consume(&rest, *kUpToNumber, &before, &number);) {
    absl::StrAppend(&strict, before, R"({"__float__":")", number, R"("})");
  }
  if (strict.empty()) return json;
  absl::StatusOr<JsonDocument> config = JsonDocument::Parse(strict.append(rest));
  return config.ok() && IsConfig(*config) ? config : json;
}

absl::StatusOr<v1::Cluster> PartFromShortForm(std::string_view text) {
  std::vector<int64_t> sizes;
  std::string_view rest = absl::StripAsciiWhitespace(text);
  for (size_t x = 0; (x = rest.find_first_of("xX")) != std::string::npos;
       rest.remove_prefix(x + 1)) {
    const std::string_view count = absl::StripAsciiWhitespace(rest.substr(0, x));
    const absl::StatusOr<int64_t> size = ParseCount("", count);
    if (count.empty() || !(size.ok() || std::ranges::all_of(count, absl::ascii_isdigit))) break;
    sizes.push_back(std::min(size.value_or(kSaturated), kSaturated));
  }
  if (sizes.empty() || sizes.size() > 2 || rest.empty()) {
    return BadInput("there is no such file, and it is not a short form such as 32x8xH100 ",
                    "(NODESxPER_NODExDEVICE), 8xA100-40GB or 2x8xH100+4x8xA100-80GB, nor 'local'");
  }
  v1::Cluster cluster;
  cluster.mutable_device()->set_name(Printable(rest));
  for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
    cluster.add_levels()->set_size(*size);
  }
  return cluster;
}

absl::StatusOr<v1::Cluster> ClusterFromShortForm(std::string_view text) {
  if (!absl::StrContains(text, '+')) return PartFromShortForm(text);
  v1::Cluster cluster;
  for (const std::string_view part : absl::StrSplit(text, '+')) {
    SW_ASSIGN_OR_RETURN(*cluster.add_parts(), PartFromShortForm(part));
  }
  return cluster;
}

absl::StatusOr<v1::Cluster> ClusterFromFile(const std::string& path) {
  SW_ASSIGN_OR_RETURN(const JsonDocument json, ReadJson(path));
  if (!json.Has("machines")) return FromJson<v1::Cluster>(json);
  SW_ASSIGN_OR_RETURN(const google::protobuf::Struct fields, AsStruct(json));
  return ImportPaddleCluster(fields);
}

absl::StatusOr<v1::Plan> PlanFromFile(const std::string& path) {
  SW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  SW_ASSIGN_OR_RETURN(const JsonDocument json,
                      At("it is damaged, or no plan", JsonDocument::Parse(bytes)));
  SW_RETURN_IF_ERROR(CheckFormatVersion(json.Integer("format_version").value_or(0)));
  return At("it is damaged, or no plan", FromJson<v1::Plan>(json));
}

}  // namespace

std::string ModelFile(const std::string& path) {
  std::error_code error;
  return fs::is_directory(path, error) ? (fs::path(path) / "config.json").string() : path;
}

bool IsClusterFile(const std::string& text) {
  std::error_code error;
  return fs::exists(text, error) && !fs::is_directory(text, error);
}

absl::StatusOr<v1::Graph> ParseModel(std::string_view bytes, int mtp, const NamedSizes& dims) {
  absl::Status failure = BadInput(
      "this is no model that can be read, or it is cut off; give a graph (JSON or binary), an "
      "ONNX ",
      "file, a Hugging Face config.json, a Paddle program or MindIR");
  if (LooksLikeMindIr(bytes)) return ImportMindIr(bytes);
  if (LooksLikeProgramDesc(bytes)) {
    SW_ASSIGN_OR_RETURN(PaddleProgram program, ReadProgramDesc(bytes));
    return ImportPaddle(std::move(program));
  }
  if (LooksLikeJson(bytes) || bytes.starts_with('#')) {  // For a message that names the comment.
    const absl::StatusOr<JsonDocument> json = ParseModelJson(bytes);
    if (json.ok()) return ModelFromJson(*json, mtp, dims);
    failure = json.status();  // Unless it is binary, and starts so by chance.
  }
  if (LooksLikeOnnx(bytes)) return ImportOnnx(bytes);
  v1::Graph graph;
  if (!graph.ParseFromString(bytes)) return failure;
  SW_RETURN_IF_ERROR(CheckFormatVersion(graph.format_version()));
  if (graph.ops().empty() || !v1::Graph::GetReflection()->GetUnknownFields(graph).empty()) {
    return failure;
  }
  return graph;
}

absl::StatusOr<v1::Graph> ReadModel(const std::string& path) {
  const std::string file = ModelFile(path);
  SW_ASSIGN_OR_RETURN(const std::string bytes, At(Printable(file), ReadFile(file)));
  absl::StatusOr<v1::Graph> graph = At(Printable(file), ParseModel(bytes));
  if (absl::IsUnimplemented(graph.status())) return BadInput(graph.status().message());
  return graph;
}

absl::StatusOr<v1::Cluster> ReadCluster(const std::string& path_or_short_form) {
  if (path_or_short_form == kLocalCluster && !IsClusterFile(path_or_short_form)) {
    return At(path_or_short_form, DescribeLocalCluster());
  }
  return At(Printable(path_or_short_form), IsClusterFile(path_or_short_form)
                                               ? ClusterFromFile(path_or_short_form)
                                               : ClusterFromShortForm(path_or_short_form));
}

absl::StatusOr<v1::Plan> ReadPlan(const std::string& path) {
  return At(Printable(path), PlanFromFile(path));
}

}  // namespace shardwright
