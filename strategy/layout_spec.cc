#include "strategy/layout_spec.h"

#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

absl::StatusOr<LayoutSpec> LayoutSpec::Parse(std::string_view text, int64_t devices) {
  const std::map<std::string, std::pair<int64_t, int64_t>> ranges = {
      {"dp", {1, kMaxDevices}}, {"tp", {1, kMaxDevices}}, {"sp", {0, 1}}, {"zero", {0, 3}}};
  const std::string place = "layout " + Quote(text);
  std::map<std::string, int64_t> given;
  for (const std::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    const std::string key = Keyword(pair.first);
    const auto range = ranges.find(key);
    if (range == ranges.end()) {
      return BadInput(place, ": unknown key ", Quote(pair.first),
                      "; the keys are dp, tp, sp and zero");
    }
    const auto [least, most] = range->second;
    int64_t value = 0;
    if (!absl::SimpleAtoi(pair.second, &value) || value < least || value > most) {
      return BadInput(place, ": ", key, " is ", Quote(pair.second), "; use a whole number from ",
                      least, " to ", most);
    }
    if (!given.emplace(key, value).second) return BadInput(place, ": ", key, " is given twice");
  }
  if (given.empty()) return BadInput(place, " is empty; write a list such as dp=8,tp=8");
  LayoutSpec spec{.tp = std::max<int64_t>(given["tp"], 1),
                  .sp = given["sp"] != 0,
                  .zero = static_cast<int>(given["zero"])};
  spec.dp = given.contains("dp") ? given["dp"] : devices / spec.tp;
  if (devices % spec.tp != 0) {
    return BadInput(place, ": tp=", spec.tp, " does not divide the cluster's ", devices,
                    " devices");
  }
  if (spec.dp * spec.tp != devices) {
    return BadInput(place, ": dp x tp is ", spec.dp * spec.tp, ", but the cluster has ", devices,
                    " devices; dp=", devices / spec.tp, " would work");
  }
  return spec;
}

std::string LayoutSpec::ToString() const {
  return absl::StrCat("dp=", dp, ",tp=", tp, ",sp=", sp ? 1 : 0, ",zero=", zero);
}

}  // namespace shardwright
