#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/export/exporters.h"
#include "formats/proto/version.h"
#include "formats/text/plan_terms.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {
namespace {

constexpr std::string_view kLayers = "layers.";

// What a framework's settings are written from.
struct Subject {
  v1::FrameworkSettings settings;
  LayoutSpec spec;
  int layers = 0;
  std::string dtype;
  bool experts = false;
  bool sgd = false;

  int stages() const { return spec.pipeline().stages(); }
  void Warn(std::string_view warning) { settings.add_warnings(warning); }
  void RecomputesMore() {
    Warn(absl::StrCat(settings.framework(), "'s selective mode also recomputes some products, so ",
                      "it needs at most the memory predicted, and at least the time"));
  }
};

bool ReducesInF32(const v1::Plan& plan) {
  return plan.runtime().reduction_bytes_per_element() >= sizeof(float);
}

absl::StatusOr<v1::Baseline> LayoutFor(const v1::Plan& plan, const std::string& framework) {
  const auto found = std::ranges::find(plan.baselines(), framework, &v1::Baseline::name);
  if (found != plan.baselines().end() && (plan.has_search() || plan.layout().empty())) {
    return *found;
  }
  if (plan.has_search() || plan.layout().empty()) {
    return BadInput("it has no baseline that ", framework, " can run: the batch must divide among ",
                    "the data-parallel ranks, and --fix and --mesh must allow such a layout");
  }
  v1::Baseline own;
  own.set_layout(plan.layout());
  own.set_fits(Fits(plan.cost()));
  own.set_step_seconds(plan.cost().step_seconds());
  own.set_peak_memory_bytes(plan.cost().peak_memory_bytes());
  return own;
}

// Both frameworks split heads and the sequence only evenly.
absl::Status CheckAttention(const v1::Plan& plan, const LayoutSpec& spec) {
  const int64_t ways = spec.head_ways();
  const int64_t along = spec.sequence_parts();
  for (const v1::Operator& op : plan.operators()) {
    if (op.type() != "attention" || op.inputs_size() < 2 || op.inputs(1).shape_size() != 4) {
      continue;
    }
    const auto& keys = op.inputs(1).shape();
    if (keys[1] % ways != 0) {
      return BadInput("it shares ", keys[1], " key heads among ", ways, " ranks");
    }
    if (keys[2] % along != 0) {
      return BadInput("it cuts a sequence of ", keys[2], " into ", along, " parts");
    }
  }
  return absl::OkStatus();
}

// As the parameters' names number them; 0 if they do not.
int NamedLayers(const v1::Plan& plan) {
  std::set<std::string_view> layers;
  for (const v1::Parameter& parameter : plan.parameters()) {
    const std::string_view name = parameter.name();
    const size_t at = name.find(kLayers);
    if (at != std::string::npos) layers.insert(name.substr(0, name.find('.', at + kLayers.size())));
  }
  return static_cast<int>(layers.size());
}

absl::StatusOr<Subject> SubjectOf(const v1::Plan& plan, const std::string& framework) {
  if (plan.options().inference()) {
    return BadInput("it is for inference, and ", framework, " trains");
  }
  SW_ASSIGN_OR_RETURN(const v1::Baseline baseline, LayoutFor(plan, framework));
  const v1::Optimizer optimizer = plan.options().optimizer();
  if (HasFrozenWeights(plan) || optimizer > v1::OPTIMIZER_SGD) {
    return BadInput(
        "it has ", HasFrozenWeights(plan) ? "frozen weights" : OptimizerName(optimizer),
        ", which the settings for ", framework, " cannot state, so they would train ",
        "another job. Set its best layout there yourself: ", Printable(baseline.layout()));
  }
  const std::string place = "layout " + Quote(baseline.layout());
  SW_ASSIGN_OR_RETURN(const Choices choices, Choices::Parse(baseline.layout(), place));
  Subject subject{.spec = choices.OrDefaults()};
  LayoutSpec& spec = subject.spec;
  if (plan.options().mtp() > 0 && (framework != "megatron" || spec.pp > 1)) {
    return BadInput("it has multi-token prediction, which the settings for ", framework,
                    " cannot state", framework == "megatron" ? " under a pipeline" : "",
                    ", so they would train another job. Set its best layout there yourself: ",
                    Printable(baseline.layout()));
  }
  subject.layers = static_cast<int>(std::ranges::count_if(plan.blocks(), &v1::Block::layer));
  const int64_t samples = plan.batch() / spec.dp;
  if (!choices.micro) spec.micro = samples;
  if (samples < 1 || plan.batch() % spec.dp != 0 || samples % spec.micro != 0 ||
      spec.pp * spec.vpp > std::max(subject.layers, 1)) {
    return BadInput(place, " does not suit its batch of ", plan.batch(), " and its ",
                    subject.layers, " layers");
  }
  spec.micro_batches = samples / spec.micro;
  SW_RETURN_IF_ERROR(
      At(absl::StrCat(framework, " cannot run ", place), CheckAttention(plan, spec)));
  if (const int named = NamedLayers(plan); spec.pp > 1 && named > 0 && named != subject.layers) {
    return BadInput("its ", named, " layers were planned as ", subject.layers, " blocks, so ",
                    framework, " would cut other stages; plan with --fix pp=1");
  }
  if (!plan.parameters().empty()) subject.dtype = plan.parameters(0).dtype();
  subject.experts = std::ranges::count(plan.operators(), "experts", &v1::Operator::type) > 0;
  subject.sgd = plan.options().optimizer() == v1::OPTIMIZER_SGD;
  v1::FrameworkSettings& settings = subject.settings;
  settings.set_format_version(kFormatVersion);
  settings.set_framework(framework);
  settings.set_layout(spec.ToString());
  settings.set_step_seconds(baseline.step_seconds());
  settings.set_plan_step_seconds(plan.cost().step_seconds());
  settings.set_peak_memory_bytes(baseline.peak_memory_bytes());
  settings.set_fits(baseline.fits());
  if (!baseline.fits()) {
    subject.Warn(absl::StrCat("this layout DOES NOT FIT: it needs ",
                              Bytes(baseline.peak_memory_bytes()), " a device"));
  }
  return subject;
}

// Both formats take comments that start with '#'.
v1::FrameworkSettings Finish(const v1::Plan& plan, Subject subject, std::string_view version,
                             const std::string& body) {
  v1::FrameworkSettings& settings = subject.settings;
  const double more = settings.plan_step_seconds() > 0
                          ? settings.step_seconds() / settings.plan_step_seconds() - 1
                          : 0;
  std::string text = absl::StrFormat(
      "# For %s: %s on %s, as %s\n"
      "# Predicted step: %s, which is %+.1f%% against the full plan's %s. Peak memory: %s.\n",
      version, Printable(plan.model_name()), Printable(plan.cluster().name()), settings.layout(),
      FormatSeconds(settings.step_seconds()), 100 * more,
      FormatSeconds(settings.plan_step_seconds()), Bytes(settings.peak_memory_bytes()));
  if (plan.runtime().name() != settings.framework()) {
    absl::StrAppend(&text, "# Both are evaluated under the runtime ",
                    Printable(plan.runtime().name()), "; plan with --runtime ",
                    settings.framework(), " for that framework's own costs.\n");
  }
  for (const std::string& warning : settings.warnings()) {
    absl::StrAppend(&text, "# Warning: ", warning, "\n");
  }
  settings.set_text(text + body);
  return std::move(settings);
}

struct Flags {
  template <typename... Parts>
  void Add(const Parts&... parts) {
    absl::StrAppend(&text, "  --", absl::StrCat(parts...), "\n");
  }

  std::string text;
};

void AddMegatronStages(const Subject& subject, Flags& flags) {
  const int stages = subject.stages();
  if (subject.layers % stages == 0) {
    if (subject.spec.vpp > 1) {
      flags.Add("num-layers-per-virtual-pipeline-stage ", subject.layers / stages);
    }
    return;
  }
  std::vector<std::string> parts;
  parts.reserve(stages);
  for (int s = 0; s < stages; ++s) {
    parts.push_back(absl::StrCat("t*", EvenLayers(subject.layers, stages, s)));
  }
  flags.Add("pipeline-model-parallel-layout 'E", absl::StrJoin(parts, "|"), "L'");
}

void AddMegatronMemory(const v1::Plan& plan, Subject& subject, Flags& flags) {
  const LayoutSpec& spec = subject.spec;
  if (spec.zero > 0) flags.Add("use-distributed-optimizer");
  if (spec.zero > 1) {
    flags.Add("use-megatron-fsdp");
    flags.Add("ckpt-format fsdp_dtensor");
    flags.Add("data-parallel-sharding-strategy optim_grads", spec.zero == 3 ? "_params" : "");
    if (spec.pp > 1) subject.Warn("Megatron's FSDP may not work with a pipeline");
  }
  if (!plan.options().no_overlap() && plan.runtime().overlaps()) {
    flags.Add("overlap-grad-reduce");
    if (spec.zero > 0) flags.Add("overlap-param-gather");
  } else if (spec.vpp > 1 && spec.pp > 2) {
    flags.Add("no-overlap-p2p-communication");
  }
  if (spec.recompute == Recompute::kSelective) {
    flags.Add("recompute-granularity selective");
    if (!spec.plain_attention) {
      // Its default is attention alone, which frees nothing where that is fused.
      flags.Add("recompute-modules core_attn layernorm mlp", subject.experts ? " moe" : "");
      subject.RecomputesMore();
    }
  } else if (spec.recompute == Recompute::kFull) {
    flags.Add("recompute-granularity full");
    flags.Add("recompute-method uniform");
    flags.Add("recompute-num-layers 1");
  }
}

std::string TorchtitanStages(const Subject& subject) {
  std::string text = "module_fqns_per_model_part = [\n";
  for (int s = 0, layer = 0; s < subject.stages(); ++s) {
    std::vector<std::string> names;
    if (s == 0) names.emplace_back("tok_embeddings");
    for (int i = EvenLayers(subject.layers, subject.stages(), s); i > 0; --i) {
      names.push_back(absl::StrCat("layers.", layer++));
    }
    if (s + 1 == subject.stages()) names.insert(names.end(), {"norm", "output"});
    absl::StrAppend(&text, "  [\"", absl::StrJoin(names, "\", \""), "\"],\n");
  }
  return text + "]\n";
}

absl::Status CheckTorchtitan(const LayoutSpec& spec) {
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
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::FrameworkSettings> ToMegatron(const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(Subject subject, SubjectOf(plan, "megatron"));
  const LayoutSpec& spec = subject.spec;
  if (subject.experts && spec.tp > 1 && !spec.sp) {
    return BadInput("Megatron's tensor parallelism needs sp=1 for a model with experts");
  }
  if (spec.vpp > 1 && spec.micro_batches % spec.pp != 0) {
    return BadInput("Megatron's interleaved pipeline needs a multiple of pp micro-batches");
  }
  Flags flags;
  flags.Add("tensor-model-parallel-size ", spec.tp);
  if (spec.sp && spec.tp > 1) flags.Add("sequence-parallel");
  flags.Add("pipeline-model-parallel-size ", spec.pp);
  AddMegatronStages(subject, flags);
  flags.Add("context-parallel-size ", spec.cp);
  if (spec.cp > 1) {
    flags.Add("cp-comm-type ", spec.cp_mode == ContextMode::kRing ? "all_gather" : "a2a");
  }
  if (subject.experts) {
    flags.Add("expert-model-parallel-size ", spec.ep);
    flags.Add("moe-token-dispatcher-type alltoall");
  }
  if (plan.options().mtp() > 0) flags.Add("mtp-num-layers ", plan.options().mtp());
  flags.Add("micro-batch-size ", spec.micro);
  flags.Add("global-batch-size ", plan.batch());
  if (plan.options().seq() > 0) flags.Add("seq-length ", plan.options().seq());
  AddMegatronMemory(plan, subject, flags);
  if (spec.plain_attention) flags.Add("attention-backend unfused");
  if (subject.dtype == "f16") flags.Add("fp16");
  if (subject.dtype == "bf16") {
    flags.Add("bf16");
    if (!ReducesInF32(plan)) flags.Add("grad-reduce-in-bf16");
  }
  flags.Add("optimizer ", subject.sgd ? "sgd" : "adam");
  if (subject.sgd) flags.Add("sgd-momentum 0");
  return Finish(plan, std::move(subject), "Megatron Core 0.21",
                absl::StrCat("MEGATRON_ARGS=(\n", flags.text, ")\n"));
}

absl::StatusOr<v1::FrameworkSettings> ToTorchtitan(const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(Subject subject, SubjectOf(plan, "torchtitan"));
  const LayoutSpec& spec = subject.spec;
  SW_RETURN_IF_ERROR(CheckTorchtitan(spec));
  if (subject.sgd) return BadInput("torchtitan has no SGD; plan with --optimizer adamw");
  if (subject.dtype == "f16") return BadInput("torchtitan has no f16; plan with --dtype bf16");
  if (subject.dtype != "f32" && !ReducesInF32(plan)) {
    subject.Warn(
        "torchtitan keeps and reduces gradients in float32, and the prediction is for 16 bits; it "
        "will move more bytes");
  }
  const bool shards = spec.zero == 3;
  std::string text = absl::StrFormat(
      "\n[training]\nglobal_batch_size = %d\nlocal_batch_size = %d\n"
      "mixed_precision_param = \"%s\"\n",
      plan.batch(), spec.micro * (spec.pp > 1 ? spec.micro_batches : 1),
      subject.dtype == "f32" ? "float32" : "bfloat16");
  if (plan.options().seq() > 0) absl::StrAppend(&text, "seq_len = ", plan.options().seq(), "\n");
  absl::StrAppendFormat(
      &text,
      "\n[parallelism]\ndata_parallel_replicate_degree = %d\ndata_parallel_shard_degree = %d\n"
      "fsdp_reshard_after_forward = \"always\"\ntensor_parallel_degree = %d\n"
      "context_parallel_degree = %d\npipeline_parallel_degree = %d\n",
      shards ? 1 : spec.dp, shards ? spec.dp : 1, spec.tp, spec.cp, spec.pp);
  if (subject.experts) {
    absl::StrAppendFormat(&text,
                          "expert_parallel_degree = %d\nexpert_tensor_parallel_degree = %d\n",
                          spec.ep, spec.ep > 1 ? spec.tp : 1);
  }
  if (spec.pp > 1) {
    absl::StrAppendFormat(
        &text, "pipeline_parallel_schedule = \"%s\"\npipeline_parallel_microbatch_size = %d\n%s",
        spec.vpp > 1 ? "Interleaved1F1B" : "1F1B", spec.micro, TorchtitanStages(subject));
  }
  constexpr std::array kModes = {"none", "selective", "full"};
  absl::StrAppendFormat(&text, "\n[activation_checkpoint]\nmode = \"%s\"\n",
                        kModes[static_cast<int>(spec.recompute)]);
  if (spec.recompute == Recompute::kSelective) {
    text += "selective_ac_option = \"op\"\n";
    subject.RecomputesMore();
  }
  return Finish(plan, std::move(subject), "torchtitan 0.2", text);
}

}  // namespace shardwright
