// The flags of Megatron-LM and of Megatron-DeepSpeed. A log's list of arguments has most of them
// under the same names; where it does not, both names stand here.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "formats/import/trainers/setup.h"

namespace shardwright::trainers {
namespace {

class MegatronReader {
 public:
  MegatronReader(const Settings& flags, Setup& setup)
      : flags_(flags), setup_(setup), layout_(setup.layout), options_(setup.options) {}

  void Read() {
    if (flags_.Find("yaml-cfg") != nullptr) {
      setup_.Fail(
          "--yaml-cfg replaces its flags, and is not read; use --layout in place of --from");
    }
    deepspeed_ = On("deepspeed", "zero");
    ReadRuntime();
    ReadDegrees();
    ReadBatches();
    ReadSharding();
    ReadPrecision();
    ReadOptimizer();
    ReadOverlap();
    ReadRecomputation();
    ReadOffload();
    ReadKernels();
    setup_.LeaveOut(flags_, {"distribute-saved-activations",
                             "distribute-checkpointed-activations",
                             "partition-activations",
                             "moe-expert-capacity-factor",
                             "moe-shared-expert-overlap",
                             "delay-wgrad-compute",
                             "defer-embedding-wgrad-compute",
                             "use-tp-pp-dp-mapping",
                             "fp8-dot-product-attention",
                             "fp8-multi-head-attention",
                             "first-last-layers-bf16",
                             "no-fp8-wgrad",
                             "fp32-residual-connection",
                             "deterministic-mode",
                             "no-gradient-accumulation-fusion",
                             "no-rope-fusion",
                             "no-bias-swiglu-fusion",
                             "no-bias-gelu-fusion",
                             "no-bias-dropout-fusion",
                             "ddp-num-buckets",
                             "use-nccl-ub",
                             "use-sharp",
                             "overlap-param-gather-with-optimizer-step",
                             "standalone-embedding-stage",
                             "hierarchical-context-parallel-sizes",
                             "dynamic-context-parallel",
                             "hybrid-context-parallel",
                             "sequence-packing-scheduler",
                             "fsdp-double-buffer",
                             "empty-unused-memory-level",
                             "moe-paged-stash",
                             "num-microbatches-with-partial-activation-checkpoints",
                             "optimizer-cuda-graph"});
  }

 private:
  bool On(std::string_view names, std::string_view remedy) {
    return setup_.On(flags_, names, remedy);
  }
  std::optional<int64_t> Count(std::string_view names, std::string_view remedy, int64_t least = 1) {
    return setup_.Count(flags_, names, remedy, least);
  }
  std::string Text(std::string_view names, std::string_view remedy) {
    return setup_.Text(flags_, names, remedy).value_or("");
  }
  std::string Name(std::string_view names) const { return Printable(flags_.Find(names)->name); }
  LayoutSpec Spec() const { return setup_.LayoutInForce().OrDefaults(); }

  // Transformer Engine's fused loss marks a script that is tuned as NeMo's recipes are.
  void ReadRuntime() {
    const bool tuned =
        On("cross-entropy-loss-fusion", "") && Text("cross-entropy-fusion-impl", "") == "te";
    if (!layout_.runtime) {
      setup_.SetKey("runtime", deepspeed_ ? "megatron-deepspeed" : tuned ? "nemo" : "megatron");
    }
    runtime_ = &KnownRuntimes()[setup_.LayoutInForce().runtime.value_or(0)];
  }

  void ReadDegrees() {
    const auto degree = [&](std::string_view key, std::string_view names) {
      if (const auto value = Count(names, key); value || flags_.Find(names) == nullptr) {
        setup_.SetKey(key, absl::StrCat(value.value_or(1)));
      }
    };
    degree("tp", "tensor-model-parallel-size|model-parallel-size");
    degree("pp", "pipeline-model-parallel-size");
    if (On("no-pipeline-parallel", "pp")) layout_.pp = 1;
    const bool ulysses = Count("ds-sequence-parallel-size", "cp") > 1;
    degree("cp", ulysses ? "ds-sequence-parallel-size" : "context-parallel-size");
    degree("ep", "expert-model-parallel-size|moe-expert-parallel-size");
    const LayoutSpec spec = Spec();
    if (spec.tp > 1) layout_.sp = On("sequence-parallel", "sp") ? 1 : 0;
    if (Count("tensor-parallel-num-weight-shards", "") > spec.tp) {
      setup_.LeaveOut(flags_, {"tensor-parallel-num-weight-shards"});
    }
    if (spec.cp > 1) {
      const std::string kind = Text("cp-comm-type", "cp_mode");
      setup_.SetKey("cp_mode", ulysses || kind == "a2a" ? "ulysses" : "ring");
      if (kind == "a2a+p2p" || (kind == "allgather" && runtime_->ring_attention)) {
        setup_.Warn("this kind of ", Name("cp-comm-type"), " is estimated as p2p");
      }
    }
    experts_ = spec.ep > 1 || Count("num-experts|num-moe-experts", "") > 1;
    if (!experts_) return;
    if (const auto etp = Count("expert-tensor-parallel-size", "etp")) {
      setup_.SetKey("etp", absl::StrCat(*etp));
    } else if (deepspeed_ && !On("enable-expert-tensor-parallelism", "etp")) {
      layout_.etp = 1;
    }
  }

  void ReadBatches() {
    if (const auto seq = Count("seq-length|encoder-seq-length|sequence-length", "--seq")) {
      options_.set_seq(*seq);
    }
    options_.set_mtp(
        static_cast<int>(std::min(Count("mtp-num-layers", "--mtp", 0).value_or(0), kMaxOperators)));
    if (const auto micro = Count("micro-batch-size|batch-size", "micro")) layout_.micro = micro;
    if (const auto batch = Count("global-batch-size", "--batch")) {
      options_.set_batch(*batch);
    } else if (flags_.Find("global-batch-size") == nullptr && layout_.micro &&
               !setup_.Gives("--batch")) {
      const int64_t parts = Count("gas|num-micro-batches", "--batch").value_or(1);
      options_.set_batch(
          SaturatingProduct(SaturatingProduct(*layout_.micro, parts), setup_.DataRanks()));
    }
    if (flags_.Find("rampup-batch-size|step-batch-size-schedule") != nullptr) {
      setup_.Warn("with ", Name("rampup-batch-size|step-batch-size-schedule"),
                  ", the estimate is for the steps that have the full batch");
    }
  }

  void ReadSharding() {
    if (deepspeed_) {
      // Its config has the stage that counts.
      if (!layout_.zero) {
        layout_.zero = std::min<int64_t>(Count("zero-stage", "zero", 0).value_or(0), 3);
      }
      return;
    }
    layout_.zero = On("use-distributed-optimizer", "zero") ? 1 : 0;
    if (On("use-torch-fsdp2", "zero")) {
      const bool keeps = On("torch-fsdp2-no-reshard-after-forward", "zero") ||
                         setup_.Switch(flags_, "torch-fsdp2-reshard-after-forward", "") == false;
      layout_.zero = keeps ? 2 : 3;
    } else if (On("use-megatron-fsdp|use-custom-fsdp", "zero")) {
      constexpr std::array<std::string_view, 4> kStages = {"noshard", "optim", "optimgrads",
                                                           "optimgradsparams"};
      constexpr std::string_view kFlag = "data-parallel-sharding-strategy";
      const std::string strategy = setup_.Text(flags_, kFlag, "zero").value_or("optimgradsparams");
      layout_.zero = std::min<int64_t>(std::ranges::find(kStages, strategy) - kStages.begin(), 3);
      if (std::ranges::count(kStages, strategy) == 0) {
        setup_.Refuse(*flags_.Find(kFlag), "no_shard, optim, optim_grads or optim_grads_params");
      }
    }
    if (const auto replicas = Count("num-distributed-optimizer-instances", "replicate");
        replicas && layout_.zero > 0) {
      setup_.SetKey("replicate", absl::StrCat(*replicas));
    }
  }

  void ReadPrecision() {
    const bool bf16 = On("bf16", "--dtype");
    if (On("fp16", "--dtype")) {
      options_.set_dtype("f16");
    } else if (bf16) {
      options_.set_dtype("bf16");
    } else if (options_.dtype().empty() && !setup_.Gives("--dtype")) {
      options_.set_dtype("f32");
      setup_.Warn("it has neither --bf16 nor --fp16, so it trains in fp32");
    }
    const bool fp4 = On("fp4-format|fp4", "--dtype");
    if (fp4 || On("fp8-format|fp8|fp8-hybrid|fp8-e4m3", "--dtype")) {
      const std::string recipe = Text("fp8-recipe", "--dtype");
      options_.set_dtype(fp4 ? "nvfp4" : recipe == "mxfp8" ? "mxfp8" : "fp8");
      if (!fp4 && (recipe == "blockwise" || recipe == "custom")) {
        setup_.Warn(Name("fp8-recipe"), " ", recipe,
                    " is estimated as fp8 with one scale a tensor");
      }
      const char* gather = fp4 ? "--fp4-param-gather" : "--fp8-param-gather";
      if (On(gather, "") != runtime_->stores_narrow_weights) {
        setup_.Warn("the runtime ", runtime_->name, " is estimated ",
                    runtime_->stores_narrow_weights ? "with " : "without ", gather,
                    ", unlike this job");
      }
    }
    if (!deepspeed_ && options_.dtype() == "f16" &&
        On("accumulate-allreduce-grads-in-fp32", "--grad-dtype")) {
      options_.set_grad_dtype("fp32");
    }
    if (deepspeed_ || !bf16) return;
    const bool narrow = On("grad-reduce-in-bf16", "--grad-dtype") ||
                        Text("main-grads-dtype", "--grad-dtype").ends_with("f16") ||
                        Text("main-grads-dtype", "").ends_with("float16");
    if (narrow != (runtime_->reduction_bytes < sizeof(float))) {
      options_.set_grad_dtype(narrow ? "bf16" : "fp32");
    }
  }

  void ReadOptimizer() {
    const std::string name = Text("optimizer", "--optimizer");
    if (name == "sgd") options_.set_optimizer(v1::OPTIMIZER_SGD);
    if (name.ends_with("muon")) options_.set_optimizer(v1::OPTIMIZER_MUON);
    if (!name.empty() && !name.starts_with("adam") && options_.optimizer() == 0) {
      setup_.Warn("the optimizer ", Quote(name), " is estimated as AdamW");
    }
    int narrow = 0;
    for (const std::string_view flag : {"exp-avg-dtype", "exp-avg-sq-dtype"}) {
      const std::string type = Text(flag, "--optimizer-state");
      narrow += type.ends_with("16") || type.ends_with('8') ? 1 : 0;
      if (type.ends_with('8')) setup_.Warn(Name(flag), " is estimated as 16 bits");
    }
    if (narrow == 2) options_.set_optimizer_state("bf16");
    if (narrow == 1) {
      setup_.Warn(
          "only one of --exp-avg-dtype and --exp-avg-sq-dtype is narrow; both are estimated as "
          "fp32");
    }
    if (Text("main-params-dtype", "").ends_with("16")) {
      setup_.LeaveOut(flags_, {"main-params-dtype"});
    }
  }

  // The pipeline's is added once its stages are known.
  void ReadOverlap() {
    if (deepspeed_) return;
    const LayoutSpec spec = Spec();
    std::vector<std::string_view> kinds;
    if (spec.tp > 1 && On("tp-comm-overlap", "overlap")) kinds.emplace_back("tp");
    const bool reduces = On("overlap-grad-reduce", "overlap");
    if (reduces || spec.zero > 1) kinds.emplace_back("dp");
    if (reduces && spec.zero == 1 && !On("overlap-param-gather", "overlap")) {
      setup_.Warn(
          "it lacks --overlap-param-gather, so its weights' gathers are not hidden as they ",
          "are in the estimate");
    }
    if (spec.ep > 1 && On("overlap-moe-expert-parallel-comm|combined-1f1b", "overlap")) {
      kinds.emplace_back("ep");
    }
    setup_.SetKey("overlap", absl::StrJoin(kinds, "+"));
    if (const auto elements = reduces ? Count("ddp-bucket-size", "bucket") : std::nullopt) {
      const std::string type = setup_.OptionsInForce().grad_dtype();
      const double each = type.empty() ? runtime_->reduction_bytes : type.ends_with("16") ? 2 : 4;
      setup_.SetKey("bucket", absl::StrCat(SaturatingCast(static_cast<double>(*elements) * each)));
    }
  }

  void ReadRecomputation() {
    const std::string granularity = Text("recompute-granularity", "recompute");
    const bool selective = granularity == "selective" || On("recompute-activations", "recompute");
    const std::string method = Text("recompute-method|activations-checkpoint-method", "recompute");
    if (!selective && (granularity == "full" || On("checkpoint-activations", "recompute") ||
                       flags_.Find("activations-checkpoint-method") != nullptr)) {
      constexpr std::string_view kLayers =
          "recompute-num-layers|activations-checkpoint-num-layers|checkpoint-num-layers";
      const int64_t layers = Count(kLayers, "recompute", 0).value_or(1);
      setup_.SetKey("recompute", method == "block" && layers == 0 ? "none" : "full");
      if (method == "block" && layers > 0) layout_.recompute_layers = layers;
      if (method != "block" && layers > 1) {
        setup_.Warn(Name(kLayers), " ", layers,
                    " keeps one input for so many layers; the estimate ", "keeps each layer's");
      }
      return;
    }
    if (!granularity.empty() && !selective && granularity != "none") {
      setup_.Refuse(*flags_.Find("recompute-granularity"), "full or selective");
    }
    std::vector<std::string> modules;
    if (const Setting* named =
            selective ? setup_.Known(flags_, "recompute-modules", "recompute") : nullptr) {
      for (const std::string& module : named->values) {
        const auto known = std::ranges::find(kRecomputeNames, Keyword(module), Keyword);
        if (known != kRecomputeNames.end() && known - kRecomputeNames.begin() > 2) {
          modules.emplace_back(*known);
        } else {
          setup_.Warn("the estimate does not recompute the module ", Quote(module));
        }
      }
    } else if (selective) {
      modules.emplace_back(PlainAttention() ? "selective" : "core_attn");
    }
    if (On("moe-layer-recompute", "recompute")) {
      std::ranges::replace(modules, "selective", "core_attn");
      modules.emplace_back("moe");
    }
    setup_.SetKey("recompute", absl::StrJoin(modules, "+"));
  }

  void ReadOffload() {
    std::vector<std::string_view> kinds;
    if (On("optimizer-cpu-offload|cpu-optimizer", "offload")) {
      kinds.emplace_back("optimizer");
      if (const std::string share = flags_.Value("optimizer-offload-fraction");
          !share.empty() && share != "1" && share != "1.0") {
        setup_.Warn("all of the optimizer's state is offloaded in the estimate, whatever ",
                    Name("optimizer-offload-fraction"), " says");
      }
    }
    for (const std::string_view flag :
         {"cpu-offloading-num-layers", "fine-grained-activation-offloading", "checkpoint-in-cpu"}) {
      if (!On(flag, "offload")) continue;
      kinds.emplace_back("activations");
      const std::optional<int64_t> layers = Count("num-layers", "");
      if (layers && Count(flag, "") == *layers - 1) continue;
      setup_.Warn(Name(flag), " is estimated as offloading all that each layer but the last saves");
    }
    if (kinds.empty()) return;
    const int64_t earlier = layout_.offload.value_or(0);
    setup_.SetKey("offload", absl::StrJoin(kinds, "+"));
    layout_.offload = layout_.offload.value_or(0) | earlier;
  }

  // Without Transformer Engine, attention is fused only on request.
  bool PlainAttention() {
    const std::string backend = Text("attention-backend", "attention");
    if (absl::StrContains(backend, "unfused") || absl::StrContains(backend, "local")) return true;
    const std::string kernels = Text("transformer-impl", "attention");
    return (kernels == "local" || (deepspeed_ && kernels.empty())) &&
           !On("use-flash-attn|use-flash-attn-v1|use-flash-attn-v2|use-flash-attn-v3|"
               "use-flash-attn-triton|use-flash-attn-builder",
               "attention");
  }

  void ReadKernels() {
    if (PlainAttention()) setup_.SetKey("attention", "plain");
    if (On("cuda-graph-impl|enable-cuda-graph|external-cuda-graph", "cuda_graphs")) {
      layout_.cuda_graphs = 1;
    }
    if (!experts_ || deepspeed_) return;
    const std::string dispatcher = Text("moe-token-dispatcher-type", "");
    const std::string_view estimated = runtime_->dispatches_once ? "flex" : "alltoall";
    if (Spec().ep > 1 && (dispatcher.empty() ? "alltoall" : dispatcher) != estimated) {
      setup_.Warn("the runtime ", runtime_->name, " is estimated with --moe-token-dispatcher-type ",
                  estimated, ", unlike this job");
    }
    if (!On("moe-grouped-gemm", "")) {
      setup_.Warn("it lacks --moe-grouped-gemm, without which the experts may take longer than ",
                  "is estimated");
    }
  }

  const Settings& flags_;
  Setup& setup_;
  Choices& layout_;
  v1::JobOptions& options_;
  const Runtime* runtime_ = nullptr;
  bool deepspeed_ = false, experts_ = false;
};

}  // namespace

void ReadMegatron(const Settings& flags, Setup& setup) {
  if (setup.trainer.empty()) setup.trainer = "megatron";
  setup.megatron = flags;
  MegatronReader(flags, setup).Read();
}

}  // namespace shardwright::trainers
