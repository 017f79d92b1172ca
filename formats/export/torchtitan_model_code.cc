// The Python that builds a model in torchtitan.
#include <tuple>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "formats/export/torchtitan_model.h"

namespace shardwright {
namespace {

constexpr std::string_view kTitanFlavorCode = R"(def _model(parallelism):
    return build_model_config(
        "$flavor", seq_len=SEQ_LEN, attn_backend=ATTENTION, parallelism=parallelism
    )
)";

constexpr std::string_view kTitanNoModelCode = R"(def _model(parallelism):
    raise NotImplementedError("Return your model's config here, or export with --model.")
)";

constexpr std::string_view kTitanDecoderCode = R"(def _model(parallelism):
    """No flavor of torchtitan is this very model, so it is built from its sizes."""
    dim, sp = $dim, parallelism.enable_sequence_parallel
    normal = partial(nn.init.normal_, std=0.02)
    init = {"weight": normal, "bias": nn.init.zeros_}
    ones = {"weight": nn.init.ones_}
    rope = $Rope.Config(dim=$head_dim, max_context_length=SEQ_LEN, theta=$theta$scaling)

    def norm(size, sharding=None):
        return RMSNorm.Config(
            normalized_shape=size, eps=$eps, param_init=ones, sharding_config=sharding
        )

$body
    return $ClassModel.Config(
        max_context_length=SEQ_LEN,
        dim=dim,
        vocab_size=VOCAB_SIZE,
        enable_weight_tying=$tied,
        tok_embeddings=Embedding.Config(
            num_embeddings=VOCAB_SIZE,
            embedding_dim=dim,
            param_init=init,
            sharding_config=token_embedding_sharding_config(enable_sp=sp),
        ),
        layers=layers,
        norm=norm(dim, pre_lm_head_norm_sharding_config(enable_sp=sp)),
        lm_head=Linear.Config(
            in_features=dim,
            out_features=VOCAB_SIZE,
            param_init=init,
            sharding_config=lm_head_sharding_config(),
        ),
    )
)";

constexpr std::string_view kTitanDenseCode = R"(    def dense():
        return make_ffn_config(
            dim=dim, hidden_dim=$inner, w13_param_init=init, w2_param_init=init, enable_sp=sp
        )

)";

constexpr std::string_view kTitanSparseCode = R"(    def sparse():
        return make_moe_config(
            num_experts=$experts,
            router=make_router_config(
                dim=dim,
                num_experts=$experts,
                top_k=$top_k,
                score_func=Softmax.Config(),
                route_norm=$route_norm,
                gate_param_init=init,
            ),
            routed_experts=make_routed_experts_config(
                dim=dim,
                hidden_dim=$expert_inner,
                num_experts=$experts,
                top_k=$top_k,
                param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), normal),
                enable_ep=parallelism.expert_parallel_degree > 1,
            ),
            aux_loss_coeff=1e-3,
            aux_loss_type="batch_wise",
            enable_sp=sp,
        )

)";

constexpr std::string_view kTitanLayersCode = R"(    layers = []
    for index in range($layers):
        attention = make_gqa_config(
            dim=dim,
            n_heads=$heads,
            n_kv_heads=$kv_heads,
            head_dim=$head_dim,
            qk_norm=$qk_norm,
            rope=rope,
            inner_attention=$attention,
            wqkv_param_init=init,
            wo_param_init=init,
            enable_sp=sp,
        )
        attention.qkv_linear.wqkv.bias, attention.wo.bias = $biases
        layers.append(
            $ClassTransformerBlock.Config(
                attention_norm=norm(dim, norm_sharding_config(enable_sp=sp)),
                attention=attention,
                ffn_norm=norm(dim, norm_sharding_config(enable_sp=sp)),
                feed_forward=$feed_forward,
            )
        ))";

constexpr std::string_view kTitanLatentCode = R"(    layers = build_mla_moe_layers(
        n_layers=$layers,
        n_dense_layers=$dense_count,
        dim=dim,
        norm_eps=$eps,
        n_heads=$heads,
        q_lora_rank=$query_rank,
        kv_lora_rank=$kv_rank,
        qk_nope_head_dim=$plain_size,
        qk_rope_head_dim=$head_dim,
        v_head_dim=$value_size,
        mscale=$mscale,
        rope=rope,
        attn_backend=ATTENTION,
        dense_hidden_dim=$inner,
        moe_hidden_dim=$expert_inner,
        num_experts=$experts,
        num_shared_experts=$shared,
        router_top_k=$top_k,
        router_score_func=$Score.Config(),
        router_route_scale=$route_scale,
        router_route_norm=$route_norm,
        router_config_factory=partial(make_deepseek_v3_router_config$groups),
        aux_loss_coeff=1e-3,
        linear_init=init,
        norm_init=ones,
        depth_init=lambda _: init,
        depth_experts_init=lambda _: dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), normal),
        enable_sp=sp,
        enable_ep=parallelism.expert_parallel_degree > 1,
    ))";

constexpr std::string_view kTitanGptOssCode = R"(    layers = _build_gptoss_layers(
        dim=dim,
        n_layers=$layers,
        hidden_dim=$expert_inner,
        num_experts=$experts,
        top_k=$top_k,
        load_balance_coeff=None,
        attn_backend=ATTENTION,
        rope=rope,
        enable_sp=sp,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    for index, layer in enumerate(layers):
        layer.attention = _make_gptoss_attn_config(
            dim=dim,
            layer_id=index,
            n_heads=$heads,
            n_kv_heads=$kv_heads,
            head_dim=$head_dim,
            sliding_window_size=$window,
            attn_backend=ATTENTION,
            rope=rope,
            enable_sp=sp,
        )
        layer.attention.qkv_linear.wqkv.bias, layer.attention.wo.bias = $biases
        layer.attention_norm.eps = layer.ffn_norm.eps = $eps
        layer.feed_forward.routed_experts.activation_fn.swiglu_limit = $limit)";

// An expression of `index` that is `yes` for the layers in `some`.
std::string PythonByLayer(const std::vector<int64_t>& some, int64_t layers, const std::string& yes,
                          const std::string& no) {
  if (some.empty()) return no;
  if (std::ssize(some) == layers) return yes;
  return absl::StrCat(yes, " if index in {", absl::StrJoin(some, ", "), "} else ", no);
}

}  // namespace

std::string TorchtitanModel::ToPython(int64_t seq) const {
  if (family.empty()) return std::string(kTitanNoModelCode);
  if (const std::string_view flavor = Flavor(seq); !flavor.empty()) {
    return absl::StrReplaceAll(kTitanFlavorCode, {{"$flavor", flavor}});
  }
  std::string body = absl::StrCat(inner > 0 ? kTitanDenseCode : "",
                                  experts.count > 0 ? kTitanSparseCode : "", kTitanLayersCode);
  std::string name = family == "llama3" ? "Llama3" : "Qwen3";
  if (family == "deepseek_v3") std::tie(name, body) = std::pair("DeepSeekV3", kTitanLatentCode);
  if (family == "gpt_oss") std::tie(name, body) = std::pair("GptOss", kTitanGptOssCode);
  const auto text = [](int64_t number) { return absl::StrCat(number); };
  const std::vector<std::pair<std::string, std::string>> values = {
      {"$Class", name},
      {"$Rope", family == "llama3" || family == "deepseek_v3" ? "ComplexRoPE" : "CosSinRoPE"},
      {"$dim", text(hidden)},
      {"$layers", text(layers)},
      {"$heads", text(heads)},
      {"$kv_heads", text(kv_heads)},
      {"$head_dim", text(head_size)},
      {"$inner", text(inner)},
      {"$tied", PythonBool(tied)},
      {"$eps", PythonNumber(epsilon)},
      {"$theta", PythonNumber(theta)},
      {"$scaling", rope_scaling},
      {"$qk_norm", qk_norm ? absl::StrCat("norm(", head_size, ")") : "None"},
      {"$biases", absl::StrCat(PythonBool(qkv_bias), ", ", PythonBool(output_bias))},
      {"$window", PythonByLayer(window_layers, layers, text(window), "None")},
      {"$attention",
       PythonByLayer(
           window_layers, layers,
           absl::StrCat("SlidingWindowFlexInnerAttention.Config(window_size=", window, ")"),
           "get_attention_config(ATTENTION)")},
      {"$query_rank", text(latent.query_rank)},
      {"$kv_rank", text(latent.kv_rank)},
      {"$plain_size", text(latent.plain_size)},
      {"$value_size", text(latent.value_size)},
      {"$mscale", PythonNumber(latent.mscale)},
      {"$feed_forward", PythonByLayer(experts.dense_layers, layers, "dense()",
                                      experts.count > 0 ? "sparse()" : "dense()")},
      {"$dense_count", text(std::ssize(experts.dense_layers))},
      {"$experts", text(experts.count)},
      {"$top_k", text(experts.chosen)},
      {"$expert_inner", text(experts.inner)},
      {"$shared", text(experts.shared)},
      {"$Score", experts.sigmoid ? "Sigmoid" : "Softmax"},
      {"$route_norm", PythonBool(experts.normalized)},
      {"$route_scale", PythonNumber(experts.scale)},
      {"$limit", PythonNumber(experts.limit)},
      {"$groups", experts.groups == 0
                      ? ""
                      : absl::StrCat(", num_expert_groups=", experts.groups,
                                     ", num_limited_groups=", experts.chosen_groups)}};
  return absl::StrReplaceAll(absl::StrReplaceAll(kTitanDecoderCode, {{"$body", body}}), values);
}

}  // namespace shardwright
