#include "base/quantities/parse.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

struct Unit {
  std::string_view name;  // In lower case.
  double scale;
};

constexpr Unit kBinaryUnits[] = {{"", 1},        {"k", 0x1p10}, {"ki", 0x1p10}, {"m", 0x1p20},
                                 {"mi", 0x1p20}, {"g", 0x1p30}, {"gi", 0x1p30}};
constexpr Unit kDecimalUnits[] = {{"", 1},     {"k", 1e3},        {"m", 1e6}, {"million", 1e6},
                                  {"b", 1e9},  {"bn", 1e9},       {"g", 1e9}, {"billion", 1e9},
                                  {"t", 1e12}, {"trillion", 1e12}};
constexpr double kHour = 3600, kDay = 24 * kHour;
constexpr Unit kTimeUnits[] = {
    {"s", 1},       {"sec", 1},      {"second", 1},      {"m", 60},         {"min", 60},
    {"minute", 60}, {"h", kHour},    {"hr", kHour},      {"hour", kHour},   {"d", kDay},
    {"day", kDay},  {"w", 7 * kDay}, {"week", 7 * kDay}, {"mo", 30 * kDay}, {"month", 30 * kDay}};

std::optional<double> ScaleOf(std::string_view unit, std::span<const Unit> units) {
  const auto found = std::ranges::find(units, absl::AsciiStrToLower(unit), &Unit::name);
  return found == units.end() ? std::nullopt : std::optional(found->scale);
}

// An error is only the remedy, and empty if `text` is no count at all.
absl::StatusOr<int64_t> Scaled(std::string_view text, std::span<const Unit> units) {
  static const LazyRE2 kCount = {
      R"(\s*\+?(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*|)(\.\d+|)([eE][+-]?\d+|)\s*([a-zA-Z]*)\s*)"};
  std::string digits, fraction, exponent, unit;
  if (!RE2::FullMatch(text, *kCount, &digits, &fraction, &exponent, &unit)) return BadInput("");
  const std::optional<double> scale = ScaleOf(unit, units);
  const bool multiplied = !unit.empty() || !exponent.empty();
  // 1,500k and 1.000 mean other numbers in other countries.
  const bool ambiguous = multiplied ? absl::StrContains(digits, ',') : fraction == ".000";
  if (!scale || ambiguous || (digits.empty() && fraction.empty())) return BadInput("");
  absl::StrReplaceAll({{",", ""}, {"_", ""}}, &digits);
  if (int64_t exact = 0; !multiplied && fraction.empty() && absl::SimpleAtoi(digits, &exact)) {
    return exact;
  }
  double value = 0;
  if (!absl::SimpleAtod(digits + fraction + exponent, &value)) return BadInput("");
  value *= *scale;
  if (value >= 0x1p63) return BadInput("that is too large, so ");
  constexpr double kRounding = 0x1p-50;
  if (std::abs(value - std::round(value)) > kRounding * value) {
    return BadInput("that lies between ", static_cast<int64_t>(value), " and ",
                    static_cast<int64_t>(value) + 1, ", so ");
  }
  return std::llround(value);
}

}  // namespace

absl::StatusOr<int64_t> ParseCount(std::string_view name, std::string_view text, int64_t least) {
  const absl::StatusOr<int64_t> count = Scaled(text, kBinaryUnits);
  if (count.ok() && *count >= least) return count;
  return BadInput(name, " is ", Quote(text), "; ", count.status().message(),
                  "give a whole number from ", least,
                  " to 2^63, in which k is 1,024 and M is 1,024k");
}

absl::StatusOr<int64_t> ParseTokens(std::string_view name, std::string_view text) {
  const absl::StatusOr<int64_t> count =
      Scaled(WithoutTokensUnit(text).value_or(text), kDecimalUnits);
  if (count.ok() && *count > 0) return count;
  return BadInput(name, " is ", Quote(text), "; ", count.status().message(),
                  "give a whole number from 1 to 2^63, such as 500k, 300B, 1.5T or 15e12");
}

std::optional<std::string_view> WithoutTokensUnit(std::string_view text) {
  static const LazyRE2 kTokens = {R"((?i)(.*?)[\s_-]*tok(?:s|ens?)?\s*)"};
  std::string_view count;
  return RE2::FullMatch(text, *kTokens, &count) ? std::optional(count) : std::nullopt;
}

absl::StatusOr<double> ParseDuration(std::string_view name, std::string_view text) {
  static const LazyRE2 kPart = {R"(\s*(\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)\s*([a-zA-Z]+?)s?(\d|\s|$))"};
  double seconds = 0;
  std::string_view rest = absl::StripAsciiWhitespace(text);
  std::string_view unit, next;
  for (double number = 0; RE2::Consume(&rest, *kPart, &number, &unit, &next);) {
    rest = {next.data(), next.size() + rest.size()};
    // M may be months, and ms is not minutes.
    const bool doubtful = unit == "M" || (unit.size() == 1 && unit.end() != next.begin());
    seconds += doubtful ? NAN : number * ScaleOf(unit, kTimeUnits).value_or(NAN);
  }
  if (rest.empty() && seconds > 0 && std::isfinite(seconds)) return seconds;
  return BadInput(name, " is ", Quote(text),
                  "; give a positive time with its unit, such as 30d, 12h, 90min or 2w");
}

absl::StatusOr<double> ParseDollars(std::string_view name, std::string_view text) {
  static const LazyRE2 kPrice = {
      R"((?i)\s*(?:\$|usd)?\s*(\d*\.?\d+(?:e[+-]?\d+)?)\s*(?:\$|usd)?\s*(?:/\s*(?:h|hr|hour))?\s*)"};
  double dollars = 0;
  if (!RE2::FullMatch(text, *kPrice, &dollars) || dollars <= 0 || !std::isfinite(dollars)) {
    return BadInput(name, " is ", Quote(text),
                    "; give a positive number of dollars a device-hour, such as 2.5");
  }
  if (text.starts_with('.')) {
    return BadInput(name, " is ", Quote(text), ", which is what a shell leaves of $2",
                    Printable(text), "; leave out the $, or write 0", Printable(text));
  }
  return dollars;
}

}  // namespace shardwright
