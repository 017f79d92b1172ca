"""Tiny models with scans, modified attention and unusual experts, and their fused operators."""

import models
import torch
import transformers as hf

SMALL = {"vocab_size": models.VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1}
DECODER = models.DECODER | {"head_dim": 4, "pad_token_id": 0}
MAMBA2 = {"n_groups": 2, "chunk_size": 4}
EXPERTS = {"moe_intermediate_size": 6, "num_experts_per_tok": 2}

# The config's fields, and how many of each operator its capture has.
FAMILIES = {
    "mamba": (SMALL | {"state_size": 3}, {"causal_conv": 1, "selective_scan": 1}),
    "falcon_mamba": (SMALL | {"state_size": 3}, {"causal_conv": 1, "selective_scan": 1}),
    "mamba2": (
        SMALL | MAMBA2 | {"state_size": 3, "num_heads": 4, "head_dim": 8},
        {"causal_conv": 1, "chunked_scan": 1},
    ),
    "nemotron_h": (
        {key: x for key, x in DECODER.items() if key != "num_hidden_layers"}
        | MAMBA2
        | EXPERTS
        | {"layers_block_type": ["mamba", "moe", "attention"], "n_routed_experts": 4}
        | {"mamba_num_heads": 4, "mamba_head_dim": 6, "ssm_state_size": 3}
        | {"moe_shared_expert_intermediate_size": 8},
        {"causal_conv": 1, "chunked_scan": 1, "experts": 1, "attention": 1},
    ),
    "qwen3_next": (
        DECODER
        | EXPERTS
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "num_experts": 4}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 4, "linear_value_head_dim": 6}
        | {"shared_expert_intermediate_size": 8},
        {"causal_conv": 1, "gated_delta_rule": 1, "experts": 2, "attention": 1},
    ),
    "gpt_oss": (
        DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3},
        {"attention": 2, "experts": 2},
    ),
    "gemma2": (
        DECODER
        | {"sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}
        | {"attn_implementation": "eager"},
        {"attention": 2},
    ),
    "llama4_text": (
        DECODER
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 8}
        | {"attention_chunk_size": 3, "no_rope_layers": [1, 0]},
        {"attention": 2, "experts": 2},
    ),
    "deepseek_v3": (
        models.DECODER
        | EXPERTS
        | {"num_key_value_heads": 4, "q_lora_rank": 6, "kv_lora_rank": 5, "v_head_dim": 3}
        | {"qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "first_k_dense_replace": 1}
        | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1},
        {"attention": 2, "experts": 1},
    ),
}


def build(name, dtype=torch.float64, **changes):
    """No weight is left at 0 or 1, where faults could hide."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **FAMILIES[name][0] | changes)
    model = hf.AutoModelForCausalLM.from_config(config).to(dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 5)
    return model
