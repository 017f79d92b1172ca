#include "formats/export/trainer_job.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "costmodel/hardware/nvlink.h"
#include "formats/import/huggingface/import.h"
#include "formats/io/json.h"
#include "formats/proto/cluster.h"
#include "formats/proto/graph.h"
#include "formats/proto/version.h"
#include "formats/text/plan_settings.h"
#include "formats/text/plan_terms.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {
namespace {

constexpr int64_t kTrialSteps = 100;

absl::StatusOr<v1::Baseline> LayoutFor(const v1::Plan& plan, const std::string& framework,
                                       const std::vector<std::string>& families) {
  const bool is_own = !plan.has_search() || plan.trainer() == framework;
  if (is_own && !plan.layout().empty()) {
    v1::Baseline own;
    own.set_layout(plan.layout());
    own.set_fits(Fits(plan.cost()));
    own.set_step_seconds(plan.cost().step_seconds());
    own.set_peak_memory_bytes(plan.cost().peak_memory_bytes());
    return own;
  }
  for (const v1::Baseline& entry : plan.trainers()) {
    if (entry.name() == framework && !entry.layout().empty()) return entry;
  }
  const auto rank = [](const v1::Baseline& x) {
    return std::pair(!x.fits(),
                     x.fits() ? x.step_seconds() : static_cast<double>(x.peak_memory_bytes()));
  };
  const v1::Baseline* best = nullptr;
  for (const v1::Baseline& each : plan.baselines()) {
    const bool wanted =
        families.empty() ? each.name() == framework : std::ranges::count(families, each.name()) > 0;
    if (wanted && (best == nullptr || rank(each) < rank(*best))) best = &each;
  }
  if (best != nullptr) return *best;
  if (!plan.trainer().empty()) {
    return BadInput("it was searched for ", Printable(plan.trainer()), "; plan with --framework ",
                    framework);
  }
  return BadInput("it has no baseline that ", framework, " can run: the batch must divide among ",
                  "the data-parallel ranks, and --fix and --mesh must allow such a layout",
                  framework == "megatron" ? ". Megatron has only schedule=1f1b" : "");
}

// A layout that names a runtime has all its settings, and takes none from the plan.
Execution ExecutionInForce(const v1::Plan& plan, const Choices& choices,
                           const v1::Runtime& runtime) {
  const v1::JobOptions& options = plan.options();
  Execution execution = SettingsInForce(plan);
  if (runtime.name() != plan.runtime().name()) {
    execution = {};
    execution.overlap = {runtime.overlaps_tp(), runtime.overlaps(), false, runtime.overlaps()};
  }
  choices.Apply(execution);
  execution.recipe = RecipeOf(options.dtype());
  const bool wide = runtime.reduction_bytes_per_element() >= sizeof(float);
  execution.gradient_type =
      ParseDType(options.grad_dtype()).value_or(wide ? DType::kF32 : DType::kBF16);
  if (options.optimizer() != v1::OPTIMIZER_SGD) {
    execution.moment_type = ParseDType(options.optimizer_state()).value_or(DType::kF32);
  }
  return execution;
}

int64_t SequenceLength(const v1::Plan& plan) {
  if (plan.options().seq() > 0) return plan.options().seq();
  for (const v1::Operator& op : plan.operators()) {
    if (op.type() == "embedding" && op.outputs_size() == 1 && op.outputs(0).shape_size() == 3) {
      return op.outputs(0).shape(1);
    }
  }
  return 0;
}

// Launchers start as many ranks on each node.
LaunchSite SiteOf(const TrainerJob& job) {
  const v1::Plan& plan = job.plan;
  const v1::Cluster& cluster = ClusterInUse(plan);
  const int64_t ranks = SaturatingProduct(job.spec.dp * job.spec.tp, job.spec.pp * job.spec.cp);
  const v1::Cluster& whole = plan.cluster().levels().empty() ? cluster : plan.cluster();
  const int64_t node = whole.levels().empty() ? 1 : std::max<int64_t>(whole.levels(0).size(), 1);
  const int64_t each = ranks <= node ? ranks : std::gcd(ranks, node);
  const std::string& hub = plan.source().hub_name();
  const std::string model = hub.empty() ? plan.model_name() : hub.substr(hub.find('/') + 1);
  return {job.options.job_name().empty() ? model : job.options.job_name(), ranks / each, each,
          cluster.device().name()};
}

// Whether the layout has nodes with different numbers of devices.
bool SpansUnlikeNodes(const v1::Cluster& cluster, const std::string& layout) {
  const std::vector<int64_t> used = Choices::Parse(layout, "").value_or(Choices{}).devices;
  int64_t size = 0;
  for (int i = 0; i < cluster.parts_size(); ++i) {
    const v1::Cluster& part = cluster.parts(i);
    if (std::ssize(used) == cluster.parts_size() && used[i] == 0) continue;
    const int64_t own = part.levels().empty() ? 1 : part.levels(0).size();
    if (size > 0 && own != size) return true;
    size = own;
  }
  return false;
}

bool HasNvlink(const v1::Cluster& cluster) {
  return std::ranges::all_of(cluster.parts(), HasNvlink) &&
         (cluster.levels().empty() ||
          IsAsFastAsNvlink(cluster.levels(0).gigabytes_per_second() * 1e9));
}

absl::Status AddLaunchFacts(TrainerJob& job) {
  const v1::Plan& plan = job.plan;
  if (const std::string& config = plan.source().config(); !config.empty()) {
    SW_ASSIGN_OR_RETURN(const JsonDocument json, At("source", JsonDocument::Parse(config)));
    SW_RETURN_IF_ERROR(At("source", json.ReadInto(job.config)));
  }
  job.seq = SequenceLength(plan);
  job.steps = job.options.steps() > 0 ? job.options.steps() : kTrialSteps;
  if (job.options.steps() <= 0 && plan.options().tokens() > 0 && job.seq > 0) {
    const auto each = static_cast<double>(SaturatingProduct(plan.batch(), job.seq));
    job.steps = SaturatingCast(std::ceil(plan.options().tokens() / each));
  }
  job.tokenizer =
      job.options.tokenizer().empty() ? plan.source().hub_name() : job.options.tokenizer();
  job.site = SiteOf(job);
  return absl::OkStatus();
}

template <typename Parameters, typename Size>
double CountElements(const Parameters& parameters, const Size& size_of) {
  double count = 0;
  for (const auto& parameter : parameters) {
    double elements = 1;
    for (const auto& size : parameter.shape()) elements *= size_of(size);
    count += elements;
  }
  return count;
}

}  // namespace

absl::Status CheckHasParametersOf(const v1::Graph& graph, const v1::Plan& plan) {
  const auto number = [](int64_t size) { return static_cast<double>(size); };
  const double given =
      CountElements(graph.parameters(), [](const auto& size) { return size.number_value(); });
  const double trained = CountElements(plan.parameters(), number);
  const double frozen = HasFrozenWeights(plan) ? CountElements(plan.buffers(), number) : 0;
  // Adapters are not the model's own.
  if (given == trained + frozen || (frozen > 0 && given == frozen)) return absl::OkStatus();
  return BadInput("it has ", FormatCount(trained + frozen), " parameters, but the config has ",
                  FormatCount(given), ", so that is another model");
}

absl::StatusOr<TrainerJob> TrainerJob::From(const v1::Plan& plan, const v1::LaunchOptions& options,
                                            const std::string& framework,
                                            const std::vector<std::string>& families) {
  if (plan.options().inference()) {
    return BadInput("it is for inference, and ", framework, " trains");
  }
  SW_ASSIGN_OR_RETURN(const v1::Baseline baseline, LayoutFor(plan, framework, families));
  return From(plan, options, framework, baseline);
}

absl::StatusOr<TrainerJob> TrainerJob::From(const v1::Plan& plan, const v1::LaunchOptions& options,
                                            const std::string& framework,
                                            const v1::Baseline& baseline) {
  const v1::Optimizer optimizer = plan.options().optimizer();
  if (ParseTrainer(framework) && (HasFrozenWeights(plan) || optimizer > v1::OPTIMIZER_SGD)) {
    return BadInput(
        "it has ", HasFrozenWeights(plan) ? "frozen weights" : OptimizerName(optimizer),
        ", which the settings for ", framework, " cannot state, so they would train ",
        "another job. Set its best layout there yourself: ", Printable(baseline.layout()));
  }
  const std::string place = "layout " + Quote(baseline.layout());
  SW_ASSIGN_OR_RETURN(const Choices choices, Choices::Parse(baseline.layout(), place));
  TrainerJob job{.plan = plan, .options = options, .spec = choices.OrDefaults()};
  job.runtime = plan.runtime();
  if (choices.runtime && KnownRuntimes()[*choices.runtime].name != job.runtime.name()) {
    job.runtime = RuntimeToProto(KnownRuntimes()[*choices.runtime]);
  }
  if (job.runtime.dispatches_once() && job.spec.ep > 1 && !HasNvlink(ClusterInUse(plan))) {
    job.runtime.set_dispatches_once(false);
    job.Warn("DeepEP needs NVLink, so tokens reach their experts by a plain all-to-all");
  }
  job.execution = ExecutionInForce(plan, choices, job.runtime);
  LayoutSpec& spec = job.spec;
  if (plan.options().mtp() > 0 && framework != "megatron") {
    return BadInput("it has multi-token prediction, which the settings for ", framework,
                    " cannot state, so they would train another job. Set its best layout there ",
                    "yourself: ", Printable(baseline.layout()));
  }
  job.layers = static_cast<int>(std::ranges::count_if(plan.blocks(), &v1::Block::layer));
  const int64_t samples = plan.batch() / spec.dp;
  if (!choices.micro) spec.micro = samples;
  const std::vector<int>& layers = spec.stage_layers;
  const bool staged =
      layers.empty() || (std::ssize(layers) == spec.pp * spec.vpp &&
                         std::accumulate(layers.begin(), layers.end(), int64_t{0}) == job.layers);
  // The embedding and the loss may each have a stage.
  if (!staged || samples < 1 || plan.batch() % spec.dp != 0 || samples % spec.micro != 0 ||
      spec.dp % spec.replicate != 0 || spec.pp * spec.vpp > job.layers + 2) {
    return BadInput(place, " does not suit its batch of ", plan.batch(), " and its ", job.layers,
                    " layers");
  }
  spec.micro_batches = samples / spec.micro;
  // Adapters, and the odd norm, are in f32 whatever the model computes in.
  for (const v1::Parameter* weight : WeightsOf(plan)) {
    const std::string& type = weight->dtype();
    if (job.dtype.empty() || type == "bf16" || type == "f16") job.dtype = type;
  }
  job.experts = std::ranges::count(plan.operators(), "experts", &v1::Operator::type) > 0;
  job.sgd = optimizer == v1::OPTIMIZER_SGD;
  job.states_overlap = choices.overlap || GivenSettings(plan).overlap;
  SW_RETURN_IF_ERROR(AddLaunchFacts(job));
  if (const int depth = job.execution.transfers.prefetch.value_or(1); depth != 1) {
    job.Warn("prefetch=", depth, " is left out: ", framework, " has no setting for it, so its ",
             "time and memory will be those of prefetch=1");
  }
  if (const std::string offload = DescribeOffload(plan);
      !offload.empty() && baseline.layout() != plan.layout()) {
    job.Warn("the full plan offloads ", offload, "; this layout ",
             job.execution.offload == Offload{}
                 ? std::string("offloads nothing, unless you plan with the key offload")
                 : "has " + Choices{.offload = choices.offload}.ToString() + " for all blocks");
  }
  if (!choices.devices.empty() && !job.launches()) {
    job.Warn("launch ", spec.dp * spec.tp * spec.pp * spec.cp, " ranks: this layout is for ",
             Choices{.devices = choices.devices}.ToString(), ", whatever the cluster has");
  }
  Choices keys = choices.Settings();
  keys.runtime = choices.runtime;
  keys.devices = choices.devices;
  const std::string rest = keys.ToString();
  v1::FrameworkSettings& settings = job.settings;
  settings.set_format_version(kFormatVersion);
  settings.set_framework(framework);
  settings.set_layout(absl::StrCat(spec.ToString(), rest.empty() ? "" : ",", rest));
  settings.set_step_seconds(baseline.step_seconds());
  settings.set_plan_step_seconds(plan.cost().step_seconds());
  settings.set_peak_memory_bytes(baseline.peak_memory_bytes());
  settings.set_fits(baseline.fits());
  if (!baseline.fits()) {
    job.Warn("this layout DOES NOT FIT: it needs ", Bytes(baseline.peak_memory_bytes()),
             " a device");
  }
  return job;
}

void TrainerJob::WarnOfSelective() {
  Warn(settings.framework(),
       "'s selective mode also recomputes some products, so it needs at most ",
       "the memory predicted, and at least the time");
}

void TrainerJob::LeaveOut(std::string_view setting, std::string_view reason) {
  Warn(setting, " is left out, so the step will take longer than is predicted: ", reason);
}

absl::Status TrainerJob::NeedModel() const {
  if (!has_model()) {
    return BadInput("it does not hold its model's config, which ", settings.framework(),
                    " needs to build the model; give --model with the config.json or the name on ",
                    "the hub");
  }
  if (seq == 0) return BadInput("it has no sequence length; plan with --seq");
  if (!plan.has_capture()) return absl::OkStatus();
  // A module may have been changed since it was built from its config.
  const absl::StatusOr<v1::Graph> built = ImportHuggingFace(config);
  return built.ok() ? CheckHasParametersOf(*built, plan) : absl::OkStatus();
}

std::string TrainerJob::Comments(std::string_view version) const {
  const std::string& hub = plan.source().hub_name();
  std::string text = CommentLine(absl::StrFormat("For %s: %s on %s, as %s", version,
                                                 hub.empty() ? plan.model_name() : hub,
                                                 plan.cluster().name(), settings.layout()));
  absl::StrAppend(&text, "# Predicted step: ", FormatSeconds(settings.step_seconds()));
  if (const double own = settings.plan_step_seconds(); own > 0 && own != settings.step_seconds()) {
    absl::StrAppendFormat(&text, ", which is %+.1f%% against the full plan's %s",
                          100 * (settings.step_seconds() / own - 1), FormatSeconds(own));
  }
  absl::StrAppend(&text, ". Peak memory: ", Bytes(settings.peak_memory_bytes()), ".\n");
  const std::string& framework = settings.framework();
  if (ParseTrainer(framework) &&
      (runtime.name() == "nemo" ? "megatron" : runtime.name()) != framework) {
    text += CommentLine(absl::StrCat("It is evaluated under the runtime ", runtime.name(),
                                     "; plan with --framework ", framework,
                                     " for that trainer's own costs."));
  }
  for (const std::string& warning : settings.warnings()) text += CommentLine("Warning: " + warning);
  return text;
}

absl::StatusOr<v1::FrameworkSettings> TrainerJob::Finish(std::string_view version,
                                                         const std::string& text,
                                                         Launch launch) && {
  if (!launches()) {
    settings.set_text(text);
    return std::move(settings);
  }
  if (SpansUnlikeNodes(plan.cluster(), settings.layout())) {
    return BadInput("a launcher starts as many ranks on each node, but this layout has nodes of ",
                    "several sizes; export without --launcher, or plan for one kind of node");
  }
  if (const std::string& script = options.script(); !script.empty()) {
    launch.program = {script.starts_with('-') ? "./" + script : script};
  }
  if (!options.image().empty()) {
    launch.image = options.image();
  } else if (Keyword(options.launcher()) == "kubeflow") {
    launch.notes.push_back(
        absl::StrCat("Export with --image to name your image of ", version, "."));
  }
  const std::string name = JobName(options.launcher(), site.name);
  if (!options.job_name().empty() && name != options.job_name() &&
      Keyword(options.launcher()) != "torchrun") {
    Warn("the job is named ", Quote(name), ", since its scheduler does not take ",
         Quote(site.name));
  }
  if (!plan.cluster().parts().empty()) {
    Warn("the cluster has several kinds of node; have the scheduler give it those of the plan");
  }
  std::string comments = Comments(version);
  if (steps > 0 && options.steps() <= 0 && plan.options().tokens() <= 0) {
    launch.notes.push_back(absl::StrCat("It runs ", steps, " steps, as a trial. For more, export ",
                                        "with --steps, or plan with --tokens."));
  }
  for (const std::string& note : launch.notes) comments += CommentLine(note);
  SW_ASSIGN_OR_RETURN(*settings.mutable_text(),
                      ToLaunchText(options.launcher(), launch, site, comments));
  return std::move(settings);
}

}  // namespace shardwright
