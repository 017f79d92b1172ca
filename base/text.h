// Text for people: safe quoting, units, and lists.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

using Warnings = std::vector<std::string>;

// `text` with control characters and invalid UTF-8 escaped, so that it cannot steer a terminal or
// forge a log line.
std::string Printable(std::string_view text);

// Printable `text` in single quotes, shortened if it is very long.
std::string Quote(std::string_view text);

// "'a', 'b', 'c' and 4 more".
std::string QuoteList(const std::vector<std::string>& names, int most = 8);

// "; did you mean 'x'?" for the closest of `known`, or nothing if none is close.
std::string Suggestion(std::string_view text, const std::vector<std::string>& known);

// Lower case, without underscores, hyphens or spaces: the form in which keywords are compared.
std::string Keyword(std::string_view text);

std::string FormatBytes(double bytes);      // "1.50 GiB"
std::string FormatSeconds(double seconds);  // "12.3 ms"
std::string FormatCount(double count);      // "8,030,261,248"

// Reads "80GiB", "1.5 GB" or a bare number of bytes.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

}  // namespace shardwright
