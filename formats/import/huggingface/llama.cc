// Llama, and the types that differ from it only in defaults, biases, windows, per-head norms and
// experts.
#include <algorithm>

#include "base/status.h"
#include "formats/import/huggingface/experts.h"

namespace shardwright {
namespace {

struct Sizes {
  int64_t vocabulary, hidden, intermediate, layers, heads, kv_heads, head_size, positions;
  AttentionKeys attention;
  bool qkv_bias, output_bias, mlp_bias, head_norms, tied;
  std::string activation;
  Experts experts;  // Of a count of 0 in a dense model.
  int64_t sparse_step = 1;
  std::vector<double> dense_layers;  // Ascending.
  bool balances = false;

  bool IsSparse(int64_t layer) const {
    return experts.count > 0 && (layer + 1) % sparse_step == 0 &&
           !std::ranges::binary_search(dense_layers, static_cast<double>(layer));
  }
};

// Of transformers' own config classes. A head size or key heads of 0 follow from the query heads.
struct Defaults {
  std::string_view type;
  int64_t vocabulary, hidden, intermediate, layers, kv_heads, head_size, positions;
};
constexpr Defaults kDefaults[] = {
    {"llama", 32000, 4096, 11008, 32, 0, 0, 2048},
    {"mistral", 32000, 4096, 14336, 32, 8, 0, 131072},
    {"mixtral", 32000, 4096, 14336, 32, 8, 0, 131072},
    {"qwen2", 151936, 4096, 22016, 32, 32, 0, 32768},
    {"qwen3", 151936, 4096, 22016, 32, 32, 128, 32768},
    {"qwen3_moe", 151936, 2048, 6144, 24, 4, 0, 32768},
};

absl::Status ReadExperts(const std::string& type, Config& config, Sizes& s) {
  s.experts = {.hidden = s.hidden, .intermediate = s.intermediate, .activation = s.activation};
  if (type != "mixtral" && type != "qwen3_moe") return absl::OkStatus();
  s.balances = config.Flag("output_router_logits", false);
  if (type == "mixtral") {
    s.experts.jitter = config.Share("router_jitter_noise", 0);
    return s.experts.ReadCounts(config, {"num_experts", 8, 2});
  }
  s.experts.intermediate = config.Size("moe_intermediate_size", 768);
  s.experts.normalized = config.Flag("norm_topk_prob", false);
  s.sparse_step = config.Size("decoder_sparse_step", 1);
  s.dense_layers = config.Numbers("mlp_only_layers");
  std::ranges::sort(s.dense_layers);
  if (config.Count(config.Either("num_experts", "num_local_experts"), 128) == 0) {
    config.Count("num_experts_per_tok", 0);  // Every layer is dense, so it has no effect.
    return absl::OkStatus();
  }
  return s.experts.ReadCounts(config, {"num_experts", 128, 8});
}

absl::StatusOr<AttentionKeys> ReadAttention(const std::string& type, Config& config,
                                            int64_t layers) {
  const bool dense_qwen = type == "qwen2" || type == "qwen3";
  AttentionKeys::Own own{.layers = layers,
                         .dropout = config.Share("attention_dropout", 0),
                         .follows_layer_types = dense_qwen || type == "mistral"};
  if (type.starts_with("qwen") ? config.Flag("use_sliding_window", false) : type != "llama") {
    own.window = config.Size("sliding_window", type == "mixtral" ? 0 : 4096, 0);
    if (dense_qwen) own.first_windowed_layer = config.Count("max_window_layers", 28);
  }
  return AttentionKeys::Read(config, own);
}

absl::StatusOr<Sizes> ReadSizes(const std::string& type, Config& config) {
  const Defaults& usual = *std::ranges::find(kDefaults, type, &Defaults::type);
  const bool llama = type == "llama";
  Sizes s;
  s.vocabulary = config.Size("vocab_size", usual.vocabulary);
  s.hidden = config.Size("hidden_size", usual.hidden);
  s.intermediate = config.Size("intermediate_size", usual.intermediate);
  s.layers = config.Size("num_hidden_layers", usual.layers);
  s.heads = config.Size("num_attention_heads", 32);
  s.kv_heads =
      config.Size("num_key_value_heads", usual.kv_heads > 0 ? usual.kv_heads : s.heads, s.heads);
  s.head_size = config.Size("head_dim", usual.head_size > 0 ? usual.head_size : s.hidden / s.heads,
                            s.hidden / s.heads);
  s.positions = config.Size("max_position_embeddings", usual.positions);
  s.head_norms = type.starts_with("qwen3");
  s.output_bias = (llama || s.head_norms) && config.Flag("attention_bias", false);
  s.qkv_bias = s.output_bias || type == "qwen2";
  s.mlp_bias = llama && config.Flag("mlp_bias", false);
  s.tied = config.Flag("tie_word_embeddings", false);
  s.activation = config.Text("hidden_act", "silu");
  absl::Status status = ReadExperts(type, config, s);
  absl::StatusOr<AttentionKeys> attention = ReadAttention(type, config, s.layers);
  status.Update(Experts::CheckListed(config, s.layers, [&](int64_t i) { return s.IsSparse(i); }));
  SW_RETURN_IF_ERROR(config.Finish());  // A misspelt key may be the cause of any other error.
  SW_RETURN_IF_ERROR(status);
  SW_ASSIGN_OR_RETURN(s.attention, std::move(attention));
  if (s.heads % s.kv_heads != 0) {
    return BadInput("num_attention_heads is ", s.heads,
                    ", but must be a multiple of num_key_value_heads, which is ", s.kv_heads);
  }
  if (s.head_size == 0 ||
      (config.Find("head_dim") == nullptr && llama && s.hidden % s.heads != 0)) {
    return BadInput("hidden_size is ", s.hidden,
                    ", but must be a multiple of num_attention_heads, which is ", s.heads);
  }
  return s;
}

std::string SelfAttention(Decoder& net, const Sizes& s, const std::string& name,
                          const std::string& x, const AttentionOptions& options) {
  std::vector<std::string> qkv;
  for (const char* role : {".q", ".k", ".v"}) {
    const int64_t heads = qkv.empty() ? s.heads : s.kv_heads;
    const std::string own = name + role;
    std::string y = net.Heads(
        own, net.Linear(own + "_proj", x, s.hidden, heads * s.head_size, s.qkv_bias), heads);
    if (qkv.size() < 2) {
      if (s.head_norms) y = net.Norm(own + "_norm", y, s.head_size, false);
      y = net.Rotary(own + "_rotary", y);
    }
    qkv.push_back(y);
  }
  return net.Linear(name + ".o_proj", net.Attention(name, qkv, options), s.heads * s.head_size,
                    s.hidden, s.output_bias);
}

}  // namespace

absl::StatusOr<v1::Graph> BuildLlamaLike(const std::string& model_type, Config& config) {
  SW_ASSIGN_OR_RETURN(const Sizes s, ReadSizes(model_type, config));
  Decoder net;
  if (s.balances) {
    net.graph().add_warnings("output_router_logits is ignored: the balancing loss is not modelled");
  }
  const auto attention = [&](int64_t layer, const std::string& name, const std::string& x) {
    return SelfAttention(net, s, name, x, s.attention.Of(layer));
  };
  const auto mlp = [&](int64_t layer, const std::string& name, const std::string& x) {
    return s.IsSparse(layer)
               ? s.experts.Add(net, name, x)
               : net.GatedMlp(name, x, s.hidden, s.intermediate, s.mlp_bias, s.activation);
  };
  return net.RotaryModel(
      {s.vocabulary, s.hidden, s.layers, s.positions, s.head_size, s.tied},
      [&](int64_t layer) { return s.IsSparse(layer); }, attention, mlp);
}

}  // namespace shardwright
