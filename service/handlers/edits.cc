#include "service/handlers/edits.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/text.h"
#include "formats/import/trainers/settings.h"
#include "formats/text/plan_settings.h"
#include "formats/text/plan_terms.h"
#include "service/handlers/local_api.h"
#include "service/handlers/trainer_exports.h"

namespace shardwright {
namespace {

// The keys of a layout and the job's flags, each with its value, but for those at their defaults.
// Each kind of overlap is a key of its own, as in "overlap:dp".
using Keys = std::map<std::string, std::string>;
using KeyGroup = std::vector<std::string>;
constexpr std::string_view kOverlapKey = "overlap:";

std::string DefaultOf(const std::string& key) {
  constexpr std::pair<std::string_view, std::string_view> kDefaults[] = {
      {"tp", "1"},
      {"pp", "1"},
      {"vpp", "1"},
      {"cp", "1"},
      {"ep", "1"},
      {"replicate", "1"},
      {"sp", "0"},
      {"zero", "0"},
      {"compile", "0"},
      {"cuda_graphs", "0"},
      {"fused_loss", "0"},
      {"prefetch", "1"},
      {"recompute", "none"},
      {"offload", "none"},
      {"cp_mode", "ring"},
      {"attention", "flash"},
      {"schedule", "1f1b"},
      {"devices", "all"},
      {"--optimizer", "adamw"},
      {"--optimizer-state", "fp32"}};
  const auto* found =
      std::ranges::find(kDefaults, key, [](const auto& each) { return each.first; });
  return found == std::end(kDefaults) ? "" : std::string(found->second);
}

Keys KeysOf(const v1::Plan& plan) {
  Choices choices = Choices::Parse(plan.layout(), "").value_or(Choices{});
  if (!choices.micro) choices.micro = plan.batch() / choices.dp.value_or(1) / plan.micro_batches();
  choices = choices.With(TransfersOf(plan)).With(GivenSettings(plan));
  choices.dp = choices.overlap = std::nullopt;
  Keys keys;
  for (const std::string_view item : absl::StrSplit(choices.ToString(), ',')) {
    keys.insert(absl::StrSplit(item, '='));
  }
  const Overlap overlap = SettingsInForce(plan).overlap;
  const LayoutSpec spec = choices.OrDefaults();
  for (const auto& [kind, on] :
       {std::pair("tp", overlap.tp && spec.tp * spec.expert_tp() > 1), std::pair("dp", overlap.dp),
        std::pair("ep", overlap.ep && spec.ep > 1), std::pair("pp", overlap.pp && spec.pp > 1)}) {
    if (on) keys[absl::StrCat(kOverlapKey, kind)] = "1";
  }
  const v1::JobOptions& options = plan.options();
  keys["runtime"] = plan.runtime().name();
  keys["--dtype"] = options.dtype();
  if (options.dtype().empty() && !plan.has_capture() && plan.has_source()) keys["--dtype"] = "bf16";
  keys["--grad-dtype"] = options.grad_dtype();
  keys["--optimizer-state"] = options.optimizer_state();
  if (options.optimizer() != v1::OPTIMIZER_UNSPECIFIED) {
    keys["--optimizer"] = absl::AsciiStrToLower(
        absl::StripPrefix(v1::Optimizer_Name(options.optimizer()), "OPTIMIZER_"));
  }
  std::erase_if(keys, [](const auto& each) {
    return each.second.empty() || each.second == DefaultOf(each.first);
  });
  return keys;
}

std::string ValueIn(const Keys& keys, const std::string& key) {
  const auto found = keys.find(key);
  return found != keys.end() ? found->second : DefaultOf(key);
}

// Those of `group`, as a layout writes them; then the job's flags, if `with_flags`.
std::vector<std::string> ItemsIn(const Keys& keys, const KeyGroup& group, bool with_flags) {
  std::vector<std::string> items, flags;
  for (const std::string& key : group) {
    const std::string value = ValueIn(keys, key);
    if (value.empty() || key.starts_with(kOverlapKey)) continue;
    (key.starts_with("--") ? flags : items)
        .push_back(absl::StrCat(key, key.starts_with("--") ? " " : "=", value));
  }
  if (std::ranges::any_of(group,
                          [](const std::string& key) { return key.starts_with(kOverlapKey); })) {
    const auto has = [&](const char* kind) {
      return keys.contains(absl::StrCat(kOverlapKey, kind));
    };
    items.push_back("overlap=" + DescribeOverlap({has("tp"), has("dp"), has("ep"), has("pp")}));
  }
  if (with_flags) items.insert(items.end(), flags.begin(), flags.end());
  return items;
}

std::string LayoutOf(const Keys& keys) {
  KeyGroup all = {std::string(kOverlapKey)};
  for (const auto& [key, value] : keys) all.push_back(key);
  return absl::StrJoin(ItemsIn(keys, all, false), ",");
}

// The keys that differ. Those that mean nothing apart are in one group.
std::vector<KeyGroup> GroupsOfChanges(const Keys& first, const Keys& last) {
  std::set<std::string> changed;
  for (const Keys* side : {&first, &last}) {
    for (const auto& [key, value] : *side) {
      if (ValueIn(first, key) != ValueIn(last, key)) changed.insert(key);
    }
  }
  // An overlap that ends may do so because what it hid is gone.
  const auto ending = [&](const std::string& key) { return last.contains(key) ? "" : key; };
  std::vector<KeyGroup> groups = {{"tp", "sp", "etp", ending("overlap:tp")},
                                  {"pp", "vpp", "stage_layers", "schedule", "overlap:pp"},
                                  {"cp", "cp_mode"},
                                  {"ep", ending("overlap:ep")},
                                  {"micro", "micro_batches"},
                                  {"zero", "replicate"},
                                  {"recompute", "recompute_layers", "recompute_every"},
                                  {"runtime", "--grad-dtype"}};
  for (KeyGroup& group : groups) {
    std::erase_if(group, [&](const std::string& key) { return changed.erase(key) == 0; });
  }
  std::erase_if(groups, [](const KeyGroup& group) { return group.empty(); });
  for (const std::string& key : changed) groups.push_back({key});
  return groups;
}

std::vector<std::string> Without(std::vector<std::string> items,
                                 const std::vector<std::string>& others) {
  std::erase_if(items,
                [&](const std::string& item) { return std::ranges::count(others, item) > 0; });
  return items;
}

// The keys of a config, each with its value; or the lines of a list of flags, or of a program.
std::vector<std::string> SettingsIn(const v1::FrameworkSettings& exported) {
  std::vector<std::string> settings;
  if (const bool json = exported.framework() == "deepspeed";
      json || exported.framework() == "accelerate") {
    const auto keys =
        json ? trainers::ParseHjson(exported.text()) : trainers::ParseYaml(exported.text());
    for (const auto& [key, setting] : keys.value_or(trainers::Settings())) {
      settings.push_back(absl::StrCat(setting.name, ": ", absl::StrJoin(setting.values, ", ")));
    }
    return settings;
  }
  for (const std::string_view line :
       absl::StrSplit(exported.text(), '\n', absl::SkipWhitespace())) {
    const std::string_view setting = absl::StripAsciiWhitespace(line);
    if (!setting.starts_with('#')) settings.emplace_back(absl::StripSuffix(setting, ","));
  }
  return settings;
}

class Editor {
 public:
  Editor(const v1::PlanRequest& job, const v1::Plan& after, const CallLimits& limits)
      : limits_(limits) {
    *request_.mutable_graph() = job.graph();
    *request_.mutable_cluster() = job.cluster();
    *request_.mutable_options() = job.options();
    const auto& known = job.cluster().runtimes();
    if (std::ranges::count(known, after.runtime().name(), &v1::Runtime::name) == 0) {
      *request_.mutable_cluster()->add_runtimes() = after.runtime();
    }
  }

  // `options` replace those that an edit may change.
  absl::StatusOr<v1::Plan> Evaluate(const std::string& layout, const v1::JobOptions& options) {
    v1::JobOptions& own = *request_.mutable_options();
    own.clear_settings();
    own.clear_no_overlap();
    own.clear_runtime();
    own.set_dtype(options.dtype());
    own.set_grad_dtype(options.grad_dtype());
    own.set_optimizer_state(options.optimizer_state());
    own.set_optimizer(options.optimizer());
    request_.set_layout(layout);
    absl::StatusOr<v1::EvaluateResponse> response = LocalApi(limits_).Evaluate(request_);
    if (!response.ok()) return response.status();
    return std::move(*response->mutable_plan());
  }

  // Of the layouts that differ from `plan` in what a config of its trainer turns on and off, the
  // fastest that fits. Empty if there is none.
  std::string BestConfig(const v1::Plan& plan) {
    export_ = FindTrainerExport(plan.trainer());
    const Keys own = KeysOf(plan);
    const int64_t samples = plan.batch() / std::max<int64_t>(plan.parallelism().dp(), 1);
    std::string best;
    double least = kInfinity;
    const auto offer = [&](const Keys& keys) {
      if (limits_.OutOfTime() || !At(keys).status.ok() || !Fits(At(keys).cost)) return false;
      if (At(keys).cost.step_seconds() < least) {
        least = At(keys).cost.step_seconds();
        best = LayoutOf(keys);
      }
      return true;
    };
    offer(own);
    for (const std::string& offload : std::set<std::string>{"none", ValueIn(own, "offload")}) {
      for (const char* recompute : {"none", "full"}) {
        for (int zero = 0; zero <= 3; ++zero) {
          Keys keys = {
              {"offload", offload}, {"recompute", recompute}, {"zero", absl::StrCat(zero)}};
          if (zero > 0 || plan.trainer() != "deepspeed") keys["overlap:dp"] = "1";
          keys.insert(own.begin(), own.end());
          if (zero == 0 && plan.trainer() == "deepspeed") keys.erase("overlap:dp");
          for (const int64_t micro : Divisors(samples)) {
            keys["micro"] = absl::StrCat(micro);
            if (!offer(keys)) break;
          }
        }
      }
    }
    return best;
  }

  // The edit that gains most by itself comes first, unless it cannot run or fit before another.
  void Write(const Keys& first, const Keys& last, std::string trainer, v1::Difference& difference) {
    keys_ = first;
    last_ = last;
    export_ = FindTrainerExport(trainer);
    if (!At(first).status.ok() || !At(last).status.ok()) {
      const absl::Status status = (At(first).status.ok() ? At(last) : At(first)).status;
      export_ = nullptr;
      points_.clear();
      if (!At(first).status.ok() || !At(last).status.ok()) return;
      difference.add_warnings(
          absl::StrCat("the edits are keys of a layout, since one side has no settings for ",
                       trainer, ": ", status.message()));
    }
    if (export_ != nullptr) difference.set_trainer(trainer);
    std::vector<KeyGroup> groups = GroupsOfChanges(first, last);
    std::ranges::stable_sort(groups, {}, [&](const KeyGroup& group) {
      return limits_.OutOfTime() || !After(group).status.ok() ? kInfinity
                                                              : After(group).cost.step_seconds();
    });
    while (!groups.empty()) Make(TakeNext(groups), difference);
  }

 private:
  struct Point {
    absl::Status status;
    v1::Cost cost;
    std::vector<std::string> settings;
  };

  const Point& At(const Keys& keys) {
    const auto [found, added] = points_.try_emplace(keys);
    Point& point = found->second;
    if (!added) return point;
    v1::JobOptions options;
    options.set_dtype(ValueIn(keys, "--dtype"));
    options.set_grad_dtype(ValueIn(keys, "--grad-dtype"));
    if (keys.contains("--optimizer-state")) {
      options.set_optimizer_state(keys.at("--optimizer-state"));
    }
    v1::Optimizer optimizer = v1::OPTIMIZER_ADAMW;
    v1::Optimizer_Parse("OPTIMIZER_" + absl::AsciiStrToUpper(ValueIn(keys, "--optimizer")),
                        &optimizer);
    options.set_optimizer(optimizer);
    const absl::StatusOr<v1::Plan> plan = Evaluate(LayoutOf(keys), options);
    point.status = plan.status();
    if (!plan.ok()) return point;
    point.cost = plan->cost();
    if (export_ == nullptr) return point;
    const absl::StatusOr<v1::FrameworkSettings> exported = export_(*plan, {});
    point.status = exported.status();
    if (exported.ok()) point.settings = SettingsIn(*exported);
    return point;
  }

  Keys With(const KeyGroup& group) const {
    Keys keys = keys_;
    for (const std::string& key : group) {
      keys.erase(key);
      if (const auto found = last_.find(key); found != last_.end()) keys.insert(*found);
    }
    return keys;
  }
  const Point& After(const KeyGroup& group) { return At(With(group)); }

  // One that the trainer's settings would not show has to wait for the edit that gives it effect.
  // But a config may leave the micro-batch and recomputation to the program.
  bool CanMake(const KeyGroup& group) {
    const bool stands_alone = export_ == nullptr || group[0] == "micro" || group[0] == "recompute";
    return !limits_.OutOfTime() && After(group).status.ok() &&
           (stands_alone || After(group).settings != At(keys_).settings);
  }

  KeyGroup TakeNext(std::vector<KeyGroup>& groups) {
    const auto take = [&](size_t index) {
      KeyGroup group = std::move(groups[index]);
      groups.erase(groups.begin() + static_cast<ptrdiff_t>(index));
      return group;
    };
    std::optional<size_t> smallest;
    for (size_t i = 0; i < groups.size(); ++i) {
      if (!CanMake(groups[i])) continue;
      const v1::Cost& cost = After(groups[i]).cost;
      if (Fits(cost)) return take(i);
      if (!smallest ||
          cost.peak_memory_bytes() < After(groups[*smallest]).cost.peak_memory_bytes()) {
        smallest = i;
      }
    }
    if (smallest) return take(*smallest);
    for (size_t j = 1; j < groups.size(); ++j) {
      for (size_t i = 0; i < j; ++i) {
        KeyGroup both = groups[i];
        both.insert(both.end(), groups[j].begin(), groups[j].end());
        if (!CanMake(both)) continue;
        take(j);
        take(i);
        return both;
      }
    }
    KeyGroup rest;
    while (!groups.empty()) std::ranges::move(take(0), std::back_inserter(rest));
    return rest;
  }

  void Make(const KeyGroup& group, v1::Difference& difference) {
    const Point& before = At(keys_);
    const Point& after = After(group);
    const std::vector<std::string> old_items = ItemsIn(keys_, group, true);
    keys_ = With(group);
    const std::vector<std::string> new_items = ItemsIn(keys_, group, true);
    const double gain = before.cost.step_seconds() - after.cost.step_seconds();
    const std::vector<std::string>& old_settings = export_ != nullptr ? before.settings : old_items;
    const std::vector<std::string>& new_settings = export_ != nullptr ? after.settings : new_items;
    if (gain == 0 && old_settings == new_settings &&
        before.cost.peak_memory_bytes() == after.cost.peak_memory_bytes()) {
      return;
    }
    v1::Difference::Edit& edit = *difference.add_edits();
    edit.set_before(absl::StrJoin(old_items, ","));
    edit.set_after(absl::StrJoin(new_items, ","));
    for (const std::string& each : Without(old_settings, new_settings)) edit.add_remove(each);
    for (const std::string& each : Without(new_settings, old_settings)) edit.add_add(each);
    edit.set_gain_seconds(gain);
    edit.set_step_seconds(after.cost.step_seconds());
    edit.set_peak_memory_bytes(after.cost.peak_memory_bytes());
    edit.set_fits(Fits(after.cost));
  }

  const CallLimits& limits_;
  v1::EvaluateRequest request_;
  TrainerExport* export_ = nullptr;
  Keys keys_, last_;  // After the edits so far, and after all.
  std::map<Keys, Point> points_;
};

// The layout of an unrestricted plan for a trainer that can be searched. Empty for another.
std::string EntryFor(const v1::Plan& plan, const std::string& trainer) {
  const auto found = std::ranges::find(plan.trainers(), trainer, &v1::Baseline::name);
  return found != plan.trainers().end() ? found->layout() : "";
}

}  // namespace

void AddEdits(const v1::PlanRequest& job, const v1::Plan& before, const v1::Plan& after,
              const CallLimits& limits, v1::Difference& difference) {
  const std::string trainer =
      Printable(before.trainer().empty() ? after.trainer() : before.trainer());
  const auto none = [&](const auto&... reason) {
    if (!trainer.empty()) {
      difference.add_warnings(absl::StrCat("there are no edits for ", trainer, ": ", reason...));
    }
  };
  if (before.layout().empty() || !before.allocation().groups().empty()) {
    return none("the first plan is no conventional layout; give first what `evaluate` saved");
  }
  if (before.batch() != after.batch() || before.options().seq() != after.options().seq() ||
      before.cluster().name() != after.cluster().name()) {
    return none("the second plan is for another job; plan with --cluster ",
                Printable(before.cluster().name()), " --batch ", before.batch(), " --seq ",
                before.options().seq());
  }
  Editor editor(job, after, limits);
  absl::StatusOr<v1::Plan> goal = after;
  const bool unrestricted = after.has_search() && after.trainer().empty();
  std::string best = unrestricted ? EntryFor(after, trainer) : "";
  const bool configured = unrestricted && (trainer == "deepspeed" || trainer == "accelerate");
  if (configured) best = editor.BestConfig(before);
  if (!best.empty()) {
    goal = editor.Evaluate(best, (configured ? before : after).options());
    if (!goal.ok()) return none(goal.status().message());
    difference.add_warnings(absl::StrCat("the second plan was not searched for ", trainer,
                                         ", so the edits lead to the best layout for that, ",
                                         "whose step takes ",
                                         FormatSeconds(goal->cost().step_seconds())));
  } else if (after.layout().empty() || !after.allocation().groups().empty()) {
    return none("the second plan has no layout that it can run; give a layout in its place");
  }
  editor.Write(KeysOf(before), KeysOf(*goal), trainer, difference);
  if (difference.edits().empty()) return;
  constexpr double kRounding = 1e-6;
  const double reached = difference.edits().rbegin()->step_seconds();
  if (std::abs(reached - goal->cost().step_seconds()) > kRounding * reached) {
    difference.add_warnings(
        absl::StrCat("the edits lead to a step of ", FormatSeconds(reached),
                     "; the rest is due to the cluster or to other flags of the job"));
  }
  if (!trainer.empty() && before.runtime().name() != goal->runtime().name()) {
    difference.add_warnings(absl::StrCat(
        "one edit changes the runtime, whose costs were fitted to other runs; to compare layouts ",
        "alone, give the second plan --runtime ", Printable(before.runtime().name())));
  }
}

}  // namespace shardwright
