#include "formats/import/trainers/setup.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"

namespace shardwright::trainers {
namespace {

using TextByName = std::map<std::string, std::string>;

TextByName ItemsOf(const Choices& choices) {
  TextByName items;
  for (const std::string_view item : absl::StrSplit(choices.ToString(), ',', absl::SkipEmpty())) {
    items.insert(absl::StrSplit(item, '='));
  }
  return items;
}

// By flag, those that a trainer's settings may state.
TextByName ItemsOf(const v1::JobOptions& options) {
  TextByName items = {{"--batch", absl::StrCat(options.batch())},
                      {"--seq", absl::StrCat(options.seq())},
                      {"--mtp", absl::StrCat(options.mtp())},
                      {"--lora", absl::StrCat(options.lora())},
                      {"--dtype", options.dtype()},
                      {"--grad-dtype", options.grad_dtype()},
                      {"--optimizer-state", options.optimizer_state()},
                      {"--optimizer", absl::AsciiStrToLower(absl::StripPrefix(
                                          v1::Optimizer_Name(options.optimizer()), "OPTIMIZER_"))}};
  std::erase_if(items, [](const auto& item) {
    return item.second.empty() || item.second == "0" || item.second == "unspecified";
  });
  return items;
}

std::optional<double> NumberIn(std::string text) {
  std::erase(text, '_');  // As Python reads it.
  double number = 0;
  if (!absl::SimpleAtod(text, &number) || !std::isfinite(number)) return std::nullopt;
  return number;
}

bool IsOff(std::string_view value) {
  const std::string word = Keyword(value);
  return word == "false" || word == "no" || word == "off" || word == "none" || NumberIn(word) == 0;
}

// A flag of Megatron, and the keys of a config.json that may hold the same size.
constexpr std::pair<std::string_view, std::string_view> kModelSizes[] = {
    {"num-layers", "num_hidden_layers|n_layer|num_layers|n_layers"},
    {"hidden-size", "hidden_size|n_embd|d_model"},
    {"num-attention-heads", "num_attention_heads|n_head"},
    {"ffn-hidden-size", "intermediate_size|n_inner|ffn_dim"},
    {"num-query-groups|num-key-value-heads", "num_key_value_heads"},
    {"num-experts|num-moe-experts", "num_local_experts|num_experts|n_routed_experts"},
    {"moe-router-topk", "num_experts_per_tok"},
    {"moe-ffn-hidden-size", "moe_intermediate_size"}};

int64_t SizeIn(const Settings& config, std::string_view keys) {
  std::string names;
  for (const std::string_view key : absl::StrSplit(keys, '|')) {
    absl::StrAppend(&names, "text_config.", key, "|");
  }
  return SaturatingCast(NumberIn(config.Value(absl::StrCat(names, keys))).value_or(0));
}

}  // namespace

absl::StatusOr<Setup> Setup::For(const v1::EvaluateRequest& request, bool is_log) {
  Setup setup;
  setup.is_log_ = is_log;
  const v1::JobOptions& options = setup.given_options_ = request.options();
  SW_ASSIGN_OR_RETURN(
      const Choices settings,
      Choices::Parse(options.settings(), "--settings " + Quote(options.settings())));
  SW_ASSIGN_OR_RETURN(const Choices keys,
                      Choices::Parse(request.layout(), "layout " + Quote(request.layout())));
  Choices& given = setup.given_layout_ = settings.With(keys);
  if (options.no_overlap() && !given.overlap) given.overlap = 0;
  if (!options.runtime().empty() && !given.runtime) {
    SW_ASSIGN_OR_RETURN(const Runtime runtime, FindRuntime(options.runtime()));
    given.runtime =
        std::ranges::find(KnownRuntimes(), runtime.name, &Runtime::name) - KnownRuntimes().begin();
  }
  const v1::Cluster& cluster = request.cluster();
  if (!cluster.parts().empty()) {
    return BadInput("a trainer's settings are for one kind of node; give --cluster that alone");
  }
  for (const v1::Level& level : cluster.levels()) {
    setup.devices_ = SaturatingProduct(setup.devices_, std::max<int64_t>(level.size(), 1));
  }
  if (!cluster.levels().empty()) setup.node_size_ = std::max<int64_t>(cluster.levels(0).size(), 1);
  if (given.devices.size() == 1 && given.devices[0] > 0) setup.devices_ = given.devices[0];
  setup.node_size_ = std::min(setup.node_size_, setup.devices_);
  return setup;
}

bool Setup::Gives(std::string_view remedy) const {
  if (remedy == "--batch" && given_options_.batch_tokens() > 0) return true;
  if (remedy == "micro" && given_layout_.micro_batches) return true;
  const std::string name(remedy);
  return (remedy.starts_with("--") ? ItemsOf(given_options_) : ItemsOf(given_layout_))
      .contains(name);
}

const Setting* Setup::Known(const Settings& from, std::string_view names, std::string_view remedy) {
  const Setting* setting = from.Find(names);
  if (setting == nullptr ||
      (setting->values.size() == 1 && Keyword(setting->values[0]) == "auto")) {
    return nullptr;
  }
  if (setting->unknown.empty()) return setting;
  if (!remedy.empty() && !Gives(remedy)) {
    Fail("line ", setting->line, ": ", Printable(setting->name), " depends on ", setting->unknown,
         ". A script is never run, so write the value in it, or give ",
         remedy.starts_with("--") ? "" : "--layout with the key ", remedy);
  }
  return nullptr;
}

void Setup::Refuse(const Setting& setting, std::string_view wanted) {
  Fail(Printable(setting.name),
       setting.values.empty() ? " has no value" : " is " + Quote(setting.values[0]), "; use ",
       wanted);
}

std::optional<std::string> Setup::Text(const Settings& from, std::string_view names,
                                       std::string_view remedy) {
  const Setting* setting = Known(from, names, remedy);
  if (setting == nullptr) return std::nullopt;
  return setting->values.empty() ? "" : Keyword(setting->values[0]);
}

std::optional<int64_t> Setup::Count(const Settings& from, std::string_view names,
                                    std::string_view remedy, int64_t least) {
  const Setting* setting = Known(from, names, remedy);
  if (setting == nullptr) return std::nullopt;
  const double number = NumberIn(from.Value(names)).value_or(-1e9);
  if (number >= static_cast<double>(least) && number == std::floor(number) &&
      number <= static_cast<double>(kMaxElements)) {
    return static_cast<int64_t>(number);
  }
  if (!remedy.empty() && !Gives(remedy)) {
    Refuse(*setting, absl::StrCat("a whole number from ", least));
  }
  return std::nullopt;
}

std::optional<bool> Setup::Switch(const Settings& from, std::string_view names,
                                  std::string_view remedy) {
  std::optional<bool> on;
  for (const std::string_view name : absl::StrSplit(names, '|')) {
    if (const Setting* setting = Known(from, name, remedy)) {
      on = on == true || setting->values.empty() || !IsOff(setting->values[0]);
    }
  }
  return on;
}

void Setup::SetKey(std::string_view key, std::string_view value) {
  const absl::StatusOr<Choices> keys =
      Choices::Parse(absl::StrCat(key, "=", value.empty() ? "none" : value), "its layout");
  status.Update(keys.status());
  if (keys.ok()) layout = layout.With(*keys);
}

void Setup::LeaveOut(const Settings& from, std::initializer_list<std::string_view> names) {
  std::vector<std::string> found;
  for (const std::string_view name : names) {
    const Setting* setting = from.Find(name);
    if (setting != nullptr && (!setting->unknown.empty() || On(from, name, ""))) {
      found.push_back(Printable(setting->name));
    }
  }
  if (found.empty()) return;
  Warn("the estimate leaves out what these do to time and memory: ", absl::StrJoin(found, ", "));
}

Choices Setup::LayoutInForce() const {
  Choices under = is_log_ ? given_layout_ : layout;
  const Choices& over = is_log_ ? layout : given_layout_;
  if (over.micro || over.micro_batches) under.micro = under.micro_batches = std::nullopt;
  if (over.recompute) under.recompute_layers = under.recompute_every = std::nullopt;
  if (over.pp == 1) under.vpp = under.schedule = std::nullopt;
  Choices both = under.With(over);
  if (given_layout_.runtime) both.runtime = given_layout_.runtime;  // The file only suggests one.
  return both;
}

v1::JobOptions Setup::OptionsInForce() const {
  v1::JobOptions both = given_options_;
  both.MergeFrom(options);
  if (!is_log_) {
    v1::JobOptions given = given_options_;  // Without its lists, which `both` has.
    given.clear_lora_targets();
    given.clear_freeze();
    both.MergeFrom(given);
  }
  // Where the two do not fit, the job's own check says so.
  if (const int64_t tokens = both.batch_tokens(); tokens > 0) {
    if (!(is_log_ && options.batch() > 0)) both.set_batch(given_options_.batch());
    if (both.batch() == 0 && both.seq() > 0 && tokens % both.seq() == 0) {
      both.set_batch(tokens / both.seq());
    }
    if (both.batch() > 0 && given_options_.batch() == 0) both.clear_batch_tokens();
  }
  return both;
}

void Setup::TakeAsLogged() {
  WarnOfOverrides();
  layout = LayoutInForce();
  given_options_ = OptionsInForce();
  options.Clear();
  is_log_ = true;
}

int64_t Setup::Devices() const { return is_log_ && ranks > 0 ? ranks : devices_; }

int64_t Setup::DataRanks() const {
  const LayoutSpec spec = LayoutInForce().OrDefaults();
  return std::max<int64_t>(Devices() / spec.tp / spec.pp / spec.cp, 1);
}

void Setup::CheckModel(const Settings& config) {
  const bool has_experts = SizeIn(config, kModelSizes[5].second) > 1;
  std::vector<std::string> found;
  for (const auto& [flag, keys] : kModelSizes) {
    const std::optional<int64_t> own = Count(megatron, flag, "");
    const int64_t size = SizeIn(config, keys);
    if (!own || *own == size) continue;
    const bool of_experts = flag.starts_with("num-experts");
    if (size == 0 && !(of_experts && *own > 1 && !config.empty())) continue;
    // Megatron ignores these unless they are turned on, and a model may have no dense layer.
    if ((flag.starts_with("num-query") && megatron.Find("num-key-value-heads") == nullptr &&
         !On(megatron, "group-query-attention", "")) ||
        (flag.starts_with("ffn") && has_experts)) {
      continue;
    }
    found.push_back(absl::StrCat(Printable(megatron.Find(flag)->name), " is ", *own,
                                 ", but the model has ", size));
  }
  if (found.empty()) return;
  const std::string text = absl::StrJoin(found, "; ");
  if (is_log_) {
    Fail("it ran another model: ", text, ". Give --model the one that ran");
  } else {
    Warn("it trains another model: ", text, ". The model that you named is evaluated");
  }
}

void Setup::WarnOfOverrides() {
  TextByName own = ItemsOf(layout);
  own.erase("runtime");
  own.merge(ItemsOf(options));
  TextByName given = ItemsOf(given_layout_);
  given.merge(ItemsOf(given_options_));
  if (given_options_.batch_tokens() > 0) given["--batch"] = absl::StrCat(OptionsInForce().batch());
  for (const auto& [name, value] : given) {
    const auto found = own.find(name);
    if (found == own.end() || Keyword(found->second) == Keyword(value)) continue;
    const std::string text =
        absl::StrCat(name, name.starts_with("--") ? " " : "=", Printable(value));
    if (is_log_) {
      Warn(text, " is not used, since the log says ", found->second);
    } else {
      Warn(text, " overrides the file's ", found->second);
    }
  }
}

absl::Status Setup::Finish(const std::string& name, const std::function<absl::Status()>& load_model,
                           v1::EvaluateRequest& request) && {
  const std::string prefix = name.empty() ? "" : name + ": ";
  const auto named = [&] { return name.empty() ? status : At(name, status); };
  SW_RETURN_IF_ERROR(named());
  *request.mutable_options() = OptionsInForce();
  SW_RETURN_IF_ERROR(load_model());
  if (!megatron.empty()) {
    const Settings config = ParseHjson(request.graph().source().config()).value_or(Settings());
    CheckModel(config);
    ReadMegatronStages(SizeIn(config, kModelSizes[0].second), *this);
  }
  SW_RETURN_IF_ERROR(named());
  const LayoutSpec spec = LayoutInForce().OrDefaults();
  const bool divides = Devices() % spec.tp == 0 && Devices() / spec.tp % spec.pp == 0 &&
                       Devices() / spec.tp / spec.pp % spec.cp == 0 &&
                       request.options().batch() % DataRanks() == 0;
  if (!divides && ranks > 0 && ranks < Devices() && ranks % node_size_ == 0 &&
      given_layout_.devices.empty() && !given_layout_.dp) {
    Warn("it launches ", ranks, " ranks, and does not divide among the cluster's ", Devices(),
         " devices. It is evaluated with devices=", ranks);
    layout.devices = {ranks};
  } else if (ranks > 0 && ranks != Devices()) {
    Warn("it launches ", ranks, " ranks, but the cluster has ", Devices(),
         " devices. It is evaluated on the cluster's, with dp=", DataRanks());
  }
  WarnOfOverrides();
  request.set_layout(LayoutInForce().ToString());
  request.set_trainer(trainer);
  for (const std::string& warning : warnings) request.add_warnings(prefix + warning);
  return absl::OkStatus();
}

}  // namespace shardwright::trainers
