#include "formats/export/megatron_model.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/config.h"

namespace shardwright {
namespace {

using huggingface::Config;
using huggingface::Lists;

// With transformers' defaults for the keys that planning does not read.
struct MegatronFamily {
  std::string_view types;
  std::string_view epsilon_key = "rms_norm_eps";
  double epsilon = 1e-6, rotary_base = 1e4, rotary_share = 1;
};

constexpr MegatronFamily kMegatronFamilies[] = {
    {"llama mistral qwen2 qwen3 qwen2_moe qwen3_moe deepseek_v2 deepseek_v3 kimi_k2"},
    {.types = "phi3", .epsilon = 1e-5},
    {.types = "mixtral", .epsilon = 1e-5, .rotary_base = 1e6},
    {.types = "gpt_oss", .epsilon = 1e-5, .rotary_base = 150000},
    {.types = "glm4_moe", .epsilon = 1e-5, .rotary_share = 0.5},
    {.types = "qwen3_next", .rotary_share = 0.25},
    {.types = "nemotron", .epsilon_key = "norm_eps", .epsilon = 1e-5, .rotary_share = 0.5},
    {.types = "gpt2 nemotron_h", .epsilon_key = "layer_norm_epsilon", .epsilon = 1e-5},
};

constexpr std::pair<std::string_view, std::string_view> kBeyondMegatron[] = {
    {"gemma2 gemma3 gemma3_text", "norms on both sides of each block, and scaled embeddings"},
    {"olmo2", "norms after each block, and one across all heads"},
    {"gpt_neox", "attention and the perceptron side by side"},
    {"llama4 llama4_text", "attention in chunks, with a temperature"},
    {"mamba falcon_mamba", "the layers of the first Mamba"},
};

// As the Python expression that Megatron reads, such as [0]*3+[1]*58.
std::string LayerList(const std::vector<int>& layers) {
  std::vector<std::string> runs;
  for (auto run = layers.begin(); run != layers.end();) {
    const auto end = std::find(run, layers.end(), 1 - *run);
    runs.push_back(absl::StrCat("[", *run, "]*", end - run));
    run = end;
  }
  return runs.size() > 3 ? absl::StrCat("[", absl::StrJoin(layers, ","), "]")
                         : absl::StrJoin(runs, "+");
}

class MegatronModelWriter {
 public:
  MegatronModelWriter(const TrainerJob& job, Config& config, const MegatronFamily& family)
      : job_(job), config_(config), family_(family), type_(config.Text("model_type", "")) {}

  absl::StatusOr<MegatronModel> Run() && {
    AddSizes();
    if (model_.layers > kMaxOperators) return BadInput("its config has too many layers");
    if (Is("deepseek_v2 deepseek_v3 kimi_k2")) {
      AddLatentAttention();
    } else {
      AddAttention();
    }
    AddWindows();
    AddPositions();
    AddNorms();
    AddPerceptron();
    AddExperts();
    if (Is("qwen3_next")) AddDeltaNet();
    if (Is("nemotron_h")) AddMamba();
    SW_RETURN_IF_ERROR(At("source", config_.status()));
    SW_RETURN_IF_ERROR(lacking_);
    return std::move(model_);
  }

 private:
  bool Is(std::string_view types) const { return Lists(types, type_); }

  template <typename... Values>
  void Add(std::string_view name, const Values&... values) {
    model_.architecture.Add(name, values...);
  }

  template <typename... Parts>
  void Lack(const Parts&... feature) {
    lacking_.Update(absl::UnimplementedError(absl::StrCat(feature...)));
  }

  int64_t Size(std::string_view key, std::string_view alias = "") {
    if (!config_.Has(key) && config_.Has(alias)) key = alias;
    if (!config_.Has(key)) Lack("a config without ", key);
    return config_.Size(key, 1, 1);
  }

  // 1 for each layer that `layer_types` gives that kind; or, without that list, that `usual` takes.
  template <typename Usual>
  std::vector<int> LayersOf(std::string_view kind, const Usual& usual) {
    const std::vector<std::string> listed =
        kind.empty() ? std::vector<std::string>() : config_.Texts("layer_types");
    std::vector<int> layers(model_.layers);
    for (int64_t i = 0; i < model_.layers; ++i) {
      layers[i] = (i < std::ssize(listed) ? Keyword(listed[i]) == Keyword(kind) : usual(i)) ? 1 : 0;
    }
    return layers;
  }

  std::string HybridPattern(std::string_view list_key, std::string_view pattern_key) {
    std::string pattern;
    for (const std::string& kind : config_.Texts(list_key)) {
      const char other = Lists("moe", kind) ? 'E' : Lists("mlp", kind) ? '-' : '*';
      pattern += Lists("mamba linear_attention", kind) ? 'M' : other;
    }
    return pattern.empty() && config_.Has(pattern_key) ? config_.Text(pattern_key, "") : pattern;
  }

  void AddSizes() {
    const std::vector<std::string> classes = config_.Texts("architectures");
    if (!classes.empty() && !classes[0].ends_with("ForCausalLM") &&
        !classes[0].ends_with("LMHeadModel")) {
      Lack("the head of ", Quote(classes[0]));
    }
    if (!config_.Flag("is_causal", true)) Lack("attention that is not causal");
    if (Is("nemotron_h")) {
      model_.pattern =
          HybridPattern(config_.Has("layer_types") ? "layer_types" : "layers_block_type",
                        "hybrid_override_pattern");
      model_.prediction_pattern =
          HybridPattern("mtp_layers_block_type", "mtp_hybrid_override_pattern");
      model_.layers = std::ssize(model_.pattern);
    } else {
      model_.layers = Size("num_hidden_layers", "n_layer");
    }
    hidden_ = Size("hidden_size", "n_embd");
    heads_ = Size("num_attention_heads", "n_head");
    model_.vocabulary = Size("vocab_size");
    Add("num-layers", model_.layers);
    Add("hidden-size", hidden_);
    Add("ffn-hidden-size",
        Is("gpt2") ? config_.Size("n_inner", 4 * hidden_, 4 * hidden_) : Size("intermediate_size"));
    Add("num-attention-heads", heads_);
    Add("vocab-size", model_.vocabulary);
    if (Is("nemotron_h") || !config_.Flag("tie_word_embeddings", Is("gpt2"))) {
      Add("untie-embeddings-and-output-weights");
    }
    model_.training.Add("init-method-std", config_.Number("initializer_range", 0.02));
  }

  void AddAttention() {
    if (const int64_t keys = config_.Size("num_key_value_heads", heads_, heads_); keys != heads_) {
      Add("group-query-attention");
      Add("num-query-groups", keys);
    }
    Add("kv-channels", config_.Size("head_dim", hidden_ / heads_, hidden_ / heads_));
    if (Is("qwen3 qwen3_moe qwen3_next") ||
        (Is("glm4_moe") && config_.Flag("use_qk_norm", false))) {
      Add("qk-layernorm");
    }
    if (Is("qwen3_next")) Add("attention-output-gate");
    if (Is("gpt_oss")) Add("softmax-type", "learnable");
    if (Is("gpt2") && (!config_.Flag("scale_attn_weights", true) ||
                       config_.Flag("scale_attn_by_inverse_layer_idx", false))) {
      Lack("another scale of the attention scores");
    }
  }

  void AddLatentAttention() {
    latent_ = true;
    if (config_.Flag("attention_bias", false)) Lack("biases in latent attention");
    Add("multi-latent-attention");
    if (config_.Has("q_lora_rank")) Add("q-lora-rank", Size("q_lora_rank"));
    Add("kv-lora-rank", Size("kv_lora_rank"));
    Add("qk-head-dim", Size("qk_nope_head_dim"));
    Add("qk-pos-emb-head-dim", Size("qk_rope_head_dim"));
    Add("v-head-dim", Size("v_head_dim"));
    Add("kv-channels", Size("v_head_dim"));
    Add("qk-layernorm");
    // Whatever the other norms have.
    if (config_.Number("rms_norm_eps", 1e-6) != 1e-6) Add("attention-latent-norm-epsilon", 1e-6);
  }

  void AddWindows() {
    const bool qwen = Is("qwen2 qwen3 qwen2_moe qwen3_moe");
    if (qwen ? !config_.Flag("use_sliding_window", false) : !Is("mistral mixtral phi3 gpt_oss")) {
      return;
    }
    // One that holds the whole sequence changes nothing, and would rule out some kernels.
    const int64_t window = config_.Count("sliding_window", 0);
    if (window == 0 || window >= job_.seq) return;
    const int64_t edge = config_.Count("max_window_layers", 28);
    const std::vector<int> local = LayersOf("sliding_attention", [&](int64_t i) {
      if (Is("qwen2 qwen3")) return i >= edge;
      return !Is("qwen2_moe gpt_oss") || (i % 2 == 0 && (Is("gpt_oss") || i < edge));
    });
    model_.windows = std::ranges::count(local, 1) > 0;
    if (!model_.windows) return;
    Add("window-size", absl::StrCat(window - 1, ",0"));
    if (std::ranges::count(local, 0) > 0) Add("window-attn-skip-freq", LayerList(local));
  }

  void AddPositions() {
    const int64_t positions = Size("max_position_embeddings", "n_positions");
    Add("max-position-embeddings", Is("gpt2") ? positions : std::max(positions, job_.seq));
    const bool predicts = job_.plan.options().mtp() > 0;
    if (Is("gpt2 nemotron_h")) {
      Add("position-embedding-type", Is("gpt2") ? "learned_absolute" : "none");
      if (Is("gpt2") && predicts) Lack("multi-token prediction with learned positions");
      return;
    }
    const std::string_view key = config_.Has("rope_scaling") ? "rope_scaling" : "rope_parameters";
    Config& rope = config_.Section(key, "");
    // Without that section, gpt-oss has the YaRN of its release.
    const bool implied = Is("gpt_oss") && !config_.Has(key);
    std::string kind =
        rope.Text(rope.Has("rope_type") ? "rope_type" : "type", implied ? "yarn" : "default");
    if (kind == "dynamic" && job_.seq <= positions) kind = "default";
    const bool own_type = kind == "yarn" && !latent_;
    Add("position-embedding-type", own_type ? "yarn" : "rope");
    if (own_type && predicts) Lack("multi-token prediction with YaRN");
    const double base =
        rope.Number("rope_theta", config_.Number("rope_theta", family_.rotary_base));
    if (base != std::floor(base) || base < 1) Lack("a rope_theta of ", base);
    Add("rotary-base", SaturatingCast(base));
    if (Is("phi3 nemotron glm4_moe qwen3_next")) {
      const double share = rope.Share("partial_rotary_factor",
                                      config_.Share("partial_rotary_factor", family_.rotary_share));
      if (share != 1) Add("rotary-percent", share);
    }
    if (latent_) Add("rope-type", kind == "yarn" ? "yarn" : "rope");
    if (latent_ && kind != "yarn") Add("no-rope-fusion");
    const double factor = rope.Number("factor", implied ? 32 : 1);
    if (kind == "yarn") {
      AddYarn(rope, factor, implied ? 4096 : positions, !implied);
    } else if (kind == "llama3" && !latent_) {
      if (rope.Number("low_freq_factor", 1) != 1 || rope.Number("high_freq_factor", 4) != 4 ||
          rope.Count("original_max_position_embeddings", positions) != 8192) {
        Lack("Llama 3's rope scaling with other frequencies than those of its release");
      }
      Add("use-rope-scaling");
      Add("rope-scaling-factor", factor);
    } else if (kind == "linear" && factor == std::floor(factor) && !latent_) {
      Add("rotary-seq-len-interpolation-factor", SaturatingCast(factor));
    } else if (kind != "default") {
      Lack("the rope scaling ", Quote(kind));
    }
    lacking_.Update(At("source", rope.status()));
  }

  void AddYarn(Config& rope, double factor, int64_t positions, bool truncates) {
    const int64_t original = rope.Size("original_max_position_embeddings", positions, positions);
    const double fast = rope.Has("beta_fast") ? rope.Number("beta_fast", 0) : 32;
    const double slow = rope.Has("beta_slow") ? rope.Number("beta_slow", 0) : 1;
    const double scale = rope.Number("mscale", 0), scale_all = rope.Number("mscale_all_dim", 0);
    truncates = rope.Flag("truncate", truncates);
    if (rope.Has("attention_factor") || !(rope.Has("factor") || factor != 1) ||
        (latent_ && scale == 0 && scale_all != 0)) {
      Lack("YaRN with a scale of its own");
    }
    Add("rotary-scaling-factor", factor);
    if (scale != 0 && scale_all != 0) {
      Add("mscale", scale);
      Add("mscale-all-dim", scale_all);
    }
    if (latent_) {
      if (fast != 32 || slow != 1 || !truncates) {
        Lack("latent attention with YaRN's beta_fast, beta_slow or truncate changed");
      }
      Add("original-max-position-embeddings", original);
      return;
    }
    Add("yarn-original-max-position-embeddings", original);
    Add("yarn-beta-fast", fast);
    Add("yarn-beta-slow", slow);
    if (!truncates) Add("no-yarn-correction-range-round-to-int");
  }

  void AddNorms() {
    Add("normalization", Is("gpt2 nemotron") ? "LayerNorm" : "RMSNorm");
    Add("norm-epsilon", config_.Number(family_.epsilon_key, family_.epsilon));
    if (Is("nemotron qwen3_next")) Add("apply-layernorm-1p");
    const double scores = config_.Share(Is("gpt2") ? "attn_pdrop" : "attention_dropout", 0);
    Add("attention-dropout", scores);
    const double dropout = Is("gpt2 phi3") ? config_.Share("resid_pdrop", 0) : 0;
    Add("hidden-dropout", dropout);
    model_.dropout = scores > 0 || dropout > 0;
    if (dropout != (Is("gpt2") ? config_.Share("embd_pdrop", 0) : 0)) {
      Lack("one rate of dropout for the embedding and another for the layers");
    }
  }

  void AddPerceptron() {
    // One switch gives all the layers biases, and another only the queries, keys and values.
    const bool all = Is("gpt2 gpt_oss") || (Is("llama nemotron nemotron_h deepseek_v2") &&
                                            config_.Flag("mlp_bias", false));
    const bool stated = !Is("mistral mixtral phi3 qwen2 qwen2_moe nemotron_h") &&
                        config_.Flag("attention_bias", Is("gpt2 gpt_oss"));
    if (all != (stated && !Is("glm4_moe"))) {
      Lack("biases in ", all ? "the perceptron" : "attention's output", " without those of ",
           all ? "attention" : "the perceptron");
    }
    if (!all) Add("disable-bias-linear");
    if (Is("qwen2") || (Is("qwen2_moe") && config_.Flag("qkv_bias", true)) || (stated && !all)) {
      Add("add-qkv-bias");
    }
    if (Is("gpt_oss")) {
      if (config_.Number("swiglu_alpha", 1.702) != 1.702) Lack("a swiglu_alpha other than 1.702");
      Add("quick-geglu");
      Add("glu-linear-offset", 1.0);
      Add("activation-func-clamp-value", config_.Number("swiglu_limit", 7));
      Add("no-bias-dropout-fusion");
      return;
    }
    const std::string name = config_.Text(Is("gpt2")         ? "activation_function"
                                          : Is("nemotron_h") ? "mlp_hidden_act"
                                                             : "hidden_act",
                                          "");
    const bool gated = !Is("gpt2 nemotron nemotron_h");
    if (gated && Lists("silu swish", name)) {
      Add("swiglu");
    } else if (!gated && Lists("relu2 gelu", name)) {
      if (Lists("relu2", name)) Add("squared-relu");
      if (all) Add("no-bias-gelu-fusion");  // The fused kernel has the approximation by tanh.
    } else if (gated || !all || !Lists("gelu_new gelu_pytorch_tanh gelu_fast", name)) {
      Lack(gated ? "the gated activation " : "the activation ", Quote(name));
    }
  }

  void AddExperts() {
    if (!job_.experts) return;
    const int64_t count = Size(config_.Has("n_routed_experts") ? "n_routed_experts" : "num_experts",
                               "num_local_experts");
    const int64_t chosen = Size("num_experts_per_tok");
    const int64_t inner =
        Size(Is("mixtral gpt_oss") ? "intermediate_size" : "moe_intermediate_size");
    Add("num-experts", count);
    Add("moe-router-topk", chosen);
    Add("moe-ffn-hidden-size", inner);
    const bool deepseek = Is("deepseek_v2 deepseek_v3 kimi_k2 glm4_moe");
    const int64_t first = deepseek ? config_.Count("first_k_dense_replace", 0) : 0;
    const int64_t step = config_.Size("decoder_sparse_step", 1, 1);
    const std::vector<double> dense = config_.Numbers("mlp_only_layers");
    const std::vector<int> sparse = LayersOf("", [&](int64_t i) {
      return i >= first && (i + 1) % step == 0 &&
             std::ranges::count(dense, static_cast<double>(i)) == 0;
    });
    if (std::ranges::count(sparse, 0) > 0) Add("moe-layer-freq", LayerList(sparse));
    int64_t shared = deepseek ? inner * config_.Count("n_shared_experts", 0) : 0;
    if (Is("qwen2_moe qwen3_next")) shared = config_.Count("shared_expert_intermediate_size", 0);
    if (Is("nemotron_h")) shared = Size("moe_shared_expert_intermediate_size");
    if (shared > 0) Add("moe-shared-expert-intermediate-size", shared);
    if (shared > 0 && Is("qwen2_moe qwen3_next")) Add("moe-shared-expert-gate");
    if (Is("nemotron_h") && config_.Has("moe_latent_size")) {
      Add("moe-latent-size", Size("moe_latent_size"));
    }
    AddRouter(count, chosen);
  }

  void AddRouter(int64_t count, int64_t chosen) {
    const bool v3 = Is("deepseek_v3 kimi_k2");
    const bool grouped = v3 || Is("deepseek_v2 glm4_moe nemotron_h");
    const bool sigmoid = grouped && !Is("deepseek_v2") &&
                         Keyword(config_.Text("scoring_func", "sigmoid")) == "sigmoid";
    const bool normalized =
        Is("mixtral gpt_oss") || (!Is("deepseek_v2") && config_.Flag("norm_topk_prob", false));
    // Megatron never divides a lone score by itself, and always divides several sigmoids.
    if (chosen == 1 ? normalized : sigmoid && !normalized) {
      Lack("a router that takes ", chosen, " experts with norm_topk_prob ",
           normalized ? "on" : "off");
    }
    if (sigmoid) {
      Add("moe-router-score-function", "sigmoid");
      Add("moe-router-enable-expert-bias");
    } else if (!normalized) {
      Add("moe-router-pre-softmax");
    }
    Add("moe-router-dtype", "fp32");
    if (const double noise = config_.Share("router_jitter_noise", 0); Is("mixtral") && noise > 0) {
      Add("moe-input-jitter-eps", noise);
    }
    model_.training.Add("moe-router-load-balancing-type", grouped ? "seq_aux_loss" : "aux_loss");
    model_.training.Add("moe-aux-loss-coeff", grouped
                                                  ? config_.Number("aux_loss_alpha", 1e-4)
                                                  : config_.Number("router_aux_loss_coef", 1e-3));
    if (!grouped) return;
    if (const double scale = config_.Number("routed_scaling_factor", v3 ? 2.5 : 1); scale != 1) {
      Add("moe-router-topk-scaling-factor", scale);
    }
    const int64_t groups = config_.Size("n_group", v3 ? 8 : 1, 1);
    const int64_t open = config_.Size("topk_group", v3 ? 4 : 1, 1);
    if (open >= groups ||
        (Is("deepseek_v2") && config_.Text("topk_method", "greedy") == "greedy")) {
      return;
    }
    if (count % groups != 0 || chosen < open || chosen > open * (count / groups)) {
      model_.warnings.push_back(absl::StrCat("the router is not limited to ", open, " of ", groups,
                                             " groups: Megatron cannot take ", chosen, " of ",
                                             count, " experts that way"));
      return;
    }
    Add("moe-router-num-groups", groups);
    Add("moe-router-group-topk", open);
    if (const int64_t best = Is("deepseek_v2") ? 1 : 2; chosen / open != best) {
      model_.warnings.push_back(absl::StrCat("Megatron ranks each group of experts by its best ",
                                             chosen / open, ", and transformers by its best ",
                                             best));
    }
  }

  void AddDeltaNet() {
    const int64_t interval = config_.Size("full_attention_interval", 4, 4);
    Add("experimental-attention-variant", "gdn");
    Add("linear-attention-freq", LayerList(LayersOf("linear_attention", [&](int64_t i) {
          return (i + 1) % interval != 0;
        })));
    Add("linear-conv-kernel-dim", Size("linear_conv_kernel_dim"));
    Add("linear-key-head-dim", Size("linear_key_head_dim"));
    Add("linear-value-head-dim", Size("linear_value_head_dim"));
    Add("linear-num-key-heads", Size("linear_num_key_heads"));
    Add("linear-num-value-heads", Size("linear_num_value_heads"));
  }

  void AddMamba() {
    if (Size("mamba_d_conv", "conv_kernel") != 4 || config_.Flag("use_bias", false) ||
        !config_.Flag("mamba_conv_bias", config_.Flag("use_conv_bias", true)) ||
        !Lists("silu swish", config_.Text("mamba_hidden_act", "silu"))) {
      Lack("Mamba layers with another convolution, or with biases");
    }
    Add("spec", "megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec");
    Add("mamba-num-heads", Size("mamba_num_heads"));
    Add("mamba-head-dim", Size("mamba_head_dim"));
    Add("mamba-num-groups", Size("mamba_n_groups", "n_groups"));
    Add("mamba-state-dim", Size("ssm_state_size"));
  }

  const TrainerJob& job_;
  Config& config_;
  const MegatronFamily& family_;
  const std::string type_;
  int64_t hidden_ = 1, heads_ = 1;
  bool latent_ = false;
  absl::Status lacking_;
  MegatronModel model_;
};

}  // namespace

absl::StatusOr<MegatronModel> ToMegatronModel(const TrainerJob& job) {
  SW_RETURN_IF_ERROR(job.NeedModel());
  Config config(job.config);
  const std::string type = config.Text("model_type", "");
  for (const MegatronFamily& family : kMegatronFamilies) {
    if (Lists(family.types, type)) return MegatronModelWriter(job, config, family).Run();
  }
  for (const auto& [types, feature] : kBeyondMegatron) {
    if (Lists(types, type)) return absl::UnimplementedError(feature);
  }
  return absl::UnimplementedError("a model of the type " + Quote(type));
}

}  // namespace shardwright
