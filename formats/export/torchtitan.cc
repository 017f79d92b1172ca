#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "formats/export/exporters.h"
#include "formats/export/trainer_job.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {
namespace {

absl::Status CheckTorchtitanLayout(const LayoutSpec& spec) {
  const bool alone = spec.tp * spec.pp * spec.cp * spec.ep == 1;
  if (spec.zero != 3 && (spec.zero != 0 || !alone)) {
    return BadInput("torchtitan has zero=3, and zero=0 only with dp alone");
  }
  if (spec.tp > 1 && !spec.sp) return BadInput("torchtitan's tensor parallelism has sp=1");
  if (spec.cp > 1 && spec.cp_mode != ContextMode::kRing) {
    return BadInput("torchtitan's context parallelism has cp_mode=ring");
  }
  if (spec.micro_batches < spec.pp) {
    return BadInput("torchtitan needs a micro-batch for each of pp");
  }
  if (spec.schedule == Schedule::kZeroBubble && spec.vpp == 1) {
    return BadInput("torchtitan's zero-bubble schedule needs vpp above 1");
  }
  if (spec.recompute_layers > 0 ||
      (spec.recompute_every > 1 && spec.recompute != Recompute::kFull)) {
    return BadInput(
        "torchtitan recomputes some layers only as recompute=full with recompute_every");
  }
  if (spec.recompute > Recompute::kPerOp) {
    return BadInput("torchtitan recomputes no named modules; plan with recompute=per-op or full");
  }
  return absl::OkStatus();
}

absl::Status CheckTorchtitanSettings(const TrainerJob& job) {
  const Execution& execution = job.execution;
  if (const LayoutSpec& spec = job.spec;
      job.experts && spec.expert_tp() != spec.tp && (spec.ep == 1 || spec.expert_tp() != 1)) {
    return BadInput("torchtitan has etp equal to tp, or etp=1 with ep above 1");
  }
  if (job.sgd) return BadInput("torchtitan has no SGD; plan with --optimizer adamw");
  if (job.dtype == "f16") return BadInput("torchtitan has no f16; plan with --dtype bf16");
  if (execution.recipe == Recipe::kNvFp4) {
    return BadInput("torchtitan has no nvfp4; plan with --dtype mxfp8");
  }
  const bool float8 = execution.recipe == Recipe::kFp8 || execution.recipe == Recipe::kFp8Rowwise;
  if (float8 && job.experts && job.spec.pp * job.spec.cp > 1) {
    return BadInput("torchtitan has experts in fp8 only with pp=1 and cp=1");
  }
  if (execution.moment_type != DType::kF32) {
    return BadInput("torchtitan keeps moments in fp32; plan without --optimizer-state");
  }
  if (execution.offload.activations) {
    return BadInput("torchtitan has no offload=activations; plan without it");
  }
  if (execution.offload != Offload{} && job.spec.zero != 3) {
    return BadInput("torchtitan offloads only with zero=3");
  }
  return absl::OkStatus();
}

std::string TrainingTable(TrainerJob& job) {
  const LayoutSpec& spec = job.spec;
  if (job.dtype != "f32" && job.execution.gradient_type != DType::kF32) {
    job.Warn("torchtitan keeps and reduces gradients in float32, and the prediction is for 16 ",
             "bits; it will move more bytes");
  }
  std::string text = absl::StrFormat(
      "\n[training]\nglobal_batch_size = %d\nlocal_batch_size = %d\n"
      "mixed_precision_param = \"%s\"\n",
      job.plan.batch(), spec.micro * (spec.pp > 1 ? spec.micro_batches : 1),
      job.dtype == "f32" ? "float32" : "bfloat16");
  if (const int64_t seq = job.plan.options().seq(); seq > 0) {
    absl::StrAppend(&text, "seq_len = ", seq, "\n");
  }
  const Offload& offload = job.execution.offload;
  if (offload.optimizer != offload.parameters) {
    job.Warn(
        "torchtitan offloads the optimizer and the parameters together, so it needs at most ",
        "the memory predicted, and at least the time; offload=optimizer+parameters predicts it");
  }
  return text + (offload == Offload{} ? "" : "enable_cpu_offload = true\n");
}

std::string PipelineKeys(const TrainerJob& job) {
  constexpr std::array kSchedules = {"Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble",
                                     "DualPipeV"};
  static_assert(kSchedules.size() == kScheduleNames.size());
  const LayoutSpec& spec = job.spec;
  const bool plain = spec.schedule == Schedule::k1F1B && spec.vpp == 1;
  std::string text = absl::StrFormat(
      "pipeline_parallel_schedule = \"%s\"\npipeline_parallel_microbatch_size = %d\n"
      "module_fqns_per_model_part = [\n",
      plain ? "1F1B" : kSchedules[static_cast<int>(spec.schedule)], spec.micro);
  const std::vector<int> layers = StageLayers(spec, job.layers);
  for (int s = 0, layer = 0; s < job.stages(); ++s) {
    std::vector<std::string> names;
    if (s == 0) names.emplace_back("tok_embeddings");
    for (int i = layers[s]; i > 0; --i) {
      names.push_back(absl::StrCat("layers.", layer++));
    }
    if (s + 1 == job.stages()) names.insert(names.end(), {"norm", "output"});
    absl::StrAppend(&text, "  [\"", absl::StrJoin(names, "\", \""), "\"],\n");
  }
  return text + "]\n";
}

std::string OverlapKeys(TrainerJob& job) {
  const LayoutSpec& spec = job.spec;
  const Overlap& overlap = job.execution.overlap;
  std::string text;
  if (overlap.tp && spec.tp > 1) {
    if (job.execution.compile) {
      text = "enable_async_tensor_parallel = true\n";
    } else {
      job.LeaveOut("overlap=tp", "torchtitan needs compile=1 for it");
    }
  }
  const bool dual = spec.schedule == Schedule::kDualPipeV;
  const bool pairs = overlap.ep && dual && spec.recompute == Recompute::kNone;
  if (spec.ep > 1 && dual) {
    absl::StrAppendFormat(&text, "pipeline_parallel_expert_parallel_overlap = %v\n", pairs);
  }
  if (spec.ep > 1 && overlap.ep && !pairs) {
    job.LeaveOut("overlap=ep", "torchtitan needs schedule=dualpipev and recompute=none for it");
  }
  if (job.states_overlap && (!overlap.dp || (!overlap.pp && spec.pp > 1))) {
    job.Warn("torchtitan always has overlap=dp+pp");
  }
  return text;
}

std::string ParallelismTable(TrainerJob& job) {
  const LayoutSpec& spec = job.spec;
  const v1::Runtime& runtime = job.plan.runtime();
  const int64_t replicas = spec.zero == 3 ? spec.replicate : spec.dp;
  // Its default keeps a pipeline's weights gathered through the step.
  const bool stays_gathered = runtime.fsdp2() && spec.pp > 1;
  std::string text = absl::StrFormat(
      "\n[parallelism]\ndata_parallel_replicate_degree = %d\ndata_parallel_shard_degree = %d\n"
      "fsdp_reshard_after_forward = \"%s\"\ntensor_parallel_degree = %d\n"
      "context_parallel_degree = %d\npipeline_parallel_degree = %d\n",
      replicas, spec.dp / replicas, stays_gathered ? "default" : "always", spec.tp, spec.cp,
      spec.pp);
  if (spec.cp > 1 && runtime.ring_attention()) {
    text += "context_parallel_rotate_method = \"alltoall\"\n";
  }
  if (job.experts) {
    absl::StrAppendFormat(&text,
                          "expert_parallel_degree = %d\nexpert_tensor_parallel_degree = %d\n",
                          spec.ep, spec.ep > 1 ? spec.expert_tp() : 1);
  }
  if (runtime.dispatches_once() && spec.ep > 1) {
    if (spec.expert_tp() == 1) {
      text += "expert_parallel_comm_backend = \"deepep\"\n";
    } else {
      job.LeaveOut("DeepEP", "torchtitan needs etp=1 for it");
    }
  }
  text += OverlapKeys(job);
  return spec.pp > 1 ? text + PipelineKeys(job) : text;
}

std::string CheckpointTable(TrainerJob& job) {
  const Recompute level = job.spec.recompute;
  const std::string table = "\n[activation_checkpoint]\nmode = ";
  if (level == Recompute::kNone) return table + "\"none\"\n";
  if (const int every = job.spec.recompute_every; every > 1) {
    return absl::StrCat(table, "\"selective\"\nselective_ac_option = \"", every, "\"\n");
  }
  if (level == Recompute::kFull) return table + "\"full\"\n";
  if (level == Recompute::kSelective) job.WarnOfSelective();
  return table + "\"selective\"\nselective_ac_option = \"op\"\n";
}

std::string QuantizeTables(const TrainerJob& job) {
  const Recipe recipe = job.execution.recipe;
  if (recipe == Recipe::kWide) return "";
  const char* kind = recipe == Recipe::kMxFp8 ? "mx" : "float8";
  const std::string linear = absl::StrCat("quantize.linear.", kind);
  const std::string grouped = absl::StrCat("quantize.grouped_mm.", kind);
  std::string text = absl::StrFormat(
      "\n[model]\nconverters = [\"%s%s\"]\n\n[%s]\nfilter_fqns = [\"output%s\"]\n", linear,
      job.experts ? "\", \"" + grouped : "", linear, job.experts ? "\", \"router.gate" : "");
  if (recipe == Recipe::kFp8Rowwise) text += "recipe_name = \"rowwise\"\n";
  if (recipe == Recipe::kFp8 && job.plan.runtime().gathers_narrow_weights()) {
    text +=
        "enable_fsdp_float8_all_gather = true\nprecompute_float8_dynamic_scale_for_fsdp = true\n";
  }
  if (job.experts) absl::StrAppend(&text, "\n[", grouped, "]\nfqns = [\"experts\"]\n");
  return text;
}

}  // namespace

absl::StatusOr<v1::FrameworkSettings> ToTorchtitan(const v1::Plan& plan,
                                                   const v1::LaunchOptions& options) {
  SW_ASSIGN_OR_RETURN(TrainerJob job, TrainerJob::From(plan, options, "torchtitan"));
  SW_RETURN_IF_ERROR(CheckTorchtitanLayout(job.spec));
  SW_RETURN_IF_ERROR(CheckTorchtitanSettings(job));
  std::string text = TrainingTable(job);
  text += ParallelismTable(job);
  text += CheckpointTable(job);
  if (job.execution.compile) text += "\n[compile]\nenable = true\n";
  if (job.execution.cuda_graphs) job.LeaveOut("cuda_graphs=1", "torchtitan has no setting for it");
  if (job.execution.transfers.bucket_bytes) {
    job.Warn("bucket is left out: torchtitan gathers and reduces one layer at a time");
  }
  text += QuantizeTables(job);
  return std::move(job).Finish("torchtitan 0.2", job.Comments("torchtitan 0.2") + text, {});
}

}  // namespace shardwright
