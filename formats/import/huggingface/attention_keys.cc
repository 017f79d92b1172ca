#include "formats/import/huggingface/attention_keys.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

absl::Status CheckFused(Config& config) {
  const google::protobuf::Value* kernel = config.Find("attn_implementation");
  const bool eager = kernel != nullptr && Keyword(kernel->string_value()) == "eager";
  if (!config.Flag("output_attentions", false) && !eager) return absl::OkStatus();
  return BadInput(eager ? "attn_implementation is 'eager'" : "output_attentions is true",
                  ", so attention would store its scores; remove the key, and give ",
                  "attention=plain in --fix or --layout");
}

}  // namespace

absl::StatusOr<std::vector<bool>> ReadLayerKinds(Config& config, std::string_view key,
                                                 int64_t layers, std::string_view first,
                                                 std::string_view second) {
  const std::vector<std::string> names = config.Texts(key);
  SW_RETURN_IF_ERROR(config.status());
  if (!names.empty() && std::ssize(names) != layers) {
    return BadInput(key, " lists ", names.size(), " layers, but the model has ", layers);
  }
  std::vector<bool> kinds;
  for (const std::string& name : names) {
    if (Keyword(name) != Keyword(first) && Keyword(name) != Keyword(second)) {
      return BadInput(key, "[", kinds.size(), "] is ", Quote(name), ", but only ", first, " and ",
                      second, " can be built");
    }
    kinds.push_back(Keyword(name) == Keyword(second));
  }
  return kinds;
}

absl::StatusOr<AttentionKeys> AttentionKeys::Read(Config& config, const Own& own) {
  SW_RETURN_IF_ERROR(CheckFused(config));
  AttentionKeys keys;
  keys.own_ = own;
  keys.causal_ = config.Flag("is_causal", true);
  SW_ASSIGN_OR_RETURN(
      std::vector<bool> listed,
      ReadLayerKinds(config, "layer_types", own.layers, "full_attention", "sliding_attention"));
  for (int64_t i = 0; i < std::ssize(listed); ++i) {
    if (own.follows_layer_types && listed[i] && own.window == 0) {
      return BadInput("layer_types[", i, "] is sliding_attention, but there is no window; give ",
                      "sliding_window, and for Qwen set use_sliding_window");
    }
    if (!own.follows_layer_types && listed[i] != (keys.Of(i).window > 0)) {
      return BadInput("layer_types[", i, "] is ", listed[i] ? "sliding" : "full",
                      "_attention, but in this model type ", listed[i] ? "no" : "every",
                      " layer has a window, whatever that list says; remove it");
    }
  }
  const bool windows =
      listed.empty() ? keys.Of(own.layers - 1).window > 0 : std::ranges::count(listed, true) > 0;
  if (windows && !keys.causal_) {
    return BadInput("is_causal is false, but a sliding window can only be built for causal ",
                    "attention; set sliding_window to null for full attention");
  }
  keys.windowed_ = std::move(listed);
  return keys;
}

AttentionOptions AttentionKeys::Of(int64_t layer) const {
  const bool windowed = windowed_.empty() ? layer >= own_.first_windowed_layer : windowed_[layer];
  return {.causal = causal_, .window = windowed ? own_.window : 0, .dropout = own_.dropout};
}

}  // namespace shardwright
