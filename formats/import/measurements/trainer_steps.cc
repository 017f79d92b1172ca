// From a run in a trainer's log to a measured step.
#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/measurements/trainer_log.h"
#include "formats/import/model.h"
#include "formats/import/trainers/setup.h"

namespace shardwright {
namespace {

using trainers::Settings;
using trainers::Setup;

void ReadTorchtitanSchedule(const Settings& facts, Setup& setup) {
  constexpr std::pair<std::string_view, std::string_view> kSchedules[] = {
      {"1f1b", "1f1b"},
      {"interleaved1f1b", "1f1b"},
      {"interleavedzerobubble", "zero-bubble"},
      {"zbvzerobubble", "zbv"},
      {"dualpipev", "dualpipev"}};
  const std::optional<std::string> name = setup.Text(facts, "schedule", "");
  if (!name) return;
  const auto* found =
      std::ranges::find(kSchedules, *name, [](const auto& each) { return each.first; });
  if (found == std::end(kSchedules)) {
    return setup.Fail("its pipeline's schedule ", Quote(facts.Value("schedule")),
                      " cannot be estimated");
  }
  setup.SetKey("schedule", found->second);
  if (const auto stages = setup.Count(facts, "stages", "")) {
    setup.SetKey("vpp", absl::StrCat(*stages / setup.layout.pp.value_or(1)));
  }
}

void ReadTorchtitan(const Settings& facts, Setup& setup) {
  const auto count = [&](std::string_view names) {
    return setup.Count(facts, names, "").value_or(1);
  };
  setup.ranks = 1;
  for (const char* axis :
       {"pp", "dp_replicate", "dp_shard|dp", "dp_shard_mod_ep", "dp_shard_in_ep", "cp", "tp"}) {
    setup.ranks = SaturatingProduct(setup.ranks, count(axis));
  }
  for (const char* key : {"tp", "pp", "cp", "ep"}) setup.SetKey(key, absl::StrCat(count(key)));
  if (count("ep") > 1) setup.SetKey("etp", absl::StrCat(count("etp")));
  if (count("tp") > 1 && !setup.Gives("sp")) setup.layout.sp = 1;
  const bool shards = setup.ranks / count("pp") / count("tp") > count("dp_replicate");
  if (!setup.Gives("zero")) setup.layout.zero = shards ? 3 : 0;
  if (shards) setup.SetKey("replicate", absl::StrCat(count("dp_replicate")));
  ReadTorchtitanSchedule(facts, setup);
  const std::string recompute = setup.Text(facts, "recompute", "").value_or("");
  if (recompute.starts_with("full")) {
    setup.SetKey("recompute", "full");
  } else if (!recompute.empty() && !setup.Gives("recompute")) {
    const bool selective = recompute.starts_with("selective");
    if (selective) setup.SetKey("recompute", "per-op");
    setup.Warn("its activation checkpointing is taken to be recompute=",
               selective ? "per-op" : "none", "; --layout overrides that");
  }
  if (facts.Find("compile") != nullptr) setup.layout.compile = 1;
  if (facts.Find("offload") != nullptr) setup.SetKey("offload", "optimizer+parameters");
  if (facts.Find("async_tp") != nullptr) setup.SetKey("overlap", "tp+dp+pp");
  if (facts.Find("fp8") != nullptr) {
    setup.options.set_dtype(absl::StrContains(facts.Value("fp8"), "rowwise") ? "fp8-rowwise"
                                                                             : "fp8");
  }
  const int64_t seq = setup.Count(facts, "seq", "").value_or(0);
  if (seq == 0) return;
  const auto samples = [&](const char* own, const char* tokens) {
    return setup.Count(facts, own, "").value_or(setup.Count(facts, tokens, "").value_or(0) / seq);
  };
  setup.options.set_seq(seq);
  setup.options.set_batch(samples("batch", "tokens"));
  const int64_t micro = samples("local_batch", "local_tokens") / count("parts");
  if (micro > 0) setup.layout.micro = micro;
}

// It prints only what differs from Megatron Core's defaults, which are not Megatron-LM's.
Settings WithBridgeDefaults(Settings fields, Setup& setup) {
  if (fields.Find("overlap_p2p_comm") == nullptr) fields.Set("overlap_p2p_comm", {"False"});
  if (fields.Find("moe_grouped_gemm") == nullptr) fields.Set("moe_grouped_gemm", {"True"});
  if (!setup.On(fields, "grad_reduce_in_fp32", "")) fields.Set("grad_reduce_in_bf16", {"True"});
  return fields;
}

// A list of arguments has every one, so those that are off must not count as given.
Settings WithoutOffFlags(Settings arguments) {
  std::erase_if(arguments, [](const auto& each) {
    return each.second.values == std::vector<std::string>{"False"} &&
           !each.first.starts_with("overlapp2p") && !each.first.starts_with("torchfsdp2");
  });
  return arguments;
}

// Returns whether the log states the layout.
bool ReadLoggedSettings(const LoggedRun& run, Setup& setup) {
  if (run.bridge || run.format == LoggedRun::kNemo) setup.SetKey("runtime", "nemo");
  if (run.format == LoggedRun::kTorchtitan) setup.SetKey("runtime", "torchtitan");
  if (run.megatron.Find("micro_batch_size") != nullptr) {
    setup.ranks = setup.Count(run.megatron, "world_size", "").value_or(0);
    if (!run.deepspeed.empty()) {
      setup.options.set_dtype("bf16");  // The arguments decide.
      setup.SetKey("recompute", "none");
      ReadDeepSpeed(run.deepspeed, setup);
    }
    ReadMegatron(
        WithoutOffFlags(run.bridge ? WithBridgeDefaults(run.megatron, setup) : run.megatron),
        setup);
    return true;
  }
  if (!run.torchtitan.empty()) {
    ReadTorchtitan(run.torchtitan, setup);
    return true;
  }
  if (run.deepspeed.empty()) return false;
  ReadDeepSpeed(run.deepspeed, setup);
  return true;
}

// The three sizes of the batch also tell the data-parallel ranks.
void ReadLoggedBatch(const LoggedRun& run, Setup& setup) {
  Settings sizes = run.trainer;
  sizes.insert(run.deepspeed.begin(), run.deepspeed.end());
  const auto batch = setup.Count(sizes, "train_batch_size", "");
  const auto micro = setup.Count(sizes, "train_micro_batch_size_per_gpu", "");
  const auto parts = setup.Count(sizes, "gradient_accumulation_steps", "");
  if (batch && micro && parts && run.megatron.empty()) {
    const LayoutSpec spec = setup.LayoutInForce().OrDefaults();
    setup.ranks = SaturatingProduct(*batch / *micro / *parts, spec.tp * spec.pp * spec.cp);
  }
  if (run.megatron.empty() && (batch || micro)) {
    setup.layout.micro_batches.reset();
    ReadBatch(sizes, setup);
  }
  if (const int64_t last = run.readings.back().batch; last > 0) setup.options.set_batch(last);
}

// The first steps of a run allocate, tune and compile.
absl::StatusOr<double> MedianReading(const LoggedRun& run, Setup& setup, int64_t& skipped) {
  std::vector<double> steady, rest;
  for (const LoggedRun::Reading& each : run.readings) {
    const bool first = &each == run.readings.data() || (&each)[-1].step > each.step;
    if (each.batch != run.readings.back().batch ||
        (first && (each.step <= 1 || run.readings.size() > 1))) {
      continue;
    }
    (each.disturbed || each.step <= 2 ? rest : steady).push_back(each.value);
  }
  if (steady.empty() && rest.empty()) {
    return BadInput("it times only its first step, which is warm-up; give a log of more steps");
  }
  if (steady.empty()) {
    setup.Warn("each of its times may take in warm-up, an evaluation or a checkpoint; give a log ",
               "of more steps");
    steady = rest;
  }
  skipped += std::ssize(run.readings) - std::ssize(steady);
  std::ranges::sort(steady);
  return (steady[(steady.size() - 1) / 2] + steady[steady.size() / 2]) / 2;
}

// Only sizes and the device's name, which stands for the cluster being calibrated.
v1::Cluster WithRanks(const v1::Cluster& cluster, int64_t ranks) {
  v1::Cluster own;
  own.mutable_device()->set_name(cluster.device().name());
  for (int i = 0; i == 0 || ranks > 1; ++i) {
    const bool last = i > 0 && i + 1 >= cluster.levels_size();
    const int64_t size = i < cluster.levels_size() ? cluster.levels(i).size() : ranks;
    own.add_levels()->set_size(last || ranks < size ? ranks : std::gcd(ranks, size));
    ranks /= own.levels(i).size();
  }
  return own;
}

absl::Status AddRun(const LoggedRun& run, const LoggedJob& job, v1::Measurements& result) {
  v1::EvaluateRequest request = job.given;
  SW_ASSIGN_OR_RETURN(Setup setup, Setup::For(request, /*is_log=*/true));
  const int64_t devices = setup.Devices();
  if (!ReadLoggedSettings(run, setup)) {
    if (job.from.empty() && request.layout().empty()) {
      return BadInput("it does not list the job's settings; give them with --from FILE, or with ",
                      "--layout, --batch and --seq");
    }
    if (!job.from.empty()) {
      v1::JobOptions& options = *request.mutable_options();
      // A file that leaves the batch open must not ask for it.
      const int64_t logged =
          setup.Count(run.trainer, "train_batch_size", "").value_or(run.readings.back().batch);
      if (options.batch() == 0 && options.batch_tokens() == 0) options.set_batch(logged);
      SW_ASSIGN_OR_RETURN(setup, Setup::For(request));
      trainers::ReadFileInto(job.from, setup);
      SW_RETURN_IF_ERROR(At(Printable(job.from), setup.status));
      setup.TakeAsLogged();
      if (setup.Devices() != devices) {
        setup.Warn("it is taken to have run on the ", setup.ranks, " ranks that ",
                   Printable(job.from), " launches");
      }
    } else if (!setup.layout.runtime) {
      setup.SetKey("runtime", run.format == LoggedRun::kMegatron      ? "megatron"
                              : run.format == LoggedRun::kProgressBar ? "fsdp"
                                                                      : "megatron-deepspeed");
    }
  } else if (!job.from.empty()) {
    setup.Warn("--from is not used, since the log lists its own settings");
  }
  ReadLoggedBatch(run, setup);
  int64_t skipped = result.skipped_lines();
  SW_ASSIGN_OR_RETURN(double seconds, MedianReading(run, setup, skipped));
  const int64_t ranks = setup.Devices();
  const v1::JobOptions sizes = setup.OptionsInForce();
  SW_RETURN_IF_ERROR(setup.status);
  if (sizes.batch() == 0) return BadInput("it does not state the batch; give --batch");
  const auto batch = static_cast<double>(sizes.batch());
  if (run.format == LoggedRun::kDeepSpeed) seconds = batch / seconds;
  if (run.format == LoggedRun::kTorchtitan) {
    if (sizes.seq() == 0) return BadInput("it does not state the sequence length; give --seq");
    seconds = batch * static_cast<double>(sizes.seq()) / static_cast<double>(ranks) / seconds;
  }
  const auto load = [&]() -> absl::Status {
    SW_ASSIGN_OR_RETURN(LoadedModel model, LoadModel(job.model, request.options(), {}));
    *request.mutable_graph() = std::move(model.graph);
    if (model.captured) ClearCapturedOptions(*request.mutable_options());
    return absl::OkStatus();
  };
  SW_RETURN_IF_ERROR(std::move(setup).Finish("", load, request));
  v1::StepTiming step;
  step.set_name(
      absl::StrCat("steps ", run.readings.front().step, " to ", run.readings.back().step));
  step.set_seconds(seconds);
  step.set_layout(request.layout());
  *step.mutable_options() = request.options();
  if (ranks != devices) *step.mutable_cluster() = WithRanks(request.cluster(), ranks);
  step.set_graph(result.graphs_size());
  *result.add_graphs() = std::move(*request.mutable_graph());
  *result.add_steps() = std::move(step);
  result.set_skipped_lines(skipped);
  for (const std::string& warning : request.warnings()) {
    if (std::ranges::count(result.warnings(), warning) == 0) result.add_warnings(warning);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Measurements> StepsOfRuns(const std::vector<LoggedRun>& runs,
                                             const LoggedJob& job) {
  constexpr size_t kMostRuns = 20;
  if (job.model.empty() || !job.given.has_cluster()) {
    return BadInput("this is a trainer's log; give ", job.model.empty()
                                                          ? "--model, the model that it trained"
                                                          : "--cluster, on which it ran");
  }
  v1::Measurements result;
  // A job that was restarted many times says no more for that.
  const size_t first = runs.size() - std::min(runs.size(), kMostRuns);
  if (first > 0) result.add_warnings(absl::StrCat("only its last ", kMostRuns, " runs are read"));
  const bool any_long = std::any_of(runs.begin() + static_cast<ptrdiff_t>(first), runs.end(),
                                    [](const LoggedRun& run) { return run.readings.size() > 1; });
  for (size_t i = first; i < runs.size(); ++i) {
    if (runs[i].readings.size() > 1 || !any_long) SW_RETURN_IF_ERROR(AddRun(runs[i], job, result));
  }
  return result;
}

}  // namespace shardwright
