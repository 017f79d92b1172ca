// The lines of what a program printed, as words.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

using Words = std::vector<std::string>;

// In lower case, without a terminal's escape codes, and without blank lines.
std::vector<Words> WordsByLine(std::string_view text);

// Without a launcher's prefix, which may be joined to the first word of a line.
std::string_view Unprefixed(std::string_view word);

}  // namespace shardwright
