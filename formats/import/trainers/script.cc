// Finds the launch among a script's commands, and reads its flags.
#include "formats/import/shell/script.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/trainers/setup.h"
#include "re2/re2.h"

namespace shardwright::trainers {
namespace {

// Only Megatron has these.
constexpr std::array<std::string_view, 9> kMegatronFlags = {
    "tensor-model-parallel-size", "pipeline-model-parallel-size",
    "context-parallel-size",      "expert-model-parallel-size",
    "micro-batch-size",           "global-batch-size",
    "use-distributed-optimizer",  "seq-length",
    "num-attention-heads"};
constexpr std::string_view kDeepSpeedFile = "deepspeed_config|deepspeed|ds_config";
// Among the flags, a config that the program takes without one: Trainer's arguments, or another.
constexpr std::string_view kRecipe = "positional_recipe", kOtherConfig = "positional_config";

void Blame(const shell::Unknown& unknown, Setting& setting) {
  if (!setting.unknown.empty()) return;
  setting.unknown = unknown.cause;
  setting.line = unknown.line;
}

// What the two do not agree on becomes unknown.
void Reconcile(Settings& own, const Settings& other, const shell::Unknown& cause) {
  for (auto& [key, setting] : own) {
    if (!other.contains(key)) Blame(cause, setting);
  }
  for (const auto& [key, theirs] : other) {
    const auto [found, added] = own.emplace(key, theirs);
    if (added || found->second.values != theirs.values || !theirs.unknown.empty()) {
      Blame(cause, found->second);
    }
  }
}

// As argparse does it, so that the last of a repeated flag counts.
class FlagReader {
 public:
  explicit FlagReader(const shell::Script& script, size_t& work) : script_(&script), work_(&work) {}

  // An argument with blanks is taken as several, which is what its author meant.
  void Add(std::string_view text, int depth = 0) {
    if (text.empty() && depth == 0 && current_ == "fsdp") AddValue("false");  // Bare, it is on.
    for (const std::string_view word :
         absl::StrSplit(text, absl::ByAnyChar(" \t\n"), absl::SkipEmpty())) {
      if (Exhausted()) return;
      AddWord(word, depth);
    }
  }
  bool Exhausted() const { return *work_ > kMostWork; }

  Settings flags;
  std::vector<const shell::Unknown*> loose;  // Each stands where more flags could.

 private:
  void AddWord(std::string_view word, int depth) {
    static const RE2 kFlag(R"(--([A-Za-z][\w-]*)(?:=(.*))?)", RE2::Latin1);
    static const RE2 kListName(R"((?i)ARGS|OPTS|OPTIONS|FLAGS|PARAMS)");
    *work_ += depth > kMaxNesting ? kMostWork : 1;
    const auto [start, size] = shell::FindMark(word);
    const shell::Unknown* unknown = script_->UnknownIn(word);
    if (unknown != nullptr && unknown->alternatives.size() == 2 &&
        (start + size == word.size() ||
         absl::StrContains(absl::StrJoin(unknown->alternatives, ""), "--"))) {
      const auto with = [&](int index) {
        return absl::StrCat(word.substr(0, start), unknown->alternatives[index],
                            word.substr(start + size));
      };
      *work_ += flags.size() + loose.size() + word.size();
      FlagReader other = *this;
      const std::vector<const shell::Unknown*> earlier = loose;
      other.Add(with(0), depth + 1);
      Add(with(1), depth + 1);
      Reconcile(flags, other.flags, *unknown);
      if (other.current_ != current_) current_.clear();
      loose = earlier;  // A branch that sets nothing leaves a variable unset.
      return;
    }
    static const RE2 kProgram(
        R"((?:.*/)?(?:.*\.py|python[\d.]*|torchrun|accelerate|deepspeed|llamafactory-cli|lmf))",
        RE2::Latin1);
    static const RE2 kOverride(R"(([A-Za-z]\w*)=(.*))", RE2::Latin1);
    started_ |= RE2::FullMatch(word, kProgram);
    std::string name, value;
    if (RE2::FullMatch(word, kFlag, &name, &value) ||
        (!AwaitsValue() && flags.Find(kRecipe) != nullptr &&
         RE2::FullMatch(word, kOverride, &name, &value))) {
      current_ = Keyword(name);
      flags[current_] = {"--" + name};
      if (!value.empty()) AddValue(value);
    } else if (unknown != nullptr && size == word.size() &&
               (RE2::PartialMatch(unknown->variable, kListName) || !AwaitsValue())) {
      if (AwaitsValue()) AddValue(word);
      loose.push_back(unknown);
    } else if (unknown != nullptr && word.starts_with("--")) {
      current_.clear();
      loose.push_back(unknown);
    } else if (word[0] == '#' || word.ends_with(".py")) {
      current_.clear();
    } else if (started_ && !AwaitsValue() &&
               (word.ends_with(".yaml") || word.ends_with(".yml") ||
                (word.ends_with(".json") && current_.empty()))) {
      AddConfig(word);
    } else if (!current_.empty() && word != "\\") {
      AddValue(word);
    }
  }

  void AddConfig(std::string_view path) {
    constexpr size_t kLookUp = 1 << 10;
    const std::string text = script_->File(path).value_or("");
    *work_ += kLookUp + text.size() / kLookUp;
    const bool is_recipe = absl::StrContains(text, "per_device_train_batch_size");
    flags[Keyword(is_recipe ? kRecipe : kOtherConfig)] = {"an argument", {std::string(path)}};
    current_.clear();
  }

  // A switch is followed by a flag, so an unknown word after one is not its value.
  bool AwaitsValue() const {
    static const RE2 kSwitch(
        "^(no[^dr]|use|overlap|enable|account|disable|untie|mock|cpuoptimizer|swiglu)|(p16|bf16|"
        "parallel|"
        "overlap|activations|gather|fusion|offload|offloading|gemm|recompute|throughput)$");
    const auto found = flags.find(current_);
    if (found == flags.end() || RE2::PartialMatch(current_, kSwitch)) return false;
    return found->second.values.empty() || current_.ends_with("modules") ||
           current_.ends_with("path");
  }

  void AddValue(std::string_view word) {
    Setting& setting = flags[current_];
    std::string value(word);
    std::erase_if(value, [](char c) { return c == '"' || c == '\''; });
    const shell::Unknown* unknown = script_->UnknownIn(value);
    if (unknown != nullptr && AwaitsValue()) Blame(*unknown, setting);
    setting.values.push_back(std::move(value));
  }

  static constexpr size_t kMostWork = 2'000'000;
  const shell::Script* script_;
  size_t* work_;
  std::string current_;   // The flag that takes the next value.
  bool started_ = false;  // A word has named Python, a program or a launcher.
};

// How surely these are the flags of a training job. 0 if they are not.
int64_t Evidence(const Settings& flags) {
  const int64_t own =
      std::ranges::count_if(kMegatronFlags, [&](auto each) { return flags.Find(each); });
  const bool others =
      flags.Find(kDeepSpeedFile) != nullptr || flags.Find(kRecipe) != nullptr ||
      flags.Find("config_file|use_fsdp|use_deepspeed|per_device_train_batch_size") != nullptr;
  return own > 1 ? own : own + (others ? 1 : 0);
}

// What Slurm would set, from the #SBATCH lines or else from the cluster.
std::map<std::string, std::string> SlurmEnvironment(std::string_view text, Setup& setup) {
  static const RE2 kNodes(R"((?m)^#SBATCH\b[^#\n]*[ \t](?:--nodes[= ]|-N)\s*(\d{1,7}))",
                          RE2::Latin1);
  static const RE2 kDevices(
      R"((?m)^#SBATCH\b[^#\n]*[ \t](?:--gpus-per-node[= ]|--gres[= ]\s*gpu:)\s*(?:[\w.-]+:)?(\d{1,7})\b)",
      RE2::Latin1);
  static const RE2 kTasks(R"((?m)^#SBATCH\b[^#\n]*[ \t]--(?:n?tasks-per-node)[= ]\s*(\d{1,7}))",
                          RE2::Latin1);
  int64_t nodes = setup.nodes();
  int64_t devices = setup.node_size();
  const bool stated = RE2::PartialMatch(text, kNodes, &nodes);
  RE2::PartialMatch(text, kDevices, &devices);
  if (stated) setup.ranks = nodes * devices;
  std::map<std::string, std::string> environment = {{"SLURM_NNODES", absl::StrCat(nodes)},
                                                    {"SLURM_JOB_NUM_NODES", absl::StrCat(nodes)},
                                                    {"SLURM_GPUS_PER_NODE", absl::StrCat(devices)},
                                                    {"SLURM_GPUS_ON_NODE", absl::StrCat(devices)}};
  if (int64_t tasks = 0; RE2::PartialMatch(text, kTasks, &tasks)) {
    environment["SLURM_NTASKS_PER_NODE"] = absl::StrCat(tasks);
    environment["SLURM_NTASKS"] = absl::StrCat(tasks * nodes);
  }
  return environment;
}

// Flags that the shell would take for a command of their own.
bool IsOrphan(const shell::Command& command) { return command.words[0].starts_with("--"); }

// A `source` is among the commands only if its file was not found. Most just set up programs.
bool SourcesMissingSettings(const shell::Command& command) {
  static const RE2 kTools(R"((?:activate|shrc|profile|conda\.sh)$|^/etc/)", RE2::Latin1);
  return command.words.size() == 2 && command.words[0] == "source" &&
         !RE2::PartialMatch(command.words[1], kTools);
}

class LaunchReader {
 public:
  LaunchReader(const shell::Script& script, const std::vector<shell::Command>& commands,
               Setup& setup)
      : script_(script), commands_(commands), setup_(setup) {}

  void Read() {
    const FlagReader launch = FindLaunch();
    if (launch.Exhausted()) return setup_.Fail("its flags depend on too many conditions to follow");
    const Settings& flags = launch.flags;
    if (Evidence(flags) == 0) {
      return setup_.Fail(
          "found no flag of Megatron in it, such as --micro-batch-size, and no config of DeepSpeed "
          "or Accelerate. Give the file that has them; for another trainer, use --layout");
    }
    std::set<std::string> loose;
    for (const shell::Unknown* each : launch.loose) {
      loose.insert(absl::StrCat("line ", each->line, ": no flags are taken from ", each->cause));
    }
    for (const shell::Command& command : commands_) {
      if (!SourcesMissingSettings(command)) continue;
      loose.insert(absl::StrCat("line ", command.line, ": the file that it sources was not found, ",
                                "so what that sets is missing; put it beside the script"));
    }
    setup_.warnings.insert(setup_.warnings.end(), loose.begin(), loose.end());
    if (const auto each = setup_.Count(flags, "nproc_per_node|num_gpus", "")) {
      constexpr std::string_view kNodes = "nnodes|num_nodes";
      const bool one_node = setup_.ranks == 0 && flags.Find(kNodes) == nullptr &&
                            flags.Find("nproc_per_node") != nullptr;
      const int64_t nodes = setup_.Count(flags, kNodes, "").value_or(one_node ? 1 : 0);
      if (nodes > 0) setup_.ranks = SaturatingProduct(nodes, *each);
    }
    if (std::ranges::any_of(kMegatronFlags.begin(), kMegatronFlags.begin() + 4,
                            [&](auto each) { return flags.Find(each); }) ||
        Evidence(flags) > 2 || (flags.Find("micro-batch-size") != nullptr && Evidence(flags) > 1)) {
      ReadMegatronLaunch(flags);
    } else {
      ReadTrainerLaunch(flags);
    }
  }

  void ReadTrainerLaunch(Settings flags) {
    if (const std::string path = flags.Value("config");
        path.ends_with(".yaml") || path.ends_with(".yml")) {
      if (const std::optional<Settings> recipe = ConfigNamedBy(flags, "config")) {
        flags.insert(recipe->begin(), recipe->end());
      } else {
        setup_.Warn("the file that --config names was not found, so only the flags are read");
      }
    }
    if (const Setting* argument = flags.Find(kRecipe)) {
      if (!argument->unknown.empty()) {
        return setup_.Fail("line ", argument->line, ": its recipe depends on ", argument->unknown,
                           "; give the recipe to --from");
      }
      const Settings recipe = ConfigNamedBy(flags, kRecipe).value_or(Settings());
      flags.insert(recipe.begin(), recipe.end());
    } else if (flags.Find(kOtherConfig) != nullptr) {
      constexpr std::string_view kUnread =
          "its program is given a config that was not found, or that has no "
          "per_device_train_batch_size";
      if (flags.Find("per_device_train_batch_size") == nullptr) {
        return setup_.Fail(kUnread,
                           "; put Trainer's recipe beside the script, or else give --from ",
                           "the config of DeepSpeed or Accelerate, and the rest as flags");
      }
      setup_.Warn(kUnread, ", so only the flags are read");
    }
    ReadTrainingArguments(flags, setup_);
    const auto named = [&](std::string_view names) {
      std::optional<Settings> config = ConfigNamedBy(flags, names);
      if (!config) {
        setup_.Fail("the file that ", flags.Find(names)->name,
                    " names was not found; put it beside the script, or give that file to --from");
      }
      return config.value_or(Settings());
    };
    if (flags.Find(kDeepSpeedFile) != nullptr) {
      const Settings config = named(kDeepSpeedFile);
      ReadDeepSpeed(config, setup_);
      ReadBatch(config, setup_);
    } else {
      const bool has_file = flags.Find("config_file") != nullptr;
      if (setup_.On(flags, "fsdp", "zero")) AddFsdpKeys(has_file, flags);
      if (!has_file && flags.Find("use_fsdp|use_deepspeed") == nullptr) {
        setup_.Warn(
            "it names no config of DeepSpeed or Accelerate, so it is taken to shard nothing");
      }
      ReadAccelerate(has_file ? named("config_file") : Settings(), flags, setup_);
    }
  }

 private:
  FlagReader FlagsOf(const std::vector<std::string>& words) {
    FlagReader reader(script_, work_);
    for (const std::string& word : words) reader.Add(word);
    return reader;
  }

  // Without a command that launches, the file is one to be sourced, or a bare list of flags.
  FlagReader FindLaunch() {
    std::vector<std::pair<int, FlagReader>> launches;
    std::vector<std::string> unused = script_.values;
    int64_t most = 0;
    for (const shell::Command& command : commands_) {
      if (IsOrphan(command)) {
        unused.insert(unused.end(), command.words.begin(), command.words.end());
        continue;
      }
      FlagReader reader = FlagsOf(command.words);
      most = std::max(most, Evidence(reader.flags));
      if (Evidence(reader.flags) > 0) launches.emplace_back(command.line, std::move(reader));
    }
    // A script may also prepare data or convert a checkpoint, with a few of the same flags.
    std::erase_if(launches,
                  [&](const auto& each) { return 3 * Evidence(each.second.flags) <= 2 * most; });
    if (launches.empty()) return FlagsOf(unused);
    auto& [line, launch] = launches[0];
    for (const auto& [own_line, other] : launches) {
      const shell::Unknown cause{
          own_line,
          absl::StrCat("which launch is meant, ",
                       own_line == line ? "of those in this loop or function"
                                        : absl::StrCat("this one or that on line ", line))};
      if (&other != &launch) Reconcile(launch.flags, other.flags, cause);
    }
    return launch;
  }

  // Nothing if the flag names no file that can be read.
  std::optional<Settings> ConfigNamedBy(const Settings& flags, std::string_view names) {
    const std::string path = flags.Value(names);
    const std::optional<std::string> text = path.empty() ? std::nullopt : script_.File(path);
    if (!text) return std::nullopt;
    const std::string_view start = absl::StripLeadingAsciiWhitespace(*text);
    if (shell::FindMark(start).first == 0) return std::nullopt;
    absl::StatusOr<Settings> config =
        names == kDeepSpeedFile || start.starts_with('{') ? ParseHjson(*text) : ParseYaml(*text);
    setup_.status.Update(
        At("the file that " + flags.Find(names)->name + " names", config.status()));
    if (!config.ok()) return Settings();
    for (auto& [key, setting] : *config) {
      if (const auto* unknown = script_.UnknownIn(absl::StrJoin(setting.values, ""))) {
        Blame(*unknown, setting);
      }
    }
    return *std::move(config);
  }

  // Trainer's --fsdp and --fsdp_config, as the flags of Accelerate that state the same.
  void AddFsdpKeys(bool has_file, Settings& flags) {
    const std::optional<Settings> file = ConfigNamedBy(flags, "fsdp_config");
    if (!file && flags.Find("fsdp_config") != nullptr) {
      setup_.Warn("the file that --fsdp_config names was not found, so only the flags are read");
    }
    flags.Set("--use_fsdp", {});
    const std::vector<std::string> words =
        absl::StrSplit(absl::StrJoin(flags.Find("fsdp")->values, " "), ' ', absl::SkipEmpty());
    for (const std::string& word : words) {
      if (word == "offload") flags.Set("--fsdp_offload_params", {});
      if (!absl::StrContains(word, "shard")) continue;
      flags.Set("--fsdp_sharding_strategy", {word});
      flags.Set("--fsdp_reshard_after_forward", {word});
    }
    if (!has_file && flags.Find("fsdp_sharding_strategy") == nullptr) {
      flags.Set("--fsdp_version", {"2"});
    }
    for (const std::string_view name :
         {"version", "reshard_after_forward", "activation_checkpointing", "offload_params"}) {
      const std::string_view own = name == "offload_params" ? "cpu_offload" : name;
      const Setting* setting =
          file ? file->Find(absl::StrCat(own, "|fsdp_", name))
               : flags.Find(absl::StrCat("fsdp_config.", own, "|fsdp_config.fsdp_", name));
      if (setting != nullptr) flags[Keyword(absl::StrCat("fsdp_", name))] = *setting;
    }
  }

  void ReadMegatronLaunch(Settings flags) {
    setup_.trainer = "megatron";
    if (flags.Find(kDeepSpeedFile) != nullptr) {
      if (const std::optional<Settings> config = ConfigNamedBy(flags, kDeepSpeedFile)) {
        if (flags.Find("bf16|fp16") != nullptr) setup_.options.set_dtype("bf16");  // They decide.
        setup_.SetKey("recompute", "none");
        ReadDeepSpeed(*config, setup_);
      } else if (flags.Find("zero-stage") != nullptr || setup_.Gives("zero")) {
        setup_.Warn("its DeepSpeed config was not found, so only its flags are read");
      } else {
        setup_.Fail(
            "its DeepSpeed config was not found; put that beside it, or give --layout with the key "
            "zero");
      }
      flags.Set("--deepspeed", {});
    }
    ReadMegatron(flags, setup_);
    if (!setup_.LayoutInForce().micro && !setup_.Gives("micro")) {
      setup_.Fail("it has no --micro-batch-size; add that, or give --layout with the key micro");
    }
  }

  const shell::Script& script_;
  const std::vector<shell::Command>& commands_;
  Setup& setup_;
  size_t work_ = 0;
};

std::string JobOf(Setup setup) {
  if (!setup.megatron.empty()) ReadMegatronStages(0, setup);
  return absl::StrCat(setup.status.ToString(), setup.layout.ToString(),
                      setup.options.SerializeAsString());
}

}  // namespace

void ReadRecipe(const Settings& recipe, Setup& setup) {
  const shell::Script script{.folder = &setup.folder};
  LaunchReader(script, script.commands, setup).ReadTrainerLaunch(recipe);
}

void ReadScript(std::string_view text, Setup& setup) {
  const absl::StatusOr<shell::Script> script =
      shell::Follow(text, setup.folder, SlurmEnvironment(text, setup));
  setup.status.Update(script.status());
  if (!script.ok()) return;
  Setup as_meant = setup;
  LaunchReader(*script, script->commands, setup).Read();
  // Where they matter, the job that runs is not the one that the script seems to state.
  std::vector<shell::Command> joined;
  int orphan = 0;
  for (const shell::Command& command : script->commands) {
    if (IsOrphan(command) && !joined.empty() && !IsOrphan(joined.back())) {
      if (orphan == 0) orphan = command.line;
      std::ranges::copy(command.words, std::back_inserter(joined.back().words));
    } else {
      joined.push_back(command);
    }
  }
  if (orphan == 0) return;
  LaunchReader(*script, joined, as_meant).Read();
  if (JobOf(as_meant) == JobOf(setup)) return;
  setup.status = BadInput(
      "line ", orphan, " starts with a flag that the shell would not pass on, since a comment, a ",
      "blank line or a missing backslash ends the command before it; mend that");
}

}  // namespace shardwright::trainers
