// Numbers and their units, as people type them and spreadsheets save them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwright {

// "2,310 ms" is "2,310" and "ms". The number is empty if the text does not start with one.
std::pair<std::string, std::string> SplitUnit(std::string_view text);

// "(ms)" and "[ms]" are "ms".
std::string_view Unbracketed(std::string_view text);

// In one of a unit such as "ms", "seconds" or "s/it". Nothing if it is no unit of time.
std::optional<double> SecondsIn(std::string_view unit);

struct ParsedNumber {
  char decimal_mark;
  double value;
};

// The positive numbers that the text may be: with a decimal point, and then with a decimal comma.
// The other mark, a space or an apostrophe may group its thousands.
std::vector<ParsedNumber> ReadingsOf(std::string_view number, bool whole);

}  // namespace shardwright
