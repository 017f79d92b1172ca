// DeepSeek-V3: latent attention, and routed experts beside shared ones.
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/builder/graph_writer.h"
#include "formats/import/huggingface/experts.h"

namespace shardwright {
namespace {

struct LatentSizes {
  int64_t vocabulary, hidden, intermediate, layers, heads, positions;
  int64_t query_rank;  // 0 if queries have no latent.
  int64_t kv_rank, plain_size, rotary_size, value_size;
  int64_t shared_experts, dense_layers, prediction_layers;
  bool bias, tied;
  Experts experts;
  AttentionKeys attention;

  bool IsSparse(int64_t layer) const { return layer >= dense_layers; }
};

absl::StatusOr<LatentSizes> ReadLatentSizes(Config& config) {
  LatentSizes s;
  s.vocabulary = config.Size("vocab_size", 129280);
  s.hidden = config.Size("hidden_size", 7168);
  s.intermediate = config.Size("intermediate_size", 18432);
  s.layers = config.Size("num_hidden_layers", 61);
  s.heads = config.Size("num_attention_heads", 128);
  s.positions = config.Size("max_position_embeddings", 4096);
  s.query_rank = config.Size("q_lora_rank", 1536, 0);
  s.kv_rank = config.Size("kv_lora_rank", 512);
  s.plain_size = config.Size("qk_nope_head_dim", 128);
  s.rotary_size = config.Size("qk_rope_head_dim", 64);
  s.value_size = config.Size("v_head_dim", 128);
  s.shared_experts = config.Count("n_shared_experts", 1);
  s.dense_layers = config.Count("first_k_dense_replace", 3);
  s.prediction_layers =
      config.Count(config.Either("num_nextn_predict_layers", "num_mtp_layers"), 0);
  s.bias = config.Flag("attention_bias", false);
  s.tied = config.Flag("tie_word_embeddings", false);
  s.experts = {.hidden = s.hidden,
               .intermediate = config.Size("moe_intermediate_size", 2048),
               .activation = config.Text("hidden_act", "silu"),
               .scoring = "sigmoid",
               .normalized = config.Flag("norm_topk_prob", true)};
  if (config.Size("moe_layer_freq", 1, 1) != 1) {
    return BadInput("moe_layer_freq is not 1, but every layer after the dense ones has experts");
  }
  absl::Status status = s.experts.ReadCounts(config, {"n_routed_experts", 256, 8});
  absl::StatusOr<AttentionKeys> attention = AttentionKeys::Read(
      config, {.layers = s.layers, .dropout = config.Share("attention_dropout", 0)});
  status.Update(Experts::CheckListed(config, s.layers, [&](int64_t i) { return s.IsSparse(i); }));
  SW_RETURN_IF_ERROR(config.Finish());  // A misspelt key may be the cause of any other error.
  SW_RETURN_IF_ERROR(status);
  SW_ASSIGN_OR_RETURN(s.attention, std::move(attention));
  return s;
}

std::string Concatenate(Decoder& net, const std::string& name,
                        const std::vector<std::string>& parts) {
  const std::string result = net.Op(name, "concat", parts);
  SetNumbers(net.last_op(), "axis", {-1});
  return result;
}

// Keys and values are expanded from one small latent. Only a part of each query and key is rotated,
// and all heads share that part of the key.
std::string LatentAttention(Decoder& net, const LatentSizes& s, const std::string& name,
                            const std::string& x, const AttentionOptions& options) {
  const int64_t query_size = SaturatingProduct(s.heads, s.plain_size + s.rotary_size);
  std::string q;
  if (s.query_rank == 0) {
    q = net.Linear(name + ".q_proj", x, s.hidden, query_size, false);
  } else {
    q = net.Linear(name + ".q_a_proj", x, s.hidden, s.query_rank, s.bias);
    q = net.Norm(name + ".q_a_layernorm", q, s.query_rank, false);
    q = net.Linear(name + ".q_b_proj", q, s.query_rank, query_size, false);
  }
  const auto [q_plain, q_turned] =
      net.Split(name + ".q_parts", net.Heads(name + ".q", q, s.heads), s.plain_size, s.rotary_size);
  q = Concatenate(net, name + ".query", {q_plain, net.Rotary(name + ".q_rotary", q_turned)});

  const auto [latent, k_turned] = net.Split(
      name + ".kv_parts",
      net.Linear(name + ".kv_a_proj_with_mqa", x, s.hidden, s.kv_rank + s.rotary_size, s.bias),
      s.kv_rank, s.rotary_size);
  const std::string expanded =
      net.Linear(name + ".kv_b_proj", net.Norm(name + ".kv_a_layernorm", latent, s.kv_rank, false),
                 s.kv_rank, SaturatingProduct(s.heads, s.plain_size + s.value_size), false);
  const auto [k_plain, v] = net.Split(name + ".k_and_v", net.Heads(name + ".kv", expanded, s.heads),
                                      s.plain_size, s.value_size);
  const std::string rotated = net.Rotary(name + ".k_rotary", net.Heads(name + ".k", k_turned, 1));
  const std::string repeated = net.Op(name + ".k_repeated", "expand", {rotated});
  SetNumbers(net.last_op(), "shape", {1, s.heads, 1, 1});
  const std::string k = Concatenate(net, name + ".key", {k_plain, repeated});
  return net.Linear(name + ".o_proj", net.Attention(name, {q, k, v}, options),
                    s.heads * s.value_size, s.hidden, s.bias);
}

}  // namespace

absl::StatusOr<v1::Graph> BuildDeepseek(Config& config) {
  SW_ASSIGN_OR_RETURN(const LatentSizes s, ReadLatentSizes(config));
  Decoder net;
  if (s.prediction_layers > 0) {
    net.graph().add_warnings(
        "num_nextn_predict_layers is ignored: as in transformers, there is no multi-token head");
  }
  const std::string& activation = s.experts.activation;
  const auto attention = [&](int64_t layer, const std::string& name, const std::string& x) {
    return LatentAttention(net, s, name, x, s.attention.Of(layer));
  };
  const auto mlp = [&](int64_t layer, const std::string& name, const std::string& x) {
    if (!s.IsSparse(layer)) {
      return net.GatedMlp(name, x, s.hidden, s.intermediate, false, activation);
    }
    std::string routed = s.experts.Add(net, name, x);
    if (s.shared_experts == 0) return routed;
    const std::string shared =
        net.GatedMlp(name + ".shared_experts", x, s.hidden,
                     s.experts.intermediate * s.shared_experts, false, activation);
    return net.Op(name + ".sum", "add", {routed, shared});
  };
  return net.RotaryModel(
      {s.vocabulary, s.hidden, s.layers, s.positions, s.rotary_size, s.tied},
      [&](int64_t layer) { return s.IsSparse(layer); }, attention, mlp);
}

}  // namespace shardwright
