// DeepSpeed's JSON config. It has no optimizer, which would override the script's.
#include <algorithm>

#include "base/limits.h"
#include "base/status.h"
#include "formats/export/exporters.h"
#include "formats/export/trainer_file.h"
#include "formats/text/plan_terms.h"

namespace shardwright {
namespace {

absl::Status CheckDeepSpeedRuns(const TrainerJob& job) {
  SW_RETURN_IF_ERROR(CheckScriptRuns(job));
  const LayoutSpec& spec = job.spec;
  const Execution& execution = job.execution;
  if (spec.cp > 1) {
    return BadInput("DeepSpeed's config cannot turn on context parallelism; use cp=1, or export ",
                    "for accelerate");
  }
  if (execution.recipe != Recipe::kWide) {
    return BadInput("DeepSpeed has no ", FactsOf(execution.recipe).name, "; use --dtype bf16");
  }
  if (execution.moment_type != DType::kF32) {
    return BadInput("DeepSpeed has moments in bf16 only without master weights in fp32; plan ",
                    "without --optimizer-state");
  }
  const v1::Optimizer optimizer = job.plan.options().optimizer();
  if (optimizer == v1::OPTIMIZER_MUON || optimizer == v1::OPTIMIZER_ADAFACTOR) {
    return BadInput("DeepSpeed flattens the matrices that ", OptimizerName(optimizer),
                    " needs whole; use --optimizer adamw, or export for accelerate");
  }
  if (execution.offload.activations) {
    return BadInput("DeepSpeed's config has no offload=activations");
  }
  if (execution.offload.parameters && spec.zero != 3) {
    return BadInput("DeepSpeed has offload=parameters only with zero=3");
  }
  return absl::OkStatus();
}

void SetDeepSpeedZero(TrainerJob& job, bool wide_gradients, KeyedSettings& file) {
  const LayoutSpec& spec = job.spec;
  const Execution& execution = job.execution;
  int stage = spec.zero;
  if (stage == 0 && (wide_gradients || execution.offload.optimizer)) {
    stage = 1;
    job.Warn(
        "zero=0 is exported as stage 1, without which DeepSpeed has neither gradients in fp32 ",
        "nor offload");
  }
  file.Set("zero_optimization.stage", stage);
  if (stage == 0) {
    if (execution.overlap.dp && spec.dp > 1) job.LeaveOut("overlap=dp", "stage 0 does not overlap");
    return;
  }
  file.SetFlag("zero_optimization.overlap_comm", execution.overlap.dp);
  // In elements: about a layer, as in a plan. It holds several buckets, by default of 5e8.
  double bucket = std::min(TrainedElements(job.plan) / std::max(job.layers, 1), 5e8);
  if (const std::optional<double> bytes = execution.transfers.bucket_bytes; bytes > 0) {
    bucket = *bytes / (wide_gradients || job.dtype == "f32" ? 4 : 2);
  }
  // Its own runtime is estimated with that default.
  if (execution.transfers.bucket_bytes || job.runtime.name() != "megatron-deepspeed") {
    file.Set("zero_optimization.reduce_bucket_size", std::max<int64_t>(SaturatingCast(bucket), 1));
  }
  if (stage == 3) {
    file.SetFlag("zero_optimization.stage3_gather_16bit_weights_on_model_save", true);
  }
  if (stage == 3 && spec.replicate > 1 && spec.replicate < spec.dp) {
    file.Set("zero_optimization.zero_hpz_partition_size", spec.dp / spec.replicate);
  }
  if (spec.replicate > 1) {
    job.Warn("DeepSpeed has no replicate=", spec.replicate, ": it shards over all ", spec.dp,
             " ranks",
             stage == 3 && spec.replicate < spec.dp ? ", with hpZ for the backward pass" : "",
             ", so it needs at most the memory predicted, and at least the time");
  }
  constexpr std::string_view kHost = R"({"device": "cpu", "pin_memory": true})";
  if (execution.offload.parameters) file.Set("zero_optimization.offload_param", kHost);
  if (execution.offload.optimizer) {
    file.Set("zero_optimization.offload_optimizer", kHost);
    job.Warn("DeepSpeed updates on the host: pass it DeepSpeedCPUAdam, as Trainer does");
  }
  if (job.plan.options().optimizer() >= v1::OPTIMIZER_SGD) {
    file.SetFlag("zero_allow_untested_optimizer", true);
    if (execution.offload.optimizer) file.SetFlag("zero_force_ds_cpu_optimizer", false);
  }
}

absl::StatusOr<v1::FrameworkSettings> WriteDeepSpeed(TrainerJob job) {
  SW_RETURN_IF_ERROR(CheckDeepSpeedRuns(job));
  const LayoutSpec& spec = job.spec;
  Launch launch = ScriptLaunch(job, false);
  KeyedSettings file;
  // It checks this against all the ranks, before it has made the groups of tensor parallelism.
  if (spec.tp == 1) file.Set("train_batch_size", job.plan.batch());
  file.Set("train_micro_batch_size_per_gpu", spec.micro);
  file.Set("gradient_accumulation_steps", spec.micro_batches);
  file.Set("gradient_clipping", "1.0");
  const bool narrow = job.dtype != "f32";
  const bool wide_gradients = narrow && job.execution.gradient_type == DType::kF32;
  if (narrow) {
    const std::string type = job.dtype == "f16" ? "fp16" : "bf16";
    file.SetFlag(type + ".enabled", true);
    launch.arguments.push_back({"--" + type});
  }
  if (wide_gradients) {
    file.Set("data_types.grad_accum_dtype", "\"fp32\"");
    file.Set("communication_data_type", "\"fp32\"");
  }
  SetDeepSpeedZero(job, wide_gradients, file);
  if (spec.tp > 1) {
    file.Set("tensor_parallel.autotp_size", spec.tp);
    file.SetFlag("tensor_parallel.vocab_parallel_lm_head", true);
    file.SetFlag("tensor_parallel.vocab_parallel_embedding", true);
    job.Warn("your script must give each ", spec.tp, " consecutive ranks the same samples, as ",
             "Trainer does");
  }
  if (job.execution.compile) {
    job.Warn("your script must compile the model");
    launch.arguments.push_back({"--torch_compile"});
  }
  const std::string text = file.ToJson();
  launch.files = {{"ds_config.json", text}};
  launch.arguments.push_back({"--deepspeed", Word::File("ds_config.json")});
  launch.image = "huggingface/transformers-pytorch-deepspeed-latest-gpu";
  return std::move(job).Finish("DeepSpeed 0.20", text, std::move(launch));
}

}  // namespace

absl::StatusOr<v1::FrameworkSettings> ToDeepSpeed(const v1::Plan& plan,
                                                  const v1::LaunchOptions& options) {
  return WriteBestLayout(plan, options, "deepspeed", WriteDeepSpeed);
}

}  // namespace shardwright
