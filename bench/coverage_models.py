"""The models of the coverage sweep: how each is built, small, and what it is called with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from shrunk_configs import HEAD, HEADS, HIDDEN, IMAGE, PATCH, SPECIAL_TOKENS, VOCABULARY, shrink
from transformers.models.auto import modeling_auto

BATCH, SEQ = 2, 12
Inputs = dict[str, Any]

# For the configs whose defaults are not valid.
DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    }
}
# What the rules of shrunk_configs.py cannot know, by model type.
LATENT = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
DOTS = {f"swa_{name}": HEAD for name in LATENT} | {
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 2 * HEAD,
    "sliding_window": 4,
}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
GEMMA4 = {"global_head_dim": 2 * HEAD}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"moe_top_k": 2}},
    "dots3_note": {"text_config": DOTS},
    "dots3_note_text": DOTS,
    "gemma4": {"text_config": GEMMA4},
    "gemma4_assistant": {"text_config": GEMMA4},
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 16},
    "gemma4_unified": {"text_config": GEMMA4},
    "gemma4_unified_assistant": {"text_config": GEMMA4},
    "gemma4_unified_text": GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "head_dim": 16,
        "index_num_heads": 2,
        "index_compression": 2,
    },
    "lfm2": {"full_attn_idxs": [1], "layer_types": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 2 * HEADS},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ("recurrent", "attention")},
    "reformer": {
        "attn_layers": ("local", "lsh"),
        "axial_pos_embds_dim": (8, 24),
        "axial_pos_shape": (3, 4),
        "hash_seed": 0,
    },
    "xlstm": {"hidden_size": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", *["hybrid"] * 2]},
    "qwen2_5_vl": {
        "text_config": {"rope_parameters": ROPE},
        "vision_config": {"window_size": IMAGE},
    },
}


def text(config: Any = None) -> Inputs:
    ids = torch.randint(SPECIAL_TOKENS, VOCABULARY, (BATCH, SEQ))
    labels = ids.clone()
    labels[0, :5] = -100  # So that the ranks have different numbers of labels.
    return {"input_ids": ids, "labels": labels}


def _pixels() -> torch.Tensor:
    return torch.randn(BATCH, 3, IMAGE, IMAGE)


def _with_image_tokens(config: Any, count: int) -> Inputs:
    """Each sample has one image, at a place of its own."""
    inputs = text()
    for row in range(BATCH):
        inputs["input_ids"][row, row + 1 : row + 1 + count] = config.image_token_id
    return inputs


def _gemma3(config: Any) -> Inputs:
    inputs = _with_image_tokens(config, config.mm_tokens_per_image)
    kinds = (inputs["input_ids"] == config.image_token_id).long()
    return inputs | {"pixel_values": _pixels(), "token_type_ids": kinds}


def _qwen_vl(config: Any) -> Inputs:
    """Two images of different shapes, with 24 patches each."""
    return _with_image_tokens(config, 6) | {
        "pixel_values": torch.randn(BATCH * 24, 3 * 2 * PATCH * PATCH),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 6, 4]]),
        "position_ids": torch.randint(SEQ, (3, BATCH, SEQ)),
    }


def _assistant(config: Any) -> Inputs:
    """It continues from the states, keys and values of a larger model."""
    own, sizes = config.text_config, {"sliding_attention": HEAD, "full_attention": 2 * HEAD}
    heads = own.per_layer_config[0].num_key_value_heads
    return {
        "inputs_embeds": torch.randn(BATCH, SEQ, 2 * config.backbone_hidden_size),
        "shared_kv_states": {
            kind: tuple(torch.randn(2, BATCH, heads, SEQ, size)) for kind, size in sizes.items()
        },
    }


def _codebooks(config: Any) -> Inputs:
    return {"labels": torch.randint(SPECIAL_TOKENS, VOCABULARY, (BATCH, SEQ, config.num_codebooks))}


# For the causal models that need more than text.
INPUTS: dict[str, Callable[[Any], Inputs]] = {
    "gemma4_assistant": _assistant,
    "gemma4_unified_assistant": _assistant,
    "git": lambda config: text() | {"pixel_values": _pixels()},
    "musicgen": _codebooks,
    "musicgen_melody": _codebooks,
}


@dataclass
class Model:
    prepare: Callable[[], tuple[Callable[[], torch.nn.Module], Inputs]]  # A builder, and inputs.
    options: dict[str, Any] = field(default_factory=dict)  # Of sw.capture.


def _transformers(
    kind: str, name: str, inputs: Callable[[Any], Inputs], changes: Any = None, **options: Any
) -> Model:
    def prepare() -> tuple[Callable[[], torch.nn.Module], Inputs]:
        cls = getattr(transformers, name)
        own = CHANGES.get(kind, {}) if changes is None else changes
        config = shrink(transformers.CONFIG_MAPPING[kind](**DEFAULTS.get(kind, {})), own)
        parts = [each for each in vars(config).values() if type(each) is cls.config_class]
        config = config if type(config) is cls.config_class or not parts else parts[0]
        return lambda: cls(config), inputs(config)

    return Model(prepare, options)


def _diffusers(name: str, inputs: Callable[[], Inputs], **config: Any) -> Model:
    def prepare() -> tuple[Callable[[], torch.nn.Module], Inputs]:
        import diffusers

        return lambda: getattr(diffusers, name)(**config), inputs()

    return Model(prepare)


CAUSAL = {
    kind: _transformers(kind, name, INPUTS.get(kind, text))
    for kind, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
}
OTHERS = {
    "qwen2_5_vl+images": _transformers(
        "qwen2_5_vl",
        "Qwen2_5_VLForConditionalGeneration",
        _qwen_vl,
        batch_dim={"position_ids": 1},
    ),
    "gemma3+images": _transformers(
        "gemma3", "Gemma3ForConditionalGeneration", _gemma3, {"mm_tokens_per_image": 4}
    ),
    "llama4+images": _transformers(
        "llama4",
        "Llama4ForConditionalGeneration",
        lambda config: _with_image_tokens(config, 4) | {"pixel_values": _pixels()},
        {"vision_config": {"intermediate_size": 4 * HIDDEN}},
    ),
    "llava+images": _transformers(
        "llava",
        "LlavaForConditionalGeneration",
        lambda config: _with_image_tokens(config, 4) | {"pixel_values": _pixels()},
        {"vision_config": {"patch_size": 8}, "text_config": {"head_dim": HEAD}},
    ),
    "whisper+audio": _transformers(
        "whisper",
        "WhisperForConditionalGeneration",
        lambda config: {"input_features": torch.randn(BATCH, 80, 128), "labels": text()["labels"]},
    ),
    "wav2vec2+audio": _transformers(
        "wav2vec2",
        "Wav2Vec2ForSequenceClassification",
        lambda config: {"input_values": torch.randn(BATCH, 200), "labels": torch.tensor([0, 1])},
        {
            "conv_dim": (8, 8),
            "conv_stride": (5, 2),
            "conv_kernel": (10, 3),
            "num_conv_pos_embeddings": 4,
            "apply_spec_augment": False,
            "layerdrop": 0.0,
        },
    ),
    "t5+encoder": _transformers(
        "t5",
        "T5ForConditionalGeneration",
        text,
        {"decoder_start_token_id": 0, "is_decoder": False},
    ),
    "bart+encoder": _transformers("bart", "BartForConditionalGeneration", text),
    "fnet": _transformers("fnet", "FNetForMaskedLM", text),
    "flux": _diffusers(
        "FluxTransformer2DModel",
        lambda: {
            "hidden_states": torch.randn(BATCH, SEQ, 4),
            "encoder_hidden_states": torch.randn(BATCH, 5, HIDDEN),
            "pooled_projections": torch.randn(BATCH, HIDDEN),
            "timestep": torch.rand(BATCH),
            "img_ids": torch.randint(4, (SEQ, 3)).float(),
            "txt_ids": torch.zeros(5, 3),
        },
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=HEAD,
        num_attention_heads=HEADS,
        joint_attention_dim=HIDDEN,
        pooled_projection_dim=HIDDEN,
        axes_dims_rope=(4, 2, 2),
    ),
    "unet": _diffusers(
        "UNet2DConditionModel",
        lambda: {
            "sample": torch.randn(BATCH, 4, 8, 8),
            "timestep": torch.tensor([10, 500]),
            "encoder_hidden_states": torch.randn(BATCH, 5, HIDDEN),
        },
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=HIDDEN,
    ),
}
MODELS = CAUSAL | OTHERS
