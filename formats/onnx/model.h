#pragma once

#include <onnx/onnx_pb.h>

#include <string_view>

#include "absl/status/statusor.h"

namespace shardwright {

// With the model's own functions inlined, and its sparse initializers as dense ones.
absl::StatusOr<onnx::ModelProto> ParseOnnx(std::string_view bytes);

}  // namespace shardwright
