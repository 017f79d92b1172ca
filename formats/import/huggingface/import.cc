#include "formats/import/huggingface/import.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/decoder.h"

namespace shardwright {
namespace {

// A class without a head is taken to get a language model's. One with another head is refused.
absl::Status CheckArchitectures(const Config& config, std::string_view type, Warnings& warnings) {
  const auto* architectures = config.Find("architectures");
  if (architectures == nullptr) return absl::OkStatus();
  for (const google::protobuf::Value& name : architectures->list_value().values()) {
    const std::string key = Keyword(name.string_value());
    if (key.ends_with("forcausallm") || key.ends_with("lmheadmodel")) {
      if (key == Keyword(type) + "forcausallm" || key == Keyword(type) + "lmheadmodel") continue;
      return BadInput("architectures names ", Quote(name.string_value()), ", which is not the ",
                      "class of model_type ", Quote(type), "; plan the module from Python, or ",
                      "remove the key to plan that type");
    }
    if (key.ends_with("classification") || key.ends_with("questionanswering")) {
      return BadInput("architectures names ", Quote(name.string_value()), ", but only a causal ",
                      "language model can be built from a config.json; plan the module from ",
                      "Python, or remove the key to plan it with a language model's head");
    }
    warnings.push_back(Quote(name.string_value()) + " is planned as a causal language model");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Graph> ImportHuggingFace(const google::protobuf::Struct& fields, int mtp) {
  if (mtp != 0) return BadInput("--mtp is not available for this model");
  constexpr std::array<std::string_view, 8> kTypes = {
      "llama", "mistral", "qwen2", "qwen3", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3"};
  Config config(fields);
  const std::string given = config.Text("model_type", "");
  const auto* known = std::ranges::find(kTypes, Keyword(given), Keyword);
  if (known == kTypes.end()) {
    return absl::UnimplementedError(absl::StrCat(
        "model_type is ", given.empty() ? "missing" : Quote(given),
        "; the types that can be built ", "from a config.json are ", absl::StrJoin(kTypes, ", "),
        ". For others, plan the module from Python, or give an ONNX file"));
  }
  if (const auto* own = config.Find("per_layer_config");
      own != nullptr && own->struct_value().fields_size() + own->list_value().values_size() > 0) {
    return BadInput("per_layer_config gives layers sizes of their own, which cannot be built from ",
                    "a config.json; plan the module from Python");
  }
  Warnings warnings;
  SW_RETURN_IF_ERROR(CheckArchitectures(config, *known, warnings));
  const std::string type(*known);
  SW_ASSIGN_OR_RETURN(v1::Graph graph, type == "gpt2"          ? BuildGpt2(config)
                                       : type == "deepseek_v3" ? BuildDeepseek(config)
                                                               : BuildLlamaLike(type, config));
  graph.set_name(type);
  v1::Dimension& batch = *graph.add_dims();
  batch.set_name("batch");
  batch.set_example(1);
  graph.mutable_warnings()->Add(warnings.begin(), warnings.end());
  if (const auto* quantization = config.Find("quantization_config");
      quantization != nullptr && quantization->has_struct_value()) {
    graph.add_warnings("quantization_config is ignored: the weights are planned at full width");
  }
  return graph;
}

}  // namespace shardwright
