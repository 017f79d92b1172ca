// A job as the arguments and the environment of Megatron-LM's pretrain_gpt.py.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/export/exporters.h"
#include "formats/export/megatron_model.h"
#include "formats/export/trainer_check.h"
#include "formats/text/plan_terms.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {
namespace {

constexpr std::string_view kMegatronVersion = "Megatron Core 0.21";

// How the step runs.
class MegatronWriter {
 public:
  MegatronWriter(TrainerJob& job, const MegatronModel& model)
      : job_(job), model_(model), spec_(job.spec), execution_(job.execution) {}

  absl::StatusOr<Launch> Run() && {
    Add("tensor-model-parallel-size", spec_.tp);
    if (spec_.sp && spec_.tp > 1) Add("sequence-parallel");
    Add("pipeline-model-parallel-size", spec_.pp);
    SW_RETURN_IF_ERROR(AddStages());
    AddContext();
    if (job_.experts) AddExperts();
    Add("micro-batch-size", spec_.micro);
    Add("global-batch-size", job_.plan.batch());
    if (job_.seq > 0) Add("seq-length", job_.seq);
    AddSharding();
    AddOverlap();
    AddRecomputation();
    AddOffload();
    AddKernels();
    AddPrecision();
    AddOptimizer();
    // With one queue, a collective starts before the kernel that it is to run beside. FSDP and the
    // experts' overlap need several, and containers often set 1.
    environment_.insert(environment_.begin(), {"CUDA_DEVICE_MAX_CONNECTIONS",
                                               spec_.zero > 1 || pairs_passes_ ? "32" : "1"});
    return Launch{.environment = std::move(environment_),
                  .program = {model_.pattern.empty() ? "pretrain_gpt.py" : "pretrain_hybrid.py"},
                  .arguments = std::move(flags_.lines),
                  .array = "MEGATRON_ARGS",
                  .image = "megatron-lm:0.21"};
  }

 private:
  template <typename... Values>
  void Add(std::string_view name, const Values&... values) {
    flags_.Add(name, values...);
  }

  // The plan counts the layers of multi-token prediction with the others, and Megatron apart.
  absl::Status AddStages() {
    const int depths = job_.plan.options().mtp();
    if (depths > 0) Add("mtp-num-layers", depths);
    const auto each = std::max<int64_t>(std::ssize(model_.prediction_pattern), 1);
    const int64_t ahead = depths * each;
    const int stages = job_.stages();
    std::vector<int> layers = {static_cast<int>(model_.layers + ahead)};
    if (stages > 1) layers = StageLayers(spec_, job_.layers);
    if (stages > 1 && model_.layers > 0 && job_.layers != model_.layers + ahead) {
      return BadInput("its ", model_.layers + ahead, " layers were planned as ", job_.layers,
                      " blocks, so Megatron would cut other stages; plan with --fix pp=1");
    }
    if (layers.back() < ahead) {
      return BadInput("Megatron keeps the layers of multi-token prediction with the loss, but the ",
                      "last stage has ", layers.back(), " of ", ahead,
                      "; give it more in stage_layers");
    }
    layers.back() -= static_cast<int>(ahead);
    std::vector<std::string> parts;
    if (!model_.pattern.empty()) {
      size_t first = 0;
      for (const int count : layers) {
        parts.push_back(model_.pattern.substr(std::exchange(first, first + count), count));
      }
      for (int i = 0; i < depths; ++i) {
        absl::StrAppend(&parts.back(), "/", model_.prediction_pattern);
      }
      Add("hybrid-layer-pattern", absl::StrJoin(parts, "|"));
    } else if (std::ranges::count(layers, layers[0]) < stages) {
      for (const int count : layers) parts.push_back(count > 0 ? absl::StrCat("t*", count) : "");
      Add("pipeline-model-parallel-layout",
          absl::StrCat("E", absl::StrJoin(parts, "|"), std::string(depths, 'm'), "L"));
    } else if (spec_.vpp > 1) {
      Add("num-layers-per-virtual-pipeline-stage", layers[0]);
    }
    return absl::OkStatus();
  }

  void AddContext() {
    Add("context-parallel-size", spec_.cp);
    if (spec_.cp == 1) return;
    if (spec_.cp_mode != ContextMode::kRing) return Add("cp-comm-type", "a2a");
    const bool ring = job_.runtime.ring_attention();
    Add("cp-comm-type", ring && !model_.windows ? "p2p" : "all_gather");
    if (ring && model_.windows) {
      job_.Warn(
          "with a sliding window, Megatron gathers the keys and values, and has no ring; so it ",
          "needs more memory than is predicted");
    }
  }

  void AddExperts() {
    Add("expert-model-parallel-size", spec_.ep);
    if (spec_.expert_tp() != spec_.tp) Add("expert-tensor-parallel-size", spec_.expert_tp());
    Add(HasGroupedProducts() ? "moe-grouped-gemm" : "no-moe-grouped-gemm");
    const bool once = job_.runtime.dispatches_once() && spec_.ep > 1;
    Add("moe-token-dispatcher-type", once ? "flex" : "alltoall");
    if (job_.runtime.fuses_chains()) Add("moe-permute-fusion");
    if (!once) return;
    const int64_t domain = SaturatingCast(ClusterInUse(job_.plan).device().nvlink_domain());
    Add("moe-flex-dispatcher-backend", domain > 0 ? "hybridep" : "deepep");
    if (domain <= 0) return;
    const int64_t group = spec_.ep * spec_.expert_tp();
    environment_.emplace_back("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN",
                              absl::StrCat(DivisorUpTo(group, domain)));
    environment_.emplace_back("NVLINK_DOMAIN_SIZE", absl::StrCat(domain));
    environment_.emplace_back("USE_MNNVL", "1");
  }

  static int64_t DivisorUpTo(int64_t number, int64_t most) {
    int64_t divisor = std::min(most, kMaxDevices);
    while (number % divisor != 0) --divisor;
    return divisor;
  }

  bool HasGroupedProducts() const { return !absl::StartsWith(job_.site.device, "V100"); }

  bool IsPrecisionAware() const {
    return execution_.moment_type == DType::kBF16 || execution_.offload.optimizer;
  }

  bool KeepsNarrowWeights() const {
    return job_.runtime.stores_narrow_weights() && execution_.recipe != Recipe::kWide &&
           !execution_.offload.optimizer && !job_.sgd;
  }

  void AddSharding() {
    if (spec_.zero == 0 && !IsPrecisionAware() && !KeepsNarrowWeights()) return;
    Add("use-distributed-optimizer");
    if (spec_.zero == 0 && spec_.dp * spec_.cp > 1) {
      job_.Warn("Megatron narrows weights or moments, and offloads them, only with zero above 0, ",
                "so this is zero=1, which needs less memory than is predicted");
    }
    if (spec_.zero == 0) return;
    if (spec_.replicate > 1) Add("num-distributed-optimizer-instances", spec_.replicate);
    if (spec_.zero == 1) return;
    Add("use-megatron-fsdp");
    Add("ckpt-format", "fsdp_dtensor");
    Add("data-parallel-sharding-strategy", spec_.zero == 3 ? "optim_grads_params" : "optim_grads");
    if (job_.dtype == "bf16" && execution_.gradient_type == DType::kF32) {
      Add("megatron-fsdp-main-grads-dtype", "fp32");
    }
  }

  void AddOverlap() {
    const Overlap& overlap = execution_.overlap;
    const bool plain_pipeline = spec_.pp > 1 && spec_.vpp == 1;
    if (overlap.dp) Add("overlap-grad-reduce");
    if (const std::optional<double> bytes = execution_.transfers.bucket_bytes) {
      const double each = DTypeBytes(execution_.gradient_type.value_or(DType::kF32));
      Add("ddp-bucket-size", std::max<int64_t>(SaturatingCast(*bytes / each), 1));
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
    if (overlap.ep && spec_.ep > 1) AddExpertOverlap(plain_pipeline);
    if (!overlap.pp && spec_.vpp > 1 && spec_.pp > 2) Add("no-overlap-p2p-communication");
    if (!job_.states_overlap) return;
    if (overlap.pp && plain_pipeline) {
      job_.LeaveOut("overlap=pp", "Megatron needs vpp above 1 for it");
    }
    if (!overlap.pp && spec_.vpp > 1 && spec_.pp == 2) {
      job_.Warn("with two interleaved ranks, Megatron always overlaps the pipeline's sends");
    }
  }

  void AddExpertOverlap(bool plain_pipeline) {
    if (plain_pipeline) {
      job_.LeaveOut("overlap=ep", "in a pipeline, Megatron needs vpp above 1 for it");
    } else if (spec_.recompute == Recompute::kFull || RecomputesExperts()) {
      job_.LeaveOut("overlap=ep", "Megatron cannot have it where the experts are recomputed");
    } else if (job_.dtype == "f32" || !model_.pattern.empty()) {
      job_.LeaveOut("overlap=ep", "Megatron has it only in 16 bits, and without Mamba layers");
    } else {
      Add("overlap-moe-expert-parallel-comm");
      pairs_passes_ = true;
    }
  }

  void AddRecomputation() {
    if (spec_.recompute == Recompute::kNone) return;
    if (spec_.recompute == Recompute::kFull) {
      Add("recompute-granularity", "full");
      Add("recompute-method", spec_.recompute_layers > 0 ? "block" : "uniform");
      Add("recompute-num-layers", std::max(spec_.recompute_layers, 1));
      return;
    }
    std::vector<std::string> modules = RecomputedModules();
    if (modules.empty()) return;
    Add("recompute-granularity", "selective");
    flags_.AddList("recompute-modules", modules);
  }

  std::vector<std::string> RecomputedModules() {
    if (spec_.recompute == Recompute::kSelective) {
      if (spec_.plain_attention) return {"core_attn"};
      // Attention alone frees nothing where that is fused.
      job_.WarnOfSelective();
      if (job_.experts) return {"core_attn", "layernorm", "mlp", "moe"};
      return {"core_attn", "layernorm", "mlp"};
    }
    const bool latent = std::ranges::any_of(job_.plan.parameters(), [](const v1::Parameter& each) {
      return absl::StrContains(each.name(), "kv_b_proj");
    });
    std::vector<std::string> modules;
    for (size_t bit = 0; bit < kRecomputeNames.size(); ++bit) {
      const auto module = static_cast<Recompute>(1U << bit);
      if (!Includes(spec_.recompute, module)) continue;
      if (module == Recompute::kMlaUpProjection && !latent) {
        job_.Warn("mla_up_proj is left out: the model has no latent attention");
      } else if (module == Recompute::kMoeActivation && !job_.experts) {
        job_.Warn("moe_act is left out: the model has no experts");
      } else if (module == Recompute::kMoeActivation && !HasGroupedProducts()) {
        job_.Warn("moe_act becomes moe, which takes longer: this device has no grouped products");
        modules.emplace_back("moe");
      } else {
        modules.emplace_back(kRecomputeNames[bit]);
      }
    }
    return modules;
  }

  bool RecomputesExperts() const {
    return Includes(spec_.recompute, Recompute::kMoe) ||
           (Includes(spec_.recompute, Recompute::kMoeActivation) && !HasGroupedProducts()) ||
           (spec_.recompute == Recompute::kSelective && !spec_.plain_attention);
  }

  void AddOffload() {
    if (execution_.offload.optimizer) Add("optimizer-cpu-offload");
    if (!execution_.offload.activations) return;
    // The stack of a model with Mamba layers ignores --cpu-offloading-num-layers.
    if (spec_.pp == 1 && spec_.recompute == Recompute::kNone && !execution_.cuda_graphs &&
        model_.pattern.empty()) {
      const int64_t layers = model_.layers > 0 ? model_.layers : job_.layers;
      Add("cpu-offloading-num-layers", std::max<int64_t>(layers - 1, 0));
      if (job_.runtime.hides_offload()) {
        job_.Warn("the prediction offloads only what the host link carries in time; if the step ",
                  "waits for its copies, lower --cpu-offloading-num-layers");
      }
      return;
    }
    std::vector<std::string> modules = {"attn_norm", "qkv_linear", "core_attn", "attn_proj",
                                        "mlp_norm"};
    if (job_.experts && !RecomputesExperts()) {
      modules.insert(modules.end(), {"expert_fc1", "moe_act"});
    }
    Add("fine-grained-activation-offloading");
    flags_.AddList("offload-modules", modules);
    environment_.emplace_back("NVTE_CPU_OFFLOAD_V1", "1");
    job_.Warn(
        "Megatron offloads only the inputs of these modules, so it may need more memory than ",
        "is predicted");
  }

  void AddKernels() {
    if (spec_.plain_attention) Add("attention-backend", "unfused");
    if (job_.runtime.fuses_loss()) {
      Add("cross-entropy-loss-fusion");
      Add("cross-entropy-fusion-impl", "te");
    }
    // Its small reserve of memory assumes this allocator.
    const bool expandable = job_.runtime.name() == "nemo";
    if (expandable) {
      environment_.emplace_back("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True");
    }
    if (execution_.compile) job_.LeaveOut("compile=1", "Megatron has no torch.compile");
    if (!execution_.cuda_graphs) return;
    if (spec_.recompute == Recompute::kFull) {
      job_.LeaveOut("cuda_graphs=1", "Megatron has no graphs of layers that recompute in full");
      return;
    }
    if (model_.dropout && spec_.recompute != Recompute::kNone) {
      job_.LeaveOut("cuda_graphs=1", "Megatron has no graphs of modules that recompute a dropout");
      return;
    }
    Add("cuda-graph-impl", "transformer_engine");
    environment_.emplace_back("NCCL_GRAPH_REGISTER", "0");  // Or expandable segments crash.
    // The experts' sizes change from step to step, so they stay outside the graphs.
    if (job_.experts && RecomputesExperts()) {
      Add("cuda-graph-modules", "attn");
    } else if (job_.experts) {
      Add("cuda-graph-modules", "attn", "moe_router", "moe_preprocess");
    }
  }

  void AddPrecision() {
    if (job_.dtype == "f16") Add("fp16");
    if (job_.dtype == "f16" && !job_.plan.options().grad_dtype().empty() &&
        execution_.gradient_type == DType::kF32) {
      Add("accumulate-allreduce-grads-in-fp32");
    }
    if (job_.dtype != "bf16") return;
    Add("bf16");
    if (execution_.gradient_type == DType::kBF16) Add("grad-reduce-in-bf16");
    const Recipe recipe = execution_.recipe;
    if (recipe == Recipe::kWide) return;
    const std::string bits = recipe == Recipe::kNvFp4 ? "fp4" : "fp8";
    const char* format = recipe == Recipe::kFp8 ? "hybrid" : "e4m3";
    Add(bits + "-format", recipe == Recipe::kNvFp4 ? "e2m1" : format);
    Add(bits + "-recipe", recipe == Recipe::kFp8 ? "tensorwise" : FactsOf(recipe).name);
    if (KeepsNarrowWeights()) {
      Add(bits + "-param-gather");
    } else if (job_.runtime.stores_narrow_weights()) {
      job_.Warn("Megatron keeps narrow weights alone only for Adam on the device, so it will need ",
                "more memory than is predicted");
    }
  }

  void AddOptimizer() {
    Add("optimizer", job_.sgd ? "sgd" : "adam");
    if (job_.sgd) Add("sgd-momentum", 0);
    if (IsPrecisionAware()) Add("use-precision-aware-optimizer");
    if (execution_.moment_type != DType::kBF16) return;
    Add("exp-avg-dtype", "bf16");
    Add("exp-avg-sq-dtype", "bf16");
  }

  TrainerJob& job_;
  const MegatronModel& model_;
  const LayoutSpec& spec_;
  const Execution& execution_;
  bool pairs_passes_ = false;
  MegatronFlags flags_;
  std::vector<std::pair<std::string, std::string>> environment_;
};

// Not to be taken for a flag.
std::string PathArgument(const std::string& path) {
  return path.starts_with('-') ? "./" + path : path;
}

// The data, the tokenizer and the schedule. Without a launcher they belong to the user's own
// script, so only those that were given are stated.
MegatronFlags RunFlags(const TrainerJob& job, const MegatronModel& model,
                       std::vector<std::string>& notes) {
  constexpr int64_t kInterval = 1000;
  const v1::LaunchOptions& options = job.options;
  const bool whole = job.launches();
  MegatronFlags flags;
  if (!options.data().empty()) {
    flags.Add("data-path", PathArgument(options.data()));
    if (whole) flags.Add("split", "99,1,0");
  } else if (whole) {
    flags.Add("mock-data");
    notes.emplace_back(
        "It trains on mock data. Export with --data PREFIX, of what tools/preprocess_data.py "
        "wrote.");
  }
  if (!options.tokenizer().empty() ||
      (whole && !options.data().empty() && !job.tokenizer.empty())) {
    flags.Add("tokenizer-type", "HuggingFaceTokenizer");
    flags.Add("tokenizer-model", PathArgument(job.tokenizer));
  } else if (whole) {
    flags.Add("tokenizer-type", "NullTokenizer");
    if (!options.data().empty()) {
      notes.emplace_back("Its last token ends a document. For another, export with --tokenizer.");
    }
  }
  if (whole || options.steps() > 0) flags.Add("train-iters", job.steps);
  if (const std::string& folder = options.checkpoints(); !folder.empty()) {
    flags.Add("save", PathArgument(folder));
    flags.Add("load", PathArgument(folder));
    flags.Add("save-interval", whole ? std::min(job.steps, kInterval) : kInterval);
  } else if (whole) {
    notes.emplace_back("It saves nothing. Export with --checkpoints DIR to save and resume.");
  }
  if (!whole) return flags;
  // Or the tokenizer's size would replace the model's. Shards that are not aligned are padded.
  const int64_t tp = job.spec.tp;
  const int64_t unit = model.vocabulary % (16 * tp) == 0 ? 1 : 128 * tp;
  flags.Add("padded-vocab-size", CeilDiv(model.vocabulary, unit) * unit);
  flags.Add("no-create-attention-mask-in-dataloader");
  flags.Append(model.training);
  flags.Add("lr", 3e-4);
  flags.Add("min-lr", 3e-5);
  flags.Add("lr-decay-style", "cosine");
  flags.Add("lr-warmup-iters", std::min(job.steps / 100, 2 * kInterval));
  flags.Add("weight-decay", 0.1);
  if (!job.sgd) flags.Add("adam-beta2", 0.95);
  flags.Add("eval-interval", kInterval);
  flags.Add("eval-iters", 10);
  flags.Add("log-interval", 10);
  flags.Add("log-throughput");
  notes.emplace_back("The weights start at random. Set --lr and its schedule for your run.");
  return flags;
}

// Empty, with a warning, if only the settings are wanted and the model cannot be stated.
absl::StatusOr<MegatronModel> ModelOfJob(TrainerJob& job) {
  if (!job.launches() && !job.has_model()) return MegatronModel{};
  absl::StatusOr<MegatronModel> model = ToMegatronModel(job);
  if (model.ok()) {
    for (const std::string& warning : model->warnings) job.Warn(warning);
    return model;
  }
  std::string reason(model.status().message());
  if (absl::IsUnimplemented(model.status())) reason = "Megatron's arguments cannot state " + reason;
  if (job.launches()) {
    return BadInput(
        reason,
        job.has_model()
            ? ". Export without --launcher, and give the settings to a script that builds the model"
            : "");
  }
  job.Warn("the model's own arguments are left out: ", reason);
  return MegatronModel{};
}

absl::Status WarnOfFusedNorms(TrainerJob& job) {
  if (!Includes(job.spec.recompute, Recompute::kLayerNorm)) return absl::OkStatus();
  SW_ASSIGN_OR_RETURN(const JobFacts facts, FactsOf(job));
  if (!facts.has_latents || (facts.has_mlp && !Includes(job.spec.recompute, Recompute::kMlp))) {
    job.Warn("Megatron's recompute=layernorm skips norms that are fused with a product, so it ",
             "needs more memory than is predicted");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::FrameworkSettings> ToMegatron(const v1::Plan& plan,
                                                 const v1::LaunchOptions& options) {
  SW_ASSIGN_OR_RETURN(TrainerJob job, TrainerJob::From(plan, options, "megatron"));
  SW_RETURN_IF_ERROR(CheckRuns(Trainer::kMegatron, job));
  SW_RETURN_IF_ERROR(WarnOfFusedNorms(job));
  SW_ASSIGN_OR_RETURN(const MegatronModel model, ModelOfJob(job));
  SW_ASSIGN_OR_RETURN(Launch launch, MegatronWriter(job, model).Run());
  if (options.script().empty()) {
    launch.notes.emplace_back("Start it in a checkout of Megatron-LM, with Transformer Engine.");
  }
  MegatronFlags all = model.architecture;
  all.Append({std::move(launch.arguments)});
  all.Append(RunFlags(job, model, launch.notes));
  launch.arguments = std::move(all.lines);
  const std::string text = job.Comments(kMegatronVersion) + ToSourcedFile(launch);
  return std::move(job).Finish(kMegatronVersion, text, std::move(launch));
}

}  // namespace shardwright
