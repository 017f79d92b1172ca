#include "formats/export/torchtitan_model.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/config.h"

namespace shardwright {
namespace {

// With the defaults of transformers for the keys that do not bear on a plan.
struct TitanFamily {
  std::string_view model_type, folder;
  double epsilon, theta;
};

constexpr std::array<TitanFamily, 9> kTitanFamilies = {{{"llama", "llama3", 1e-6, 1e4},
                                                        {"mistral", "llama3", 1e-6, 1e4},
                                                        {"qwen2", "qwen3", 1e-6, 1e4},
                                                        {"qwen3", "qwen3", 1e-6, 1e4},
                                                        {"qwen3_moe", "qwen3", 1e-6, 1e4},
                                                        {"mixtral", "qwen3", 1e-5, 1e6},
                                                        {"deepseek_v3", "deepseek_v3", 1e-6, 1e4},
                                                        {"kimi_k2", "deepseek_v3", 1e-6, 1e4},
                                                        {"gpt_oss", "gpt_oss", 1e-5, 15e4}}};

template <typename... Parts>
absl::Status TitanLacks(const Parts&... feature) {
  return BadInput("torchtitan 0.4 cannot build a model with ", feature...);
}

std::string LlamaScaling(double factor, double low = 1, double high = 4, int64_t length = 8192) {
  return absl::StrCat(", scaling=\"llama\", scaling_factor=", PythonNumber(factor),
                      ", low_freq_factor=", PythonNumber(low),
                      ", high_freq_factor=", PythonNumber(high),
                      ", original_max_position_embeddings=", length);
}

std::string YarnScaling(double factor, bool truncate, double fast = 32, double slow = 1,
                        int64_t length = 4096) {
  return absl::StrCat(", scaling=\"yarn\", rope_factor=", PythonNumber(factor),
                      ", beta_fast=", PythonNumber(fast), ", beta_slow=", PythonNumber(slow),
                      ", original_seq_len=", length, ", truncate=", PythonBool(truncate));
}

std::vector<int64_t> LayersWhere(int64_t layers, const std::function<bool(int64_t)>& has) {
  std::vector<int64_t> found;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (has(layer)) found.push_back(layer);
  }
  return found;
}

absl::Status ReadTitanRope(huggingface::Config& config, double usual_theta, TorchtitanModel& m) {
  const std::string key = config.Has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  huggingface::Config& rope = config.Section(key, "");
  m.theta = rope.Number("rope_theta", config.Number("rope_theta", usual_theta));
  if (rope.Number("partial_rotary_factor", config.Number("partial_rotary_factor", 1)) != 1) {
    return TitanLacks("partial_rotary_factor");
  }
  const std::string type = rope.Text("rope_type", rope.Text("type", "default"));
  const double factor = rope.Number("factor", 0);
  const int64_t length =
      rope.Size("original_max_position_embeddings", config.Size("max_position_embeddings", 1));
  const bool latent = m.family == "deepseek_v3";
  if (m.family == "gpt_oss" && !config.Has(key)) {
    m.rope_scaling = YarnScaling(32, false);
  } else if (type == "llama3" && m.family == "llama3" && factor > 0) {
    m.rope_scaling = LlamaScaling(factor, rope.Number("low_freq_factor", 1),
                                  rope.Number("high_freq_factor", 4), length);
  } else if (type == "yarn" && (latent || m.family == "gpt_oss") && factor >= 1) {
    // torchtitan scales the whole scores, and never the rotary part alone.
    const double part = rope.Number("mscale", 0);
    const double whole = rope.Number("mscale_all_dim", 0);
    if (rope.Has("attention_factor") || (latent ? whole == 0 || part != whole : whole != 0)) {
      return TitanLacks("this attention_factor, mscale or mscale_all_dim in its ", key);
    }
    if (latent) m.latent.mscale = whole;
    m.rope_scaling = YarnScaling(factor, rope.Flag("truncate", true), rope.Number("beta_fast", 32),
                                 rope.Number("beta_slow", 1), length);
  } else if (type != "default") {
    return TitanLacks(key, " of the type ", Quote(type), " in this family");
  }
  return rope.ok() ? absl::OkStatus() : At(key, rope.Finish());
}

void ReadTitanWindows(huggingface::Config& config, std::string_view type, int64_t seq,
                      TorchtitanModel& m) {
  const bool qwen = type.starts_with("qwen");
  if (type == "llama" || (qwen && !config.Flag("use_sliding_window", false))) return;
  const int64_t window = config.Count("sliding_window", 0);
  // A window that holds the whole sequence changes nothing.
  if (window == 0 || (window >= seq && type != "gpt_oss")) return;
  const std::vector<std::string> listed = config.Texts("layer_types");
  const int64_t first = qwen && type != "qwen3_moe" ? config.Count("max_window_layers", 0) : 0;
  m.window_layers = LayersWhere(m.layers, [&](int64_t layer) {
    if (layer < std::ssize(listed)) return listed[layer] == "sliding_attention";
    return type == "gpt_oss" ? layer % 2 == 0 : layer >= first;
  });
  if (!m.window_layers.empty()) m.window = window;
}

absl::Status ReadTitanExperts(huggingface::Config& config, std::string_view type,
                              TorchtitanModel& m) {
  TorchtitanModel::Experts& experts = m.experts;
  const bool deepseek = m.family == "deepseek_v3";
  if (!deepseek && type != "qwen3_moe" && type != "mixtral" && type != "gpt_oss") {
    return absl::OkStatus();
  }
  experts.count = config.Count(
      config.Either(deepseek ? "n_routed_experts" : "num_experts", "num_local_experts"), 0);
  if (experts.count == 0) return absl::OkStatus();
  if (config.Number("router_jitter_noise", 0) > 0) return TitanLacks("router_jitter_noise");
  experts.chosen = config.Size("num_experts_per_tok", 1);
  experts.inner = m.inner;
  if (type == "gpt_oss") {
    if (config.Number("swiglu_alpha", 1.702) != 1.702) return TitanLacks("another swiglu_alpha");
    experts.limit = config.Number("swiglu_limit", 7);
  }
  if (deepseek || type == "qwen3_moe") {
    experts.inner = config.Size("moe_intermediate_size", 1);
    experts.normalized = config.Flag("norm_topk_prob", deepseek);
    const int64_t first = deepseek ? config.Count("first_k_dense_replace", 0) : 0;
    const int64_t step = deepseek ? 1 : config.Size("decoder_sparse_step", 1);
    const std::vector<double> listed = config.Numbers("mlp_only_layers");
    experts.dense_layers = LayersWhere(m.layers, [&](int64_t layer) {
      return layer < first || (layer + 1) % step != 0 ||
             (!deepseek && std::ranges::count(listed, static_cast<double>(layer)) > 0);
    });
  }
  if (experts.dense_layers.empty()) m.inner = 0;
  if (!deepseek) return absl::OkStatus();
  experts.shared = config.Count("n_shared_experts", 1);
  if (experts.shared == 0) return TitanLacks("latent attention and no shared expert");
  experts.sigmoid = Keyword(config.Text("scoring_func", "sigmoid")) == "sigmoid";
  experts.scale = config.Number("routed_scaling_factor", 2.5);
  const int64_t groups = config.Count("n_group", 8);
  const int64_t chosen = config.Count("topk_group", 4);
  if (chosen >= groups) return absl::OkStatus();
  if (chosen == 0 || experts.count % groups != 0 || experts.count < 2 * groups) {
    return TitanLacks(experts.count, " experts in ", groups, " groups (n_group), of which ", chosen,
                      " are chosen (topk_group)");
  }
  experts.groups = groups;
  experts.chosen_groups = chosen;
  return absl::OkStatus();
}

absl::Status ReadTitanAttention(huggingface::Config& config, std::string_view type,
                                TorchtitanModel& m) {
  if (config.Number("attention_dropout", 0) > 0) return TitanLacks("attention_dropout");
  if (!config.Flag("is_causal", true)) return TitanLacks("attention that is not causal");
  m.heads = config.Size("num_attention_heads", 1);
  const bool bias = config.Flag("attention_bias", type == "gpt_oss");
  if (m.family == "deepseek_v3") {
    if (bias) return TitanLacks("attention_bias in latent attention");
    if (!config.Flag("rope_interleave", true)) return TitanLacks("rope_interleave set to false");
    m.kv_heads = m.heads;
    m.head_size = config.Size("qk_rope_head_dim", 1);
    m.latent = {config.Count("q_lora_rank", 0), config.Size("kv_lora_rank", 1),
                config.Size("qk_nope_head_dim", 1), config.Size("v_head_dim", 1)};
    return absl::OkStatus();
  }
  m.kv_heads = config.Size("num_key_value_heads", m.heads, m.heads);
  m.head_size = config.Size("head_dim", m.hidden / m.heads, m.hidden / m.heads);
  m.qk_norm = type.starts_with("qwen3");
  m.output_bias = bias && type != "qwen2" && type != "mistral" && type != "mixtral";
  m.qkv_bias = m.output_bias || type == "qwen2";
  return absl::OkStatus();
}

struct TitanFlavor {
  std::string_view name;
  int64_t longest;  // It refuses a longer sequence.
  TorchtitanModel model;
};

std::vector<TitanFlavor> TitanFlavors() {
  const auto llama = [](std::string_view name, int64_t hidden, int64_t layers, int64_t heads,
                        int64_t inner, bool small) {
    return TitanFlavor{name,
                       131072,
                       {.family = "llama3",
                        .vocabulary = 128256,
                        .hidden = hidden,
                        .layers = layers,
                        .heads = heads,
                        .kv_heads = 8,
                        .head_size = hidden / heads,
                        .inner = inner,
                        .tied = small,
                        .epsilon = 1e-5,
                        .theta = 5e5,
                        .rope_scaling = LlamaScaling(small ? 32 : 8)}};
  };
  const auto qwen = [](std::string_view name, int64_t hidden, int64_t layers, int64_t heads,
                       int64_t inner, bool tied) {
    return TitanFlavor{name,
                       40960,
                       {.family = "qwen3",
                        .vocabulary = 151936,
                        .hidden = hidden,
                        .layers = layers,
                        .heads = heads,
                        .kv_heads = 8,
                        .head_size = 128,
                        .inner = inner,
                        .tied = tied,
                        .qk_norm = true,
                        .epsilon = 1e-6,
                        .theta = 1e6}};
  };
  const auto sparse = [](TitanFlavor flavor, double theta) {
    TorchtitanModel& m = flavor.model;
    m.experts = {.count = 128, .chosen = 8, .inner = std::exchange(m.inner, 0)};
    m.kv_heads = 4;
    m.theta = theta;
    return flavor;
  };
  const auto gpt_oss = [](std::string_view name, int64_t layers, int64_t experts) {
    return TitanFlavor{name,
                       131072,
                       {.family = "gpt_oss",
                        .vocabulary = 201088,
                        .hidden = 2880,
                        .layers = layers,
                        .heads = 64,
                        .kv_heads = 8,
                        .head_size = 64,
                        .qkv_bias = true,
                        .output_bias = true,
                        .epsilon = 1e-5,
                        .theta = 15e4,
                        .rope_scaling = YarnScaling(32, false),
                        .window = 128,
                        .window_layers = LayersWhere(layers, [](int64_t i) { return i % 2 == 0; }),
                        .experts = {.count = experts, .chosen = 4, .inner = 2880, .limit = 7}}};
  };
  const TorchtitanModel deepseek{.family = "deepseek_v3",
                                 .vocabulary = 129280,
                                 .hidden = 7168,
                                 .layers = 61,
                                 .heads = 128,
                                 .kv_heads = 128,
                                 .head_size = 64,
                                 .inner = 18432,
                                 .epsilon = 1e-6,
                                 .theta = 1e4,
                                 .rope_scaling = YarnScaling(40, true),
                                 .latent = {1536, 512, 128, 128},
                                 .experts = {.count = 256,
                                             .chosen = 8,
                                             .inner = 2048,
                                             .shared = 1,
                                             .dense_layers = {0, 1, 2},
                                             .sigmoid = true,
                                             .groups = 8,
                                             .chosen_groups = 4,
                                             .scale = 2.5}};
  return {llama("1B", 2048, 16, 32, 8192, true),
          llama("3B", 3072, 28, 24, 8192, true),
          llama("8B", 4096, 32, 32, 14336, false),
          llama("70B", 8192, 80, 64, 28672, false),
          llama("405B", 16384, 126, 128, 53248, false),
          qwen("0.6B", 1024, 28, 16, 3072, true),
          qwen("1.7B", 2048, 28, 16, 6144, true),
          qwen("4B", 2560, 36, 32, 9728, true),
          qwen("8B", 4096, 36, 32, 12288, false),
          qwen("14B", 5120, 40, 40, 17408, false),
          qwen("32B", 5120, 64, 64, 25600, false),
          sparse(qwen("30B-A3B", 2048, 48, 32, 768, false), 1e6),
          sparse(qwen("235B-A22B", 4096, 94, 64, 1536, false), 5e6),
          gpt_oss("20b", 24, 32),
          gpt_oss("120b", 36, 128),
          {"671B", 16384, deepseek}};
}

}  // namespace

absl::StatusOr<TorchtitanModel> TorchtitanModel::From(const google::protobuf::Struct& fields,
                                                      int64_t seq) {
  huggingface::Config config(fields);
  const std::string given = config.Text("model_type", "");
  const auto family = std::ranges::find(kTitanFamilies, Keyword(given), [](const TitanFamily& own) {
    return Keyword(own.model_type);
  });
  if (family == kTitanFamilies.end()) return TitanLacks("the model_type ", Quote(given));
  for (const std::string& name : config.Texts("architectures")) {
    if (!name.ends_with("ForCausalLM")) return TitanLacks("the head of ", Quote(name));
  }
  const std::string_view type = family->model_type;
  const std::string activation = Keyword(config.Text("hidden_act", "silu"));
  if (activation != "silu" && activation != "swish" && type != "gpt_oss") {
    return TitanLacks("the hidden_act ", Quote(config.Text("hidden_act", "")));
  }
  if (type == "llama" && config.Flag("mlp_bias", false)) return TitanLacks("mlp_bias");
  TorchtitanModel m{.family = std::string(family->folder),
                    .vocabulary = config.Size("vocab_size", 1),
                    .hidden = config.Size("hidden_size", 1),
                    .layers = config.Size("num_hidden_layers", 1),
                    .inner = config.Size("intermediate_size", 1),
                    .tied = config.Flag("tie_word_embeddings", false),
                    .epsilon = config.Number("rms_norm_eps", family->epsilon)};
  if (m.layers > kMaxOperators) return TitanLacks(m.layers, " layers");
  SW_RETURN_IF_ERROR(ReadTitanAttention(config, type, m));
  SW_RETURN_IF_ERROR(ReadTitanRope(config, family->theta, m));
  if (m.family != "deepseek_v3") ReadTitanWindows(config, type, seq, m);
  SW_RETURN_IF_ERROR(ReadTitanExperts(config, type, m));
  if (!config.ok()) return At("the model's config", config.Finish());
  return m;
}

int64_t TorchtitanModel::KeyValueWidth() const {
  return kv_heads *
         (latent.kv_rank > 0 ? head_size + latent.plain_size + latent.value_size : 2 * head_size);
}

std::string_view TorchtitanModel::Flavor(int64_t seq) const {
  for (const TitanFlavor& flavor : TitanFlavors()) {
    if (flavor.model == *this && seq <= flavor.longest) return flavor.name;
  }
  return "";
}

}  // namespace shardwright
