#include "formats/huggingface/import.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/huggingface/decoder.h"

namespace shardwright {

absl::StatusOr<v1::Graph> ImportHuggingFace(const google::protobuf::Struct& fields) {
  constexpr std::array<std::string_view, 8> kTypes = {
      "llama", "mistral", "qwen2", "qwen3", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3"};
  Config config(fields);
  const std::string given = config.Text("model_type", "");
  const auto* known = std::ranges::find(kTypes, Keyword(given), Keyword);
  if (known == kTypes.end()) {
    return BadInput("model_type is ", given.empty() ? "missing" : Quote(given),
                    "; the types that can be built ", "from a config.json are ",
                    absl::StrJoin(kTypes, ", "),
                    ". For others, plan the module from Python, or give an ONNX file");
  }
  const std::string type(*known);
  SW_ASSIGN_OR_RETURN(v1::Graph graph, type == "gpt2"          ? BuildGpt2(config)
                                       : type == "deepseek_v3" ? BuildDeepseek(config)
                                                               : BuildLlamaLike(type, config));
  graph.set_name(type);
  v1::Dimension& batch = *graph.add_dims();
  batch.set_name("batch");
  batch.set_example(1);
  if (const auto* architectures = config.Find("architectures")) {
    for (const google::protobuf::Value& name : architectures->list_value().values()) {
      const std::string key = Keyword(name.string_value());
      if (key.ends_with("forcausallm") || key.ends_with("lmheadmodel")) continue;
      graph.add_warnings(Quote(name.string_value()) + " is planned as a causal language model");
    }
  }
  if (const auto* quantization = config.Find("quantization_config");
      quantization != nullptr && quantization->has_struct_value()) {
    graph.add_warnings("quantization_config is ignored: the weights are planned at full width");
  }
  return graph;
}

}  // namespace shardwright
