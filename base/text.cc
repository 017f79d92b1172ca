#include "base/text.h"

#include <algorithm>
#include <array>
#include <boost/locale/utf.hpp>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "base/status.h"

namespace shardwright {
namespace {

// The length of the printable UTF-8 character at the start of `text`, or 0.
size_t PrintableLength(std::string_view text) {
  const char* end = text.begin();
  const char32_t code = boost::locale::utf::utf_traits<char>::decode(end, text.end());
  const bool control = code < 0x20 || (code >= 0x7F && code < 0xA0);
  return control || !boost::locale::utf::is_valid_codepoint(code) ? 0 : end - text.begin();
}

// Insertions, deletions, substitutions and swaps of neighbours.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1), above = row, earlier = row;
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 0; i < a.size(); ++i) {
    earlier.swap(above);
    above.swap(row);
    row[0] = i + 1;
    for (size_t j = 0; j < b.size(); ++j) {
      row[j + 1] = std::min({row[j] + 1, above[j + 1] + 1, above[j] + (a[i] == b[j] ? 0 : 1)});
      if (i > 0 && j > 0 && a[i] == b[j - 1] && a[i - 1] == b[j]) {
        row[j + 1] = std::min(row[j + 1], earlier[j - 1] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length == 0) absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
    result += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  return absl::StrCat("'", Printable(text.substr(0, kLongest)), text.size() > kLongest ? "..." : "",
                      "'");
}

std::string QuoteList(const std::vector<std::string>& names, int most) {
  std::string result;
  const size_t shown = std::min<size_t>(names.size(), most);
  for (size_t i = 0; i < shown; ++i) absl::StrAppend(&result, i > 0 ? ", " : "", Quote(names[i]));
  if (shown < names.size()) absl::StrAppend(&result, " and ", names.size() - shown, " more");
  return result;
}

std::string Suggestion(std::string_view text, const std::vector<std::string>& known) {
  constexpr size_t kLongest = 100;
  if (text.size() > kLongest) return "";
  const std::string wanted = Keyword(text);
  const std::string* best = nullptr;
  size_t least = std::min<size_t>(wanted.size() / 3, 3) + 1;
  for (const std::string& name : known) {
    if (name.size() > text.size() + 8 || name.size() + 8 < text.size()) continue;
    if (const size_t distance = EditDistance(wanted, Keyword(name)); distance < least) {
      least = distance;
      best = &name;
    }
  }
  return best == nullptr ? "" : absl::StrCat("; did you mean ", Quote(*best), "?");
}

std::string Keyword(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c != '_' && c != '-' && !absl::ascii_isspace(c)) result += absl::ascii_tolower(c);
  }
  return result;
}

std::string FormatBytes(double bytes) {
  if (bytes < 1024) return absl::StrFormat("%.0f B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  const int power = std::min<int>(std::ilogb(bytes) / 10, kUnits.size());
  return absl::StrFormat("%.2f %s", std::ldexp(bytes, -10 * power), kUnits[power - 1]);
}

std::string FormatSeconds(double seconds) {
  if (seconds == 0) return "0 s";
  if (seconds < 1e-3) return absl::StrFormat("%.1f us", seconds * 1e6);
  if (seconds < 1) return absl::StrFormat("%.2f ms", seconds * 1e3);
  return absl::StrFormat("%.3f s", seconds);
}

std::string FormatCount(double count) {
  std::string digits = absl::StrFormat("%.0f", count);
  for (int i = static_cast<int>(digits.size()) - 3; i > 0; i -= 3) digits.insert(i, ",");
  return digits;
}

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const size_t end = lower.find_last_of("0123456789.") + 1;
  const std::string unit = Keyword(lower.substr(end));
  double scale = unit.empty() || unit == "b" ? 1 : 0;
  constexpr std::string_view kPrefixes = "kmgtp";
  if (const size_t i = scale > 0 ? std::string::npos : kPrefixes.find(unit[0]);
      i != std::string::npos) {
    const std::string rest = unit.substr(1);
    if (rest == "ib" || rest == "i") scale = std::pow(1024.0, i + 1);
    if (rest == "b" || rest.empty()) scale = std::pow(1000.0, i + 1);
  }
  double number = 0;
  if (!absl::SimpleAtod(lower.substr(0, end), &number) || !(number * scale >= 1) ||
      number * scale >= static_cast<double>(kSaturated)) {
    return BadInput(Quote(text), " is not a positive size such as 80GiB, 64GB or a count of bytes");
  }
  return std::llround(number * scale);
}

}  // namespace shardwright
