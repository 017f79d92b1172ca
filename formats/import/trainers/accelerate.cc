// The config of `accelerate launch`, and the arguments of transformers' Trainer.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/trainers/setup.h"

namespace shardwright::trainers {
namespace {

// A key has the same name as its flag, but for the group that it stands in.
Settings WithoutGroups(const Settings& config) {
  Settings flat;
  for (const auto& [key, setting] : config) {
    const std::string name = key.substr(key.rfind('.') + 1);
    const bool bare =
        key.starts_with("parallelismconfig.") && !name.starts_with("parallelismconfig");
    flat[bare ? "parallelismconfig" + name : name] = setting;
  }
  return flat;
}

// FSDP 1 names a strategy, or numbers it from 1. FSDP 2 has only a switch.
void ReadFsdp(const Settings& keys, Setup& setup) {
  constexpr std::array<std::string_view, 5> kStrategies = {"fullshard", "shardgradop", "noshard",
                                                           "hybridshard", "hybridshardzero2"};
  constexpr std::array kStages = {3, 2, 0, 3, 2};
  const bool second = setup.Count(keys, "fsdp_version", "runtime").value_or(1) > 1;
  setup.SetKey("runtime", second ? "torchtitan" : "fsdp");
  const std::string_view key =
      second ? "fsdp_reshard_after_forward" : "fsdp_sharding_strategy|fsdp_reshard_after_forward";
  const std::string strategy = setup.Text(keys, key, "zero").value_or("fullshard");
  size_t index = std::ranges::find(kStrategies, strategy) - kStrategies.begin();
  if (!second && strategy.size() == 1 && strategy[0] > '0') index = strategy[0] - '1';
  if (bool on = false; index >= kStrategies.size() && absl::SimpleAtob(strategy, &on)) {
    index = on ? 0 : 1;
  }
  if (index >= kStrategies.size()) {
    return setup.Refuse(
        *keys.Find(key),
        second ? "true or false"
               : "FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD or HYBRID_SHARD_ZERO2");
  }
  setup.layout.zero = kStages[index];
  if (kStrategies[index].starts_with("hybrid")) {
    setup.layout.replicate = CeilDiv(setup.Devices(), setup.node_size());
  }
  std::vector<std::string_view> offload;
  if (setup.On(keys, "fsdp_offload_params", "offload")) offload = {"optimizer", "parameters"};
  if (setup.On(keys, "fsdp_activation_checkpointing", "recompute")) {
    setup.SetKey("recompute", "full");
    if (setup.On(keys, "fsdp_activation_checkpointing_offload", "offload")) {
      offload.emplace_back("activations");
    }
  }
  if (!offload.empty()) setup.SetKey("offload", absl::StrJoin(offload, "+"));
  if (const std::string policy = setup.Text(keys, "fsdp_auto_wrap_policy", "").value_or("");
      policy == "nowrap" || policy == "sizebasedwrap") {
    setup.Warn("the estimate gathers one layer at a time, whatever fsdp_auto_wrap_policy says");
  }
  if (setup.Text(keys, "fsdp_backward_prefetch|fsdp_backward_prefetch_policy", "prefetch") ==
          "noprefetch" &&
      !second) {
    setup.layout.prefetch = 0;
  }
  setup.LeaveOut(keys, {"fsdp_ignored_modules"});
}

void ReadParallelismConfig(const Settings& keys, Setup& setup) {
  int64_t ranks = 1;
  const auto size = [&](std::string_view name, std::string_view remedy) {
    const auto own = setup.Count(keys, absl::StrCat("parallelism_config_", name, "_size"), remedy);
    ranks = SaturatingProduct(ranks, own.value_or(1));
    return own;
  };
  for (const std::string_view name : {"tp", "cp", "sp"}) {
    const std::string_view key = name == "sp" ? "cp" : name;
    const int64_t own = size(name, key).value_or(1);
    if (own > 1) setup.SetKey(key, absl::StrCat(own));
    if (own > 1 && name == "sp") setup.SetKey("cp_mode", "ulysses");
  }
  const std::optional<int64_t> shards = size("dp_shard", "zero");
  const int64_t replicas = size("dp_replicate", "replicate").value_or(1);
  if (ranks == 1) return;
  if (setup.ranks == 0 && shards) setup.ranks = ranks;
  if (shards && ranks != setup.ranks) {
    setup.Fail("the sizes in parallelism_config multiply to ", ranks, ", but num_processes is ",
               setup.ranks, "; correct one of them");
  }
  if (setup.layout.runtime == Choices::Parse("runtime=megatron-deepspeed", "")->runtime) return;
  setup.SetKey("runtime", "torchtitan");
  if (shards == 1 && setup.layout.cp.value_or(1) == 1) {
    setup.layout.zero = 0;
    return;
  }
  if (setup.layout.zero == 0 && shards > 1) setup.layout.zero = 3;
  if (replicas > 1) setup.SetKey("replicate", absl::StrCat(replicas));
  if (setup.layout.cp > 1 &&
      setup.Text(keys, "parallelism_config_cp_comm_strategy", "") != "alltoall") {
    setup.Warn(
        "parallelism_config_cp_comm_strategy allgather is estimated as a ring, which needs less "
        "memory");
  }
}

// As DeepSpeed's own keys. Those of Accelerate fill in what its file leaves open.
Settings DeepSpeedConfigOf(const Settings& keys, Setup& setup) {
  constexpr std::pair<const char*, const char*> kKeys[] = {
      {"zero_stage", "zero_optimization.stage"},
      {"offload_optimizer_device", "zero_optimization.offload_optimizer.device"},
      {"offload_param_device", "zero_optimization.offload_param.device"},
      {"gradient_accumulation_steps", "gradient_accumulation_steps"},
      {"train_micro_batch_size_per_gpu", "train_micro_batch_size_per_gpu"},
      {"train_batch_size", "train_batch_size"}};
  Settings config;
  if (const std::string path = keys.Value("deepspeed_config_file");
      !path.empty() && path != "none") {
    std::optional<std::string> text = setup.folder.Read(path);
    if (!text) text = setup.folder.Read(std::filesystem::path(path).filename().string());
    const absl::StatusOr<Settings> parsed =
        text ? ParseHjson(*text) : BadInput("there is no such file; put it beside this one");
    setup.status.Update(At("deepspeed_config_file", parsed.status()));
    config = parsed.value_or(Settings());
  } else {
    config.Set("zero_optimization.stage", {"2"});
  }
  const bool has_file = config.size() > 1 || keys.Find("deepspeed_config_file") != nullptr;
  for (const auto& [own, theirs] : kKeys) {
    const Setting* setting = keys.Find(own);
    if (setting == nullptr || (has_file && setup.Known(config, theirs, "") != nullptr)) continue;
    config[Keyword(theirs)] = *setting;
  }
  return config;
}

Settings MegatronFlagsOf(const Settings& keys, Setup& setup) {
  constexpr std::pair<std::string_view, const char*> kRenamed[] = {
      {"tpdegree", "tensor-model-parallel-size"},
      {"ppdegree", "pipeline-model-parallel-size"},
      {"sequenceparallelism", "sequence-parallel"}};
  Settings flags;
  for (const auto& [key, setting] : keys) {
    std::string_view name = key;
    if (!absl::ConsumePrefix(&name, "megatronlm")) continue;
    const auto renamed =
        std::ranges::find(kRenamed, name, [](const auto& each) { return each.first; });
    flags[Keyword(renamed != std::end(kRenamed) ? renamed->second : name)] = setting;
  }
  if (const auto parts = setup.Count(flags, "num_micro_batches", "micro")) {
    setup.layout.micro_batches = parts;
  }
  if (setup.options.dtype() == "bf16") flags.Set("--bf16", {});
  return flags;
}

// As TRL, LLaMA-Factory, LLaVA and FastChat spell them.
void ReadAdapters(const Settings& flags, Setup& setup) {
  constexpr int64_t kUsualRank = 8;  // PEFT's.
  const std::string kind = setup.Text(flags, "finetuning_type", "--lora").value_or("");
  if (kind != "lora" && !setup.On(flags, "use_peft|use_lora|lora_enable", "--lora")) {
    if (!kind.empty() && kind != "full") setup.LeaveOut(flags, {"finetuning_type"});
    if (kind.empty() && flags.Find("use_peft|use_lora|lora_enable") == nullptr) {
      setup.LeaveOut(flags, {"lora_r", "lora_rank", "load_in_4bit", "load_in_8bit"});
    }
    return;
  }
  v1::JobOptions& options = setup.options;
  const std::optional<int64_t> rank = setup.Count(flags, "lora_r|lora_rank", "--lora");
  options.set_lora(rank.value_or(kUsualRank));
  if (!rank && !setup.Gives("--lora")) {
    setup.Warn("its adapters are taken to have rank ", kUsualRank, "; --lora overrides that");
  }
  const int64_t bits = setup.Count(flags, "quantization_bit|bits", "").value_or(0);
  if (bits == 4 || setup.On(flags, "load_in_4bit|q_lora", "")) {
    options.set_frozen_dtype(v1::FROZEN_DTYPE_NF4);
  } else if (bits == 8 || setup.On(flags, "load_in_8bit", "")) {
    options.set_frozen_dtype(v1::FROZEN_DTYPE_INT8);
  }
  if (!setup.OptionsInForce().lora_targets().empty()) return;
  const Setting* targets = setup.Known(flags, "lora_target_modules|lora_target", "");
  if (targets == nullptr) {
    return setup.Warn("every linear layer is taken to have an adapter; --lora-targets names them");
  }
  const std::string names = absl::StrJoin(targets->values, ",");
  for (const std::string_view name :
       absl::StrSplit(names, absl::ByAnyChar(", "), absl::SkipEmpty())) {
    if (name != "all" && name != "all-linear") options.add_lora_targets(std::string(name));
  }
}

}  // namespace

void ReadAccelerate(const Settings& config, const Settings& flags, Setup& setup) {
  setup.trainer = "accelerate";
  Settings keys = flags;
  keys.merge(WithoutGroups(config));
  setup.ranks = setup.Count(keys, "num_processes", "").value_or(setup.ranks);
  std::string kind = setup.Text(keys, "distributed_type", "zero").value_or("");
  for (const char* name : {"fsdp", "deepspeed", "megatronlm"}) {
    if (setup.On(flags, absl::StrCat("use_", name), "zero")) kind = name;
  }
  if (kind.empty() && keys.Find("distributed_type") == nullptr && !config.empty()) {
    setup.Fail("it has no distributed_type; add that, as `accelerate config` does");
  }
  const std::string precision = setup.Text(keys, "mixed_precision", "--dtype").value_or("no");
  if (precision == "bf16" || precision == "fp8" || precision == "fp16") {
    setup.options.set_dtype(precision == "fp16" ? "f16" : precision);
  } else if (precision != "no" && precision != "false") {
    setup.Refuse(*keys.Find("mixed_precision"), "no, bf16, fp16 or fp8");
  }
  if (setup.On(keys, "dynamo_backend", "compile")) setup.layout.compile = 1;
  Settings batch;
  if (kind == "deepspeed") {
    batch = DeepSpeedConfigOf(keys, setup);
    if (!batch.HasGroup("bf16") && !batch.HasGroup("fp16") &&
        setup.OptionsInForce().dtype().empty()) {
      batch.Set("bf16.enabled", {"auto"});
    }
    ReadDeepSpeed(batch, setup);
  } else if (kind == "megatronlm") {
    ReadMegatron(MegatronFlagsOf(keys, setup), setup);
  } else if (kind == "fsdp") {
    ReadFsdp(keys, setup);
  } else if (kind.empty() || kind == "no" || kind == "false" || kind == "xla" ||
             kind.starts_with("multi")) {
    setup.SetKey("runtime", "fsdp");
    setup.layout.zero = 0;
  } else {
    setup.Refuse(*keys.Find("distributed_type"), "NO, MULTI_GPU, FSDP, DEEPSPEED or MEGATRON_LM");
  }
  if (kind != "megatronlm") ReadParallelismConfig(keys, setup);
  if (setup.OptionsInForce().dtype().empty()) {
    setup.Warn(
        "without mixed_precision, the type is the one in which the program loads the model; ",
        "if that is fp32, give --dtype f32");
  }
  ReadBatch(batch, setup);
}

void ReadTrainingArguments(const Settings& flags, Setup& setup) {
  v1::JobOptions& options = setup.options;
  setup.layout.micro = setup.Count(flags, "per_device_train_batch_size", "micro");
  setup.layout.micro_batches = setup.Count(flags, "gradient_accumulation_steps", "--batch");
  if (setup.layout.micro && flags.Find("gradient_accumulation_steps") == nullptr) {
    setup.layout.micro_batches = 1;
  }
  options.set_seq(
      setup
          .Count(flags,
                 "max_length|max_seq_length|max_seq_len|model_max_length|block_size|cutoff_len",
                 "--seq")
          .value_or(0));
  if (setup.On(flags, "bf16|pure_bf16", "--dtype")) options.set_dtype("bf16");
  if (setup.On(flags, "fp16", "--dtype")) options.set_dtype("f16");
  // LLaMA-Factory recomputes unless it is told not to.
  if (setup.On(flags, "gradient_checkpointing", "recompute") ||
      (flags.Find("finetuning_type") != nullptr &&
       !setup.On(flags, "disable_gradient_checkpointing", "recompute"))) {
    setup.SetKey("recompute", "full");
  }
  if (setup.On(flags, "torch_compile", "compile")) setup.layout.compile = 1;
  if (setup.On(flags, "use_liger_kernel", "fused_loss")) setup.layout.fused_loss = 1;
  if (setup.Text(flags, "attn_implementation", "attention") == "eager") {
    setup.SetKey("attention", "plain");
  }
  const std::string name = setup.Text(flags, "optim", "--optimizer").value_or("adamw");
  if (name == "sgd" || name == "adafactor") {
    options.set_optimizer(name == "sgd" ? v1::OPTIMIZER_SGD : v1::OPTIMIZER_ADAFACTOR);
  } else if (absl::StrContains(name, "adamw") && name.ends_with("8bit")) {
    options.set_optimizer(v1::OPTIMIZER_ADAMW_8BIT);
  } else if (!name.starts_with("adamw")) {
    setup.Warn("the optimizer ", Quote(name), " is estimated as AdamW");
  }
  ReadAdapters(flags, setup);
  setup.LeaveOut(flags, {"activation_offloading"});
}

}  // namespace shardwright::trainers
