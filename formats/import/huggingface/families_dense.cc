// Decoders of attention and a perceptron.
#include <cmath>

#include "formats/import/huggingface/families.h"

namespace shardwright::huggingface {
namespace {

Decoder ReadLlama(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 32000, .hidden = 4096, .layers = 32, .positions = 2048});
  d.names.answering_base = "transformer";
  const Attention attention = WithBias(config, ReadAttention(config, d.hidden, d.layers, {}));
  if (config.Find("head_dim") == nullptr) {
    config.NeedMultiple("hidden_size", d.hidden, "num_attention_heads", attention.heads);
  }
  Mlp mlp = ReadMlp(config, d.hidden, 11008);
  mlp.bias = config.Flag("mlp_bias", false);
  d.layer = PreNormLayer(d.norm, {"self_attn", attention}, {"mlp", mlp});
  return d;
}

Decoder ReadMistral(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 32000, .hidden = 4096, .layers = 32, .positions = 131072});
  const Attention attention =
      ReadAttention(config, d.hidden, d.layers, {.kv_heads = 8},
                    {config.Size("sliding_window", 4096, 0), From(0), Windows::kFollowed});
  d.layer =
      PreNormLayer(d.norm, {"self_attn", attention}, {"mlp", ReadMlp(config, d.hidden, 14336)});
  return d;
}

Decoder ReadQwen2(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 151936, .hidden = 4096, .layers = 32, .positions = 32768});
  d.names.answering_base = "transformer";
  Attention attention =
      ReadAttention(config, d.hidden, d.layers, {.kv_heads = 32}, ReadQwenWindows(config, 28));
  attention.qkv_bias = true;
  d.layer =
      PreNormLayer(d.norm, {"self_attn", attention}, {"mlp", ReadMlp(config, d.hidden, 22016)});
  return d;
}

Decoder ReadQwen3(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 151936, .hidden = 4096, .layers = 32, .positions = 32768});
  d.names.answering_base = "transformer";
  Attention attention =
      WithBias(config, ReadAttention(config, d.hidden, d.layers, {.kv_heads = 32, .head_size = 128},
                                     ReadQwenWindows(config, 28)));
  attention.qk_norm = Attention::QkNorm::kHead;
  config.Ignore("qk_norm qk_layernorm use_qk_norm");
  d.layer =
      PreNormLayer(d.norm, {"self_attn", attention}, {"mlp", ReadMlp(config, d.hidden, 22016)});
  return d;
}

// Gemma 2 and 3 have a norm on each side of a block, and windows in all layers but the `full` ones.
Decoder ReadGemma(Config& config, Decoder usual, const Pattern& full, Attention::QkNorm qk_norm,
                  double attention_cap, double usual_logit_cap) {
  Decoder d = ReadDecoder(config, std::move(usual));
  Attention attention = WithBias(
      config,
      ReadAttention(config, d.hidden, d.layers, {.heads = 8, .kv_heads = 4, .head_size = 256},
                    {config.Size("sliding_window", 4096, 0), Not(full), Windows::kFollowed}));
  attention.qk_norm = qk_norm;
  attention.scores.softcap = attention_cap;
  if (config.Flag("use_bidirectional_attention", false)) {
    config.Fail(NotBuiltIn("use_bidirectional_attention is true, which is not built in"));
  }
  const Mlp mlp{d.hidden, config.Size("intermediate_size", 9216),
                ReadActivation(config, "hidden_activation", "gelu_pytorch_tanh")};
  config.Ignore("hidden_act sliding_window_size sliding_window_pattern");
  d.after_embedding = {{"embed_scale", Scale{std::sqrt(d.hidden)}}};
  d.layer = {Residual("attn_residual", {{"input_layernorm", d.norm},
                                        {"self_attn", attention},
                                        {"post_attention_layernorm", d.norm}}),
             Residual("mlp_residual", {{"pre_feedforward_layernorm", d.norm},
                                       {"mlp", mlp},
                                       {"post_feedforward_layernorm", d.norm}})};
  if (const double cap = config.Number("final_logit_softcapping", usual_logit_cap); cap > 0) {
    d.after_head = {
        {"scaled", Scale{1 / cap}}, {"tanh", Activation{"tanh"}}, {"capped", Scale{cap}}};
  }
  return d;
}

Decoder ReadGemma2(Config& config) {
  return ReadGemma(
      config, {.vocabulary = 256000, .hidden = 2304, .layers = 26, .positions = 8192, .tied = true},
      LastOfEach(2), Attention::QkNorm::kNone, config.Number("attn_logit_softcapping", 50), 30);
}

Decoder ReadPhi3(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 32064, .hidden = 3072, .layers = 32, .positions = 4096});
  Attention attention =
      ReadAttention(config, d.hidden, d.layers, {}, {config.Size("sliding_window", 0, 0)});
  attention.projection = Attention::Projection::kFusedByRole;
  attention.names.q = "qkv_proj";
  Mlp mlp = ReadMlp(config, d.hidden, 8192);
  mlp.names = {.gate = "gate_up_proj", .up = "", .activation = "activation_fn"};
  const Dropout dropout{config.Share("resid_pdrop", 0)};
  d.layer = {Residual("attn_residual", {{"input_layernorm", d.norm},
                                        {"self_attn", attention},
                                        {"resid_attn_dropout", dropout}}),
             Residual("mlp_residual", {{"post_attention_layernorm", d.norm},
                                       {"mlp", mlp},
                                       {"resid_mlp_dropout", dropout}})};
  return d;
}

Decoder ReadOlmo2(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 50304, .hidden = 4096, .layers = 32, .positions = 2048});
  Attention attention = WithBias(config, ReadAttention(config, d.hidden, d.layers, {}));
  attention.qk_norm = Attention::QkNorm::kAllHeads;
  const Mlp mlp = ReadMlp(config, d.hidden, 11008);
  d.layer = {
      Residual("attn_residual", {{"self_attn", attention}, {"post_attention_layernorm", d.norm}}),
      Residual("mlp_residual", {{"mlp", mlp}, {"post_feedforward_layernorm", d.norm}})};
  return d;
}

Decoder ReadNemotron(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 256000, .hidden = 6144, .layers = 32, .positions = 4096});
  d.names.answering_base = "transformer";
  d.norm.kind = Norm::kLayer;
  const Attention attention =
      WithBias(config, ReadAttention(config, d.hidden, d.layers, {.heads = 48}));
  Mlp mlp = Ungated(ReadMlp(config, d.hidden, 24576, "relu2"), "up_proj", "down_proj");
  mlp.bias = config.Flag("mlp_bias", false);
  d.layer = PreNormLayer(d.norm, {"self_attn", attention}, {"mlp", mlp});
  return d;
}

Decoder ReadGpt2(Config& config) {
  Decoder d{.vocabulary = config.Size("vocab_size", 50257),
            .hidden = config.Size(config.Either("n_embd", "hidden_size"), 768),
            .layers = config.Size(config.Either("n_layer", "num_hidden_layers"), 12),
            .positions = config.Size(config.Either("n_positions", "max_position_embeddings"), 1024),
            .tied = config.Flag("tie_word_embeddings", true),
            .learns_positions = true,
            .names = {.base = "transformer",
                      .embedding = "wte",
                      .layers = "h",
                      .norm = "ln_f",
                      .token_head = "classifier"}};
  d.norm = {d.hidden, Norm::kLayer};
  Attention attention =
      ReadPlainAttention(config, d.hidden, config.Either("n_head", "num_attention_heads"), 12,
                         ReadScores(config, d.layers, config.Share("attn_pdrop", 0.1)));
  attention.names = {.q = "c_attn", .output = "c_proj"};
  attention.projection = Attention::Projection::kFusedByRole;
  attention.transposed = true;
  const Mlp mlp{.hidden = d.hidden,
                .inner = config.Size("n_inner", 4 * d.hidden, 4 * d.hidden),
                .activation = ReadActivation(config, "activation_function", "gelu_new"),
                .names = {.gate = "", .up = "c_fc", .down = "c_proj", .activation = "act"},
                .bias = true,
                .transposed = true};
  const Block positions = [rows = d.positions, size = d.hidden](const Scope& scope,
                                                                const Value& x) {
    const Value ids = scope.net().Constant("position_ids", {"seq"}, "i64");
    return scope.Op("embeddings", "add", {x, scope.Embedding("wpe", ids, rows, size)});
  };
  d.after_embedding = {{"", positions}, {"drop", Dropout{config.Share("embd_pdrop", 0.1)}}};
  const Dropout dropout{config.Share("resid_pdrop", 0.1)};
  d.layer = {Residual("attn_residual",
                      {{"ln_1", d.norm}, {"attn", attention}, {"attn.resid_dropout", dropout}}),
             Residual("mlp_residual", {{"ln_2", d.norm}, {"mlp", mlp}, {"mlp.dropout", dropout}})};
  return d;
}

Decoder ReadGptNeox(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 50432, .hidden = 6144, .layers = 44, .positions = 2048});
  d.names = {.base = "gpt_neox",
             .embedding = "embed_in",
             .norm = "final_layer_norm",
             .token_head = "classifier"};
  d.norm.kind = Norm::kLayer;
  const Scores scores = ReadScores(config, d.layers, config.Share("attention_dropout", 0));
  Attention attention = WithBias(
      config, ReadPlainAttention(config, d.hidden, "num_attention_heads", 64, scores), true);
  attention.names = {.q = "query_key_value", .output = "dense"};
  attention.projection = Attention::Projection::kFusedByHead;
  attention.rotary = "gpt_neox.rotary_emb";
  const Mlp mlp =
      Ungated(ReadMlp(config, d.hidden, 24576, "gelu"), "dense_h_to_4h", "dense_4h_to_h");
  const Dropout dropout{config.Share("hidden_dropout", 0)};
  const Modules first = {
      {"input_layernorm", d.norm}, {"attention", attention}, {"post_attention_dropout", dropout}};
  const Modules second = {
      {"post_attention_layernorm", d.norm}, {"mlp", mlp}, {"post_mlp_dropout", dropout}};
  const Block both = [first, second](const Scope& scope, const Value& x) {
    return scope.Op("branches", "add", {Call(scope, first, x), Call(scope, second, x)});
  };
  d.after_embedding = {{"emb_dropout", dropout}};
  d.layer = config.Flag("use_parallel_residual", true)
                ? Modules{Residual("residual", {{"", both}})}
                : Modules{Residual("attn_residual", first), Residual("mlp_residual", second)};
  return d;
}

}  // namespace

Windows ReadQwenWindows(Config& config, int64_t usual_first) {
  if (!config.Flag("use_sliding_window", false)) return {.listing = Windows::kFollowed};
  return {config.Size("sliding_window", 4096, 0),
          From(config.Count("max_window_layers", usual_first)), Windows::kFollowed};
}

Decoder ReadGemma3Text(Config& config) {
  config.Ignore("attn_logit_softcapping use_qk_norm");  // Its attention is never capped.
  return ReadGemma(
      config,
      {.vocabulary = 262208, .hidden = 2304, .layers = 26, .positions = 131072, .tied = true},
      LastOfEach(config.Size("sliding_window_pattern", 6)), Attention::QkNorm::kHead, 0, 0);
}

std::vector<Family> DenseFamilies() {
  return {
      DecoderFamily("gemma2", "Gemma2", ReadGemma2),
      DecoderFamily("gemma3_text", "Gemma3 Gemma3Text", ReadGemma3Text),
      DecoderFamily("gpt2", "GPT2", ReadGpt2),
      DecoderFamily("gpt_neox", "GPTNeoX", ReadGptNeox),
      DecoderFamily("llama", "Llama", ReadLlama),
      DecoderFamily("mistral", "Mistral", ReadMistral),
      DecoderFamily("nemotron", "Nemotron", ReadNemotron),
      DecoderFamily("olmo2", "Olmo2", ReadOlmo2),
      DecoderFamily("phi3", "Phi3", ReadPhi3),
      DecoderFamily("qwen2", "Qwen2", ReadQwen2),
      DecoderFamily("qwen3", "Qwen3", ReadQwen3),
  };
}

}  // namespace shardwright::huggingface
