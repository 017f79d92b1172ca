#include "formats/export/torchtitan_imports.h"

#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace shardwright {
namespace {

// A module that starts with a dot is torchtitan's.
constexpr std::pair<std::string_view, std::string_view> kTitanModules[] = {
    {"dataclasses", "dataclass replace"},
    {"functools", "partial"},
    {"glob", "escape"},
    {"os.path", "isdir isfile"},
    {"huggingface_hub", "snapshot_download"},
    {"numpy.random", "default_rng"},
    {"torch", "nn"},
    {".components.checkpointer", "CheckpointManager"},
    {".components.data",
     "ConcatThenSplitPackingConfig GrainDataLoader HuggingFaceStreamingSource IndexedJsonlSource "
     "SingleDatasetConfig TextSequence"},
    {".components.data.text_datasets", "DATASETS"},
    {".components.loss", "ChunkedLossWrapper CrossEntropyLoss"},
    {".components.optim", "AdamW LRSchedulersContainer Optim OptimizersContainer"},
    {".config", "Configurable DebugConfig TrainingConfig"},
    {".config.parallelism", "ParallelismConfig"},
    {".config.transform",
     "AsyncTensorParallelTransform ContextParallelTransform MXFP8GroupedLinearConverter "
     "MXFP8LinearConverter NVFP4GroupedLinearConverter NVFP4LinearConverter "
     "TokenDispatcherTransform"},
    {".distributed.activation_remat",
     "ActivationRematConfig DefaultActivationRematConfig FullActivationRematConfig"},
    {".distributed.context_parallel", "HeadTailCPLoadBalancer"},
    {".models.common",
     "ComplexRoPE CosSinRoPE Embedding FlexInnerAttention Linear RMSNorm Sigmoid "
     "SlidingWindowFlexInnerAttention Softmax"},
    {".models.common.attention", "MLAAttention"},
    {".models.common.attention.cp_attention",
     "AllGatherKVFlexInnerAttention AllGatherKVSlidingWindowFlexInnerAttention "
     "UlyssesFlexInnerAttention UlyssesSlidingWindowFlexInnerAttention"},
    {".models.common.attention.cp_mla", "AllGatherKVMLAFlexAttention UlyssesMLAAttention"},
    {".models.common.config_utils",
     "get_attention_config make_ffn_config make_gqa_config make_moe_config "
     "make_routed_experts_config make_router_config"},
    {".models.common.decoder_sharding",
     "lm_head_sharding_config norm_sharding_config pre_lm_head_norm_sharding_config "
     "token_embedding_sharding_config"},
    {".models.common.moe.token_dispatcher", "DeepEPTokenDispatcher"},
    {".models.$family", "build_model_config"},
    {".models.$family.flavors",
     "_build_gptoss_layers _make_gptoss_attn_config build_mla_moe_layers "
     "make_deepseek_v3_router_config"},
    {".models.$family.model",
     "DeepSeekV3Model GptOssModel Llama3Model Llama3TransformerBlock Qwen3Model "
     "Qwen3TransformerBlock"},
    {".trainer", "Trainer"}};

}  // namespace

std::string TorchtitanImports(std::string_view code, std::string_view family) {
  constexpr size_t kLongestLine = 100;
  const std::set<std::string_view> used = absl::StrSplit(code, absl::ByAnyChar(" \n()[]{}.,:=@"));
  std::string text;
  for (const auto& [module, names] : kTitanModules) {
    std::vector<std::string_view> wanted = absl::StrSplit(names, ' ');
    std::erase_if(wanted, [&](std::string_view name) { return !used.contains(name); });
    if (wanted.empty()) continue;
    const std::string start =
        absl::StrCat("from ", module.starts_with('.') ? "torchtitan" : "",
                     absl::StrReplaceAll(module, {{"$family", family}}), " import ");
    const std::string line = start + absl::StrJoin(wanted, ", ");
    text += line.size() <= kLongestLine
                ? line + "\n"
                : absl::StrCat(start, "(\n    ", absl::StrJoin(wanted, ",\n    "), ",\n)\n");
  }
  return text;
}

}  // namespace shardwright
