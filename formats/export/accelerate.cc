// The YAML config of `accelerate launch`.
#include "base/status.h"
#include "formats/export/exporters.h"
#include "formats/export/trainer_file.h"
#include "formats/import/huggingface/config.h"

namespace shardwright {
namespace {

constexpr std::string_view kAccelerateVersion = "Accelerate 1.16";

// With tensor parallelism, transformers shards the model as it loads it.
bool UsesFsdp(const TrainerJob& job) {
  const LayoutSpec& spec = job.spec;
  return spec.tp == 1 && spec.zero > 0 && spec.dp / spec.replicate * spec.cp > 1;
}

absl::Status CheckAccelerateRuns(const TrainerJob& job) {
  SW_RETURN_IF_ERROR(CheckScriptRuns(job));
  const LayoutSpec& spec = job.spec;
  const Offload& offload = job.execution.offload;
  if (spec.zero == 1 && spec.dp * spec.cp > 1) {
    return BadInput("Accelerate's FSDP has no zero=1; use zero=2, or export for deepspeed");
  }
  if (spec.cp > 1 && (spec.cp_mode != ContextMode::kRing || spec.zero == 0 || spec.tp > 1 ||
                      (spec.replicate > 1 && spec.replicate == spec.dp))) {
    return BadInput("Accelerate has context parallelism only with cp_mode=ring, tp=1, zero=2 or ",
                    "zero=3, and replicate below dp");
  }
  if (spec.tp > 1 && (spec.zero == 2 || offload != Offload{})) {
    return BadInput("Accelerate has tensor parallelism only with zero=0 or zero=3, and no offload");
  }
  if (offload != Offload{} && !UsesFsdp(job)) {
    return BadInput("Accelerate offloads only what FSDP shards among ranks; use zero=3, or export ",
                    "for deepspeed");
  }
  if (offload.activations && std::ssize(RecomputedLayers(job)) < job.layers) {
    return BadInput("Accelerate has offload=activations only with recompute=full");
  }
  if (const Recipe recipe = job.execution.recipe; recipe > Recipe::kFp8) {
    return BadInput("Accelerate's config has no ", FactsOf(recipe).name, "; use --dtype fp8");
  }
  return absl::OkStatus();
}

void SetAccelerateFsdp(TrainerJob& job, KeyedSettings& file) {
  const Offload& offload = job.execution.offload;
  file.Set("fsdp_config.fsdp_version", 2);
  file.Set("fsdp_config.fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP");
  file.SetFlag("fsdp_config.fsdp_reshard_after_forward", job.spec.zero != 2);
  file.SetFlag("fsdp_config.fsdp_activation_checkpointing", !RecomputedLayers(job).empty());
  if (offload.activations) file.SetFlag("fsdp_config.fsdp_activation_checkpointing_offload", true);
  file.SetFlag("fsdp_config.fsdp_offload_params", offload.optimizer || offload.parameters);
  file.SetFlag("fsdp_config.fsdp_cpu_ram_efficient_loading", true);
  file.Set("fsdp_config.fsdp_state_dict_type", "SHARDED_STATE_DICT");
  if (offload.optimizer != offload.parameters) {
    job.Warn("FSDP offloads the optimizer and the parameters together, so it needs at most the ",
             "memory predicted, and at least the time");
  }
  if (job.spec.zero == 2 && job.spec.micro_batches > 1) {
    job.Warn("FSDP gathers the weights for each micro-batch, so the step will take longer than is ",
             "predicted for zero=2");
  }
  if (!job.has_model()) {
    job.Warn("unless the model is one of transformers, name the class of its layers in ",
             "fsdp_transformer_layer_cls_to_wrap");
  }
}

absl::Status SetAccelerateMesh(TrainerJob& job, KeyedSettings& file) {
  const LayoutSpec& spec = job.spec;
  const int64_t replicas = spec.zero == 0 ? spec.dp : spec.replicate;
  if (spec.tp * spec.cp == 1 && (replicas == 1 || !UsesFsdp(job))) return absl::OkStatus();
  const std::string prefix = "parallelism_config.parallelism_config_";
  // Where transformers makes the replicas, Trainer counts them among the shards.
  const int64_t stated = spec.tp > 1 ? 1 : replicas;
  file.Set(prefix + "dp_replicate_size", stated);
  file.Set(prefix + "dp_shard_size", spec.dp / stated);
  file.Set(prefix + "tp_size", spec.tp);
  file.Set(prefix + "cp_size", spec.cp);
  if (spec.cp > 1) {
    file.Set(prefix + "cp_comm_strategy", job.runtime.ring_attention() ? "alltoall" : "allgather");
    job.Warn("your script must use sdpa attention with no padding or packing, inside ",
             "accelerator.maybe_context_parallel, as Trainer does");
  }
  if (spec.tp == 1) return absl::OkStatus();
  job.Warn("your script must load the model with distributed_config=DistributedConfig(tp_size=",
           spec.tp, ", fsdp_size=", spec.dp / replicas, ", dp_replicate_size=", replicas,
           spec.dp > 1 && job.dtype == "bf16" ? ", fsdp_mixed_precision=True)" : ")");
  // The scores in bf16 and in fp32, their logarithms, and one gradient.
  constexpr double kBytesOfScore = 14;
  const auto vocabulary =
      static_cast<double>(huggingface::Config(job.config).Size("vocab_size", 1));
  const double scores = static_cast<double>(spec.micro) * static_cast<double>(job.seq) * vocabulary;
  return AddMemory(job, kBytesOfScore * scores * (1 - 1 / static_cast<double>(spec.tp)),
                   "transformers gathers the whole logits", "use tp=1, or a smaller micro");
}

absl::StatusOr<v1::FrameworkSettings> WriteAccelerate(TrainerJob job) {
  SW_RETURN_IF_ERROR(CheckAccelerateRuns(job));
  const LayoutSpec& spec = job.spec;
  const bool fsdp = UsesFsdp(job);
  const bool fp8 = job.execution.recipe == Recipe::kFp8;
  const int64_t ranks = job.site.nodes * job.site.devices_per_node;
  Launch launch = ScriptLaunch(job, fsdp);
  KeyedSettings file;
  file.Set("compute_environment", "LOCAL_MACHINE");
  file.Set("distributed_type", fsdp ? "FSDP" : ranks > 1 ? "MULTI_GPU" : "\"NO\"");
  file.Set("num_machines", job.site.nodes);
  file.Set("num_processes", ranks);
  file.Set("machine_rank", 0);
  file.Set("rdzv_backend", "static");
  file.SetFlag("same_network", true);
  const char* narrow = job.dtype == "f16" ? "fp16" : fp8 ? "fp8" : "bf16";
  file.Set("mixed_precision", job.dtype == "f32" ? "\"no\"" : narrow);
  if (fp8) {
    file.Set("fp8_config.backend", "AO");
    file.SetFlag("fp8_config.enable_fsdp_float8_all_gather",
                 fsdp && job.runtime.gathers_narrow_weights());
  }
  if (job.execution.compile) {
    file.Set("dynamo_config.dynamo_backend", "INDUCTOR");
    file.SetFlag("dynamo_config.dynamo_use_regional_compilation", true);
  }
  if (fsdp) SetAccelerateFsdp(job, file);
  SW_RETURN_IF_ERROR(SetAccelerateMesh(job, file));
  if (spec.micro_batches > 1 && spec.zero > 0 && (fsdp || spec.dp > spec.replicate)) {
    job.Warn("your script must accumulate with sync_each_batch=True, or each rank keeps the whole ",
             "gradients");
    launch.arguments.push_back(
        {"--accelerator_config", R"({"gradient_accumulation_kwargs": {"sync_each_batch": true}})"});
  }
  if (!fsdp && spec.tp == 1 && ranks > 1) {
    // Beside the gradients, which are in fp32 under autocast.
    const double bytes = sizeof(float) * TrainedElements(job.plan);
    SW_RETURN_IF_ERROR(AddMemory(job, bytes, "DDP reduces a copy of the gradients, in fp32",
                                 "use zero=2 or zero=3"));
  }
  if (job.execution.transfers.bucket_bytes) {
    job.Warn("bucket is left out: the file has no such key");
  }
  launch.files = {{"accelerate.yaml", file.ToYaml()}};
  launch.environment = {
      {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS", absl::StrCat(spec.micro_batches)}};
  launch.starter = {"accelerate",          "launch",
                    "--config_file",       Word::File("accelerate.yaml"),
                    "--machine_rank",      Word::Variable("NODE_RANK"),
                    "--main_process_ip",   Word::Variable("MASTER_ADDR"),
                    "--main_process_port", Word::Variable("MASTER_PORT")};
  std::string text = job.Comments(kAccelerateVersion);
  if (job.site.nodes > 1) {
    text += "# On each node, add --machine_rank, --main_process_ip and --main_process_port.\n";
  }
  return std::move(job).Finish(kAccelerateVersion, text + file.ToYaml(), std::move(launch));
}

}  // namespace

absl::StatusOr<v1::FrameworkSettings> ToAccelerate(const v1::Plan& plan,
                                                   const v1::LaunchOptions& options) {
  return WriteBestLayout(plan, options, "accelerate", WriteAccelerate);
}

}  // namespace shardwright
