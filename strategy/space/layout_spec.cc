#include "strategy/space/layout_spec.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "costmodel/hardware/runtime.h"
#include "costmodel/profiles/runtimes.h"

namespace shardwright {
namespace {

struct Key {
  std::string name;
  std::optional<int64_t> Choices::* field;
  int64_t least = 0, most = 0;
  std::vector<std::string> words;
};

std::vector<std::string> RuntimeNames() {
  std::vector<std::string> names;
  for (const Runtime& runtime : KnownRuntimes()) names.push_back(runtime.name);
  return names;
}

const std::vector<Key>& Keys() {
  static const auto* const keys =
      new std::vector<Key>{{"dp", &Choices::dp, 1, kMaxDevices},
                           {"tp", &Choices::tp, 1, kMaxDevices},
                           {"pp", &Choices::pp, 1, kMaxDevices},
                           {"vpp", &Choices::vpp, 1, kMaxOperators},
                           {"cp", &Choices::cp, 1, kMaxDevices},
                           {"ep", &Choices::ep, 1, kMaxDevices},
                           {"micro", &Choices::micro, 1, kMaxElements},
                           {"micro_batches", &Choices::micro_batches, 1, kMaxElements},
                           {"sp", &Choices::sp, 0, 1},
                           {"zero", &Choices::zero, 0, 3},
                           {"recompute", &Choices::recompute, 0, 0, {"none", "selective", "full"}},
                           {"cp_mode", &Choices::cp_mode, 0, 0, {"ring", "ulysses"}},
                           {"attention", &Choices::attention, 0, 0, {"flash", "plain"}},
                           {"runtime", &Choices::runtime, 0, 0, RuntimeNames()}};
  return *keys;
}

absl::StatusOr<int64_t> ParseValue(const Key& key, std::string_view text) {
  std::string_view bare = absl::StripAsciiWhitespace(text);
  if (bare.size() > 1 && bare.front() == bare.back() && (bare[0] == '"' || bare[0] == '\'')) {
    bare = bare.substr(1, bare.size() - 2);
  }
  if (!key.words.empty()) {
    const auto found = std::ranges::find(key.words, Keyword(bare), Keyword);
    if (found != key.words.end()) return found - key.words.begin();
    return BadInput(key.name, " is ", Quote(text), "; use ", absl::StrJoin(key.words, " or "));
  }
  int64_t value = 0;
  if (absl::SimpleAtoi(bare, &value) && value >= key.least && value <= key.most) return value;
  return BadInput(key.name, " is ", Quote(text), "; use a whole number from ", key.least, " to ",
                  key.most);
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
          spec.plain_attention ? 1 : 0};
}

}  // namespace

std::string LayoutSpec::ToString() const {
  Choices shown = AllOf(*this);
  const Choices defaults = AllOf({});
  for (const auto field : {&Choices::pp, &Choices::vpp, &Choices::cp, &Choices::ep,
                           &Choices::recompute, &Choices::cp_mode, &Choices::attention}) {
    if (shown.*field == defaults.*field) (shown.*field).reset();
  }
  if (micro_batches == 1) shown.micro.reset();
  shown.micro_batches.reset();
  return shown.ToString();
}

absl::StatusOr<Choices> Choices::Parse(std::string_view text, const std::string& place) {
  Choices choices;
  for (const std::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    const auto key = std::ranges::find(Keys(), Keyword(pair.first),
                                       [](const Key& each) { return Keyword(each.name); });
    if (key == Keys().end()) {
      return BadInput(place, ": unknown key ", Quote(pair.first), "; the keys are ",
                      absl::StrJoin(Keys(), ", ", [](std::string* out, const Key& each) {
                        out->append(each.name);
                      }));
    }
    if (choices.*key->field) return BadInput(place, ": ", key->name, " is given twice");
    SW_ASSIGN_OR_RETURN(choices.*key->field, At(place, ParseValue(*key, pair.second)));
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
  return {.dp = dp.value_or(1),
          .tp = tp.value_or(1),
          .sp = sp == 1,
          .zero = static_cast<int>(zero.value_or(0)),
          .pp = pp.value_or(1),
          .vpp = vpp.value_or(1),
          .cp = cp.value_or(1),
          .ep = ep.value_or(1),
          .micro = micro.value_or(1),
          .micro_batches = micro_batches.value_or(1),
          .recompute = static_cast<Recompute>(recompute.value_or(0)),
          .cp_mode = static_cast<ContextMode>(cp_mode.value_or(0)),
          .plain_attention = attention == 1};
}

std::string Choices::ToString() const {
  std::string text;
  for (const Key& key : Keys()) {
    const std::optional<int64_t>& value = this->*key.field;
    if (!value) continue;
    absl::StrAppend(&text, text.empty() ? "" : ",", key.name, "=",
                    key.words.empty() ? absl::StrCat(*value) : key.words[*value]);
  }
  return text;
}

}  // namespace shardwright
