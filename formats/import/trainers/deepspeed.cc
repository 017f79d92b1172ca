// DeepSpeed's JSON, and the batch that it states in three ways.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "formats/import/trainers/setup.h"

namespace shardwright::trainers {
namespace {

void ReadZeroOffload(const Settings& config, Setup& setup) {
  std::vector<std::string_view> kinds;
  const auto read = [&](std::string_view kind, const std::string& group, std::string_view legacy) {
    const std::string key = group + ".device";
    const std::string device = setup.Text(config, key, "offload").value_or("none");
    if (device == "none" && !setup.On(config, legacy, "offload")) return;
    kinds.push_back(kind);
    if (device == "nvme") {
      setup.Warn(key,
                 " is nvme; it is estimated as the host's memory, which is faster and smaller");
    } else if (device != "none" && device != "cpu") {
      setup.Refuse(*config.Find(key), "none, cpu or nvme");
    }
  };
  const int stage = setup.LayoutInForce().OrDefaults().zero;
  if (stage > 0) {
    read("optimizer", "zero_optimization.offload_optimizer", "zero_optimization.cpu_offload");
  }
  if (stage == 3) {
    read("parameters", "zero_optimization.offload_param",
         "zero_optimization.cpu_offload_param|zero_optimization.cpu_offload_params");
  }
  if (const std::string ratio = config.Value("zero_optimization.offload_optimizer.ratio");
      !kinds.empty() && !ratio.empty() && ratio != "1" && ratio != "1.0") {
    setup.LeaveOut(config, {"zero_optimization.offload_optimizer.ratio"});
  }
  if (setup.On(config, "activation_checkpointing.cpu_checkpointing", "offload")) {
    kinds.emplace_back("activations");
  }
  if (!kinds.empty()) setup.SetKey("offload", absl::StrJoin(kinds, "+"));
}

void ReadZero(const Settings& config, Setup& setup) {
  constexpr std::string_view kStage = "zero_optimization.stage";
  const int64_t stage = setup.Count(config, kStage, "zero", 0)
                            .value_or(setup.On(config, "zero_optimization", "zero") ? 1 : 0);
  if (Keyword(config.Value(kStage)) == "auto" && !setup.Gives("zero")) {
    setup.Fail(kStage, " is \"auto\"; give --layout with the key zero");
  }
  if (stage > 3) return setup.Refuse(*config.Find(kStage), "0, 1, 2 or 3");
  if (!setup.Gives("zero") || setup.Known(config, kStage, "") != nullptr) setup.layout.zero = stage;
  const int zero = setup.LayoutInForce().OrDefaults().zero;
  const bool overlaps =
      zero > 0 &&
      setup.Switch(config, "zero_optimization.overlap_comm", "overlap").value_or(zero == 3);
  setup.SetKey("overlap", overlaps ? "dp" : "none");
  constexpr int64_t kUsualElements = 500'000'000, kLeastBytes = 1 << 10,
                    kMostBytes = int64_t{1} << 40;
  if (const auto elements =
          setup.Count(config, "zero_optimization.reduce_bucket_size", "bucket", 0);
      zero > 0 && elements && *elements != kUsualElements) {
    const v1::JobOptions options = setup.OptionsInForce();
    const int64_t each =
        options.dtype().ends_with("32") || options.grad_dtype().ends_with("32") ? 4 : 2;
    setup.layout.bucket = std::clamp(*elements * each, kLeastBytes, kMostBytes);
  }
  for (const std::string_view key :
       {"zero_optimization.mics_shard_size", "zero_optimization.zero_hpz_partition_size"}) {
    const int64_t group = setup.Count(config, key, "replicate", -1).value_or(0);
    if (zero < 3 || group < 2 || group >= setup.DataRanks()) continue;
    if (setup.DataRanks() % group != 0) {
      setup.Refuse(*config.Find(key),
                   absl::StrCat("a divisor of the ", setup.DataRanks(), " ranks"));
    }
    setup.layout.replicate = setup.DataRanks() / group;
    if (!absl::StrContains(key, "hpz")) continue;
    setup.Warn(key, " is estimated as replicate=", setup.DataRanks() / group,
               ", which needs more memory, and less time");
  }
  ReadZeroOffload(config, setup);
}

void ReadDeepSpeedTypes(const Settings& config, Setup& setup) {
  constexpr std::string_view kBf16 = "bf16.enabled|bfloat16.enabled";
  v1::JobOptions& options = setup.options;
  const auto is_auto = [&](std::string_view key) { return Keyword(config.Value(key)) == "auto"; };
  if (setup.On(config, kBf16, "--dtype")) {
    options.set_dtype("bf16");
  } else if (setup.On(config, "fp16.enabled|amp.enabled", "--dtype")) {
    options.set_dtype("f16");
  } else if (setup.On(config, "torch_autocast.enabled", "--dtype")) {
    options.set_dtype(absl::StrContains(config.Value("torch_autocast.dtype"), "bf") ? "bf16"
                                                                                    : "f16");
  } else if (setup.OptionsInForce().dtype().empty()) {
    const bool open = is_auto(kBf16) || is_auto("fp16.enabled");
    options.set_dtype(is_auto(kBf16) ? "bf16" : open ? "f16" : "f32");
    setup.Warn(open ? "its precision is \"auto\", and is taken to be "
                    : "it enables neither bf16 nor fp16, so it trains in ",
               options.dtype(), "; --dtype overrides that");
  }
  for (const std::string_view key : {"data_types.grad_accum_dtype", "communication_data_type"}) {
    if (setup.Text(config, key, "--grad-dtype") == "fp32") options.set_grad_dtype("fp32");
  }
  const std::string name = setup.Text(config, "optimizer.type", "--optimizer").value_or("adam");
  if (name == "sgd") {
    options.set_optimizer(v1::OPTIMIZER_SGD);
  } else if (name == "muon" || name == "adafactor") {
    options.set_optimizer(name == "muon" ? v1::OPTIMIZER_MUON : v1::OPTIMIZER_ADAFACTOR);
  } else if (!absl::StrContains(name, "adam") || absl::StrContains(name, "one")) {
    setup.Warn("the optimizer ", Quote(config.Value("optimizer.type")), " is estimated as AdamW");
  }
}

}  // namespace

void ReadDeepSpeed(const Settings& config, Setup& setup) {
  if (setup.trainer.empty()) setup.trainer = "deepspeed";
  setup.SetKey("runtime", "megatron-deepspeed");
  const auto degree = [&](std::string_view key, std::string_view names) {
    const int64_t size = setup.Count(config, names, key, 0).value_or(1);
    if (size > 1) setup.SetKey(key, absl::StrCat(size));
    return size > 1;
  };
  degree("tp", "tensor_parallel.autotp_size|tensor_parallel.tp.tp_size|tensor_parallel.tp_size");
  degree("pp", "pipeline.stages");
  degree("ep", "expert_parallel.autoep_size");
  if (degree("cp", "sequence_parallel_size")) setup.SetKey("cp_mode", "ulysses");
  ReadDeepSpeedTypes(config, setup);
  ReadZero(config, setup);
  if (setup.On(config, "compile.deepcompile|compile.enabled", "compile")) setup.layout.compile = 1;
  if (config.HasGroup("activation_checkpointing") && !setup.LayoutInForce().recompute) {
    const bool used = setup.On(config,
                               "activation_checkpointing.partition_activations|activation_"
                               "checkpointing.cpu_checkpointing|activation_checkpointing."
                               "contiguous_memory_optimization",
                               "");
    if (used) setup.SetKey("recompute", "full");
    setup.Warn("activation_checkpointing acts only if the program recomputes. It is taken ",
               used ? "to" : "not to",
               "; otherwise give --layout recompute=", used ? "none" : "full");
  }
  setup.LeaveOut(
      config,
      {"zero_optimization.zero_quantized_weights", "zero_optimization.zero_quantized_gradients",
       "zero_optimization.zero_quantized_nontrainable_weights",
       "zero_optimization.zenflow.topk_ratio", "zero_optimization.offload_optimizer.super_offload",
       "activation_checkpointing.partition_activations", "pipeline.activation_checkpoint_interval",
       "sparse_attention.mode", "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states",
       "fp16.fp16_master_weights_and_grads", "curriculum_learning.enabled",
       "data_efficiency.enabled", "progressive_layer_drop.enabled", "elasticity.enabled",
       "hybrid_engine.enabled", "autotuning.enabled"});
}

void ReadBatch(const Settings& config, Setup& setup) {
  constexpr std::string_view kMicro = "train_micro_batch_size_per_gpu";
  constexpr std::string_view kSteps = "gradient_accumulation_steps";
  const std::optional<int64_t> batch = setup.Count(config, "train_batch_size", "--batch");
  std::optional<int64_t> micro = setup.Count(config, kMicro, "micro");
  std::optional<int64_t> steps = setup.Count(config, kSteps, "micro");
  if (!micro) micro = setup.layout.micro;
  if (!steps) steps = setup.layout.micro_batches;
  // Where a key is "auto", the program has a value that the file does not show.
  const bool open_steps = !steps && config.Find(kSteps) != nullptr;
  const int64_t each = SaturatingProduct(micro.value_or(1), steps.value_or(1));
  const int64_t whole = SaturatingProduct(each, setup.DataRanks());
  if (batch && micro && steps && *batch != whole && !setup.Gives("--batch") &&
      !setup.Gives("micro")) {
    setup.Fail(
        "train_batch_size is ", *batch, ", but ", kMicro, " x ", kSteps, " x ", setup.DataRanks(),
        " data-parallel ranks is ", whole, ", so DeepSpeed would refuse it; give ",
        *batch % each == 0 ? absl::StrCat("a cluster with ", *batch / each, " such ranks, or ")
                           : "",
        "--batch");
  }
  if (batch) {
    setup.options.set_batch(*batch);
  } else if (micro && !open_steps && (steps || setup.OptionsInForce().batch() == 0)) {
    setup.options.set_batch(whole);
  }
  setup.layout.micro = micro;
  setup.layout.micro_batches = micro ? std::nullopt : steps;
  const v1::JobOptions options = setup.OptionsInForce();
  if (options.batch() == 0 && options.batch_tokens() == 0) {
    setup.Fail(config.Find("train_batch_size") != nullptr ? "train_batch_size is \"auto\""
                                                          : "it does not state the batch",
               "; give --batch, the samples of one optimizer step on all ranks");
  }
  if (!micro && !steps && !setup.Gives("micro") && (!batch || open_steps)) {
    setup.Warn("it does not state the micro-batch, so a rank takes all its samples at once; if ",
               "gradients accumulate, give --layout micro=N");
  }
}

}  // namespace shardwright::trainers
