#include "formats/import/huggingface/towers.h"

#include <cmath>

#include "base/limits.h"
#include "base/status.h"
#include "formats/import/huggingface/attention.h"
#include "formats/import/huggingface/feed_forward.h"

namespace shardwright::huggingface {
namespace {

constexpr int64_t kUsualImageTokens = 1024;  // For Qwen2.5-VL, an image of 896 x 896 pixels.

// The input, with the samples' images as one batch. Each image is of `shape`, which is `sizes`.
Value Pixels(const Scope& scope, Symbols shape, Sizes sizes) {
  shape.insert(shape.begin(), {"batch", "images"});
  sizes.insert(sizes.begin(), -1);
  return scope.Reshape("pixels", scope.net().Input("pixel_values", shape, "bf16"), sizes);
}

Attention ReadVisionAttention(Config& vision, int64_t hidden, int64_t usual_heads) {
  return ReadPlainAttention(vision, hidden, "num_attention_heads", usual_heads,
                            {.causal = false, .dropout = vision.Share("attention_dropout", 0)});
}

// SigLIP's pooling head, whose result Gemma does not use.
void HoldPoolingHead(const Scope& head, const Norm& norm, const Mlp& mlp) {
  const int64_t hidden = norm.size;
  head.net().Hold([&] {
    head.Parameter("probe", {1, 1, hidden});
    head.Parameter("attention.in_proj_weight", {3 * hidden, hidden});
    head.Parameter("attention.in_proj_bias", {3 * hidden});
    Call(head, {{"attention.out_proj", Linear{hidden, hidden}}, {"layernorm", norm}, {"mlp", mlp}},
         "");
  });
}

// Averages squares of `kernel` x `kernel` patches.
Value PoolPatches(const Scope& scope, const Value& x, const Patches& patches, int64_t kernel) {
  Value y = scope.Reshape("grid", scope.Transpose("channels", x, {0, 2, 1}),
                          {0, 0, patches.Along(0), patches.Along(1)});
  y = scope.Op("avg_pool", "average_pool", {y}, {{"kernel_shape", kernel}, {"strides", kernel}});
  return scope.Transpose("tokens", scope.Reshape("pooled", y, {0, 0, -1}), {0, 2, 1});
}

// Runs a block on each window of [batch, length, hidden] as on a sequence of its own.
Block InWindows(Attention attention, int64_t window, int64_t length) {
  attention.rotary += ".window";
  attention.length = absl::StrCat(window);
  return [attention, window, length](const Scope& scope, const Value& x) {
    const Value y = attention(scope, scope.Reshape("windows", x, {-1, window, attention.hidden}));
    return scope.Reshape("merge_windows", y, {-1, length, attention.hidden});
  };
}

}  // namespace

Symbols Patches::ImageShape() const {
  return {absl::StrCat(channels), absl::StrCat(image[0]), absl::StrCat(image[1])};
}

Value Patches::Embed(const Scope& scope, const Value& pixels, int64_t hidden) const {
  const Value x =
      scope.Op("", "conv",
               {pixels, scope.Parameter("weight", {hidden, channels, patch[0], patch[1]}),
                scope.Parameter("bias", {hidden})},
               {{"strides", Sizes{patch[0], patch[1]}}});
  return scope.Transpose("transpose", scope.Reshape("flatten", x, {0, 0, -1}), {0, 2, 1});
}

Patches ReadPatches(Config& config, int64_t usual_image, int64_t usual_patch) {
  const Patches patches{config.Size("num_channels", 3), config.Pair("image_size", usual_image),
                        config.Pair("patch_size", usual_patch)};
  if (patches.count() == 0) config.Fail(BadInput("patch_size is larger than image_size"));
  return patches;
}

Value WithClassToken(const Scope& scope, const Value& x, const Value& token, const Value& positions,
                     int64_t patches, bool first) {
  // Each is padded to the whole length, since the token has no batch to be joined along.
  const auto pad = [&](std::string_view name, const Value& y, int64_t count, bool before) {
    return scope.Op(name, "pad", {y},
                    {{"axes", 1}, {"pads", before ? Sizes{count, 0} : Sizes{0, count}}});
  };
  const Value learned =
      scope.Op("learned", "add", {pad("class_token", token, patches, !first), positions});
  return scope.Op("with_positions", "add", {pad("with_class", x, 1, first), learned});
}

Tower ReadGemma3Tower(Config& config, int64_t text_hidden) {
  Config& vision = config.Section("vision_config", "siglip_vision_model");
  const int64_t hidden = vision.Size("hidden_size", 768);
  const Patches patches = ReadPatches(vision, 224, 16);
  const Norm norm{hidden, Norm::kLayer};
  Attention attention = ReadVisionAttention(vision, hidden, 12);
  attention.names.output = "out_proj";
  const Mlp mlp = Ungated(ReadMlp(vision, hidden, 3072, "gelu_pytorch_tanh"), "fc1", "fc2");
  const Modules encoder = {
      Stack("encoder.layers", vision.Count("num_hidden_layers", 12),
            {Residual("attn_residual", {{"layer_norm1", norm}, {"self_attn", attention}}),
             Residual("mlp_residual", {{"layer_norm2", norm}, {"mlp", mlp}})}),
      {"post_layernorm", norm}};
  const bool has_head = vision.Flag("vision_use_head", true);
  const auto side = static_cast<int64_t>(std::sqrt(config.Size("mm_tokens_per_image", 256)));
  return [=](const Scope& base, int64_t) -> ImageTokens {
    const Scope tower = base / "vision_tower";
    const Scope embeddings = tower / "embeddings";
    const Value pixels =
        Pixels(tower, patches.ImageShape(), {patches.channels, patches.image[0], patches.image[1]});
    Value x = patches.Embed(embeddings / "patch_embedding", pixels, hidden);
    const Value positions =
        embeddings.Parameter("position_embedding.weight", {patches.count(), hidden});
    x = Call(tower, encoder, embeddings.Op("", "add", {x, positions}));
    if (has_head) HoldPoolingHead(tower / "head", norm, mlp);
    const Scope projector = base / "multi_modal_projector";
    const int64_t kernel = std::max<int64_t>(patches.Along(0) / side, 1);
    x = Norm{hidden}(projector / "mm_soft_emb_norm", PoolPatches(projector, x, patches, kernel));
    const Value weight = projector.Parameter("mm_input_projection_weight", {hidden, text_hidden});
    return {projector.Op("", "matmul", {x, weight}),
            (patches.Along(0) / kernel) * (patches.Along(1) / kernel)};
  };
}

Tower ReadLlama4Tower(Config& config, int64_t text_hidden) {
  Config& vision = config.Section("vision_config", "llama4_vision_model");
  const int64_t hidden = vision.Size("hidden_size", 768);
  const Patches patches = ReadPatches(vision, 448, 14);
  const Norm norm{hidden, Norm::kLayer};
  Attention attention = ReadVisionAttention(vision, hidden, 16);
  attention.rotary = "vision_model.rotary_emb";
  attention.length = absl::StrCat(patches.count() + 1);
  const Mlp mlp = Ungated(ReadMlp(vision, hidden, 5632, "gelu"), "fc1", "fc2");
  const Modules encoder = {{"layernorm_pre", norm},
                           Stack("model.layers", vision.Count("num_hidden_layers", 34),
                                 PreNormLayer(norm, {"self_attn", attention}, {"mlp", mlp})),
                           {"layernorm_post", norm}};
  const int64_t in = vision.Size("projector_input_dim", 4096);
  const int64_t out = vision.Size("projector_output_dim", 4096);
  const Modules adapter = {{"fc1", Linear{mlp.inner, in, false}},
                           {"act_fn", Activation{"gelu"}},
                           {"dropout", Dropout{vision.Share("projector_dropout", 0)}},
                           {"fc2", Linear{out, out, false}},
                           {"output_act_fn", Activation{"gelu"}}};
  const Linear projector{vision.Size("vision_output_dim", 7680), text_hidden, false};
  const double ratio = vision.Share("pixel_shuffle_ratio", 0.5);
  const int64_t tokens = std::llround(static_cast<double>(patches.count()) * ratio * ratio);
  const bool runs = in == out && out == projector.in &&
                    Product({tokens, mlp.inner}) == Product({patches.count(), hidden});
  return [=](const Scope& base, int64_t) -> ImageTokens {
    if (!runs && base.net().Given("images") > 0) {
      base.net().Fail(BadInput("the sizes in vision_config do not fit together, nor do its ",
                               "defaults, so the tower cannot run; use the published config"));
    }
    const Scope tower = base / "vision_model";
    const int64_t size = Product({patches.channels, patches.patch[0], patches.patch[1]});
    Value x =
        Pixels(tower, {absl::StrCat(patches.count()), absl::StrCat(size)}, {patches.count(), size});
    x = tower.Linear("patch_embedding.linear", x, size, hidden, false);
    const Value token =
        tower.Reshape("class_row", tower.Parameter("class_embedding", {hidden}), {1, 1, hidden});
    x = WithClassToken(tower, x, token,
                       tower.Parameter("positional_embedding_vlm", {patches.count() + 1, hidden}),
                       patches.count(), false);
    x = tower.Op("without_class", "slice", {Call(tower, encoder, x)},
                 {{"axes", 1}, {"starts", 0}, {"ends", -1}});
    x = tower.Reshape("vision_adapter.shuffle", x, {0, tokens, -1});
    x = Call(tower / "vision_adapter.mlp", adapter, x);
    return {projector(base / "multi_modal_projector.linear_1", x), tokens};
  };
}

Tower ReadQwen25VlTower(Config& config, int64_t text_hidden) {
  Config& vision = config.Section("vision_config", "qwen2_5_vl qwen2_5_vl_vision");
  const int64_t hidden = vision.Size("hidden_size", 3584);
  const int64_t depth = vision.Count(vision.Either("depth", "num_hidden_layers"), 32);
  Attention full = ReadPlainAttention(
      vision, hidden, vision.Either("num_heads", "num_attention_heads"), 16, {.causal = false});
  full.names = {.q = "qkv", .output = "proj"};
  full.projection = Attention::Projection::kFusedByRole;
  full.rotary = "visual.rotary_emb";
  Mlp mlp = ReadMlp(vision, hidden, 3420);
  mlp.bias = true;
  const int64_t side = vision.Size("patch_size", 14);
  const Sizes patch = {vision.Size("in_channels", 3), vision.Size("temporal_patch_size", 2), side,
                       side};
  const int64_t merge = vision.Size("spatial_merge_size", 2);
  const int64_t across = std::max<int64_t>(vision.Size("window_size", 112) / merge / side, 1);
  const Pattern is_full = Among(vision.Numbers("fullatt_block_indexes", {7, 15, 23, 31}));
  const int64_t merged = Product({hidden, merge, merge});
  const int64_t out = vision.Size("out_hidden_size", 3584);
  return [=](const Scope& base, int64_t) -> ImageTokens {
    Net& net = base.net();
    if (out != text_hidden && net.Given("images") > 0) {
      net.Fail(BadInput("vision_config: out_hidden_size is ", out, ", but the text's hidden_size ",
                        "is ", text_hidden));
    }
    v1::Dimension dimension;
    dimension.set_name("image_tokens");
    dimension.set_assumed(kUsualImageTokens);
    net.Dimension(dimension);
    // An image is padded to whole windows.
    const int64_t given = net.Given("image_tokens");
    const int64_t unit = Product({across, across});
    const int64_t window = Product({unit, merge, merge});
    const int64_t windows = CeilDiv(given > 0 ? given : kUsualImageTokens, unit);
    const int64_t length = Product({windows, window});

    const Scope tower = base / "visual";
    Value x = Pixels(tower,
                     {absl::StrCat("(image_tokens+", unit - 1, ")//", unit, "*", window),
                      absl::StrCat(Product(patch))},
                     {length, Product(patch)});
    const Scope embedding = tower / "patch_embed.proj";
    Sizes weight = patch;
    weight.insert(weight.begin(), hidden);
    x = embedding.Op(
        "", "linear",
        {x, embedding.Reshape("rows", embedding.Parameter("weight", weight), {hidden, -1})});
    Attention whole = full;
    whole.length = absl::StrCat(length);
    const Norm norm{hidden};
    const Module attention =
        ByLayer(is_full, {"attn", whole}, {"attn", InWindows(full, window, length)});
    x = Call(tower,
             {Stack("blocks", depth,
                    {Residual("attn_residual", {{"norm1", norm}, attention}),
                     Residual("mlp_residual", {{"norm2", norm}, {"mlp", mlp}})}),
              {"merger.ln_q", norm}},
             x);
    x = Call(tower / "merger.mlp",
             {{"0", Linear{merged, merged}}, {"1", Activation{"gelu"}}, {"2", Linear{merged, out}}},
             tower.Reshape("merger.groups", x, {0, -1, merged}));
    return {x, Product({windows, unit})};
  };
}

}  // namespace shardwright::huggingface
