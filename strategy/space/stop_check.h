#pragma once

#include <functional>

namespace shardwright {

// Says whether to leave the rest of the work undone. Called often, and from any thread.
using StopCheck = std::function<bool()>;

inline bool NeverStop() { return false; }

}  // namespace shardwright
