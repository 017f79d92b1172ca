#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "formats/export/exporters.h"
#include "formats/export/trainer_job.h"
#include "formats/text/plan_terms.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {
namespace {

absl::Status CheckMegatron(const TrainerJob& job) {
  const LayoutSpec& spec = job.spec;
  const Execution& execution = job.execution;
  if (job.experts && spec.tp > 1 && !spec.sp) {
    return BadInput("Megatron's tensor parallelism needs sp=1 for a model with experts");
  }
  if (spec.schedule != Schedule::k1F1B) {
    return BadInput("Megatron has no schedule=", kScheduleNames[static_cast<int>(spec.schedule)],
                    "; plan with schedule=1f1b, or export for torchtitan");
  }
  if (spec.vpp > 1 && spec.micro_batches % spec.pp != 0) {
    return BadInput("Megatron's interleaved pipeline needs a multiple of pp micro-batches");
  }
  if (spec.recompute == Recompute::kPerOp) {
    return BadInput("Megatron has no recompute=per-op; name its modules, as in layernorm+mlp");
  }
  if (spec.recompute_every > 1 ||
      (spec.recompute_layers > 0 && spec.recompute != Recompute::kFull)) {
    return BadInput("Megatron recomputes some layers only as recompute=full with recompute_layers");
  }
  if (execution.linear_loss) {
    return BadInput("Megatron has no setting for fused linear cross-entropy, so it would need ",
                    "more memory than is predicted; plan with fused_loss=0");
  }
  if (execution.recipe == Recipe::kFp8Rowwise) {
    return BadInput("Megatron has no fp8-rowwise; plan with --dtype fp8 or mxfp8");
  }
  if (execution.offload.parameters) {
    return BadInput("Megatron has no offload=parameters; plan without it");
  }
  if (execution.offload.activations && spec.recompute == Recompute::kFull) {
    return BadInput("Megatron has no offload=activations with recompute=full; plan without one");
  }
  return absl::OkStatus();
}

class MegatronWriter {
 public:
  explicit MegatronWriter(TrainerJob& job)
      : job_(job), spec_(job.spec), execution_(job.execution), runtime_(job.plan.runtime()) {}

  std::string Run() && {
    const v1::JobOptions& options = job_.plan.options();
    Add("tensor-model-parallel-size ", spec_.tp);
    if (spec_.sp && spec_.tp > 1) Add("sequence-parallel");
    Add("pipeline-model-parallel-size ", spec_.pp);
    AddStages();
    Add("context-parallel-size ", spec_.cp);
    if (spec_.cp > 1) {
      const char* ring = runtime_.ring_attention() ? "p2p" : "all_gather";
      Add("cp-comm-type ", spec_.cp_mode == ContextMode::kRing ? ring : "a2a");
    }
    if (job_.experts) AddExperts();
    if (options.mtp() > 0) Add("mtp-num-layers ", options.mtp());
    Add("micro-batch-size ", spec_.micro);
    Add("global-batch-size ", job_.plan.batch());
    if (options.seq() > 0) Add("seq-length ", options.seq());
    AddSharding();
    AddOverlap();
    AddRecomputation();
    AddOffload();
    AddKernels();
    AddPrecision();
    AddOptimizer();
    return absl::StrCat("MEGATRON_ARGS=(\n", text_, ")\n");
  }

 private:
  template <typename... Parts>
  void Add(const Parts&... parts) {
    absl::StrAppend(&text_, "  --", absl::StrCat(parts...), "\n");
  }

  void AddStages() {
    const int stages = job_.stages();
    if (job_.layers % stages == 0 && spec_.stage_layers.empty()) {
      if (spec_.vpp > 1) Add("num-layers-per-virtual-pipeline-stage ", job_.layers / stages);
      return;
    }
    std::vector<std::string> parts;
    parts.reserve(stages);
    for (const int layers : StageLayers(spec_, job_.layers)) {
      parts.push_back(layers > 0 ? absl::StrCat("t*", layers) : "");
    }
    Add("pipeline-model-parallel-layout 'E", absl::StrJoin(parts, "|"), "L'");
  }

  void AddExperts() {
    Add("expert-model-parallel-size ", spec_.ep);
    if (spec_.expert_tp() != spec_.tp) Add("expert-tensor-parallel-size ", spec_.expert_tp());
    Add("moe-grouped-gemm");
    const bool once = runtime_.dispatches_once() && spec_.ep > 1;
    Add("moe-token-dispatcher-type ", once ? "flex" : "alltoall");
    if (once) {
      const bool racks = ClusterInUse(job_.plan).device().nvlink_domain() > 0;
      Add("moe-flex-dispatcher-backend ", racks ? "hybridep" : "deepep");
    }
    if (runtime_.fuses_chains()) Add("moe-permute-fusion");
  }

  bool IsPrecisionAware() const {
    return execution_.moment_type == DType::kBF16 || (execution_.offload.optimizer && !job_.sgd);
  }

  void AddSharding() {
    if (spec_.zero == 0 && !IsPrecisionAware()) return;
    Add("use-distributed-optimizer");
    if (spec_.zero == 0 && spec_.dp * spec_.cp > 1) {
      job_.Warn("Megatron narrows or offloads the optimizer's state only with zero above 0, so ",
                "this is zero=1, which needs less memory than is predicted");
    }
    if (spec_.zero == 0) return;
    if (spec_.replicate > 1) Add("num-distributed-optimizer-instances ", spec_.replicate);
    if (spec_.zero == 1) return;
    Add("use-megatron-fsdp");
    Add("ckpt-format fsdp_dtensor");
    Add("data-parallel-sharding-strategy optim_grads", spec_.zero == 3 ? "_params" : "");
    if (spec_.pp > 1) job_.Warn("Megatron's FSDP may not work with a pipeline");
  }

  void AddOverlap() {
    const Overlap& overlap = execution_.overlap;
    const bool plain_pipeline = spec_.pp > 1 && spec_.vpp == 1;
    if (overlap.dp) Add("overlap-grad-reduce");
    if (const std::optional<double> bytes = execution_.transfers.bucket_bytes) {
      const double each = DTypeBytes(execution_.gradient_type.value_or(DType::kF32));
      Add("ddp-bucket-size ", std::max<int64_t>(SaturatingCast(*bytes / each), 1));
      if (!overlap.dp) job_.Warn("without overlap=dp, Megatron has one bucket whatever its size");
    }
    if (overlap.dp && spec_.zero > 0) Add("overlap-param-gather");
    if (overlap.tp && spec_.tp > 1) {
      if (spec_.sp) {
        Add("tp-comm-overlap");
      } else {
        job_.LeaveOut("overlap=tp", "Megatron needs sp=1 for it");
      }
    }
    if (overlap.ep && spec_.ep > 1) {
      if (plain_pipeline) {
        job_.LeaveOut("overlap=ep", "in a pipeline, Megatron needs vpp above 1 for it");
      } else if (spec_.recompute == Recompute::kFull || RecomputesExperts()) {
        job_.LeaveOut("overlap=ep", "Megatron cannot have it where the experts are recomputed");
      } else {
        Add("overlap-moe-expert-parallel-comm");
      }
    }
    if (!overlap.pp && spec_.vpp > 1 && spec_.pp > 2) Add("no-overlap-p2p-communication");
    if (!job_.states_overlap) return;
    if (overlap.pp && plain_pipeline) {
      job_.LeaveOut("overlap=pp", "Megatron needs vpp above 1 for it");
    }
    if (!overlap.pp && spec_.vpp > 1 && spec_.pp == 2) {
      job_.Warn("with two interleaved ranks, Megatron always overlaps the pipeline's sends");
    }
  }

  void AddRecomputation() {
    if (spec_.recompute == Recompute::kNone) return;
    if (spec_.recompute == Recompute::kFull) {
      Add("recompute-granularity full");
      Add("recompute-method ", spec_.recompute_layers > 0 ? "block" : "uniform");
      Add("recompute-num-layers ", std::max(spec_.recompute_layers, 1));
      return;
    }
    if (spec_.recompute == Recompute::kSelective) {
      Add("recompute-granularity selective");
      if (spec_.plain_attention) return;
      // Its default is attention alone, which frees nothing where that is fused.
      Add("recompute-modules core_attn layernorm mlp", job_.experts ? " moe" : "");
      job_.WarnOfSelective();
      return;
    }
    const bool latent = std::ranges::any_of(job_.plan.parameters(), [](const v1::Parameter& each) {
      return absl::StrContains(each.name(), "kv_b_proj");
    });
    std::vector<std::string_view> modules;
    for (size_t bit = 0; bit < kRecomputeNames.size(); ++bit) {
      const auto module = static_cast<Recompute>(1U << bit);
      if (!Includes(spec_.recompute, module)) continue;
      if (module == Recompute::kMlaUpProjection && !latent) {
        job_.Warn("mla_up_proj is left out: the model has no latent attention");
      } else if (module == Recompute::kMoeActivation && !job_.experts) {
        job_.Warn("moe_act is left out: the model has no experts");
      } else {
        modules.push_back(kRecomputeNames[bit]);
      }
    }
    if (modules.empty()) return;
    Add("recompute-granularity selective");
    Add("recompute-modules ", absl::StrJoin(modules, " "));
  }

  bool RecomputesExperts() const {
    return Includes(spec_.recompute, Recompute::kMoe) ||
           (spec_.recompute == Recompute::kSelective && !spec_.plain_attention);
  }

  void AddOffload() {
    if (execution_.offload.optimizer) Add("optimizer-cpu-offload");
    if (!execution_.offload.activations) return;
    if (spec_.pp == 1 && spec_.recompute == Recompute::kNone && !execution_.cuda_graphs) {
      Add("cpu-offloading-num-layers ", std::max(job_.layers - 1, 0));
      if (runtime_.hides_offload()) {
        job_.Warn("the prediction offloads only what the host link carries in time; if the step ",
                  "waits for its copies, lower --cpu-offloading-num-layers");
      }
      return;
    }
    Add("fine-grained-activation-offloading");
    Add("offload-modules attn_norm qkv_linear core_attn attn_proj mlp_norm",
        job_.experts && !RecomputesExperts() ? " expert_fc1 moe_act" : "");
    job_.Warn(
        "Megatron offloads only the inputs of these modules, so it may need more memory than ",
        "is predicted. Set NVTE_CPU_OFFLOAD_V1=1");
  }

  void AddKernels() {
    if (spec_.plain_attention) Add("attention-backend unfused");
    if (runtime_.fuses_loss()) {
      Add("cross-entropy-loss-fusion");
      Add("cross-entropy-fusion-impl te");
    }
    if (execution_.compile) job_.LeaveOut("compile=1", "Megatron has no torch.compile");
    if (!execution_.cuda_graphs) return;
    if (spec_.recompute == Recompute::kFull) {
      job_.LeaveOut("cuda_graphs=1", "Megatron has no graphs of layers that recompute in full");
      return;
    }
    Add("cuda-graph-impl transformer_engine");
    // The experts' sizes change from step to step, so they stay outside the graphs.
    if (job_.experts) {
      Add("cuda-graph-modules attn", RecomputesExperts() ? "" : " moe_router moe_preprocess");
    }
  }

  void AddPrecision() {
    if (job_.dtype == "f16") Add("fp16");
    if (job_.dtype != "bf16") return;
    Add("bf16");
    if (execution_.gradient_type == DType::kBF16) Add("grad-reduce-in-bf16");
    const Recipe recipe = execution_.recipe;
    if (recipe == Recipe::kWide) return;
    const char* bits = recipe == Recipe::kNvFp4 ? "fp4" : "fp8";
    const char* format = recipe == Recipe::kFp8 ? "hybrid" : "e4m3";
    Add(bits, "-format ", recipe == Recipe::kNvFp4 ? "e2m1" : format);
    Add(bits, "-recipe ", recipe == Recipe::kFp8 ? "tensorwise" : FactsOf(recipe).name);
    if (!runtime_.stores_narrow_weights()) return;
    if (spec_.zero > 0) {
      Add(bits, "-param-gather");
    } else {
      job_.Warn(
          "Megatron keeps narrow weights alone only with zero above 0, so it "
          "will need more memory than is predicted");
    }
  }

  void AddOptimizer() {
    Add("optimizer ", job_.sgd ? "sgd" : "adam");
    if (job_.sgd) Add("sgd-momentum 0");
    if (IsPrecisionAware()) Add("use-precision-aware-optimizer");
    if (execution_.moment_type != DType::kBF16) return;
    Add("exp-avg-dtype bf16");
    Add("exp-avg-sq-dtype bf16");
  }

  TrainerJob& job_;
  const LayoutSpec& spec_;
  const Execution& execution_;
  const v1::Runtime& runtime_;
  std::string text_;
};

}  // namespace

absl::StatusOr<v1::FrameworkSettings> ToMegatron(const v1::Plan& plan,
                                                 const v1::LaunchOptions& options) {
  SW_ASSIGN_OR_RETURN(TrainerJob job, TrainerJob::From(plan, options, "megatron"));
  SW_RETURN_IF_ERROR(CheckMegatron(job));
  const std::string body = MegatronWriter(job).Run();
  return std::move(job).Finish("Megatron Core 0.21", job.Comments("Megatron Core 0.21") + body, {});
}

}  // namespace shardwright
