#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_writer.h"
#include "formats/import/huggingface/decoder.h"

namespace shardwright {
namespace {

std::string SelfAttention(Decoder& net, const std::string& name, const std::string& x,
                          int64_t hidden, int64_t heads, const AttentionOptions& options) {
  net.Op(name + ".split", "split",
         {net.Linear(name + ".c_attn", x, hidden, 3 * hidden, true, true)});
  std::vector<std::string> qkv = {name + ".q", name + ".k", name + ".v"};
  net.last_op().mutable_outputs()->Assign(qkv.begin(), qkv.end());
  SetNumbers(net.last_op(), "axis", {-1});
  for (std::string& each : qkv) each = net.Heads(each, each, heads);
  return net.Linear(name + ".c_proj", net.Attention(name, qkv, options), hidden, hidden, true,
                    true);
}

}  // namespace

absl::StatusOr<v1::Graph> BuildGpt2(Config& config) {
  // Absent keys take the defaults of transformers, which also reads the usual names for four of
  // them.
  const int64_t vocabulary = config.Size("vocab_size", 50257);
  const int64_t positions =
      config.Size(config.Either("n_positions", "max_position_embeddings"), 1024);
  const int64_t hidden = config.Size(config.Either("n_embd", "hidden_size"), 768);
  const int64_t layers = config.Size(config.Either("n_layer", "num_hidden_layers"), 12);
  const int64_t heads = config.Size(config.Either("n_head", "num_attention_heads"), 12);
  const int64_t inner = config.Size("n_inner", 4 * hidden, 4 * hidden);
  const std::string activation = config.Text("activation_function", "gelu_new");
  const double embedding_dropout = config.Share("embd_pdrop", 0.1);
  const double dropout = config.Share("resid_pdrop", 0.1);
  const absl::StatusOr<AttentionKeys> attention =
      AttentionKeys::Read(config, {.layers = layers, .dropout = config.Share("attn_pdrop", 0.1)});
  const bool tied = config.Flag("tie_word_embeddings", true);
  if (config.Flag("add_cross_attention", false)) {
    return BadInput("add_cross_attention is true, but only a decoder on its own can be built");
  }
  if (Keyword(activation).ends_with("glu")) {
    return BadInput("activation_function is ", Quote(activation), ", but GPT-2's MLP has no gate; ",
                    "for a gated one, use the model_type llama");
  }
  SW_RETURN_IF_ERROR(config.Finish());
  SW_RETURN_IF_ERROR(attention.status());
  if (hidden % heads != 0) {
    return BadInput("n_embd is ", hidden, ", but must be a multiple of n_head, which is ", heads);
  }

  Decoder net;
  v1::Dimension& seq = *net.graph().add_dims();
  seq.set_name("seq");
  seq.set_example(positions);
  seq.set_max(positions);
  const std::string words = net.Parameter("transformer.wte.weight", {vocabulary, hidden});
  const std::string places = net.Parameter("transformer.wpe.weight", {positions, hidden});
  std::string x = net.Op("transformer.wte", "embedding", {words, "input_ids"});
  std::string y =
      net.Op("transformer.wpe", "embedding", {places, net.Table("position_ids", {}, "i64")});
  x = net.Dropout("transformer.drop", net.Op("transformer.embeddings", "add", {x, y}),
                  embedding_dropout);
  const auto add = [&](int64_t i, const std::string& input) {
    const std::string layer = absl::StrCat("transformer.h.", i);
    y = SelfAttention(net, layer + ".attn", net.Norm(layer + ".ln_1", input, hidden, true), hidden,
                      heads, attention->Of(i));
    const std::string sum = net.Op(layer + ".attn_residual", "add",
                                   {input, net.Dropout(layer + ".attn.resid_dropout", y, dropout)});
    y = net.Linear(layer + ".mlp.c_fc", net.Norm(layer + ".ln_2", sum, hidden, true), hidden, inner,
                   true, true);
    y = net.Linear(layer + ".mlp.c_proj", net.Activation(layer + ".mlp.act", y, activation), inner,
                   hidden, true, true);
    return net.Op(layer + ".mlp_residual", "add",
                  {sum, net.Dropout(layer + ".mlp.dropout", y, dropout)});
  };
  SW_ASSIGN_OR_RETURN(x, net.Stack(x, layers, [](int64_t) { return false; }, add));
  x = net.Norm("transformer.ln_f", x, hidden, true);
  return std::move(net).Finish(x, hidden, vocabulary, tied ? words : "");
}

}  // namespace shardwright
