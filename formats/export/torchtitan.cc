// A Python recipe for torchtitan's ConfigLoader.
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/export/exporters.h"
#include "formats/export/torchtitan_imports.h"
#include "formats/export/torchtitan_model.h"
#include "formats/export/trainer_check.h"
#include "formats/export/trainer_file.h"
#include "ops_info/fused_kernels.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {
namespace {

constexpr std::string_view kTitanVersion = "torchtitan 0.4";

// Python takes a file's encoding from a comment in its first two lines, so these hold no user's
// text.
constexpr std::string_view kTitanUsage =
    R"(# A recipe for torchtitan. Saved as recipe.py, it starts with:
#   torchrun %s -m torchtitan.train --module recipe --config config
)";

constexpr std::string_view kTitanRandomData = R"(@dataclass
class _RandomTokens:
    """Stands for data. Replace it: export with --data, or give a source of your own."""

    def build(self):
        return self

    def __len__(self):
        return 1 << 30

    def __getitem__(self, index):
        tokens = default_rng(index).integers(VOCAB_SIZE, size=SEQ_LEN + 1)
        return TextSequence(input_ids=tokens[:-1], labels=tokens[1:])


class _NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, *, tokenizer_path):
        pass


def _dataset():
    return SingleDatasetConfig(source=_RandomTokens())
)";

constexpr std::string_view kTitanTextData = R"(def _dataset():
    """DATA is a name of torchtitan's, files of JSON lines, or what load_dataset takes."""
    if DATA in DATASETS:
        return DATASETS[DATA]
    if DATA.endswith(".jsonl"):
        source = IndexedJsonlSource.Config(patterns=(escape(DATA) if isfile(DATA) else DATA,))
    else:
        source = HuggingFaceStreamingSource.Config(path=DATA, split="train")
    return replace(DATASETS["c4"], source=source)


def _assets():
    if isdir(TOKENIZER):
        return TOKENIZER
    files = ["tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json"]
    return snapshot_download(TOKENIZER, revision=REVISION, allow_patterns=files)
)";

constexpr std::string_view kTitanSomeLayers = R"(class _SomeLayers(%s):
    def apply(self, model, **options):
        some = {name: layer for name, layer in model.layers.items() if int(name) in RECOMPUTED}
        super().apply(nn.ModuleDict({"layers": nn.ModuleDict(some)}), **options)
)";

constexpr std::string_view kTitanConfig = R"(def config():
    parallelism = ParallelismConfig(
$parallelism    )
    model = _model(parallelism)
$changes    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=TrainingConfig(
            steps=STEPS,
$training        ),
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=_dataset())),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(
                optimizers=[AdamW.Config(pattern=".*", lr=LEARNING_RATE$moments)]
            ),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=min(2000, STEPS // 10)),
        ),
$others    )
)";

class TitanRecipe {
 public:
  TitanRecipe(TrainerJob& job, TorchtitanModel model)
      : job_(job),
        spec_(job.spec),
        execution_(job.execution),
        model_(std::move(model)),
        tokens_(SaturatingProduct(spec_.micro, job.seq)) {}

  // Without its first comments.
  absl::StatusOr<std::string> Write() && {
    Constant("SEQ_LEN", job_.seq);
    Constant("VOCAB_SIZE", model_.vocabulary);
    Constant("STEPS", job_.steps);
    Constant("LEARNING_RATE", "3e-4  # Replace it: it is no part of the plan.");
    Constant("ATTENTION", spec_.cp > 1
                              ? R"("flex")"
                              : R"("flex"  # Or "varlen", with FlashAttention installed.)");
    functions_.push_back(model_.ToPython(job_.seq));
    Mesh();
    Pipeline();
    SW_RETURN_IF_ERROR(Training());
    SW_RETURN_IF_ERROR(Data());
    Recomputation();
    Kernels();
    Overlaps();
    SW_RETURN_IF_ERROR(ContextParallelism());
    const bool narrow = execution_.moment_type != DType::kF32;
    functions_.push_back(absl::StrReplaceAll(
        kTitanConfig, {{"$parallelism", keys_.ToKeywords("parallelism", "        ")},
                       {"$training", keys_.ToKeywords("training", "            ")},
                       {"$others", keys_.ToKeywords("", "        ")},
                       {"$moments", narrow ? R"(, moment_dtype="bfloat16")" : ""},
                       {"$changes", changes_}}));
    const std::string code = absl::StrJoin(functions_, "\n\n");
    return absl::StrCat(TorchtitanImports(code, model_.family), "\n", constants_, "\n\n", code);
  }

 private:
  // Only these hold users' text.
  void Constant(std::string_view name, const absl::AlphaNum& value) {
    absl::StrAppend(&constants_, name, " = ", value, "\n");
  }

  template <typename... Parts>
  void Change(const Parts&... statement) {
    absl::StrAppend(&changes_, "    ", statement..., "\n");
  }

  void Mesh() {
    const int64_t replicas = spec_.zero == 3 ? spec_.replicate : spec_.dp;
    keys_.Set("parallelism.data_parallel_replicate_degree", replicas);
    keys_.Set("parallelism.data_parallel_shard_degree", spec_.dp / replicas);
    keys_.Set("parallelism.tensor_parallel_degree", spec_.tp);
    if (spec_.tp > 1) keys_.Set("parallelism.enable_sequence_parallel", PythonBool(spec_.sp));
    keys_.Set("parallelism.context_parallel_degree", spec_.cp);
    if (job_.experts) keys_.Set("parallelism.expert_parallel_degree", spec_.ep);
    keys_.Set("parallelism.pipeline_parallel_degree", spec_.pp);
    // Its default keeps a pipeline's weights gathered through the step, as its own runtime does.
    if (spec_.pp > 1 && spec_.zero == 3 && !job_.runtime.fsdp2()) {
      keys_.Set("parallelism.fsdp_reshard_after_forward", R"("always")");
    }
  }

  void Pipeline() {
    if (spec_.pp == 1) return;
    constexpr std::array kSchedules = {"Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble",
                                       "DualPipeV"};
    static_assert(kSchedules.size() == kScheduleNames.size());
    const bool plain = spec_.schedule == Schedule::k1F1B && spec_.vpp == 1;
    keys_.Set("parallelism.pipeline_parallel_schedule",
              JsonQuote(plain ? "1F1B" : kSchedules[static_cast<int>(spec_.schedule)]));
    keys_.Set("parallelism.num_pp_microbatches", spec_.micro_batches);
    keys_.Set("parallelism.pipeline_parallel_module_fqns_per_model_part",
              absl::StrCat("_stages(", absl::StrJoin(StageLayers(spec_, job_.layers), ", "), ")"));
    functions_.emplace_back(R"(def _stages(*counts):
    """The modules of stages with so many layers."""
    names = (f"layers.{index}" for index in range(sum(counts)))
    stages = [[next(names) for _ in range(count)] for count in counts]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "lm_head"]
    return stages
)");
  }

  absl::Status Training() {
    keys_.Set("training.max_context_length", "SEQ_LEN");
    keys_.Set("training.num_tokens_per_microbatch_per_dp_rank", tokens_);
    keys_.Set("training.num_tokens_per_train_step", SaturatingProduct(job_.plan.batch(), job_.seq));
    keys_.Set("training.disable_cuda_graphs", PythonBool(!Captures()));
    if (job_.dtype == "f32") keys_.Set("training.mixed_precision_param", R"("float32")");
    if (const Offload& offload = execution_.offload; offload != Offload{}) {
      keys_.Set("training.enable_cpu_offload", "True");
      keys_.Set("debug", R"(DebugConfig(distinct_seed_mesh_axes=["pp", "dp_shard"]))");
      if (offload.optimizer != offload.parameters) {
        job_.Warn("torchtitan offloads the optimizer and the parameters together, so it needs at ",
                  "most the memory predicted, and at least the time; offload=optimizer+parameters ",
                  "predicts it");
      }
    }
    if (job_.dtype == "f32" || execution_.gradient_type == DType::kF32) return absl::OkStatus();
    if (job_.plan.options().grad_dtype().empty()) {
      job_.Warn("torchtitan reduces gradients in float32, and the prediction is for 16 bits; it ",
                "will move more bytes");
      return absl::OkStatus();
    }
    keys_.Set("training.mixed_precision_reduce", R"("bfloat16")");
    const int64_t shards =
        spec_.tp * spec_.pp * (spec_.zero == 3 ? spec_.dp / spec_.replicate * spec_.cp : 1);
    return AddMemory(job_, 2 * TrainedElements(job_.plan) / static_cast<double>(shards),
                     "torchtitan reduces gradients in bf16 but keeps them in float32",
                     "plan without --grad-dtype");
  }

  bool Captures() {
    if (!execution_.cuda_graphs) return false;
    if (spec_.ep == 1 && execution_.offload == Offload{}) return true;
    job_.LeaveOut("cuda_graphs=1", "torchtitan needs ep=1 and offload=none for it");
    return false;
  }

  absl::Status Data() {
    const v1::LaunchOptions& options = job_.options;
    if (!options.checkpoints().empty()) {
      Constant("OUTPUTS", JsonQuote(options.checkpoints()));
      keys_.Set("dump_folder", "OUTPUTS");
      keys_.Set("checkpointer", "CheckpointManager.Config(last_save_model_only=False)");
    }
    if (options.data().empty()) {
      if (!options.tokenizer().empty()) {
        job_.Warn("--tokenizer is left out, since there is no --data");
      }
      functions_.emplace_back(kTitanRandomData);
      keys_.Set("tokenizer", "_NoTokenizer.Config()");
      keys_.Set("hf_assets_path", R"(".")");
      return absl::OkStatus();
    }
    if (job_.tokenizer.empty()) {
      return BadInput("--data needs --tokenizer, since the model was not named on the hub");
    }
    const std::string& revision = job_.plan.source().revision();
    Constant("DATA", JsonQuote(options.data()));
    Constant("TOKENIZER", JsonQuote(job_.tokenizer));
    Constant("REVISION",
             revision.empty() || !options.tokenizer().empty() ? "None" : JsonQuote(revision));
    functions_.emplace_back(kTitanTextData);
    keys_.Set("hf_assets_path", "_assets()");
    return absl::OkStatus();
  }

  void Recomputation() {
    const std::vector<int> layers = RecomputedLayers(job_);
    if (layers.empty()) {
      keys_.Set("activation_remat", "None");
      return;
    }
    std::string policy = "FullActivationRematConfig", arguments;
    if (spec_.recompute == Recompute::kSelective) {
      policy = "DefaultActivationRematConfig";
      job_.WarnOfSelective();
    } else if (spec_.recompute == Recompute::kPerOp) {
      policy = "ActivationRematConfig";
      arguments = R"(save_regions=["attention.inner_attention", "*.wqkv.linear", "*.w2.linear", )"
                  R"("*.tp_reduce", "*.dispatch", "*.combine"])";
      job_.Warn(
          "torchtitan 0.4 has one product for the gate and the up projection, and recomputes ",
          "both; so per-op needs at most the memory predicted, and at least the time");
    }
    if (std::ssize(layers) < job_.layers) {
      Constant("RECOMPUTED", absl::StrCat("{", absl::StrJoin(layers, ", "), "}"));
      functions_.push_back(absl::StrFormat(kTitanSomeLayers, policy));
      policy = "_SomeLayers";
    }
    keys_.Set("activation_remat", absl::StrCat(policy, "(", arguments, ")"));
  }

  void Kernels() {
    std::string loss = "CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE)";
    if (execution_.linear_loss) {
      loss = absl::StrFormat("ChunkedLossWrapper.Config(loss_fn=%s, num_chunks=%d)", loss,
                             std::gcd<int64_t, int64_t>(kLossChunks, tokens_ / spec_.cp));
    }
    keys_.Set("loss", loss);
    if (!execution_.compile) Change("model.local_compile_regions = []");
    if (execution_.recipe == Recipe::kWide) return;
    const char* recipe = execution_.recipe == Recipe::kMxFp8 ? "MXFP8" : "NVFP4";
    Change("model = ", recipe,
           R"(LinearConverter.Config(fqns=[".wq", ".wkv_b", ".wo", ".w13", ".w2"]))",
           ".build().convert(model)");
    if (job_.experts) {
      Change("model = ", recipe,
             "GroupedLinearConverter.Config(pad_multiple=128).build().convert(model)");
    }
    job_.Warn("torchtitan's ", FactsOf(execution_.recipe).name, " needs a torchao newer than 0.18");
  }

  void Overlaps() {
    const Overlap& overlap = execution_.overlap;
    const bool wide = execution_.recipe == Recipe::kWide;
    if (overlap.tp && spec_.tp > 1 && spec_.sp && wide) {
      Change("AsyncTensorParallelTransform(enable_sequence_parallel=True, ",
             "disable_inplace_wgrad_accum=True).transform(model)");
    } else if (overlap.tp && spec_.tp > 1) {
      job_.LeaveOut("overlap=tp", "torchtitan needs sp=1 and bf16 for it");
    }
    if (spec_.ep > 1 && job_.runtime.dispatches_once() && wide) {
      Change("TokenDispatcherTransform(dispatcher=DeepEPTokenDispatcher, num_max_tokens_per_rank=",
             tokens_ / (spec_.cp * spec_.tp), ").transform(model)");
      job_.Warn("it needs the package DeepEP 2, which its runtime assumes");
    } else if (spec_.ep > 1 && job_.runtime.dispatches_once()) {
      job_.LeaveOut("DeepEP", "it is exported only in bf16");
    }
    if (overlap.ep && spec_.ep > 1) job_.LeaveOut("overlap=ep", "torchtitan has no setting for it");
    if (job_.states_overlap && (!overlap.dp || (!overlap.pp && spec_.pp > 1))) {
      job_.Warn("torchtitan always has overlap=dp+pp");
    }
    if (execution_.transfers.bucket_bytes) {
      job_.Warn("bucket is left out: torchtitan gathers and reduces one layer at a time");
    }
  }

  absl::Status ContextParallelism() {
    if (spec_.cp == 1) return absl::OkStatus();
    const bool ulysses = spec_.cp_mode == ContextMode::kUlysses;
    const char* kind = ulysses ? "Ulysses" : "AllGatherKV";
    std::string map = absl::StrCat("FlexInnerAttention: ", kind, "FlexInnerAttention");
    if (model_.latent.kv_rank > 0) {
      map = absl::StrCat("MLAAttention: ", kind, ulysses ? "MLAAttention" : "MLAFlexAttention");
    } else if (model_.window > 0) {
      absl::StrAppend(&map, ", SlidingWindowFlexInnerAttention: ", kind,
                      "SlidingWindowFlexInnerAttention");
    }
    Change("ContextParallelTransform(inner_attention_map={", map, "}).transform(model)");
    if (ulysses) return absl::OkStatus();
    keys_.Set("parallelism.context_parallel_load_balancer", "HeadTailCPLoadBalancer.Config()");
    if (job_.runtime.ring_attention()) {
      job_.LeaveOut("the ring of keys and values", "torchtitan 0.4 gathers them before attention");
    }
    const int64_t keeping =
        job_.layers -
        (spec_.recompute == Recompute::kFull ? std::ssize(RecomputedLayers(job_)) : 0);
    if (keeping == 0 || model_.family.empty()) return absl::OkStatus();
    const double others = static_cast<double>(tokens_) * (1 - 1 / static_cast<double>(spec_.cp));
    const auto width = static_cast<double>(model_.KeyValueWidth()) / static_cast<double>(spec_.tp);
    return AddMemory(job_, 2 * others * width * static_cast<double>(keeping),
                     "torchtitan keeps the gathered keys and values for the backward pass",
                     "use recompute=full or cp_mode=ulysses");
  }

  TrainerJob& job_;
  const LayoutSpec& spec_;
  const Execution& execution_;
  const TorchtitanModel model_;
  const int64_t tokens_;  // Of a micro-batch.
  KeyedSettings keys_;
  std::string constants_, changes_;
  std::vector<std::string> functions_;
};

// Without a config and a launcher, it has no family, and the user writes `_model`.
absl::StatusOr<TorchtitanModel> TitanModelOf(TrainerJob& job) {
  if (!job.has_model() && !job.launches() && job.seq > 0) {
    job.Warn("the plan does not hold its model's config, so the recipe builds no model; export ",
             "with --model, or fill in _model");
    SW_ASSIGN_OR_RETURN(const JobFacts facts, FactsOf(job));
    return TorchtitanModel{.vocabulary = facts.vocabulary};
  }
  SW_RETURN_IF_ERROR(job.NeedModel());
  absl::StatusOr<TorchtitanModel> model = TorchtitanModel::From(job.config, job.seq);
  if (!model.ok()) {
    return BadInput(model.status().message(), "; export for accelerate or deepspeed, or give a ",
                    "recipe of your own the layout ", job.settings.layout());
  }
  if (model->layers != job.layers) {
    return BadInput("it has ", job.layers, " layers, but its model's config has ", model->layers);
  }
  return model;
}

}  // namespace

absl::StatusOr<v1::FrameworkSettings> ToTorchtitan(const v1::Plan& plan,
                                                   const v1::LaunchOptions& options) {
  SW_ASSIGN_OR_RETURN(TrainerJob job, TrainerJob::From(plan, options, "torchtitan"));
  SW_RETURN_IF_ERROR(CheckRuns(Trainer::kTorchtitan, job));
  SW_ASSIGN_OR_RETURN(TorchtitanModel model, TitanModelOf(job));
  SW_ASSIGN_OR_RETURN(const std::string recipe, TitanRecipe(job, std::move(model)).Write());
  Launch launch{.files = {{"recipe.py", recipe}},
                .program = {"-m", "torchtitan.train"},
                .arguments = {{"--module", "recipe"}, {"--config", "config"}},
                .image = "torchtitan:0.4.0"};
  launch.environment = {{"PYTORCH_ALLOC_CONF", "expandable_segments:True"}};
  launch.notes = {"The weights start random."};
  if (options.data().empty()) {
    launch.notes.emplace_back("It trains on random tokens. For your own text, export with --data.");
  }
  if (options.checkpoints().empty()) {
    launch.notes.emplace_back("It saves nothing. For that, export with --checkpoints.");
  }
  const LaunchSite& site = job.site;
  std::string text = absl::StrFormat(
      kTitanUsage,
      site.nodes == 1
          ? absl::StrCat("--nproc-per-node ", site.devices_per_node)
          : absl::StrFormat("--nnodes %d --nproc-per-node %d --node-rank RANK --master-addr HOST",
                            site.nodes, site.devices_per_node));
  text += job.Comments(kTitanVersion);
  for (const std::string& note : launch.notes) text += CommentLine(note);
  return std::move(job).Finish(kTitanVersion, text + recipe, std::move(launch));
}

}  // namespace shardwright
