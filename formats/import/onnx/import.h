// Reads ONNX models.
#pragma once

#include <onnx/onnx_pb.h>

#include <string_view>

#include "absl/status/statusor.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

// With the model's own functions inlined, and its sparse initializers as dense ones.
absl::StatusOr<onnx::ModelProto> ParseOnnx(std::string_view bytes);

// Whether the bytes start as an ONNX model does, with its IR version. A binary Graph never does.
bool LooksLikeOnnx(std::string_view bytes);

// Keeps the structure, the shapes and the small constants. Weights are never read, so an external
// weight file need not exist.
absl::StatusOr<v1::Graph> ImportOnnx(std::string_view bytes);

}  // namespace shardwright
