// What Plan.apply cannot run, so that no plan runs otherwise than it was estimated.
#pragma once

#include "absl/status/status.h"
#include "costmodel/step/job.h"

namespace shardwright {

// The error names each such setting, with what to plan with in its place.
absl::Status CheckRunnable(const Job& job);

}  // namespace shardwright
