#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"

namespace shardwright {

// Reads "12", "12.0" or "1.2e1" without rounding. An error says what the text is instead.
absl::StatusOr<int64_t> ParseWholeNumber(std::string_view text);

}  // namespace shardwright
