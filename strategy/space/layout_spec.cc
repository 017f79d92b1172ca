#include "strategy/space/layout_spec.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/quantities/parse.h"
#include "base/status.h"
#include "base/text.h"
#include "costmodel/hardware/runtime.h"
#include "costmodel/profiles/runtimes.h"
#include "strategy/space/layout_keys.h"

namespace shardwright {
namespace {

constexpr std::string_view kStageLayers = "stage_layers";
constexpr int64_t kOptimizerOffload = 1 << 1;

struct Key {
  std::string name;
  std::optional<int64_t> Choices::* field;
  int64_t least = 0, most = 0;
  std::vector<std::string> words;
  // It takes "none", or words joined by '+'. So many of the first words must stand alone.
  bool joins = false;
  int lone_words = 0;
};

template <typename Names>
std::vector<std::string> WordsOf(const Names& names) {
  return {names.begin(), names.end()};
}

std::vector<std::string> RuntimeNames() {
  std::vector<std::string> names;
  for (const Runtime& runtime : KnownRuntimes()) names.push_back(runtime.name);
  return names;
}

const std::vector<Key>& Keys() {
  static const auto* const keys = new std::vector<Key>{
      {"dp", &Choices::dp, 1, kMaxDevices},
      {"tp", &Choices::tp, 1, kMaxDevices},
      {"pp", &Choices::pp, 1, kMaxDevices},
      {"vpp", &Choices::vpp, 1, kMaxOperators},
      {"cp", &Choices::cp, 1, kMaxDevices},
      {"ep", &Choices::ep, 1, kMaxDevices},
      {"micro", &Choices::micro, 1, kMaxElements},
      {"micro_batches", &Choices::micro_batches, 1, kMaxElements},
      {"sp", &Choices::sp, 0, 1},
      {"zero", &Choices::zero, 0, 3},
      {"recompute", &Choices::recompute, 0, 0, WordsOf(kRecomputeNames), true, 3},
      {"recompute_layers", &Choices::recompute_layers, 1, kMaxOperators},
      {"recompute_every", &Choices::recompute_every, 1, kMaxOperators},
      {"cp_mode", &Choices::cp_mode, 0, 0, {"ring", "ulysses"}},
      {"attention", &Choices::attention, 0, 0, {"flash", "plain"}},
      {"schedule", &Choices::schedule, 0, 0, WordsOf(kScheduleNames)},
      {"replicate", &Choices::replicate, 1, kMaxDevices},
      {"etp", &Choices::etp, 1, kMaxDevices},
      {"overlap", &Choices::overlap, 0, 0, {"tp", "dp", "ep", "pp"}, true},
      {"offload", &Choices::offload, 0, 0, {"activations", "optimizer", "parameters"}, true},
      {"bucket", &Choices::bucket},
      {"prefetch", &Choices::prefetch, 0, kMostPrefetch},
      {"compile", &Choices::compile, 0, 1},
      {"cuda_graphs", &Choices::cuda_graphs, 0, 1},
      {"fused_loss", &Choices::fused_loss, 0, 1},
      {"groups", &Choices::groups, 0, 0, {"none", "stages", "replicas"}},
      {"runtime", &Choices::runtime, 0, 0, RuntimeNames()}};
  return *keys;
}

absl::StatusOr<int64_t> ParseJoined(const Key& key, std::string_view text) {
  if (Keyword(text) == "none") return 0;
  const absl::Span<const std::string> words = key.words;
  const std::vector<std::string_view> parts = absl::StrSplit(text, '+');
  int64_t bits = 0;
  for (const std::string_view part : parts) {
    const auto index = std::ranges::find(words, Keyword(part), Keyword) - words.begin();
    if (index == std::ssize(words) || (index < key.lone_words && parts.size() > 1)) {
      std::vector<std::string> alone = WordsOf(words.first(key.lone_words));
      alone.insert(alone.begin(), "none");
      return BadInput(key.name, " is ", Quote(text), "; use ", absl::StrJoin(alone, " or "),
                      ", or any of ", absl::StrJoin(words.subspan(key.lone_words), ", "),
                      " joined by '+'", index < key.lone_words ? "" : Suggestion(part, key.words));
    }
    bits |= int64_t{1} << index;
  }
  return bits;
}

absl::StatusOr<int64_t> ParseBucket(std::string_view text) {
  constexpr int64_t kLeast = 1 << 10, kMost = int64_t{1} << 40;
  if (text == "0") return 0;
  const int64_t bytes = ParseBytes(text).value_or(0);
  if (bytes >= kLeast && bytes <= kMost) return bytes;
  return BadInput("bucket is ", Quote(text),
                  "; use a size from 1KiB to 1TiB, such as 25MiB, or 0 for no buckets");
}

std::string FormatValue(const Key& key, int64_t value) {
  constexpr int64_t kMiB = 1 << 20;
  if (key.field == &Choices::bucket && value > 0 && value % kMiB == 0) {
    return absl::StrCat(value / kMiB, "MiB");
  }
  if (!key.joins) return key.words.empty() ? absl::StrCat(value) : key.words[value];
  std::vector<std::string_view> parts;
  for (size_t bit = 0; bit < key.words.size(); ++bit) {
    if ((value >> bit & 1) != 0) parts.push_back(key.words[bit]);
  }
  return parts.empty() ? "none" : absl::StrJoin(parts, "+");
}

std::string_view Unquoted(std::string_view text) {
  const std::string_view bare = absl::StripAsciiWhitespace(text);
  const bool quoted =
      bare.size() > 1 && bare.front() == bare.back() && (bare[0] == '"' || bare[0] == '\'');
  return quoted ? bare.substr(1, bare.size() - 2) : bare;
}

absl::StatusOr<std::vector<int>> ParseStageLayers(std::string_view text) {
  std::vector<int> layers;
  for (const std::string_view part : absl::StrSplit(Unquoted(text), '+')) {
    const std::vector<std::string_view> numbers = absl::StrSplit(part, absl::ByAnyChar("xX"));
    int stages = 1;
    int each = 0;
    if (numbers.size() > 2 || (numbers.size() == 2 && !absl::SimpleAtoi(numbers[0], &stages)) ||
        !absl::SimpleAtoi(numbers.back(), &each) || stages < 1 || each < 0 ||
        stages > kMaxOperators - std::ssize(layers)) {
      return BadInput(kStageLayers, " is ", Quote(text),
                      "; join each stage's layers by '+', as in ", "7+8+8+7, or 7+2x8+7 for short");
    }
    layers.insert(layers.end(), stages, each);
  }
  return layers;
}

std::string FormatStageLayers(const std::vector<int>& layers) {
  std::vector<std::string> runs;
  for (auto run = layers.begin(); run != layers.end();) {
    const auto end = std::find_if(run, layers.end(), [&](int each) { return each != *run; });
    runs.push_back(end - run > 1 ? absl::StrCat(end - run, "x", *run) : absl::StrCat(*run));
    run = end;
  }
  return absl::StrJoin(runs, "+");
}

absl::StatusOr<int64_t> ParseValue(const Key& key, std::string_view text) {
  const std::string_view bare = Unquoted(text);
  if (key.field == &Choices::bucket) return ParseBucket(bare);
  if (key.joins) return ParseJoined(key, bare);
  if (!key.words.empty()) {
    const auto found = std::ranges::find(key.words, Keyword(bare), Keyword);
    if (found != key.words.end()) return found - key.words.begin();
    return BadInput(key.name, " is ", Quote(text), "; use ", absl::StrJoin(key.words, " or "),
                    Suggestion(bare, key.words));
  }
  const int64_t value = ParseCount(key.name, bare).value_or(-1);
  if (value >= key.least && value <= key.most) return value;
  return BadInput(key.name, " is ", Quote(text), "; use a whole number from ", key.least, " to ",
                  key.most);
}

absl::Status ParseDevices(std::string_view text, Choices& choices) {
  if (!choices.devices.empty()) return BadInput("devices is given twice");
  if (Keyword(text) == "all") {
    choices.devices = {Choices::kAllDevices};
    return absl::OkStatus();
  }
  for (const std::string_view part : absl::StrSplit(text, '+')) {
    const int64_t count = choices.devices.emplace_back(ParseCount("devices", part).value_or(-1));
    if (count >= 0 && count <= kMaxDevices) continue;
    return BadInput("devices is ", Quote(text),
                    "; use all, a whole number, or one for each group or part joined by '+'");
  }
  return absl::OkStatus();
}

bool DiffersByGroup(const Key& key, std::string_view text) {
  constexpr std::array kFields = {&Choices::dp, &Choices::tp, &Choices::pp,   &Choices::cp,
                                  &Choices::ep, &Choices::sp, &Choices::zero, &Choices::micro};
  return std::ranges::count(kFields, key.field) > 0 &&
         absl::StripAsciiWhitespace(text).find('+', 1) != std::string_view::npos;
}

absl::Status ParseByGroup(const Key& key, std::string_view text, Choices& choices) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, '+');
  if (!choices.by_group.empty() && choices.by_group.size() != parts.size()) {
    return BadInput(key.name, " has ", parts.size(), " values, and an earlier key ",
                    choices.by_group.size(), "; give one value, or one for each group");
  }
  choices.by_group.resize(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    SW_ASSIGN_OR_RETURN(choices.by_group[i].*key.field, ParseValue(key, parts[i]));
  }
  return absl::OkStatus();
}

Choices AllOf(const LayoutSpec& spec) {
  return {spec.dp,
          spec.tp,
          spec.pp,
          spec.vpp,
          spec.cp,
          spec.ep,
          spec.micro,
          spec.micro_batches,
          spec.sp ? 1 : 0,
          spec.zero,
          static_cast<int64_t>(spec.recompute),
          static_cast<int64_t>(spec.cp_mode),
          spec.plain_attention ? 1 : 0,
          static_cast<int64_t>(spec.schedule),
          spec.replicate,
          spec.expert_tp()};
}

}  // namespace

std::vector<LayoutKey> LayoutKeys() {
  constexpr int64_t kMostListed = 4;
  std::vector<LayoutKey> keys;
  for (const Key& key : Keys()) {
    Choices only;
    only.*key.field = 0;
    LayoutKey& listed =
        keys.emplace_back(key.name, key.words, key.joins, (only.Settings().*key.field).has_value());
    if (key.joins) listed.values.emplace_back("none");
    if (key.most == 0 || key.most > kMostListed) continue;
    for (int64_t i = key.least; i <= key.most; ++i) listed.values.push_back(absl::StrCat(i));
  }
  keys.push_back({std::string(kStageLayers)});
  keys.push_back({"devices"});
  return keys;
}

std::string LayoutSpec::ToString() const {
  Choices shown = AllOf(*this);
  const Choices defaults = AllOf({});
  for (const auto field :
       {&Choices::pp, &Choices::vpp, &Choices::cp, &Choices::ep, &Choices::recompute,
        &Choices::cp_mode, &Choices::attention, &Choices::schedule, &Choices::replicate}) {
    if (shown.*field == defaults.*field) (shown.*field).reset();
  }
  if (expert_tp() == tp) shown.etp.reset();
  if (micro_batches == 1 && !uneven_batch) shown.micro.reset();
  if (!uneven_batch) shown.micro_batches.reset();
  if (recompute_layers > 0) shown.recompute_layers = recompute_layers;
  if (recompute_every > 1) shown.recompute_every = recompute_every;
  if (offloads_optimizer) shown.offload = kOptimizerOffload;
  shown.stage_layers = stage_layers;
  return shown.ToString();
}

absl::StatusOr<Choices> Choices::Parse(std::string_view text, const std::string& place) {
  Choices choices;
  absl::flat_hash_set<std::string_view> seen;
  for (const std::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    if (!seen.insert(absl::StripAsciiWhitespace(item)).second) continue;
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    if (Keyword(pair.first) == Keyword(kStageLayers)) {
      if (!choices.stage_layers.empty()) {
        return BadInput(place, ": ", kStageLayers, " is given twice");
      }
      SW_ASSIGN_OR_RETURN(choices.stage_layers, At(place, ParseStageLayers(pair.second)));
      continue;
    }
    if (Keyword(pair.first) == "devices") {
      SW_RETURN_IF_ERROR(At(place, ParseDevices(pair.second, choices)));
      continue;
    }
    const auto key = std::ranges::find(Keys(), Keyword(pair.first),
                                       [](const Key& each) { return Keyword(each.name); });
    if (key == Keys().end()) {
      std::vector<std::string> names;
      for (const LayoutKey& each : LayoutKeys()) names.push_back(each.name);
      return BadInput(place, ": unknown key ", Quote(pair.first), "; the keys are ",
                      absl::StrJoin(names, ", "), Suggestion(pair.first, names));
    }
    const bool by_group = DiffersByGroup(*key, pair.second);
    if ((by_group && choices.*key->field) ||
        (!choices.by_group.empty() && choices.by_group[0].*key->field)) {
      return BadInput(place, ": ", key->name, " is given twice");
    }
    if (by_group) {
      SW_RETURN_IF_ERROR(At(place, ParseByGroup(*key, pair.second, choices)));
      continue;
    }
    SW_ASSIGN_OR_RETURN(const int64_t value, At(place, ParseValue(*key, pair.second)));
    if (const int64_t earlier = (choices.*key->field).value_or(value); earlier != value) {
      return BadInput(place, ": ", key->name, " is given twice, as ", FormatValue(*key, earlier),
                      " and as ", FormatValue(*key, value));
    }
    choices.*key->field = value;
  }
  return choices;
}

bool Choices::Admit(const LayoutSpec& spec) const {
  const Choices all = AllOf(spec);
  return std::ranges::all_of(Keys(), [&](const Key& key) {
    return !(this->*key.field) || !(all.*key.field) || this->*key.field == all.*key.field;
  });
}

LayoutSpec Choices::OrDefaults() const {
  const auto own_schedule = static_cast<Schedule>(schedule.value_or(0));
  return {.dp = dp.value_or(1),
          .tp = tp.value_or(1),
          .sp = sp == 1,
          .zero = static_cast<int>(zero.value_or(0)),
          .pp = pp.value_or(1),
          .vpp = vpp.value_or(IsV(own_schedule) ? 2 : 1),
          .cp = cp.value_or(1),
          .ep = ep.value_or(1),
          .micro = micro.value_or(1),
          .micro_batches = micro_batches.value_or(1),
          .recompute = static_cast<Recompute>(recompute.value_or(0)),
          .cp_mode = static_cast<ContextMode>(cp_mode.value_or(0)),
          .plain_attention = attention == 1,
          .schedule = own_schedule,
          .replicate = replicate.value_or(1),
          .etp = etp.value_or(0),
          .stage_layers = stage_layers,
          .recompute_layers = static_cast<int>(recompute_layers.value_or(0)),
          .recompute_every = static_cast<int>(recompute_every.value_or(1))};
}

Choices Choices::Settings() const {
  return {.overlap = overlap,
          .offload = offload,
          .compile = compile,
          .cuda_graphs = cuda_graphs,
          .fused_loss = fused_loss,
          .bucket = bucket,
          .prefetch = prefetch};
}

Choices Choices::With(const Choices& other) const {
  Choices both = *this;
  for (const Key& key : Keys()) {
    if (other.*key.field) both.*key.field = other.*key.field;
  }
  if (!other.stage_layers.empty()) both.stage_layers = other.stage_layers;
  if (!other.devices.empty()) both.devices = other.devices;
  if (!other.by_group.empty()) both.by_group = other.by_group;
  return both;
}

void Choices::Apply(Execution& execution) const {
  const auto has = [](int64_t bits, int bit) { return (bits >> bit & 1) != 0; };
  if (overlap) {
    execution.overlap = {has(*overlap, 0), has(*overlap, 1), has(*overlap, 2), has(*overlap, 3)};
  }
  if (offload) execution.offload = {has(*offload, 0), has(*offload, 1), has(*offload, 2)};
  if (offload) execution.states_offload = true;
  if (bucket) execution.transfers.bucket_bytes = static_cast<double>(*bucket);
  if (prefetch) execution.transfers.prefetch = static_cast<int>(*prefetch);
  if (compile) execution.compile = *compile == 1;
  if (cuda_graphs) execution.cuda_graphs = *cuda_graphs == 1;
  if (fused_loss) execution.linear_loss = *fused_loss == 1;
}

std::string Choices::ToString() const {
  std::string text;
  for (const Key& key : Keys()) {
    if (!by_group.empty() && by_group[0].*key.field) {
      absl::StrAppend(&text, text.empty() ? "" : ",", key.name, "=",
                      absl::StrJoin(by_group, "+", [&](std::string* out, const Choices& each) {
                        absl::StrAppend(out, (each.*key.field).value_or(0));
                      }));
    }
    const std::optional<int64_t>& value = this->*key.field;
    if (!value) continue;
    absl::StrAppend(&text, text.empty() ? "" : ",", key.name, "=", FormatValue(key, *value));
  }
  if (!devices.empty()) {
    absl::StrAppend(&text, text.empty() ? "" : ",",
                    "devices=", devices[0] == kAllDevices ? "all" : absl::StrJoin(devices, "+"));
  }
  if (stage_layers.empty()) return text;
  absl::StrAppend(&text, text.empty() ? "" : ",", kStageLayers, "=",
                  FormatStageLayers(stage_layers));
  return text;
}

}  // namespace shardwright
