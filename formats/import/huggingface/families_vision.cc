// Vision-language models: a decoder, and a tower whose tokens join the text's.
#include "formats/import/huggingface/families.h"
#include "formats/import/huggingface/towers.h"

namespace shardwright::huggingface {
namespace {

Builder ReadGemma3(Config& config, Task task) {
  Decoder d = ReadGemma3Text(config.Section("text_config", "gemma3_text gemma3"));
  config.Ignore("vision_config");  // By the class that has no tower.
  if (task == Task::kCausalLm) return WithHead(config, d, task);
  d.names.text = "language_model";
  d.tied = config.Flag("tie_word_embeddings", true);
  d.after_head = {};  // This class does not cap its logits.
  d.tower = ReadGemma3Tower(config, d.hidden);
  return WithHead(config, d, task);
}

Builder ReadLlama4(Config& config, Task task) {
  Decoder d = ReadLlama4Text(config.Section("text_config", "llama4_text llama4"));
  config.Ignore("vision_config");  // By the class that has no tower.
  if (task == Task::kCausalLm) return WithHead(config, d, task);
  d.names = {.base = "", .text = "language_model.model", .head = "language_model.lm_head"};
  d.tower = ReadLlama4Tower(config, d.hidden);
  return WithHead(config, d, task);
}

Builder ReadQwen25Vl(Config& config, Task task) {
  // Older files have the text's keys at the top.
  Config& text = config.Has("text_config")
                     ? config.Section("text_config", "qwen2_5_vl_text qwen2_5_vl")
                     : config;
  Decoder d =
      ReadDecoder(text, {.vocabulary = 152064, .hidden = 8192, .layers = 80, .positions = 32768});
  d.names.text = "language_model";
  d.tied |= config.Flag("tie_word_embeddings", false);
  Attention attention = ReadAttention(text, d.hidden, d.layers, {.heads = 64, .kv_heads = 8},
                                      ReadQwenWindows(text, 80));
  text.NeedMultiple("hidden_size", d.hidden, "num_attention_heads", attention.heads);
  attention.head_size = d.hidden / attention.heads;
  attention.qkv_bias = true;
  d.layer = PreNormLayer(d.norm, {"self_attn", attention}, {"mlp", ReadMlp(text, d.hidden, 29568)});
  d.tower = ReadQwen25VlTower(config, d.hidden);
  return WithHead(config, d, task);
}

}  // namespace

std::vector<Family> VisionLanguageFamilies() {
  using enum Task;
  return {
      {"gemma3",
       "Gemma3",
       {kConditionalGeneration, kCausalLm, kBase, kSequenceClassification},
       ReadGemma3},
      {"llama4", "Llama4", {kConditionalGeneration, kCausalLm}, ReadLlama4},
      {"qwen2_5_vl", "Qwen2_5_VL", {kConditionalGeneration, kBase}, ReadQwen25Vl},
  };
}

}  // namespace shardwright::huggingface
