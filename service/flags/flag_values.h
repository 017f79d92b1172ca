// Numbers from the text of flags.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "service/flags/arguments.h"

namespace shardwright {

// A count, such as 4096 or 128k. 0 if the flag is absent.
absl::StatusOr<int64_t> Whole(std::string_view flag, const Arguments::Text& text, int64_t least);

// Finite, and not negative.
absl::StatusOr<double> Number(std::string_view flag, const std::string& text);

// In bytes. A bare number below `least_bare` is taken to lack its unit, and is an error.
absl::StatusOr<int64_t> Size(std::string_view flag, const std::string& text,
                             double least_bare = 1024);

// The same, but it may be 0.
absl::StatusOr<int64_t> SizeOrZero(std::string_view flag, const std::string& text,
                                   double least_bare = 1024);

// --threads, within the permitted cores.
absl::StatusOr<int> ThreadCount(const Arguments& arguments);

}  // namespace shardwright
