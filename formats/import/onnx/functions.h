// A model's own functions.
#pragma once

#include <onnx/onnx_pb.h>

#include <cstdint>

#include "absl/status/status.h"

namespace shardwright {

// Replaces each call by its function's body, with the defaults of the attributes that it leaves
// out.
absl::Status InlineFunctions(onnx::ModelProto& model);

// The version of ONNX's own operators that a node follows: its function's, or else its model's.
int64_t OpsetOf(const onnx::NodeProto& node, const onnx::ModelProto& model);

// Before an inlined model is saved: has every node follow the model's opset, or says which cannot.
absl::Status AdoptModelOpset(onnx::ModelProto& model);

}  // namespace shardwright
