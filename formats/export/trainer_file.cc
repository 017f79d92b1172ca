#include "formats/export/trainer_file.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/config.h"
#include "formats/text/plan_terms.h"
#include "strategy/baselines/conventional.h"

namespace shardwright {

void KeyedSettings::Set(std::string_view key, const absl::AlphaNum& value) {
  const size_t dot = key.find('.');
  const bool nested = dot != std::string_view::npos;
  entries_.push_back({std::string(nested ? key.substr(0, dot) : ""),
                      std::string(nested ? key.substr(dot + 1) : key), std::string(value.Piece())});
}

std::string KeyedSettings::ToJson() const {
  std::string text;
  std::string_view open;
  for (const auto& [section, name, value] : entries_) {
    if (section != open && !open.empty()) text += "\n  }";
    text += text.empty() ? "{\n" : ",\n";
    if (section != open && !section.empty()) absl::StrAppend(&text, "  \"", section, "\": {\n");
    open = section;
    absl::StrAppend(&text, open.empty() ? "  \"" : "    \"", name, "\": ", value);
  }
  return text + (open.empty() ? "\n}\n" : "\n  }\n}\n");
}

std::string KeyedSettings::ToYaml() const {
  std::string text;
  std::string_view open;
  for (const auto& [section, name, value] : entries_) {
    if (section != open && !section.empty()) absl::StrAppend(&text, section, ":\n");
    open = section;
    absl::StrAppend(&text, open.empty() ? "" : "  ", name, ": ", value, "\n");
  }
  return text;
}

std::string KeyedSettings::ToKeywords(std::string_view section, std::string_view indent) const {
  std::string text;
  for (const Entry& own : entries_) {
    if (own.section == section) absl::StrAppend(&text, indent, own.name, "=", own.value, ",\n");
  }
  return text;
}

double TrainedElements(const v1::Plan& plan) {
  double count = 0;
  for (const v1::Parameter& parameter : plan.parameters()) {
    double elements = 1;
    for (const int64_t size : parameter.shape()) elements *= static_cast<double>(size);
    count += elements;
  }
  return count;
}

std::vector<int> RecomputedLayers(const TrainerJob& job) {
  const LayoutSpec& spec = job.spec;
  if (spec.recompute == Recompute::kNone) return {};
  const std::vector<int> layers = StageLayers(spec, job.layers);
  std::vector<int> recomputed, of_rank(spec.pp);
  for (int stage = 0, layer = 0; stage < job.stages(); ++stage) {
    int& seen = of_rank[spec.pipeline().RankOf(stage)];
    for (int i = 0; i < layers[stage]; ++i, ++layer) {
      if (spec.recompute_layers > 0 ? i < spec.recompute_layers
                                    : ++seen % spec.recompute_every == 0) {
        recomputed.push_back(layer);
      }
    }
  }
  return recomputed;
}

absl::Status AddMemory(TrainerJob& job, double bytes, std::string_view cause,
                       std::string_view remedy) {
  const auto spare = job.plan.cost().memory_limit_bytes() - job.settings.peak_memory_bytes();
  const std::string fact =
      absl::StrCat(cause, ", so a device needs about ", FormatBytes(bytes), " more than predicted");
  if (job.settings.fits() && bytes > static_cast<double>(spare)) {
    return BadInput(fact, ", and has ", Bytes(spare), " to spare; ", remedy);
  }
  job.Warn(fact);
  return absl::OkStatus();
}

absl::StatusOr<v1::FrameworkSettings> WriteBestLayout(
    const v1::Plan& plan, const v1::LaunchOptions& options, const std::string& framework,
    absl::StatusOr<v1::FrameworkSettings> (*write)(TrainerJob job)) {
  if (plan.options().inference()) {
    return BadInput("it is for inference, and the settings for ", framework, " are for training");
  }
  std::vector<v1::Baseline> layouts;
  if (plan.has_search() || plan.layout().empty()) {
    layouts.assign(plan.baselines().begin(), plan.baselines().end());
    std::ranges::stable_sort(layouts, {}, [](const v1::Baseline& x) {
      return std::pair(!x.fits(),
                       x.fits() ? x.step_seconds() : static_cast<double>(x.peak_memory_bytes()));
    });
  }
  if (!plan.layout().empty()) {
    v1::Baseline& own = *layouts.emplace(layouts.begin());
    own.set_layout(plan.layout());
    own.set_fits(Fits(plan.cost()));
    own.set_step_seconds(plan.cost().step_seconds());
    own.set_peak_memory_bytes(plan.cost().peak_memory_bytes());
  }
  absl::Status refusal = BadInput("it has no conventional layout; give one to evaluate --layout");
  // One that does not fit says less than why one that fits was refused.
  bool fitting_refused = false;
  for (const v1::Baseline& layout : layouts) {
    if (fitting_refused && !layout.fits()) break;
    absl::StatusOr<TrainerJob> job = TrainerJob::From(plan, options, framework, layout);
    if (job.ok() && layout.layout() != plan.layout()) {
      job->Warn("this is not the plan, which takes ", FormatSeconds(plan.cost().step_seconds()),
                " a step, but the best baseline that ", framework, " can run, which takes ",
                FormatSeconds(layout.step_seconds()), ": ", job->settings.layout());
    }
    auto settings = job.ok() ? write(*std::move(job)) : job.status();
    if (settings.ok() || !plan.has_search()) return settings;
    fitting_refused |= layout.fits();
    refusal = At(absl::StrCat(framework, " can run none of its layouts that fit, such as ",
                              Quote(layout.layout())),
                 settings.status());
  }
  return refusal;
}

absl::Status CheckScriptRuns(const TrainerJob& job) {
  const LayoutSpec& spec = job.spec;
  const std::string& name = job.settings.framework();
  if (spec.pp > 1 || spec.ep > 1 || (job.experts && spec.tp > 1)) {
    return BadInput("the file of ", name, " cannot state a pipeline, or split experts; use pp=1, ",
                    "ep=1", job.experts ? " and tp=1" : "",
                    ", or export for megatron or torchtitan");
  }
  if (spec.tp > 1 && spec.sp) return BadInput("the tensor parallelism of ", name, " has sp=0");
  if (spec.tp > 1 && (HasFrozenWeights(job.plan) || !job.has_model())) {
    return BadInput(name, " splits tensors only in a model of transformers that is trained whole; ",
                    "use tp=1");
  }
  huggingface::Config config(job.config);
  for (const char* key : {"num_attention_heads", "num_key_value_heads", "vocab_size"}) {
    if (const int64_t size = config.Count(key, 0); size % spec.tp != 0) {
      return BadInput("tp=", spec.tp, " does not divide its ", key, " of ", size);
    }
  }
  if (job.seq % spec.sequence_parts() != 0) {
    return BadInput("it cuts a sequence of ", job.seq, " into ", spec.sequence_parts(), " parts");
  }
  return absl::OkStatus();
}

Launch ScriptLaunch(TrainerJob& job, bool file_recomputes) {
  const LayoutSpec& spec = job.spec;
  const v1::JobOptions& options = job.plan.options();
  Launch launch{.program = {"train.py"}, .image = "huggingface/transformers-pytorch-gpu"};
  launch.arguments = {{"--per_device_train_batch_size", absl::StrCat(spec.micro)},
                      {"--gradient_accumulation_steps", absl::StrCat(spec.micro_batches)}};
  std::vector<std::string> duties = {absl::StrCat(
      "take micro-batches of ", spec.micro,
      job.seq > 0 ? absl::StrCat(" samples of at most ", job.seq, " tokens") : " samples", ", ",
      spec.micro_batches, " to a step")};
  const std::vector<int> recomputed = RecomputedLayers(job);
  if (!recomputed.empty() && !file_recomputes) {
    duties.emplace_back("turn on gradient checkpointing");
    launch.arguments.push_back({"--gradient_checkpointing"});
  }
  if (!recomputed.empty() && spec.recompute != Recompute::kFull) {
    job.Warn("whole layers are recomputed, so it needs at most the memory predicted, and at least ",
             "the time");
  } else if (!recomputed.empty() && std::ssize(recomputed) < job.layers) {
    job.Warn("the prediction is for recomputing only ", recomputed.size(), " of the ", job.layers,
             " layers; with all of them, it needs less memory and more time");
  }
  if (job.execution.linear_loss) duties.emplace_back("use a fused linear cross-entropy");
  if (const std::string tuning = DescribeFineTuning(options); !tuning.empty()) {
    duties.push_back("have " + tuning);
  }
  if (options.optimizer() >= v1::OPTIMIZER_SGD) {
    duties.push_back("train with " + OptimizerName(options.optimizer()));
  }
  if (job.execution.moment_type != DType::kF32) duties.emplace_back("keep its moments in bf16");
  job.Warn("your script must ", absl::StrJoin(duties, "; "));
  if (job.runtime.name() == kDefaultRuntime) {
    job.Warn("the time and memory are those of plan.apply; the nearest runtime to ",
             job.settings.framework() == "deepspeed" ? "DeepSpeed is megatron-deepspeed"
                                                     : "Accelerate is torchtitan",
             ", which --runtime takes");
  }
  if (job.execution.cuda_graphs) job.LeaveOut("cuda_graphs=1", "the file has no setting for it");
  if (job.execution.overlap.tp && spec.tp > 1) {
    job.LeaveOut("overlap=tp", "its collectives run between the products");
  }
  if (!job.options.data().empty() || !job.options.tokenizer().empty()) {
    job.Warn("--data and --tokenizer are left out: your script reads its own");
  }
  if (job.options.steps() > 0 || options.tokens() > 0) {
    launch.arguments.push_back({"--max_steps", absl::StrCat(job.steps)});
  } else {
    job.steps = 0;
  }
  if (const std::string& folder = job.options.checkpoints(); !folder.empty()) {
    launch.arguments.push_back({"--output_dir=" + folder});
  }
  if (job.options.script().empty()) launch.notes.emplace_back("Replace train.py by your script.");
  launch.notes.emplace_back(
      "ARGS has the arguments of transformers' Trainer. Add your script's, or rename them to its.");
  return launch;
}

}  // namespace shardwright
