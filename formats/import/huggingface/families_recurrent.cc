// Decoders in which a recurrence takes the place of attention, in all layers or in most.
#include <algorithm>
#include <map>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/families.h"
#include "formats/import/huggingface/mixers.h"

namespace shardwright::huggingface {
namespace {

// A layer of one block. If the residual stream is kept in fp32, the norm narrows it.
Module MixerLayer(Norm norm, Block mixer, bool fp32) {
  if (!fp32) return Residual("residual", {{"norm", norm}, {"mixer", std::move(mixer)}});
  norm.attributes = {{"result_dtype", std::string_view("bf16")}};
  return Residual("residual", {{"norm", norm}, {"mixer", std::move(mixer)}},
                  {{"result_dtype", std::string_view("f32")}});
}

ShortConv ReadMambaConv(Config& config) {
  return {config.Size("conv_kernel", 4), config.Flag("use_conv_bias", true),
          ReadActivation(config, "hidden_act", "silu")};
}

Decoder WithMixer(Config& config, Decoder d, Block mixer) {
  d.names = {.base = "backbone", .embedding = "embeddings", .norm = "norm_f"};
  const bool fp32 = config.Flag("residual_in_fp32", true);
  d.layer = {MixerLayer(d.norm, std::move(mixer), fp32)};
  if (fp32) d.norm.attributes = {{"result_dtype", std::string_view("bf16")}};
  if (!config.Flag("rms_norm", true)) {
    config.Fail(BadInput("rms_norm is false, but this model type has only RMS norms"));
  }
  return d;
}

template <bool kNormalizes>
Decoder ReadMamba(Config& config) {
  const Decoder d =
      ReadDecoder(config, {.vocabulary = 50280, .hidden = 768, .layers = 32, .tied = true});
  // A stated size wins: Falcon-Mamba's own config has an `expand` that disagrees with it.
  const int64_t expanded =
      SaturatingCast(config.Number("expand", 2) * static_cast<double>(d.hidden));
  const bool states_inner = config.Has("intermediate_size");
  const google::protobuf::Value* rank = config.Find("time_step_rank");
  const bool automatic = rank != nullptr && Keyword(rank->string_value()) == "auto";
  const int64_t usual_rank = CeilDiv(d.hidden, 16);
  return WithMixer(
      config, d,
      Mamba{.hidden = d.hidden,
            .inner = states_inner ? config.Size("intermediate_size", expanded) : expanded,
            .state = config.Size("state_size", 16),
            .step_rank = automatic ? usual_rank : config.Size("time_step_rank", usual_rank),
            .conv = ReadMambaConv(config),
            .bias = config.Flag("use_bias", false),
            .normalizes = kNormalizes});
}

Decoder ReadMamba2(Config& config) {
  const Decoder d = ReadDecoder(config, {.vocabulary = 32768, .hidden = 4096, .layers = 64});
  const Mamba2 mixer{.hidden = d.hidden,
                     .heads = config.Size("num_heads", 128),
                     .head_size = config.Size("head_dim", 64),
                     .groups = config.Size("n_groups", 8),
                     .state = config.Size("state_size", 128),
                     .chunk = config.Size("chunk_size", 256),
                     .conv = ReadMambaConv(config),
                     .bias = config.Flag("use_bias", false)};
  config.NeedMultiple("num_heads", mixer.heads, "n_groups", mixer.groups);
  const int64_t inner = SaturatingCast(config.Number("expand", 2) * static_cast<double>(d.hidden));
  if (inner != mixer.heads * mixer.head_size) {
    config.Fail(BadInput("hidden_size x expand is ", inner, ", but must equal num_heads x ",
                         "head_dim, which is ", mixer.heads * mixer.head_size));
  }
  return WithMixer(config, d, mixer);
}

Decoder ReadQwen3Next(Config& config) {
  Decoder d =
      ReadDecoder(config, {.vocabulary = 151936, .hidden = 2048, .layers = 48, .positions = 32768});
  d.names.answering_base = "transformer";
  Attention attention =
      WithBias(config, ReadAttention(config, d.hidden, d.layers,
                                     {.heads = 16, .kv_heads = 2, .head_size = 256},
                                     {.listing = Windows::kOtherUse}));
  attention.qk_norm = Attention::QkNorm::kHead;
  attention.gated = true;
  config.Ignore("attn_output_gate use_qk_norm");
  const Mlp dense = ReadMlp(config, d.hidden, 5632);
  const GatedDeltaNet mixer{
      .hidden = d.hidden,
      .key_heads = config.Size("linear_num_key_heads", 16),
      .key_size = config.Size("linear_key_head_dim", 128),
      .value_heads = config.Size("linear_num_value_heads", 32),
      .value_size = config.Size("linear_value_head_dim", 128),
      .conv = {config.Size("linear_conv_kernel_dim", 4), false, dense.activation}};
  config.NeedMultiple("linear_num_value_heads", mixer.value_heads, "linear_num_key_heads",
                      mixer.key_heads);
  const Pattern full =
      ReadPattern(config, "layer_types", d.layers, "full_attention", "linear_attention",
                  LastOfEach(config.Size("full_attention_interval", 4)));
  const Module mlp =
      ReadQwenExperts(config, d, dense, {.each = {.inner = 512}, .count = 512, .chosen = 10}, 512);
  d.layer =
      PreNormLayer(d.norm, ByLayer(full, {"self_attn", attention}, {"linear_attn", mixer}), mlp);
  d.prediction = {
      .names = {"mtp.layers", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "mtp"},
      .layers = {PreNormLayer(d.norm, {"self_attn", attention}, mlp)}};
  return d;
}

// Nemotron-H's layers, as a letter each, from a list of their kinds or from those letters.
std::string ReadHybridPattern(Config& config, std::string_view list_key,
                              std::string_view pattern_key, std::string_view usual) {
  static constexpr std::pair<std::string_view, char> kLetters[] = {
      {"mamba", 'M'},     {"linear_attention", 'M'},
      {"attention", '*'}, {"full_attention", '*'},
      {"mlp", '-'},       {"moe", 'E'}};
  std::string pattern;
  for (const std::string& kind : config.Texts(list_key)) {
    const auto* found = std::ranges::find(kLetters, Keyword(kind),
                                          [](const auto& each) { return Keyword(each.first); });
    if (found == std::end(kLetters)) {
      config.Fail(BadInput(list_key, "[", pattern.size(), "] is ", Quote(kind),
                           ", but only mamba, attention, mlp and moe can be built"));
    }
    pattern += found == std::end(kLetters) ? '-' : found->second;
  }
  config.Ignore(pattern_key);
  if (pattern.empty()) pattern = config.Text(pattern_key, usual);
  if (pattern.empty() || pattern.find_first_not_of("M*-E") != std::string::npos) {
    config.Fail(BadInput(pattern_key, " is ", Quote(pattern), ", but needs a letter for each ",
                         "layer: M for Mamba, * for attention, - for an MLP or E for experts"));
    return "-";
  }
  return pattern;
}

Mamba2 ReadNemotronMamba(Config& config, int64_t hidden) {
  // Where a file has both names, the older wins.
  const auto key = [&](std::string_view name, std::string_view older) {
    config.Ignore(name);
    return config.Has(older) ? older : name;
  };
  const Mamba2 mixer{.hidden = hidden,
                     .heads = config.Size("mamba_num_heads", 128),
                     .head_size = config.Size("mamba_head_dim", 64),
                     .groups = config.Size(key("n_groups", "mamba_n_groups"), 8),
                     .state = config.Size("ssm_state_size", 128),
                     .chunk = config.Size(key("chunk_size", "mamba_chunk_size"), 128),
                     .conv = {config.Size(key("conv_kernel", "mamba_d_conv"), 4),
                              config.Flag(key("use_conv_bias", "mamba_conv_bias"), true),
                              ReadActivation(config, "mamba_hidden_act", "silu")},
                     .bias = config.Flag("use_bias", false)};
  config.NeedMultiple("mamba_num_heads", mixer.heads, "n_groups", mixer.groups);
  return mixer;
}

Experts ReadNemotronExperts(Config& config, const Mlp& mlp) {
  Experts experts = ReadExperts(config, Resized(mlp, config.Size("moe_intermediate_size", 7688)),
                                {"n_routed_experts", 8, 2});
  experts.each.bias = false;
  experts.router = {.scoring = "sigmoid", .normalized = config.Flag("norm_topk_prob", true)};
  if (const int64_t latent = config.Size("moe_latent_size", 0, 0); latent > 0) {
    experts.latent = {mlp.hidden, latent, mlp.bias};
  }
  const int64_t shared = config.Count("moe_shared_expert_intermediate_size", 7688);
  experts.shared = {"shared_experts", Resized(mlp, shared > 0 ? shared : mlp.inner)};
  return experts;
}

Decoder ReadNemotronH(Config& config) {
  Decoder d = ReadDecoder(config, {.vocabulary = 131072, .hidden = 4096, .positions = 4096});
  d.names = {.embedding = "embeddings", .norm = "norm_f"};
  d.tied = false;  // Its class never ties them.
  const std::string pattern = ReadHybridPattern(
      config, config.Either("layers_block_type", "layer_types"), "hybrid_override_pattern", "ME*-");
  const std::string predicting =
      ReadHybridPattern(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern",
                        pattern.find('E') == std::string::npos ? "*-" : "*E");
  d.layers = std::ssize(pattern);
  if (config.Has("num_hidden_layers") && config.Size("num_hidden_layers", 1) != d.layers) {
    config.Warn(
        absl::StrCat("num_hidden_layers is ignored: the pattern has ", d.layers, " layers"));
  }
  Attention attention = ReadAttention(config, d.hidden, d.layers, {.kv_heads = 8, .head_size = 128},
                                      {.listing = Windows::kOtherUse});
  attention.rotary = "";
  Mlp mlp = Ungated({d.hidden, config.Size("intermediate_size", 21504),
                     ReadActivation(config, "mlp_hidden_act", "relu2")},
                    "up_proj", "down_proj");
  mlp.bias = config.Flag("mlp_bias", false);
  std::map<char, Block> mixers = {
      {'M', ReadNemotronMamba(config, d.hidden)}, {'*', attention}, {'-', mlp}};
  if ((pattern + predicting).find('E') != std::string::npos) {
    mixers['E'] = ReadNemotronExperts(config, mlp);
  }
  config.Ignore(
      "moe_intermediate_size moe_latent_size moe_shared_expert_intermediate_size "
      "moe_shared_expert_overlap n_routed_experts n_shared_experts num_experts_per_tok");
  const Block mixer = [mixers, pattern](const Scope& scope, const Value& x) {
    return mixers.at(pattern[scope.layer()])(scope, x);
  };
  d.layer = {MixerLayer(d.norm, mixer, false)};
  d.prediction = {.names = {.list = "mtp.layers", .norm = "final_layernorm"},
                  .stated = config.Count("num_nextn_predict_layers", 0)};
  if (predicting.size() > kMostPredictionLayers) {
    config.Fail(BadInput("a depth of multi-token prediction has ", predicting.size(),
                         " layers; the most is ", kMostPredictionLayers));
    return d;
  }
  for (const char kind : predicting) {
    d.prediction.layers.push_back({MixerLayer(d.norm, mixers.at(kind), false)});
  }
  return d;
}

}  // namespace

std::vector<Family> RecurrentFamilies() {
  return {
      DecoderFamily("falcon_mamba", "FalconMamba", ReadMamba<true>),
      DecoderFamily("mamba", "Mamba", ReadMamba<false>),
      DecoderFamily("mamba2", "Mamba2", ReadMamba2),
      DecoderFamily("nemotron_h", "NemotronH", ReadNemotronH),
      DecoderFamily("qwen3_next", "Qwen3Next", ReadQwen3Next),
  };
}

}  // namespace shardwright::huggingface
