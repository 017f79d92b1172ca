#include "formats/import/huggingface/decoder.h"

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_writer.h"
#include "ops_info/operator_info.h"

namespace shardwright {

Decoder::Decoder() {
  for (const char* name : {"input_ids", "labels"}) {
    v1::Tensor& input = *graph_.add_inputs();
    input.set_name(name);
    input.set_dtype("i64");
    input.add_shape()->set_string_value("batch");
    input.add_shape()->set_string_value("seq");
  }
}

std::string Decoder::Op(const std::string& name, std::string_view type,
                        const std::vector<std::string>& inputs) {
  v1::Op& op = *graph_.add_ops();
  op.set_name(name);
  op.set_type(type);
  op.mutable_inputs()->Assign(inputs.begin(), inputs.end());
  op.add_outputs(name + ".out");
  return op.outputs(0);
}

std::string Decoder::Parameter(const std::string& name, const std::vector<int64_t>& shape) {
  v1::Tensor& parameter = *graph_.add_parameters();
  parameter.set_name(name);
  parameter.set_dtype("bf16");
  SetShape(parameter, shape);
  return name;
}

std::string Decoder::Table(const std::string& name, const std::vector<int64_t>& rest,
                           std::string_view dtype) {
  v1::Tensor& constant = *graph_.add_constants();
  constant.set_name(name);
  constant.set_dtype(dtype);
  constant.add_shape()->set_string_value("seq");
  SetShape(constant, rest);
  return name;
}

std::string Decoder::Linear(const std::string& name, const std::string& x, int64_t in, int64_t out,
                            bool bias, bool transposed) {
  std::vector<std::string> inputs = {
      x, Parameter(name + ".weight", transposed ? std::vector{in, out} : std::vector{out, in})};
  if (bias) inputs.push_back(Parameter(name + ".bias", {out}));
  return Op(name, transposed ? "matmul" : "linear", inputs);
}

std::string Decoder::Norm(const std::string& name, const std::string& x, int64_t size,
                          bool layer_norm) {
  std::vector<std::string> inputs = {x, Parameter(name + ".weight", {size})};
  if (layer_norm) inputs.push_back(Parameter(name + ".bias", {size}));
  return Op(name, layer_norm ? "layer_norm" : "rms_norm", inputs);
}

std::string Decoder::Activation(const std::string& name, const std::string& x,
                                const std::string& kind) {
  const std::string key = Keyword(kind);
  for (const char* same :
       {"silu", "swish", "relu", "relu6", "leakyrelu", "mish", "sigmoid", "tanh"}) {
    if (key == same) return Op(name, FindOperator(key, 1)->name, {x});
  }
  const std::string warning = "the activation " + Quote(kind) + " is modelled as gelu";
  if (key.find("gelu") == std::string::npos &&
      std::ranges::count(graph_.warnings(), warning) == 0) {
    graph_.add_warnings(warning);
  }
  return Op(name, "gelu", {x});
}

std::string Decoder::Dropout(const std::string& name, const std::string& x, double ratio) {
  if (ratio <= 0) return x;
  const std::string result = Op(name, "dropout", {x});
  SetNumbers(last_op(), "ratio", std::vector{ratio});
  return result;
}

std::string Decoder::GatedMlp(const std::string& name, const std::string& x, int64_t hidden,
                              int64_t intermediate, bool bias, const std::string& activation) {
  std::string gate = Linear(name + ".gate_proj", x, hidden, intermediate, bias);
  gate = Activation(name + ".act_fn", gate, activation);
  const std::string up = Linear(name + ".up_proj", x, hidden, intermediate, bias);
  return Linear(name + ".down_proj", Op(name + ".product", "mul", {gate, up}), intermediate, hidden,
                bias);
}

std::array<std::string, 2> Decoder::Split(const std::string& name, const std::string& x,
                                          int64_t first, int64_t second) {
  const std::array results = {Op(name, "split", {x}), name + ".second"};
  last_op().add_outputs(results[1]);
  SetNumbers(last_op(), "axis", {-1});
  SetNumbers(last_op(), "split", {first, second});
  return results;
}

std::string Decoder::Rotary(const std::string& name, const std::string& x) {
  return Op(name, "rotary_embedding", {x, "model.rotary_emb.cos", "model.rotary_emb.sin"});
}

std::string Decoder::Heads(const std::string& name, const std::string& x, int64_t heads) {
  const std::string apart = Op(name + "_heads", "reshape", {x});
  SetNumbers(last_op(), "shape", {0, 0, heads, -1});
  const std::string result = Op(name + "_transpose", "transpose", {apart});
  SetNumbers(last_op(), "perm", {0, 2, 1, 3});
  return result;
}

std::string Decoder::Attention(const std::string& name, const std::vector<std::string>& qkv,
                               const AttentionOptions& options) {
  std::string x = Op(name + ".attention", "attention", qkv);
  SetNumbers(last_op(), "causal", {options.causal ? 1 : 0});
  SetNumbers(last_op(), "window", {options.window});
  if (options.dropout > 0) SetNumbers(last_op(), "dropout_p", std::vector{options.dropout});
  x = Op(name + ".transpose", "transpose", {x});
  SetNumbers(last_op(), "perm", {0, 2, 1, 3});
  x = Op(name + ".merge_heads", "reshape", {x});
  SetNumbers(last_op(), "shape", {0, 0, -1});
  return x;
}

v1::Graph Decoder::Finish(const std::string& x, int64_t hidden, int64_t vocabulary,
                          const std::string& tied_weight) && {
  const std::string logits = tied_weight.empty() ? Linear("lm_head", x, hidden, vocabulary, false)
                                                 : Op("lm_head", "linear", {x, tied_weight});
  graph_.add_outputs(Op("loss", "cross_entropy", {logits, "labels"}));
  graph_.add_inference_outputs(logits);
  return std::move(graph_);
}

absl::StatusOr<v1::Graph> Decoder::RotaryModel(const Frame& frame, IsSparse is_sparse,
                                               Block attention, Block mlp) {
  v1::Dimension& seq = *graph_.add_dims();
  seq.set_name("seq");
  seq.set_example(frame.positions);
  seq.set_advised_max(frame.positions);
  Table("model.rotary_emb.cos", {frame.rotary_size}, "bf16");
  Table("model.rotary_emb.sin", {frame.rotary_size}, "bf16");

  const int64_t hidden = frame.hidden;
  const std::string table = Parameter("model.embed_tokens.weight", {frame.vocabulary, hidden});
  std::string x = Op("model.embed_tokens", "embedding", {table, "input_ids"});
  const auto add = [&](int64_t i, const std::string& input) {
    const std::string layer = absl::StrCat("model.layers.", i);
    std::string y =
        attention(i, layer + ".self_attn", Norm(layer + ".input_layernorm", input, hidden, false));
    const std::string sum = Op(layer + ".attn_residual", "add", {input, y});
    y = mlp(i, layer + ".mlp", Norm(layer + ".post_attention_layernorm", sum, hidden, false));
    return Op(layer + ".mlp_residual", "add", {sum, y});
  };
  SW_ASSIGN_OR_RETURN(x, Stack(x, frame.layers, is_sparse, add));
  x = Norm("model.norm", x, hidden, false);
  return std::move(*this).Finish(x, hidden, frame.vocabulary, frame.tied ? table : "");
}

int Decoder::OperatorsOf(int64_t layer, Layer add) {
  v1::Graph before = graph_;
  add(layer, "");
  const int count = graph_.ops_size() - before.ops_size();
  graph_ = std::move(before);
  return count;
}

absl::StatusOr<std::string> Decoder::Stack(std::string x, int64_t layers, IsSparse is_sparse,
                                           Layer add) {
  constexpr int kLastOperators = 3;  // The norm, the head and the loss.
  int64_t count = graph_.ops_size() + kLastOperators;
  std::array<int, 2> by_kind = {};
  for (int64_t i = 0; i < layers; ++i) {
    int& own = by_kind[is_sparse(i) ? 1 : 0];
    if (own == 0) own = OperatorsOf(i, add);
    count += own;
    if (count > kMaxOperators) {
      return BadInput(layers, " layers would be over the limit of ", FormatCount(kMaxOperators),
                      " operators; the most is ", i);
    }
  }
  for (int64_t i = 0; i < layers; ++i) x = add(i, x);
  return x;
}

}  // namespace shardwright
