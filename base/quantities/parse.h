// Counts, durations and prices, as people write them. An error says "NAME is 'TEXT'", and then what
// to write.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"

namespace shardwright {

// Such as 4096, 4_096, 4,096, 128k, 0.5M or 1e6. k is 1,024, and M and G are its powers.
absl::StatusOr<int64_t> ParseCount(std::string_view name, std::string_view text, int64_t least = 0);

// The same, but K, M, B and T are powers of ten, as in 300B or 1.5T. It is at least 1.
absl::StatusOr<int64_t> ParseTokens(std::string_view name, std::string_view text);

// The "4M" of "4Mtok" or "4M tokens". Nothing if `text` does not end in that unit.
std::optional<std::string_view> WithoutTokensUnit(std::string_view text);

// Positive seconds, from such as 30d, 1.5 weeks or 1d12h.
absl::StatusOr<double> ParseDuration(std::string_view name, std::string_view text);

// Positive, from such as 2.5, $2.50 or 2.5/h.
absl::StatusOr<double> ParseDollars(std::string_view name, std::string_view text);

}  // namespace shardwright
