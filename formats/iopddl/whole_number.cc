#include "formats/iopddl/whole_number.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

absl::StatusOr<int64_t> ParseWholeNumber(std::string_view text) {
  constexpr int64_t kMaxDigits = 19;
  std::string_view mantissa = absl::StripAsciiWhitespace(text);
  const bool negative = absl::ConsumePrefix(&mantissa, "-");
  int written_exponent = 0;
  bool valid = true;
  if (const size_t e = mantissa.find_first_of("eE"); e != std::string_view::npos) {
    valid = absl::SimpleAtoi(mantissa.substr(e + 1), &written_exponent);
    mantissa = mantissa.substr(0, e);
  }
  int64_t exponent = written_exponent;
  std::string digits(mantissa);
  if (const size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    exponent -= static_cast<int64_t>(digits.size() - point);
  }
  if (!valid || digits.empty() || !std::ranges::all_of(digits, absl::ascii_isdigit)) {
    return BadInput(Quote(text), " is not a number");
  }
  for (; digits.ends_with('0'); digits.pop_back()) ++exponent;
  if (digits.empty()) return 0;
  if (exponent < 0) return BadInput(Quote(text), " is a fraction; only whole numbers are allowed");
  digits.append(std::min(exponent, kMaxDigits), '0');
  if (int64_t value = 0; absl::SimpleAtoi((negative ? "-" : "") + digits, &value)) return value;
  return BadInput(Quote(text), " is past the limit of a signed 64-bit integer");
}

}  // namespace shardwright
