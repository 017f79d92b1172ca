// Decoders of attention and a mixture of experts.
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/families.h"

namespace shardwright::huggingface {
namespace {

Decoder ReadMixtral(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 32000, .hidden = 4096, .layers = 32, .positions = 131072});
  const Attention attention = ReadAttention(config, d.hidden, d.layers, {.kv_heads = 8},
                                            {config.Size("sliding_window", 0, 0)});
  Experts experts = ReadExperts(config, ReadMlp(config, d.hidden, 14336), {"num_experts", 8, 2});
  experts.router.jitter = config.Share("router_jitter_noise", 0);
  d.layer = PreNormLayer(d.norm, {"self_attn", attention},
                         SparseLayers(config, d.layers, From(0), experts, experts.each));
  return d;
}

Decoder ReadQwen2Moe(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 151936, .hidden = 2048, .layers = 24, .positions = 32768});
  Windows windows = ReadQwenWindows(config, 28);
  windows.layers = Both(Not(windows.layers), Not(LastOfEach(2)));
  Attention attention =
      ReadAttention(config, d.hidden, d.layers, {.heads = 16, .kv_heads = 16}, windows);
  attention.qkv_bias = config.Flag("qkv_bias", true);
  const Experts usual{
      .each = {.inner = 1408}, .count = 60, .chosen = 4, .router = {.normalized = false}};
  d.layer = PreNormLayer(d.norm, {"self_attn", attention},
                         ReadQwenExperts(config, d, ReadMlp(config, d.hidden, 5632), usual, 5632));
  return d;
}

Decoder ReadQwen3Moe(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 151936, .hidden = 2048, .layers = 24, .positions = 32768});
  d.names.answering_base = "transformer";
  Attention attention = WithBias(config, ReadAttention(config, d.hidden, d.layers, {.kv_heads = 4},
                                                       {ReadQwenWindows(config, 0).size}));
  attention.qk_norm = Attention::QkNorm::kHead;
  config.Ignore("qk_norm qk_layernorm use_qk_norm");
  const Experts usual{
      .each = {.inner = 768}, .count = 128, .chosen = 8, .router = {.normalized = false}};
  d.layer = PreNormLayer(d.norm, {"self_attn", attention},
                         ReadQwenExperts(config, d, ReadMlp(config, d.hidden, 6144), usual, 0));
  return d;
}

// DeepSeek-V3's feed-forward blocks: a few dense ones, and then routed experts beside shared ones.
Module ReadDeepseekExperts(Config& config, Decoder& d, const Mlp& dense, int64_t usual_inner,
                           int64_t usual_count, int64_t usual_dense_layers) {
  Experts experts =
      ReadExperts(config, Resized(dense, config.Size("moe_intermediate_size", usual_inner)),
                  {"n_routed_experts", usual_count, 8});
  experts.router = {.scoring = Keyword(config.Text("scoring_func", "sigmoid")),
                    .normalized = config.Flag("norm_topk_prob", true)};
  if (experts.router.scoring != "sigmoid" && experts.router.scoring != "softmax") {
    config.Fail(BadInput("scoring_func is ", Quote(experts.router.scoring),
                         ", but only sigmoid and softmax can be built"));
  }
  if (config.Size("moe_layer_freq", 1, 1) != 1) {
    config.Fail(
        BadInput("moe_layer_freq is not 1, but every layer after the dense ones has experts"));
  }
  if (const int64_t shared = config.Count("n_shared_experts", 1); shared > 0) {
    experts.shared = {"shared_experts", Resized(dense, Product({experts.each.inner, shared}))};
  }
  d.prediction.stated = config.Count("num_nextn_predict_layers", config.Count("num_mtp_layers", 0));
  const int64_t first = config.Count("first_k_dense_replace", usual_dense_layers);
  return SparseLayers(config, d.layers, From(first), experts, dense);
}

Decoder ReadDeepseekV3(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 129280, .hidden = 7168, .layers = 61, .positions = 4096});
  const LatentAttention attention{
      .hidden = d.hidden,
      .heads = config.Size("num_attention_heads", 128),
      .query_rank = config.Size("q_lora_rank", 1536, 0),
      .kv_rank = config.Size("kv_lora_rank", 512),
      .plain_size = config.Size("qk_nope_head_dim", 128),
      .rotary_size = config.Size("qk_rope_head_dim", 64),
      .value_size = config.Size("v_head_dim", 128),
      .bias = config.Flag("attention_bias", false),
      .scores = ReadScores(config, d.layers, config.Share("attention_dropout", 0))};
  const Module mlp = ReadDeepseekExperts(config, d, ReadMlp(config, d.hidden, 18432), 2048, 256, 3);
  d.layer = PreNormLayer(d.norm, {"self_attn", attention}, mlp);
  return d;
}

Decoder ReadGlm4Moe(Config& config) {
  Decoder d = ReadDecoder(
      config, {.vocabulary = 151552, .hidden = 4096, .layers = 46, .positions = 131072});
  Attention attention = ReadAttention(config, d.hidden, d.layers, {.heads = 96, .kv_heads = 8});
  attention.qkv_bias = config.Flag("attention_bias", false);
  if (config.Flag("use_qk_norm", false)) attention.qk_norm = Attention::QkNorm::kHead;
  const Module mlp = ReadDeepseekExperts(config, d, ReadMlp(config, d.hidden, 10944), 1408, 128, 1);
  d.layer = PreNormLayer(d.norm, {"self_attn", attention}, mlp);
  return d;
}

Decoder ReadGptOss(Config& config) {
  Decoder d = ReadDecoder(
      config, {.vocabulary = 201088, .hidden = 2880, .layers = 36, .positions = 131072});
  const Windows windows{config.Size("sliding_window", 128, 0), Not(LastOfEach(2)),
                        Windows::kFollowed};
  Attention attention =
      WithBias(config,
               ReadAttention(config, d.hidden, d.layers,
                             {.heads = 64, .kv_heads = 8, .head_size = 64}, windows),
               true);
  attention.scores.sinks = true;
  config.Ignore("attention_sinks");
  Experts experts = ReadExperts(config, ReadMlp(config, d.hidden, 2880), {"num_experts", 128, 4});
  experts.each.bias = experts.each.transposed = true;
  experts.router = {.name = "router", .chooses_first = true};
  experts.attributes = {{"interleaved", 1}, {"limit", config.Number("swiglu_limit", 7)}};
  d.layer = PreNormLayer(d.norm, {"self_attn", attention},
                         SparseLayers(config, d.layers, From(0), experts, experts.each));
  return d;
}

// Despite its name, `no_rope_layers` has a 1 for each layer that has a rotary embedding.
Pattern ReadRotaryLayers(Config& config, int64_t layers) {
  const int64_t interval = config.Size("no_rope_layer_interval", 4);
  const std::vector<double> listed = config.Numbers("no_rope_layers");
  if (listed.empty()) return Not(LastOfEach(interval));
  if (std::ssize(listed) < layers) {
    config.Fail(
        BadInput("no_rope_layers lists ", listed.size(), " layers, but the model has ", layers));
  }
  return [listed](int64_t layer) { return layer < std::ssize(listed) && listed[layer] != 0; };
}

Module ReadLlama4Experts(Config& config, const Decoder& d) {
  const Mlp each = ReadMlp(config, d.hidden, 8192);
  const Mlp dense = Resized(each, config.Size("intermediate_size_mlp", 16384));
  const std::vector<double> listed = config.Numbers("moe_layers");
  const Pattern sparse = config.Has("moe_layers")
                             ? Among(listed)
                             : LastOfEach(config.Size("interleave_moe_layer_step", 1));
  // Dense models, such as Llama Guard 4, list no layers and have 0 for these.
  config.Ignore("interleave_moe_layer_step num_experts_per_tok num_local_experts");
  Experts experts;
  if (!config.Has("moe_layers") || !listed.empty()) {
    experts = ReadExperts(config, each, {"num_local_experts", 16, 1});
  }
  experts.each.transposed = true;
  experts.router = {.name = "router", .scoring = "sigmoid", .chooses_first = true};
  experts.attributes = {{"weigh_input", 1}};
  experts.shared = {"shared_expert", each};
  return SparseLayers(config, d.layers, sparse, experts, dense, "feed_forward");
}

}  // namespace

Module ReadQwenExperts(Config& config, const Decoder& decoder, const Mlp& dense,
                       const Experts& usual, int64_t usual_shared) {
  const Mlp each = Resized(dense, config.Size("moe_intermediate_size", usual.each.inner));
  const Pattern sparse = Both(LastOfEach(config.Size("decoder_sparse_step", 1)),
                              Not(Among(config.Numbers("mlp_only_layers"))));
  const int64_t shared =
      usual_shared > 0 ? config.Count("shared_expert_intermediate_size", usual_shared) : 0;
  if (config.Count(config.Either("num_experts", "num_local_experts"), usual.count) == 0) {
    config.Ignore("num_experts_per_tok");
    return SparseLayers(config, decoder.layers, Not(From(0)), {}, dense);
  }
  Experts experts = ReadExperts(config, each, {"num_experts", usual.count, usual.chosen});
  experts.router.normalized = config.Flag("norm_topk_prob", usual.router.normalized);
  if (shared > 0) experts.shared = {"shared_expert", Resized(dense, shared)};
  experts.shared_gate = true;
  return SparseLayers(config, decoder.layers, sparse, experts, dense);
}

Decoder ReadLlama4Text(Config& config) {
  Decoder d = ReadDecoder(
      config, {.vocabulary = 202048, .hidden = 5120, .layers = 48, .positions = 131072});
  const Pattern rotates = ReadRotaryLayers(config, d.layers);
  const Windows chunks{config.Size("attention_chunk_size", 8192, 0), rotates, Windows::kFollowed,
                       true};
  Attention rotary =
      WithBias(config, ReadAttention(config, d.hidden, d.layers,
                                     {.heads = 40, .kv_heads = 8, .head_size = 128}, chunks));
  Attention plain = rotary;
  plain.rotary = "";
  plain.temperature = config.Flag("attn_temperature_tuning", true);
  if (config.Flag("use_qk_norm", true)) rotary.qk_norm = Attention::QkNorm::kWeightlessHead;
  d.layer = PreNormLayer(d.norm, ByLayer(rotates, {"self_attn", rotary}, {"self_attn", plain}),
                         ReadLlama4Experts(config, d));
  return d;
}

std::vector<Family> SparseFamilies() {
  return {
      DecoderFamily("deepseek_v3", "DeepseekV3", ReadDeepseekV3),
      DecoderFamily("glm4_moe", "Glm4Moe", ReadGlm4Moe),
      DecoderFamily("gpt_oss", "GptOss", ReadGptOss),
      DecoderFamily("kimi_k2", "DeepseekV3 KimiK2", ReadDeepseekV3),
      DecoderFamily("llama4_text", "Llama4 Llama4Text", ReadLlama4Text),
      DecoderFamily("mixtral", "Mixtral", ReadMixtral),
      DecoderFamily("qwen2_moe", "Qwen2Moe", ReadQwen2Moe),
      DecoderFamily("qwen3_moe", "Qwen3Moe", ReadQwen3Moe),
  };
}

}  // namespace shardwright::huggingface
