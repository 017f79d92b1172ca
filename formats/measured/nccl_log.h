// The output of NVIDIA's nccl-tests, or AMD's rccl-tests, as people save it.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "formats/measured/lines.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

bool LooksLikeNcclLog(const std::vector<Words>& lines);

// `file_name` may say which test it was. A log with no usable row is an error.
absl::StatusOr<v1::Measurements> ReadNcclLog(const std::vector<Words>& lines,
                                             std::string_view file_name);

}  // namespace shardwright
