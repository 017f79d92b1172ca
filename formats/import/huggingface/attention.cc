#include "formats/import/huggingface/attention.h"

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright::huggingface {
namespace {

void CheckFused(Config& config) {
  const std::string* key = config.Spelling("attn_implementation");
  const bool eager = key != nullptr && Keyword(config.Find(*key)->string_value()) == "eager";
  // With the underscore, it is a trace of how the model was once loaded.
  if (eager && key->starts_with('_')) {
    config.Warn("_attn_implementation is ignored: for eager attention, give attention=plain");
  } else if (eager) {
    config.Fail(BadInput("attn_implementation is 'eager', so attention would store its scores; ",
                         "remove the key, and give attention=plain in --fix or --layout"));
  }
  if (config.Flag("output_attentions", false)) {
    config.Fail(BadInput("output_attentions is true, so attention would store its scores; ",
                         "remove the key, and give attention=plain in --fix or --layout"));
  }
}

// From [batch, seq, heads x size] to [batch, heads, seq, size].
Value Heads(const Scope& scope, const std::string& role, const Value& x, int64_t heads) {
  return scope.Transpose(role + "_transpose", scope.Reshape(role + "_heads", x, {0, 0, heads, -1}),
                         {0, 2, 1, 3});
}

Value Rotate(const Scope& scope, const std::string& role, const Value& x, const std::string& tables,
             const Symbols& shape) {
  Net& net = scope.net();
  return scope.Op(role + "_rotary", "rotary_embedding",
                  {x, net.Constant(tables + ".cos", shape), net.Constant(tables + ".sin", shape)});
}

// Attention, and back to [batch, seq, heads x size].
Value Attend(const Scope& scope, std::vector<Value> inputs, int64_t heads, const Scores& scores) {
  const bool local = scores.local(scope.layer());
  Attributes attributes = {{"causal", scores.causal ? 1 : 0},
                           {"window", local ? scores.window : 0}};
  if (local && scores.chunk > 0) attributes.emplace_back("chunk", scores.chunk);
  if (scores.dropout > 0) attributes.emplace_back("dropout_p", scores.dropout);
  if (scores.softcap > 0) attributes.emplace_back("softcap", scores.softcap);
  if (!scores.bias.empty()) inputs.push_back(scores.bias);
  if (scores.sinks) {
    inputs.push_back(scope.Parameter("sinks", {heads}));
    attributes.emplace_back("sinks", 1);
  }
  const Value x = scope.Op("attention", "attention", inputs, attributes);
  return scope.Reshape("merge_heads", scope.Transpose("transpose", x, {0, 2, 1, 3}), {0, 0, -1});
}

// Queries, keys and values from one weight. Pieces of unequal size share no factor by which their
// heads could be split, so the rows are then taken to be grouped by key head, as Megatron has them.
std::vector<Value> FusedProjections(const Scope& scope, const Attention& a, const Value& x) {
  const Value all =
      scope.Linear(a.names.q, x, a.hidden, Product({a.heads + 2 * a.kv_heads, a.head_size}),
                   a.qkv_bias, a.transposed);
  if (a.projection == Attention::Projection::kFusedByRole && a.heads == a.kv_heads) {
    return scope.Split("split", all, Sizes(3, Product({a.heads, a.head_size})), {"q", "k", "v"});
  }
  return scope.Split("split", scope.Reshape("groups", all, {0, 0, a.kv_heads, -1}),
                     {Product({a.heads / a.kv_heads, a.head_size}), a.head_size, a.head_size},
                     {"q", "k", "v"});
}

// What is done to a query or a key between its projection and attention.
Value Positioned(const Scope& scope, const Attention& a, const std::string& role, Value x,
                 int64_t heads) {
  using enum Attention::QkNorm;
  const Scope norm = scope / (role + "_norm");
  if (a.qk_norm == kAllHeads) x = Norm{Product({heads, a.head_size})}(norm, x);
  x = Heads(scope, role, x, heads);
  if (a.qk_norm == kHead) x = Norm{a.head_size}(norm, x);
  // To rotate only a part of each head is one pass over all of it too.
  if (!a.rotary.empty()) {
    x = Rotate(scope, role, x, a.rotary, {a.length, absl::StrCat(a.head_size)});
  }
  if (a.qk_norm == kWeightlessHead) x = norm.Op("", "rms_norm", {x});
  if (!a.temperature || role != "q") return x;
  return scope.Op("q_scaled", "mul", {x, scope.net().Constant("temperature", {a.length, "1"})});
}

}  // namespace

Scores ReadScores(Config& config, int64_t layers, double dropout, const Windows& windows) {
  CheckFused(config);
  const Pattern own = windows.size > 0 ? windows.layers : Not(From(0));
  Scores scores{.causal = config.Flag("is_causal", true), .dropout = dropout, .local = own};
  (windows.chunked ? scores.chunk : scores.window) = windows.size;
  if (windows.listing == Windows::kOtherUse) return scores;
  const std::string_view kind = windows.chunked ? "chunked_attention" : "sliding_attention";
  scores.local = ReadPattern(config, "layer_types", layers, kind, "full_attention", own);
  for (int64_t i = 0; i < std::min(layers, kMaxOperators) && config.ok(); ++i) {
    const bool local = scores.local(i);
    if (windows.listing == Windows::kMustAgree && local != own(i)) {
      config.Fail(BadInput("layer_types[", i, "] is ", local ? kind : "full_attention",
                           ", but in this model type ", local ? "no" : "every",
                           " layer has a window, whatever that list says; remove it"));
    } else if (local && windows.size == 0) {
      config.Fail(BadInput("layer_types[", i, "] is ", kind, ", but there is no window; give ",
                           windows.chunked
                               ? "attention_chunk_size"
                               : "sliding_window, and for Qwen set use_sliding_window"));
    } else if (local && !scores.causal) {
      config.Fail(BadInput("is_causal is false, but a sliding window can only be built for causal ",
                           "attention; set sliding_window to null for full attention"));
    }
  }
  return scores;
}

Attention ReadAttention(Config& config, int64_t hidden, int64_t layers, const HeadDefaults& usual,
                        const Windows& windows) {
  Attention a{.hidden = hidden, .heads = config.Size("num_attention_heads", usual.heads)};
  a.kv_heads =
      config.Size("num_key_value_heads", usual.kv_heads > 0 ? usual.kv_heads : a.heads, a.heads);
  const int64_t even = hidden / a.heads;
  a.head_size = config.Size("head_dim", usual.head_size > 0 ? usual.head_size : even, even);
  config.NeedMultiple("num_attention_heads", a.heads, "num_key_value_heads", a.kv_heads);
  if (a.head_size == 0) config.NeedMultiple("hidden_size", hidden, "num_attention_heads", a.heads);
  a.scores = ReadScores(config, layers, config.Share("attention_dropout", 0), windows);
  return a;
}

Attention WithBias(Config& config, Attention attention, bool usual) {
  attention.qkv_bias = attention.output_bias = config.Flag("attention_bias", usual);
  return attention;
}

Attention ReadPlainAttention(Config& config, int64_t hidden, std::string_view key, int64_t usual,
                             Scores scores) {
  const int64_t heads = config.Size(key, usual);
  config.NeedMultiple("the hidden size", hidden, key, heads);
  return {.hidden = hidden,
          .heads = heads,
          .kv_heads = heads,
          .head_size = hidden / heads,
          .scores = std::move(scores),
          .qkv_bias = true,
          .output_bias = true,
          .rotary = ""};
}

Value Attention::operator()(const Scope& scope, const Value& x) const {
  std::vector<Value> fused;
  if (projection != Projection::kSeparate) fused = FusedProjections(scope, *this, x);
  const auto project = [&](int role, const std::string& name, int64_t count) {
    if (!fused.empty()) return fused[role];
    return scope.Linear(name, role > 0 && !memory.empty() ? memory : x, hidden,
                        Product({count, head_size}), qkv_bias);
  };
  Value q = project(0, names.q, gated ? 2 * heads : heads);
  Value gate;
  if (gated) {
    const std::vector<Value> both = scope.Split(
        "q_and_gate", scope.Reshape("q_pairs", q, {0, 0, heads, -1}), {head_size, head_size});
    q = both[0];
    gate = both[1];
  }
  q = Positioned(scope, *this, "q", q, heads);
  const Value k = Positioned(scope, *this, "k", project(1, names.k, kv_heads), kv_heads);
  const Value v = Heads(scope, "v", project(2, names.v, kv_heads), kv_heads);
  Value y = Attend(scope, {q, k, v}, heads, scores);
  if (gated) {
    gate = scope.Op("gate", "sigmoid", {scope.Reshape("merge_gates", gate, {0, 0, -1})});
    y = scope.Op("gated", "mul", {y, gate});
  }
  return scope.Linear(names.output, y, Product({heads, head_size}), hidden, output_bias,
                      transposed);
}

Value LatentAttention::operator()(const Scope& scope, const Value& x) const {
  const auto rotate = [&](const std::string& role, const Value& y) {
    return Rotate(scope, role, y, "model.rotary_emb", {"seq", absl::StrCat(rotary_size)});
  };
  const int64_t query_size = Product({heads, plain_size + rotary_size});
  Value q;
  if (query_rank == 0) {
    q = scope.Linear("q_proj", x, hidden, query_size, false);
  } else {
    q = scope.Linear("q_a_proj", x, hidden, query_rank, bias);
    q = Norm{query_rank}(scope / "q_a_layernorm", q);
    q = scope.Linear("q_b_proj", q, query_rank, query_size, false);
  }
  const std::vector<Value> q_parts =
      scope.Split("q_parts", Heads(scope, "q", q, heads), {plain_size, rotary_size});
  q = scope.Concat("query", {q_parts[0], rotate("q", q_parts[1])});

  const std::vector<Value> kv_parts = scope.Split(
      "kv_parts", scope.Linear("kv_a_proj_with_mqa", x, hidden, kv_rank + rotary_size, bias),
      {kv_rank, rotary_size});
  const Value expanded =
      scope.Linear("kv_b_proj", Norm{kv_rank}(scope / "kv_a_layernorm", kv_parts[0]), kv_rank,
                   Product({heads, plain_size + value_size}), false);
  const std::vector<Value> k_and_v =
      scope.Split("k_and_v", Heads(scope, "kv", expanded, heads), {plain_size, value_size});
  const Value repeated =
      scope.Op("k_repeated", "expand", {rotate("k", Heads(scope, "k", kv_parts[1], 1))},
               {{"shape", Sizes{1, heads, 1, 1}}});
  const Value k = scope.Concat("key", {k_and_v[0], repeated});
  return scope.Linear("o_proj", Attend(scope, {q, k, k_and_v[1]}, heads, scores),
                      Product({heads, value_size}), hidden, bias);
}

}  // namespace shardwright::huggingface
