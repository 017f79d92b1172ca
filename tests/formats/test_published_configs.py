"""Configs with the keys that published files carry: leftovers, repeats and older names."""

import json
import math

import pytest
from family_configs import module_of, shapes_in, shapes_of


def keys(text):
    """Of "a=1 b=true", with values as in JSON, or else text."""

    def value(word):
        try:
            return json.loads(word)
        except ValueError:
            return word

    return {key: value(word) for key, word in (each.split("=") for each in text.split())}


COMMON = keys(
    "torch_dtype=bfloat16 transformers_version=4.51.0 use_cache=true initializer_range=0.02 "
    "bos_token_id=1 eos_token_id=2 _name_or_path=model"
)
STEPS = (
    "time_step_floor=0.0001 time_step_init_scheme=random time_step_max=0.1 time_step_min=0.001 "
    "time_step_scale=1.0 rescale_prenorm_residual=false residual_in_fp32=true use_bias=false "
    "use_conv_bias=true conv_kernel=4 hidden_act=silu layer_norm_epsilon=1e-5 "
)
QWEN_VL_TEXT = (
    "attention_dropout=0.0 hidden_act=silu hidden_size=2048 intermediate_size=11008 "
    "max_position_embeddings=128000 max_window_layers=70 num_attention_heads=16 "
    "num_hidden_layers=3 num_key_value_heads=2 rms_norm_eps=1e-6 rope_theta=1000000.0 "
    "sliding_window=32768 use_sliding_window=false vocab_size=151936 vision_token_id=151654 "
    'rope_scaling={"type":"mrope","mrope_section":[16,24,24]} tie_word_embeddings=true '
)
QWEN_VL = keys(f"model_type=qwen2_5_vl {QWEN_VL_TEXT} image_token_id=151655") | {
    "vision_config": keys(
        "depth=2 hidden_act=silu hidden_size=1280 intermediate_size=3420 num_heads=16 in_chans=3 "
        "out_hidden_size=2048 patch_size=14 spatial_merge_size=2 spatial_patch_size=14 "
        "window_size=112 fullatt_block_indexes=[7,15,23,31] tokens_per_second=2 "
        "temporal_patch_size=2 model_type=qwen2_5_vl"
    )
}
CONFIGS = {
    "bert": keys(
        "model_type=bert directionality=bidi hidden_size=768 num_attention_heads=12 "
        "num_hidden_layers=2 pooler_fc_size=768 pooler_num_attention_heads=12 "
        "pooler_num_fc_layers=3 "
        "pooler_size_per_head=128 pooler_type=first_token_transform gradient_checkpointing=false "
        "position_embedding_type=absolute output_past=true _num_labels=2 layer_norm_eps=1e-12 "
        "pruned_heads={} classifier_dropout=null"
    ),
    "bert-with-more-labels": keys(
        'model_type=bert architectures=["BertForSequenceClassification"] num_hidden_layers=1 '
        'id2label={"0":"a","1":"b","2":"c"} num_labels=5'
    ),
    "bert-with-stale-labels": keys(
        'model_type=bert architectures=["BertForTokenClassification"] num_hidden_layers=1 '
        'id2label={"0":"a","1":"b","2":"c"} _num_labels=2'
    ),
    "codestral-mamba": keys(
        f"model_type=mamba2 {STEPS} chunk_size=256 expand=2 head_dim=64 hidden_size=4096 "
        "intermediate_size=8192 n_groups=8 norm_before_gate=true num_heads=128 num_hidden_layers=2 "
        "rms_norm=true state_size=128 tie_word_embeddings=false time_step_rank=256 vocab_size=32768"
    )
    | {"time_step_limit": [0.0, math.inf]},
    "falcon-mamba": keys(
        f"model_type=falcon_mamba {STEPS} expand=16 hidden_size=4096 intermediate_size=8192 "
        "num_hidden_layers=2 state_size=16 tie_word_embeddings=false time_step_rank=256 "
        "vocab_size=65024"
    ),
    "flan-t5": keys(
        "model_type=t5 d_ff=1024 d_kv=64 d_model=512 decoder_start_token_id=0 "
        "dense_act_fn=gelu_new "
        "feed_forward_proj=gated-gelu initializer_factor=1.0 is_encoder_decoder=true "
        "is_gated_act=true n_positions=512 num_decoder_layers=2 num_heads=6 num_layers=2 "
        "output_past=true relative_attention_max_distance=128 tie_word_embeddings=false "
        'task_specific_params={"summarization":{"num_beams":4}} vocab_size=32128'
    ),
    "gemma-2": keys(
        "model_type=gemma2 attn_logit_softcapping=50.0 cache_implementation=hybrid head_dim=128 "
        "final_logit_softcapping=30.0 hidden_act=gelu_pytorch_tanh hidden_size=4608 "
        "hidden_activation=gelu_pytorch_tanh intermediate_size=36864 num_attention_heads=32 "
        "num_hidden_layers=2 num_key_value_heads=16 query_pre_attn_scalar=144 sliding_window=4096 "
        "sliding_window_size=4096 vocab_size=256000 _attn_implementation=eager"
    ),
    "gemma-3": keys("model_type=gemma3 boi_token_index=255999 mm_tokens_per_image=256")
    | {
        "text_config": keys(
            "model_type=gemma3_text hidden_size=2560 intermediate_size=10240 num_hidden_layers=6 "
            'rope_scaling={"factor":8.0,"rope_type":"linear"} sliding_window=1024 '
            "query_pre_attn_scalar=168 rope_local_base_freq=10000 _sliding_window_pattern=6 "
            "sliding_window_pattern=6"
        ),
        "vision_config": keys(
            "model_type=siglip_vision_model hidden_size=1152 image_size=896 intermediate_size=4304 "
            "num_attention_heads=16 num_hidden_layers=2 patch_size=14 vision_use_head=false"
        ),
    },
    "glm-4.5": keys(
        "model_type=glm4_moe attention_bias=true head_dim=128 hidden_size=5120 n_group=1 "
        "partial_rotary_factor=0.5 intermediate_size=12288 num_attention_heads=96 topk_group=1 "
        "moe_intermediate_size=1536 norm_topk_prob=true n_routed_experts=160 n_shared_experts=1 "
        "routed_scaling_factor=2.5 num_experts_per_tok=8 first_k_dense_replace=3 use_qk_norm=true "
        "num_hidden_layers=4 num_key_value_heads=8 num_nextn_predict_layers=1 vocab_size=151552"
    ),
    "gpt-oss": keys(
        "model_type=gpt_oss experts_per_token=4 initial_context_length=4096 num_hidden_layers=2 "
        "num_local_experts=32 output_router_logits=false router_aux_loss_coef=0.9 swiglu_limit=7.0"
    ),
    "kimi-k2": keys(
        'model_type=kimi_k2 architectures=["DeepseekV3ForCausalLM"] aux_loss_alpha=0.001 ep_size=1 '
        "first_k_dense_replace=1 moe_layer_freq=1 n_group=1 n_routed_experts=384 seq_aux=true "
        "num_attention_heads=64 num_key_value_heads=64 num_hidden_layers=2 pretraining_tp=1 "
        "num_nextn_predict_layers=0 scoring_func=sigmoid topk_group=1 topk_method=noaux_tc "
        'auto_map={"AutoConfig":"configuration_deepseek.DeepseekV3Config"}'
    ),
    "llama-4": keys("model_type=llama4 image_token_index=200092")
    | {
        "text_config": keys(
            "model_type=llama4_text _attn_implementation_autoset=true attention_chunk_size=8192 "
            "for_llm_compressor=false interleave_moe_layer_step=2 no_rope_layers=[] attn_scale=0.1 "
            "num_hidden_layers=4 num_local_experts=128 router_jitter_noise=0.0 floor_scale=8192 "
            "use_qk_norm=false cache_implementation=hybrid"
        ),
        "vision_config": keys(
            "model_type=llama4_vision_model _attn_implementation_autoset=true hidden_size=1408 "
            "image_size=336 multi_modal_projector_bias=false norm_eps=1e-5 num_hidden_layers=2 "
            "pixel_shuffle_ratio=0.5 rope_theta=10000 vision_feature_layer=-1 "
            "vision_feature_select_strategy=default vision_output_dim=4096"
        ),
    },
    "llama-4-dense": keys(
        "model_type=llama4_text attention_chunk_size=null interleave_moe_layer_step=0 "
        "moe_layers=[] no_rope_layers=[1,1] num_experts_per_tok=0 num_hidden_layers=2 "
        "num_local_experts=0"
    ),
    "mamba": keys(
        f"model_type=mamba {STEPS} d_inner=160 d_model=1024 expand=2 fused_add_norm=true "
        "hidden_size=1024 intermediate_size=2048 n_layer=48 num_hidden_layers=2 rms_norm=true "
        "pad_vocab_size_multiple=8 ssm_cfg={} state_size=16 time_step_rank=64 vocab_size=50280"
    ),
    "nemotron-nano": keys(
        "model_type=nemotron_h chunk_size=128 conv_kernel=4 head_dim=128 hidden_size=4480 "
        "hybrid_override_pattern=M-M*- intermediate_size=15680 mamba_head_dim=80 n_groups=8 "
        "mamba_num_groups=8 mamba_num_heads=128 mamba_proj_bias=false mamba_state_dim=128 "
        "num_attention_heads=40 num_hidden_layers=5 num_key_value_heads=8 num_logits_to_keep=1 "
        "num_query_groups=8 sliding_window=null ssm_state_size=128 time_step_rank=256 "
        "use_mamba_kernels=true vocab_size=131072"
    ),
    "phi-4-mini": keys(
        "model_type=phi3 attention_bias=false embd_pdrop=0.0 full_attn_mod=1 hidden_size=3072 "
        "intermediate_size=8192 interpolate_factor=1 lm_head_bias=false mlp_bias=false "
        "num_attention_heads=24 num_hidden_layers=2 num_key_value_heads=8 resid_pdrop=0.0 "
        "original_max_position_embeddings=4096 partial_rotary_factor=0.75 sliding_window=262144 "
        "tie_word_embeddings=true vocab_size=200064"
    ),
    "pythia": keys(
        "model_type=gpt_neox hidden_size=512 intermediate_size=2048 layer_norm_eps=1e-5 "
        "num_attention_heads=8 num_hidden_layers=2 rotary_emb_base=10000 rotary_pct=0.25 "
        "use_parallel_residual=true vocab_size=50304 attention_probs_dropout_prob=0 "
        "hidden_dropout_prob=0 classifier_dropout=0.1"
    ),
    "qwen2.5-vl": QWEN_VL,
    "qwen2.5-vl-nested": QWEN_VL
    | {"text_config": keys(f"model_type=qwen2_5_vl_text {QWEN_VL_TEXT}")},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_gives_the_module_of_transformers(cli, write, name):
    config = COMMON | CONFIGS[name]
    ours = cli.json("inspect", write(config), "--batch 1 --seq 64")
    assert shapes_in(ours) == shapes_of(module_of(config))


def test_numbers_may_be_written_as_text(cli, write):
    vision = {k: str(v) if isinstance(v, int) else v for k, v in QWEN_VL["vision_config"].items()}
    typed = cli.json("inspect", write(QWEN_VL | {"vision_config": vision}))
    assert typed == cli.json("inspect", write(QWEN_VL))


def test_real_configs_are_read(cli, data):
    files = sorted((data / "configs").glob("*.json"))
    built_in = [f for f in files if json.loads(f.read_text())["model_type"] != "deepseek_v4"]
    assert len(built_in) > 40
    for file in built_in:
        found = cli.json("inspect", file)
        assert found["unknown_ops"] == []
        assert int(found["parameter_count"]) > 6e7
