#include "formats/import/huggingface/mixers.h"

namespace shardwright::huggingface {
namespace {

// From [batch, seq, ...] to [batch, seq, count, size].
Value InGroups(const Scope& scope, std::string_view name, const Value& x, int64_t count) {
  return scope.Reshape(name, x, {0, 0, count, -1});
}

Value Merged(const Scope& scope, std::string_view name, const Value& x) {
  return scope.Reshape(name, x, {0, 0, -1});
}

// Convolves [batch, seq, groups, size], and cuts each group into `sizes`.
std::vector<Value> ConvolveGroups(const Scope& scope, const ShortConv& conv, const Value& x,
                                  int64_t groups, const Sizes& sizes) {
  const int64_t channels = Product({groups, sizes[0] + sizes[1] + sizes[2]});
  const Value y = conv.Add(scope, Merged(scope, "conv_channels", x), channels);
  return scope.Split("conv_parts", InGroups(scope, "conv_groups", y, groups), sizes);
}

// The modules work in fp32 from here until Narrowed(), and keep those tensors for backward.
Value Gated(const Scope& scope, const Value& x, const Value& gate) {
  const Value wide = scope.Op("wide_gate", "cast", {gate}, {{"to", "f32"}});
  return scope.Op("gated", "mul", {scope.Op("gate", "silu", {wide}), x});
}

Value Narrowed(const Scope& scope, const Value& x) {
  return scope.Op("narrowed", "cast", {x}, {{"to", "bf16"}});
}

}  // namespace

Value ShortConv::Add(const Scope& scope, const Value& x, int64_t channels) const {
  const Scope own = scope / "conv1d";
  std::vector inputs = {x, own.Parameter("weight", {channels, 1, kernel})};
  if (bias) inputs.push_back(own.Parameter("bias", {channels}));
  return own.Op("", "causal_conv", inputs, {{"activation", activation.name}});
}

Value Mamba::operator()(const Scope& scope, const Value& x) const {
  const std::vector<Value> x_and_gate =
      scope.Split("split", scope.Linear("in_proj", x, hidden, 2 * inner, bias), {inner, inner});
  const Value y = conv.Add(scope, x_and_gate[0], inner);
  std::vector<Value> parts =
      scope.Split("x_parts", scope.Linear("x_proj", y, inner, step_rank + 2 * state, false),
                  {step_rank, state, state});
  if (normalizes) {
    parts = {scope.Op("dt_layernorm", "rms_norm", {parts[0]}),
             scope.Op("b_layernorm", "rms_norm", {parts[1]}),
             scope.Op("c_layernorm", "rms_norm", {parts[2]})};
  }
  const Value scanned = scope.Op(
      "scan", "selective_scan",
      {y, scope.Linear("dt_proj", parts[0], step_rank, inner, false),
       scope.Parameter("A_log", {inner, state}), parts[1], parts[2], scope.Parameter("D", {inner}),
       scope.Parameter("dt_proj.bias", {inner}), x_and_gate[1]});
  return scope.Linear("out_proj", scanned, inner, hidden, bias);
}

Value Mamba2::operator()(const Scope& scope, const Value& x) const {
  const int64_t inner = Product({heads, head_size});
  const int64_t own = inner / groups;
  const Sizes sizes = {own, own + 2 * state, heads / groups};  // The gate; x, B and C; the step.
  const Value all =
      scope.Linear("in_proj", x, hidden, Product({groups, sizes[0] + sizes[1] + sizes[2]}), bias);
  const std::vector<Value> parts =
      scope.Split("split", InGroups(scope, "groups", all, groups), sizes);
  const std::vector<Value> xbc = ConvolveGroups(scope, conv, parts[1], groups, {own, state, state});
  Value y = scope.Op("scan", "chunked_scan",
                     {InGroups(scope, "x_heads", xbc[0], heads), Merged(scope, "dt", parts[2]),
                      scope.Parameter("A_log", {heads}), xbc[1], xbc[2],
                      scope.Parameter("D", {heads}), scope.Parameter("dt_bias", {heads})},
                     {{"chunk", chunk}});
  const Scope norm = scope / "norm";
  y = Gated(norm, InGroups(norm, "groups", y, groups), parts[0]);
  const Value weight =
      norm.Reshape("weight_groups", norm.Parameter("weight", {inner}), {groups, -1});
  y = norm.Op("scaled", "mul", {norm.Op("", "rms_norm", {y}, {{"axis", -1}}), weight});
  return scope.Linear("out_proj", Merged(scope, "merge_groups", Narrowed(norm, y)), inner, hidden,
                      bias);
}

Value GatedDeltaNet::operator()(const Scope& scope, const Value& x) const {
  const int64_t shares = value_heads / key_heads;
  const int64_t own = Product({shares, value_size});
  const Value qkvz =
      scope.Linear("in_proj_qkvz", x, hidden, Product({key_heads, 2, key_size + own}), false);
  const Value ba = scope.Linear("in_proj_ba", x, hidden, 2 * value_heads, false);
  const std::vector<Value> qkv_and_gate =
      scope.Split("split", InGroups(scope, "groups", qkvz, key_heads), {2 * key_size + own, own});
  const std::vector<Value> b_and_a =
      scope.Split("ba_parts", InGroups(scope, "ba_groups", ba, key_heads), {shares, shares});
  const std::vector<Value> qkv =
      ConvolveGroups(scope, conv, qkv_and_gate[0], key_heads, {key_size, key_size, own});
  const Value beta = scope.Op("beta", "sigmoid", {Merged(scope, "b", b_and_a[0])});
  const Value decay =
      scope.Op("decay", "elementwise",
               {Merged(scope, "a", b_and_a[1]), scope.Parameter("dt_bias", {value_heads}),
                scope.Parameter("A_log", {value_heads})});
  Value y =
      scope.Op("delta_rule", "gated_delta_rule",
               {qkv[0], qkv[1], InGroups(scope, "v_heads", qkv[2], value_heads), decay, beta});
  const Scope norm = scope / "norm";
  y = Norm{value_size}(norm, y);
  const Value gate = InGroups(norm, "gate_heads", qkv_and_gate[1], value_heads);
  y = Narrowed(norm, Gated(norm, y, gate));
  return scope.Linear("out_proj", Merged(scope, "merge_heads", y),
                      Product({value_heads, value_size}), hidden, false);
}

}  // namespace shardwright::huggingface
