"""Configs with each feature that a recipe for torchtitan has to state."""

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
}
ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
LATENT = {
    **SIZES,
    **ROUTED,
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "n_routed_experts": 16,
    "first_k_dense_replace": 1,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}

SMALL = {
    "llama": {**SIZES, "model_type": "llama"},
    "llama-scaled": {
        **SIZES,
        "model_type": "llama",
        "head_dim": 32,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rms_norm_eps": 0.01,
        "rope_theta": 300.0,
        "rope_scaling": {**LLAMA3_ROPE, "low_freq_factor": 2.0, "high_freq_factor": 3.0},
    },
    "mistral": {**SIZES, "model_type": "mistral", "sliding_window": 8},
    "qwen2": {
        **SIZES,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 3,
    },
    "qwen3": {
        **SIZES,
        "model_type": "qwen3",
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    },
    "qwen3_moe": {
        **SIZES,
        **ROUTED,
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "mlp_only_layers": [1],
    },
    "mixtral": {**SIZES, "model_type": "mixtral"},
    "deepseek_v3": LATENT,
    "deepseek_v3-scaled": {
        **LATENT,
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.5,
        "max_position_embeddings": 128,
        "rope_scaling": {**YARN, "mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "gpt_oss": {
        **SIZES,
        "model_type": "gpt_oss",
        "head_dim": 16,
        "num_local_experts": 8,
        "swiglu_limit": 1.0,
        "sliding_window": 8,
    },
}
