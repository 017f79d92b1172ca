// Parts of the search's messages by which its callers tell what happened.
#pragma once

#include <string_view>

namespace shardwright {

// In each refusal of pins or fixed choices that no plan satisfies.
inline constexpr std::string_view kCannotHold = " cannot hold";

// Each starts the warning of a search that something other than its own time limit ended.
inline constexpr std::string_view kInterrupted = "the search was interrupted";
inline constexpr std::string_view kHurried = "the search had no time to end";
// Ends the warning of any search that was cut short.
inline constexpr std::string_view kBestSoFar = "; this is the best plan so far";

}  // namespace shardwright
