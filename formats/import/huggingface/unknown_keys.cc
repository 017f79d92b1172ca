#include "formats/import/huggingface/unknown_keys.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright::huggingface {
namespace {

// Those that transformers or the hub write for one of the model types, and that another type may
// leave unread. A key is listed only if it is a number, or resembles one that is read.
constexpr std::string_view kHarmless =
    "attention_bias attention_dropout attention_head_dim attention_sinks attn_scale "
    "aux_loss_alpha chunk_size_feed_forward classifier_dropout d_inner d_model diversity_penalty "
    "embd_pdrop encoder_no_repeat_ngram_size encoder_stride ep_size expand experts_per_token "
    "floor_scale full_attn_mod head_dim hidden_dropout in_chans initial_context_length "
    "initializer_factor initializer_range intermediate_size interpolate_factor kv_channels "
    "length_penalty mamba_dt_init_floor mamba_dt_max mamba_dt_min mamba_expand mamba_proj_bias "
    "max_length max_position_embeddings max_window_layers min_length mlp_bias mlp_layer_types "
    "mm_tokens_per_image n_ctx n_group n_layer n_positions n_special no_repeat_ngram_size "
    "norm_topk_prob num_beam_groups num_beams num_key_value_heads num_labels num_logits_to_keep "
    "num_mtp_layers num_nextn_predict_layers num_return_sequences "
    "original_max_position_embeddings output_router_logits pad_vocab_size_multiple "
    "partial_rotary_factor pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers "
    "pooler_size_per_head pretraining_tp qk_head_dim query_pre_attn_scalar "
    "relative_attention_max_distance repetition_penalty rope_local_base_freq rope_theta "
    "rotary_emb_base rotary_pct routed_scaling_factor router_aux_loss_coef router_jitter_noise "
    "sliding_window spatial_patch_size summary_first_dropout swiglu_alpha temperature "
    "time_step_floor time_step_max time_step_min time_step_rank time_step_scale tokens_per_second "
    "top_k top_p topk_group transformers_version typical_p use_sliding_window v_head_dim "
    "vision_feature_layer";

// So are those that end so.
constexpr std::string_view kHarmlessEndings[] = {"_token_id", "_token_index", "_eps", "_epsilon"};

// Where one of these is set, the model is not what its type alone would build.
constexpr std::string_view kStructural =
    "alibi attention_chunk_size attention_k_eq_v attention_sinks attn_layer_indices "
    "attn_layer_period attn_logit_softcapping attn_output_gate audio_config block_configs "
    "clip_qkv compress_ratios conv_kernel cross_attention_layers enable_moe_block "
    "final_logit_softcapping first_k_dense_replace full_attention_interval hc_mult "
    "hidden_size_per_layer_input hybrid_override_pattern index_head_dim index_n_heads index_topk "
    "is_encoder_decoder kv_lora_rank layers_block_type linear_conv_kernel_dim linear_key_head_dim "
    "linear_num_key_heads linear_num_value_heads linear_value_head_dim lm_head_bias mamba_n_heads "
    "mamba_num_heads mlp_only_layers moe_intermediate_size moe_latent_size moe_layers "
    "moe_shared_expert_intermediate_size multi_query n_shared_experts new_decoder_architecture "
    "no_rope_layers num_attention_heads_per_layer num_dense_layers num_hash_layers "
    "num_kv_shared_layers o_lora_rank parallel_attn parallel_block prefix_lm q_lora_rank "
    "qk_layernorm qk_nope_head_dim qk_norm qk_rope_head_dim shared_expert_intermediate_size "
    "shared_intermediate_size sliding_window_pattern use_alibi use_attention_gate "
    "use_bidirectional_attention use_parallel_residual use_post_norm use_qk_norm "
    "use_sandwich_norm vision_config zero_expert_num";

// The same, but transformers may be able to build it.
constexpr std::string_view kNotBuiltIn = "add_cross_attention per_layer_config pruned_heads";

constexpr std::string_view kMainSizes =
    "d_ff d_model depth hidden_size intermediate_size moe_intermediate_size n_embd n_head n_layer "
    "n_routed_experts num_attention_heads num_experts num_experts_per_tok num_heads "
    "num_hidden_layers num_layers num_local_experts vocab_size";

// What other frameworks and model types call the keys that a saved config may lack.
constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    {"activation_function", "activation hidden_act"},
    {"attention_bias", "add_bias_linear add_qkv_bias attn_bias qkv_bias use_bias use_qkv_bias"},
    {"attention_dropout", "attn_dropout attn_pdrop"},
    {"attn_pdrop", "attention_dropout attn_dropout"},
    {"conv_kernel", "d_conv"},
    {"head_dim", "attention_head_dim d_head head_size kv_channels"},
    {"hidden_act", "activation activation_function hidden_activation"},
    {"hidden_size", "d_model n_embd"},
    {"in_channels", "in_chans"},
    {"is_causal", "causal"},
    {"n_groups", "mamba_num_groups ngroups"},
    {"n_inner", "d_ff ffn_dim ffn_hidden_size intermediate_size"},
    {"n_shared_experts", "num_shared_experts shared_experts"},
    {"num_experts_per_tok", "experts_per_token"},
    {"num_hidden_layers", "n_layer n_layers num_layers"},
    {"num_key_value_heads",
     "key_value_heads kv_heads n_head_kv n_key_value_heads n_kv_head n_kv_heads num_kv_heads "
     "num_query_groups"},
    {"sliding_window", "sliding_window_size window window_size"},
    {"ssm_state_size", "d_state mamba_d_state mamba_state_dim state_size"},
    {"state_size", "d_state mamba_d_state ssm_state_size"},
    {"tie_word_embeddings", "tie_embedding tie_embeddings tie_weights tied_embeddings"},
    {"time_step_rank", "dt_rank mamba_dt_rank"},
};

// A key with one of these words in it is about the same thing as that key.
constexpr std::pair<std::string_view, std::string_view> kWords[] = {
    {"num_key_value_heads", "gqa head heads kv query"},
    {"tie_word_embeddings", "share shared tie tied tying untie"},
};

bool IsHarmless(std::string_view name) {
  return Lists(kHarmless, name) ||
         std::ranges::any_of(kHarmlessEndings, [&](auto ending) { return name.ends_with(ending); });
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
  if (key.is_set && Lists(kStructural, key.name)) {
    return BadInput("the key ", Quote(key.name), " would change the computation, but this model ",
                    "type does not have it; remove it, or correct model_type");
  }
  if (IsHarmless(key.name)) return absl::OkStatus();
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
  if (key.is_set && Lists(kNotBuiltIn, key.name)) {
    return absl::UnimplementedError(
        absl::StrCat(Printable(key.name), " is set, which is not built in"));
  }
  for (const auto& [other, words] : kWords) {
    if ((is_count || key.value == "true") && HasWord(key.name, words)) {
      SW_RETURN_IF_ERROR(CheckAgainst(key, other, read));
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool Lists(std::string_view names, std::string_view name) {
  const std::vector<std::string_view> each = absl::StrSplit(names, ' ');
  return std::ranges::find(each, Keyword(name), Keyword) != each.end();
}

bool IsMainSize(std::string_view key) { return Lists(kMainSizes, key); }

absl::Status CheckUnknownKeys(const std::vector<GivenKey>& given, const KeysRead& read) {
  const GivenKey* number = nullptr;
  for (const GivenKey& key : given) {
    if (read.keywords.contains(Keyword(key.name))) continue;
    SW_RETURN_IF_ERROR(CheckName(key, read));
    if (number == nullptr && key.is_number && !IsHarmless(key.name)) number = &key;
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

}  // namespace shardwright::huggingface
