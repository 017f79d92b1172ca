// ONNX's tensors and types as ours.
#pragma once

#include <onnx/onnx_pb.h>

#include <string>

#include "absl/status/statusor.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

absl::StatusOr<std::string> OnnxDType(int64_t element_type);

// With its values, if it is small and they are in the file.
absl::StatusOr<v1::Tensor> FromOnnxTensor(const std::string& name, const onnx::TensorProto& tensor);

// From the one attribute of a Constant.
absl::StatusOr<v1::Tensor> FromOnnxConstant(const std::string& name,
                                            const onnx::AttributeProto& value);

// Of the same type and shape, without its values.
onnx::TensorProto AsDense(const onnx::SparseTensorProto& sparse);

// A dimension with neither size nor name is called `batch` if it comes first, or else NAME_K.
absl::StatusOr<v1::Tensor> FromOnnxType(const onnx::ValueInfoProto& info);

}  // namespace shardwright
