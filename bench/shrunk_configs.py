"""Shrinks a config of transformers, keeping one layer of each kind that it has."""

import dataclasses
import re
from typing import Any

VOCABULARY, SPECIAL_TOKENS, HIDDEN, HEADS, HEAD = 96, 24, 32, 4, 8
IMAGE, PATCH = 16, 4

LAYERS = r"(n|num)_(hidden_|encoder_|decoder_)?(layers?|blocks)|(en|de)coder_layers|depth"
# The first pattern that matches a field's whole name gives its greatest value.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(swa_)?(num_key_value_heads|num_kv_heads|kv_n_heads)|linear_num_key_heads": HEADS // 2,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"(\w+_)?(n|num)_(\w+_)?heads?|(\w+_)?attention_heads": HEADS,
    r"(\w+_)?head_(dim|size)|d_head|dim_head|d_kv|kv_channels|rotary_dim": HEAD,
    r"\w*(intermediate|ffn|feed_forward)_(hidden_)?(size|dim)(_mlp)?|d_inner|dff|d_ff|dim_ff": 48,
    r"mlp_dim|mamba_d_ssm": 2 * HIDDEN,
    r"(\w+_)?hidden_(size|dim)(_\w+)?|(\w+_)?embed(ding)?_(dim|size)": HIDDEN,
    r"d_model|n_embd|emb_dim|adapter_(in|out|input)_(dim|size)": HIDDEN,
    r"(projector|vision)_(in|out)put_dim|output_proj_dims|output_channels": HIDDEN,
    r"\w+_(low)?rank|\w+_lowrank|\w*state_size|mamba_d_state": 8,
    r"(n|num|moe_num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|n_groups?|num_codebooks": 2,
    r"topk_group|first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers": 1,
    r"(attn|expert)_layer_offset|n_(input|output)_layers|\w+_cycles": 1,
    r"\w+_(interval|period|every_n_layers)|sliding_window_pattern|layer_group_size": 2,
    r"hc_sinkhorn_iters|loop_num_passes": 2,
    r"num_kv_shared_layers|num_mtp_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention|index_topk": 4,
    r"(attention_|mamba_)?chunk_size|\w+_chunk_length|indexer_budget|prompt_length": 4,
    r"max_(\w+_)?position(s|_embeddings)|n_positions|n_ctx|max_seq_len|context_length": 64,
    r"(num_)?position_embedding(s|_size)|rel_extent|ngram_vocab_size_base|\w+_group_vocab": 64,
    r"codebook_size|index_pool_size": 64,
    r"image_size|crop_size": IMAGE,
    r"patch_size": PATCH,
}
# For those that a default config leaves unset, and without which its model may not run.
UNSET = {
    "head_dim": HEAD,
    "num_key_value_heads": HEADS // 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}
# Fields that list some of the layers. The last layer is then the one listed.
LISTED_LAYERS = r"\w+_(indices|indexes|idxs)|cross_attention_layers|moe_layers"


def _layers_to_keep(lists: list[list[Any]]) -> list[int]:
    """The first of each kind, and at least two."""
    kinds = [repr(kind) for kind in zip(*lists, strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    return kept if len(kept) > 1 else [0, 0]


def _smaller(name: str, value: int) -> int:
    most = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), value)
    return min(value, most)


def shrink(config: Any, changes: dict[str, Any], tokens: dict[int, int] | None = None) -> Any:
    """`changes` are by field, with a dict for a nested config. `tokens` has the new special ids."""
    tokens = {} if tokens is None else tokens
    declared = {each.name: each.default for each in dataclasses.fields(config) if each.init}
    values = {name: vars(config).get(name) for name in declared}
    counts = [name for name in declared if re.fullmatch(LAYERS, name) and values[name]]
    by_layer = {
        name: list(value)
        for name, value in values.items()
        if isinstance(value, list) and len(value) > 2 and not re.fullmatch(LISTED_LAYERS, name)
        if len(value) == (values[counts[0]] if counts else getattr(config, "num_hidden_layers", 0))
    }
    kept = _layers_to_keep(list(by_layer.values()))
    own: dict[str, Any] = dict.fromkeys(counts, len(kept))
    for name, value in values.items():
        if dataclasses.is_dataclass(value):
            own[name] = shrink(value, changes.get(name, {}), tokens)
        elif name in by_layer:
            own[name] = [
                _smaller(name, x) if type(x) is int else x for x in map(value.__getitem__, kept)
            ]
        elif re.fullmatch(LISTED_LAYERS, name) and value:
            own[name] = [len(kept) - 1]
        elif re.search("_token_(id|index)$", name) and type(value) is int and value >= 8:
            own[name] = tokens.setdefault(value, 8 + len(tokens))
        elif name.endswith("_token_id") and isinstance(value, list):
            own[name] = 2
        elif type(declared[name]) is int and type(value) is int and name not in counts:
            own[name] = _smaller(name, value)
        elif value is None and name in UNSET:
            own[name] = UNSET[name]
    if values.get("num_key_value_heads", 0) == values.get("num_attention_heads"):
        own["num_key_value_heads"] = own.get("num_attention_heads")
    if "is_decoder" in declared and not values.get("is_encoder_decoder"):
        own["is_decoder"] = True
    own |= {k: x for k, x in changes.items() if not dataclasses.is_dataclass(values.get(k))}
    return type(config)(**own)
