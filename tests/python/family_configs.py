"""A small config of every model type that is built in, and the module that transformers builds."""

import copy

import torch
import transformers

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 104}
PLAIN = {**SIZES, "intermediate_size": 96, "num_attention_heads": 4}
GROUPED = {**PLAIN, "num_key_value_heads": 2}
HEADS = {**GROUPED, "head_dim": 24}
ROUTED = {"moe_intermediate_size": 40, "num_experts_per_tok": 2}
QWEN_MOE = {**ROUTED, "num_experts": 8}
DEEPSEEK_MOE = {**ROUTED, "n_routed_experts": 8, "n_group": 1, "topk_group": 1}
LATENT = {
    **PLAIN,
    **DEEPSEEK_MOE,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
GEMMA = {**HEADS, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA4 = {
    **HEADS,
    "intermediate_size_mlp": 80,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 8,
}
TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = {"image_size": 16, "patch_size": 4}

SMALL = {
    "bert": PLAIN,
    "deepseek_v3": LATENT,
    "falcon_mamba": SIZES,
    "gemma2": GEMMA,
    "gemma3": {
        "text_config": GEMMA,
        "vision_config": {**TOWER, **IMAGES, "intermediate_size": 48},
        "mm_tokens_per_image": 4,
        "image_token_index": 103,
    },
    "gemma3_text": GEMMA,
    "glm4_moe": {**HEADS, **DEEPSEEK_MOE},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 104},
    "gpt_neox": PLAIN,
    "gpt_oss": {**HEADS, "num_local_experts": 8, "sliding_window": 8},
    "kimi_k2": LATENT,
    "llama": GROUPED,
    "llama4": {
        "text_config": LLAMA4,
        "vision_config": {
            **TOWER,
            **IMAGES,
            "intermediate_size": 128,
            "projector_input_dim": 48,
            "projector_output_dim": 48,
            "vision_output_dim": 48,
        },
        "image_token_index": 103,
    },
    "llama4_text": LLAMA4,
    "mamba": SIZES,
    "mamba2": {**SIZES, "num_heads": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "mistral": {**GROUPED, "sliding_window": 8},
    "mixtral": GROUPED,
    "nemotron": GROUPED,
    "nemotron_h": {
        **HEADS,
        **DEEPSEEK_MOE,
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 56,
        "moe_latent_size": 32,
    },
    "olmo2": GROUPED,
    "phi3": {**GROUPED, "pad_token_id": 0},
    "qwen2": GROUPED,
    "qwen2_5_vl": {
        "text_config": {
            **GROUPED,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]},
        },
        "vision_config": {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "out_hidden_size": 64,
            "patch_size": 2,
            "window_size": 8,
            "fullatt_block_indexes": [1],
        },
        "image_token_id": 103,
    },
    "qwen2_moe": {**GROUPED, **QWEN_MOE, "shared_expert_intermediate_size": 56},
    "qwen3": HEADS,
    "qwen3_moe": {**GROUPED, **QWEN_MOE},
    "qwen3_next": {
        **HEADS,
        **QWEN_MOE,
        "shared_expert_intermediate_size": 56,
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
    },
    "t5": {
        "d_model": 64,
        "d_kv": 12,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "vocab_size": 104,
        "decoder_start_token_id": 0,
    },
    "vit": {**PLAIN, **IMAGES},
}
# Of a config that names no class, where that is not the causal language model.
CLASSES = {
    "bert": "BertForMaskedLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "llama4": "Llama4ForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "t5": "T5ForConditionalGeneration",
    "vit": "ViTForImageClassification",
}


def small(kind, **keys):
    return {"model_type": kind, **copy.deepcopy(SMALL[kind]), **keys}


def module_of(fields, device="meta"):
    fields = copy.deepcopy(fields)
    kind = fields.pop("model_type")
    config = transformers.AutoConfig.for_model({"kimi_k2": "deepseek_v3"}.get(kind, kind), **fields)
    name = fields.get("architectures", [CLASSES.get(kind)])[0]
    with torch.device(device):
        if name is None:
            return transformers.AutoModelForCausalLM.from_config(config)
        cls = getattr(transformers, name)
        return cls(config.get_text_config() if name.endswith("ForCausalLM") else config)


def shapes_of(module):
    return {name: list(p.shape) for name, p in module.named_parameters() if p.numel()}


def shapes_in(inspection):
    return {p["name"]: [int(size) for size in p["shape"]] for p in inspection["parameters"]}
