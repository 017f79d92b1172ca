// Llama, and the types that differ from it only in defaults, biases, windows and per-head norms.
#include "base/status.h"
#include "formats/huggingface/decoder.h"

namespace shardwright {
namespace {

constexpr int64_t kOpsPerLayer = 23;

struct Sizes {
  int64_t vocabulary, hidden, intermediate, layers, heads, kv_heads, head_size, positions;
  int64_t window = 0;
  double first_windowed_layer = 0;
  bool qkv_bias, output_bias, mlp_bias, head_norms, tied;
  std::string activation;
};

// Absent keys take the defaults of transformers' own config classes.
absl::StatusOr<Sizes> ReadSizes(const std::string& type, Config& config) {
  const bool llama = type == "llama";
  const bool mistral = type == "mistral";
  const bool qwen = !llama && !mistral;
  Sizes s;
  s.vocabulary = config.Size("vocab_size", qwen ? 151936 : 32000);
  s.hidden = config.Size("hidden_size", 4096);
  s.intermediate = config.Size("intermediate_size", llama ? 11008 : mistral ? 14336 : 22016);
  s.layers = config.Size("num_hidden_layers", 32);
  s.heads = config.Size("num_attention_heads", 32);
  s.kv_heads = config.Size("num_key_value_heads", llama ? s.heads : mistral ? 8 : 32, s.heads);
  s.head_size =
      config.Size("head_dim", type == "qwen3" ? 128 : s.hidden / s.heads, s.hidden / s.heads);
  s.positions = config.Size("max_position_embeddings", llama ? 2048 : mistral ? 131072 : 32768);
  if (mistral || (qwen && config.Flag("use_sliding_window", false))) {
    s.window = config.Size("sliding_window", 4096, 0);
    s.first_windowed_layer = qwen ? config.Number("max_window_layers", 28) : 0;
  }
  s.output_bias = (llama || type == "qwen3") && config.Flag("attention_bias", false);
  s.qkv_bias = s.output_bias || type == "qwen2";
  s.mlp_bias = llama && config.Flag("mlp_bias", false);
  s.head_norms = type == "qwen3";
  s.tied = config.Flag("tie_word_embeddings", false);
  s.activation = config.Text("hidden_act", "silu");
  SW_RETURN_IF_ERROR(config.status());
  if (s.heads % s.kv_heads != 0) {
    return BadInput("num_attention_heads is ", s.heads,
                    ", but must be a multiple of num_key_value_heads, which is ", s.kv_heads);
  }
  if (s.head_size == 0 ||
      (config.Find("head_dim") == nullptr && llama && s.hidden % s.heads != 0)) {
    return BadInput("hidden_size is ", s.hidden,
                    ", but must be a multiple of num_attention_heads, which is ", s.heads);
  }
  SW_RETURN_IF_ERROR(CheckLayerCount(s.layers, kOpsPerLayer));
  return s;
}

std::string SelfAttention(Decoder& net, const Sizes& s, const std::string& name,
                          const std::string& x, int64_t window) {
  std::vector<std::string> qkv;
  for (const char* role : {".q", ".k", ".v"}) {
    const int64_t heads = qkv.empty() ? s.heads : s.kv_heads;
    const std::string own = name + role;
    std::string y = net.Heads(
        own, net.Linear(own + "_proj", x, s.hidden, heads * s.head_size, s.qkv_bias), heads);
    if (qkv.size() < 2) {
      if (s.head_norms) y = net.Norm(own + "_norm", y, s.head_size, false);
      y = net.Op(own + "_rotary", "rotary_embedding",
                 {y, "model.rotary_emb.cos", "model.rotary_emb.sin"});
    }
    qkv.push_back(y);
  }
  return net.Linear(name + ".o_proj", net.Attention(name, qkv, window), s.heads * s.head_size,
                    s.hidden, s.output_bias);
}

std::string GatedMlp(Decoder& net, const Sizes& s, const std::string& name, const std::string& x) {
  std::string gate = net.Linear(name + ".gate_proj", x, s.hidden, s.intermediate, s.mlp_bias);
  gate = net.Activation(name + ".act_fn", gate, s.activation);
  const std::string up = net.Linear(name + ".up_proj", x, s.hidden, s.intermediate, s.mlp_bias);
  return net.Linear(name + ".down_proj", net.Op(name + ".product", "mul", {gate, up}),
                    s.intermediate, s.hidden, s.mlp_bias);
}

}  // namespace

absl::StatusOr<v1::Graph> BuildLlamaLike(const std::string& model_type, Config& config) {
  SW_ASSIGN_OR_RETURN(const Sizes s, ReadSizes(model_type, config));
  Decoder net;
  v1::Dimension& seq = *net.graph().add_dims();
  seq.set_name("seq");
  seq.set_example(s.positions);
  seq.set_advised_max(s.positions);
  net.Table("model.rotary_emb.cos", {s.head_size}, "bf16");
  net.Table("model.rotary_emb.sin", {s.head_size}, "bf16");

  const std::string table = net.Parameter("model.embed_tokens.weight", {s.vocabulary, s.hidden});
  std::string x = net.Op("model.embed_tokens", "embedding", {table, "input_ids"});
  for (int64_t i = 0; i < s.layers; ++i) {
    const std::string layer = absl::StrCat("model.layers.", i);
    std::string y = net.Norm(layer + ".input_layernorm", x, s.hidden, false);
    y = SelfAttention(net, s, layer + ".self_attn", y,
                      static_cast<double>(i) >= s.first_windowed_layer ? s.window : 0);
    x = net.Op(layer + ".attn_residual", "add", {x, y});
    y = GatedMlp(net, s, layer + ".mlp",
                 net.Norm(layer + ".post_attention_layernorm", x, s.hidden, false));
    x = net.Op(layer + ".mlp_residual", "add", {x, y});
  }
  x = net.Norm("model.norm", x, s.hidden, false);
  return std::move(net).Finish(x, s.hidden, s.vocabulary, s.tied ? table : "");
}

}  // namespace shardwright
