// The file that nccl-tests writes with -J.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/json.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

bool LooksLikeNcclJson(const JsonDocument& json);

// `text` is UTF-8. `file_name` may say which test it was.
absl::StatusOr<v1::Measurements> ReadNcclJson(const std::string& text, std::string_view file_name);

}  // namespace shardwright
