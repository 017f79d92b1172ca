// The verb `compare`.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "service/flags/arguments.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

absl::StatusOr<ExitCode> RunCompare(const Arguments& arguments);

// What it saved with -o.
absl::StatusOr<v1::CompareResponse> ReadComparison(const std::string& path);

}  // namespace shardwright
