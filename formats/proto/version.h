#pragma once

#include <cstdint>

#include "base/status.h"

namespace shardwright {

// Of graphs, clusters and plans alike.
inline constexpr int kFormatVersion = 1;

// Zero stands for a file that does not say.
inline absl::Status CheckFormatVersion(int64_t version) {
  if (version >= 0 && version <= kFormatVersion) return absl::OkStatus();
  return BadInput("format_version is ", version, ", and this release reads version ",
                  kFormatVersion, "; a later release may read it");
}

}  // namespace shardwright
