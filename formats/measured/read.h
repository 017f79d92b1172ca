#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

// Recognised by content: a log of nccl-tests or its JSON, the output of `nvidia-smi topo -m`, a
// probe's JSON, or a CSV of steps. Errors start with the file's name.
absl::StatusOr<v1::Measurements> ReadMeasurements(const std::string& path);

}  // namespace shardwright
