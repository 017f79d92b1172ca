#include "formats/import/huggingface/unknown_keys.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

// Those that transformers or the hub write for one of the model types, and that another type may
// leave unread. A key is listed only if it is a number, or resembles one that is read.
constexpr std::string_view kHarmless =
    "attention_bias attention_dropout attention_sinks aux_loss_alpha bos_token_id "
    "chunk_size_feed_forward classifier_dropout decoder_start_token_id diversity_penalty "
    "encoder_no_repeat_ngram_size eos_token_id ep_size forced_bos_token_id forced_eos_token_id "
    "head_dim initializer_range layer_norm_epsilon length_penalty max_length max_window_layers "
    "min_length mlp_bias mlp_layer_types n_ctx n_group n_special no_repeat_ngram_size "
    "num_beam_groups num_beams num_key_value_heads num_labels num_return_sequences pad_token_id "
    "partial_rotary_factor pretraining_tp qk_head_dim repetition_penalty rms_norm_eps rope_theta "
    "routed_scaling_factor router_aux_loss_coef router_jitter_noise sep_token_id sliding_window "
    "summary_first_dropout temperature top_k top_p topk_group transformers_version typical_p "
    "unk_token_id use_sliding_window v_head_dim";

constexpr std::string_view kMainSizes =
    "hidden_size intermediate_size moe_intermediate_size n_embd n_head n_layer n_routed_experts "
    "num_attention_heads num_experts num_experts_per_tok num_hidden_layers vocab_size";

// What other frameworks and model types call the keys that a saved config may lack.
constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    {"activation_function", "activation hidden_act"},
    {"attention_bias", "add_qkv_bias attn_bias qkv_bias"},
    {"attention_dropout", "attn_dropout attn_pdrop"},
    {"attn_pdrop", "attention_dropout attn_dropout"},
    {"head_dim", "attention_head_dim d_head head_size kv_channels"},
    {"hidden_act", "activation activation_function hidden_activation"},
    {"is_causal", "causal"},
    {"n_inner", "d_ff ffn_dim ffn_hidden_size intermediate_size"},
    {"n_shared_experts", "num_shared_experts shared_experts"},
    {"num_key_value_heads",
     "key_value_heads kv_heads n_head_kv n_key_value_heads n_kv_head n_kv_heads num_kv_heads "
     "num_query_groups"},
    {"sliding_window", "sliding_window_size window window_size"},
    {"tie_word_embeddings", "tie_embedding tie_embeddings tie_weights tied_embeddings"},
};

// A key with one of these words in it is about the same thing as that key.
constexpr std::pair<std::string_view, std::string_view> kWords[] = {
    {"num_key_value_heads", "gqa head heads kv query"},
    {"tie_word_embeddings", "share shared tie tied tying untie"},
};

bool Lists(std::string_view names, std::string_view name) {
  const std::vector<std::string_view> each = absl::StrSplit(names, ' ');
  return std::ranges::find(each, Keyword(name), Keyword) != each.end();
}

bool HasWord(std::string_view name, std::string_view words) {
  const std::vector<std::string_view> own = absl::StrSplit(name, '_');
  return std::ranges::any_of(own, [&](std::string_view word) { return Lists(words, word); });
}

// An error if `other`, which the key may mean, is absent and defaults to another value.
absl::Status CheckAgainst(const GivenKey& key, std::string_view other, const KeysRead& read) {
  const auto found = read.fallbacks.find(std::string(other));
  if (found == read.fallbacks.end() || found->second == key.value) return absl::OkStatus();
  return BadInput("the key ", Quote(key.name), " means nothing to this model type; did you mean ",
                  Quote(other), "? That one is absent, and would be ", found->second);
}

absl::Status CheckName(const GivenKey& key, const KeysRead& read) {
  for (const auto& [other, names] : kOtherNames) {
    if (key.value != "null" && Lists(names, key.name)) {
      SW_RETURN_IF_ERROR(CheckAgainst(key, other, read));
    }
  }
  if (Lists(kHarmless, key.name)) return absl::OkStatus();
  std::vector<std::string> absent;
  absent.reserve(read.fallbacks.size());
  for (const auto& [name, fallback] : read.fallbacks) absent.push_back(name);
  const std::string suggestion = Suggestion(key.name, absent);
  if (!suggestion.empty()) {
    return BadInput("unknown key ", Quote(key.name), suggestion,
                    " That one is absent, and would take its default");
  }
  const bool is_count = key.is_number && key.value != "0";
  if (is_count && key.value != "1" && HasWord(key.name, "experts") &&
      !read.keywords.contains(Keyword("num_experts_per_tok"))) {
    return BadInput("the key ", Quote(key.name), " is about experts, which this model type lacks");
  }
  for (const auto& [other, words] : kWords) {
    if ((is_count || key.value == "true") && HasWord(key.name, words)) {
      SW_RETURN_IF_ERROR(CheckAgainst(key, other, read));
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool IsMainSize(std::string_view key) { return Lists(kMainSizes, key); }

absl::Status CheckUnknownKeys(const std::vector<GivenKey>& given, const KeysRead& read) {
  const GivenKey* number = nullptr;
  for (const GivenKey& key : given) {
    if (read.keywords.contains(Keyword(key.name))) continue;
    SW_RETURN_IF_ERROR(CheckName(key, read));
    if (number == nullptr && key.is_number && !Lists(kHarmless, key.name)) number = &key;
  }
  if (number == nullptr) return absl::OkStatus();
  std::vector<std::string> sizes;
  for (const auto& [absent, fallback] : read.fallbacks) {
    if (IsMainSize(absent)) sizes.push_back(absent);
  }
  if (sizes.empty()) return absl::OkStatus();
  return BadInput("the key ", Quote(number->name), " means nothing to this model type, while ",
                  QuoteList(sizes), " would take a default; rename the key, or remove it");
}

}  // namespace shardwright
