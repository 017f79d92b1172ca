#include "formats/import/measurements/quantity.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/text.h"

namespace shardwright {
namespace {

std::optional<double> ValueOf(std::string_view number, char decimal_mark) {
  const size_t end =
      std::min(number.find_first_of(std::string{decimal_mark, 'e', 'E'}), number.size());
  const std::vector<std::string_view> groups =
      absl::StrSplit(number.substr(0, end), absl::ByAnyChar(".,' _"));
  const auto is_thousand = [](std::string_view group) { return group.size() == 3; };
  if (groups.size() > 1 && (groups[0].empty() || groups[0].size() > 3 || groups[0][0] == '0' ||
                            !std::all_of(groups.begin() + 1, groups.end(), is_thousand))) {
    return std::nullopt;
  }
  std::string rest(number.substr(end));
  if (rest.starts_with(decimal_mark)) rest[0] = '.';
  double value = 0;
  if (!absl::SimpleAtod(absl::StrJoin(groups, "") + rest, &value)) return std::nullopt;
  return value;
}

}  // namespace

std::pair<std::string, std::string> SplitUnit(std::string_view text) {
  // No-break and narrow spaces, and a typographer's apostrophe.
  const std::string spaced = absl::StrReplaceAll(
      text, {{"\u00a0", " "}, {"\u202f", " "}, {"\u2009", " "}, {"\u2019", "'"}});
  const std::string_view plain = absl::StripAsciiWhitespace(spaced);
  const auto span = [&](size_t from, std::string_view allowed) {
    return std::min(plain.find_first_not_of(allowed, from), plain.size());
  };
  size_t end = span(0, "0123456789.,' _+-");
  if (end < plain.size() && absl::ascii_tolower(plain[end]) == 'e' &&
      span(end + 1, "0123456789+-") > end + 1) {
    end = span(end + 1, "0123456789+-");
  }
  if (std::ranges::none_of(plain.substr(0, end), absl::ascii_isdigit)) return {"", ""};
  return {std::string(absl::StripAsciiWhitespace(plain.substr(0, end))),
          std::string(Unbracketed(plain.substr(end)))};
}

std::string_view Unbracketed(std::string_view text) {
  const size_t first = text.find_first_not_of("([ ");
  if (first == std::string_view::npos) return "";
  return text.substr(first, text.find_last_not_of(")] ") + 1 - first);
}

std::optional<double> SecondsIn(std::string_view unit) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"s sec second", 1},
      {"ms msec milli millisec millisecond", 1e-3},
      {"us \u00b5s \u03bcs usec microsecond", 1e-6},
      {"ns nanosecond", 1e-9},
      {"min minute", 60}};
  const std::string keyword = Keyword(unit);
  std::string_view name = keyword;
  for (const std::string_view each : {"/it", "/iter", "/iteration", "/step", "perstep", "."}) {
    absl::ConsumeSuffix(&name, each);
  }
  for (const auto& [spellings, seconds] : kUnits) {
    for (const std::string_view known : absl::StrSplit(spellings, ' ')) {
      const bool plural = known.size() > 2 && absl::StripSuffix(name, "s") == known;
      if (name == known || plural) return seconds;
    }
  }
  return std::nullopt;
}

std::vector<ParsedNumber> ReadingsOf(std::string_view number, bool whole) {
  std::vector<ParsedNumber> readings;
  for (const char mark : {'.', ','}) {
    const double value = ValueOf(number, mark).value_or(0);
    if (value > 0 && value <= static_cast<double>(kMaxElements) &&
        (!whole || value == std::floor(value))) {
      readings.push_back({mark, value});
    }
  }
  return readings;
}

}  // namespace shardwright
