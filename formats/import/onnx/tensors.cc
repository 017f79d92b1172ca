#include "formats/import/onnx/tensors.h"

#include <cstring>

#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_writer.h"
#include "graph/tensor_type.h"

namespace shardwright {
namespace {

using onnx::TensorProto;

// Enough for the sizes of any split; anything larger is data, not a shape.
constexpr int64_t kMaxValues = 4096;
constexpr int64_t kMaxFloatValues = 32;

template <typename Stored, typename Field>
void ReadValues(const TensorProto& from, const Field& field, v1::Tensor& to) {
  for (const auto value : field) to.add_values(static_cast<double>(value));
  for (size_t at = 0; at + sizeof(Stored) <= from.raw_data().size(); at += sizeof(Stored)) {
    Stored value;
    std::memcpy(&value, from.raw_data().data() + at, sizeof(Stored));
    to.add_values(static_cast<double>(value));
  }
}

void ReadAnyValues(const TensorProto& from, v1::Tensor& to) {
  switch (from.data_type()) {
    case TensorProto::FLOAT:
      ReadValues<float>(from, from.float_data(), to);
      break;
    case TensorProto::DOUBLE:
      ReadValues<double>(from, from.double_data(), to);
      break;
    case TensorProto::INT64:
      ReadValues<int64_t>(from, from.int64_data(), to);
      break;
    case TensorProto::INT32:
      ReadValues<int32_t>(from, from.int32_data(), to);
      break;
    case TensorProto::INT16:
      ReadValues<int16_t>(from, from.int32_data(), to);
      break;
    case TensorProto::INT8:
      ReadValues<int8_t>(from, from.int32_data(), to);
      break;
    case TensorProto::UINT64:
      ReadValues<uint64_t>(from, from.uint64_data(), to);
      break;
    case TensorProto::UINT32:
      ReadValues<uint32_t>(from, from.uint64_data(), to);
      break;
    case TensorProto::UINT16:
      ReadValues<uint16_t>(from, from.int32_data(), to);
      break;
    case TensorProto::BOOL:
    case TensorProto::UINT8:
      ReadValues<uint8_t>(from, from.int32_data(), to);
      break;
    default:
      break;  // Shape arithmetic is not followed in the narrower floats.
  }
}

}  // namespace

absl::StatusOr<std::string> OnnxDType(int64_t element_type) {
  const bool valid = std::in_range<int>(element_type) &&
                     TensorProto::DataType_IsValid(static_cast<int>(element_type));
  const std::string name = valid ? TensorProto::DataType_Name(static_cast<int>(element_type))
                                 : absl::StrCat(element_type);
  if (name.starts_with("FLOAT8")) return "f8";
  const absl::StatusOr<DType> dtype = ParseDType(name);
  if (!dtype.ok()) {
    return BadInput("the element type ", name, " cannot be planned; use floats, integers or bool");
  }
  return std::string(DTypeName(*dtype));
}

absl::StatusOr<v1::Tensor> FromOnnxTensor(const std::string& name, const TensorProto& tensor) {
  v1::Tensor result;
  result.set_name(Printable(name));
  SW_ASSIGN_OR_RETURN(*result.mutable_dtype(),
                      At("tensor " + Quote(name), OnnxDType(tensor.data_type())));
  SetShape(result, tensor.dims());
  const int64_t elements = Elements(Shape(tensor.dims().begin(), tensor.dims().end()));
  if (elements <= (result.dtype()[0] == 'f' ? kMaxFloatValues : kMaxValues) &&
      tensor.ByteSizeLong() <= 16 * kMaxValues) {
    ReadAnyValues(tensor, result);
  }
  return result;
}

absl::StatusOr<v1::Tensor> FromOnnxConstant(const std::string& name,
                                            const onnx::AttributeProto& value) {
  if (value.has_t()) return FromOnnxTensor(name, value.t());
  if (value.has_sparse_tensor()) return FromOnnxTensor(name, AsDense(value.sparse_tensor()));
  // By its name, since a writer may leave out a number that is 0.
  const std::string& kind = value.name();
  TensorProto plain;
  plain.set_data_type(kind.starts_with("value_float") ? TensorProto::FLOAT
                      : kind.starts_with("value_int") ? TensorProto::INT64
                                                      : TensorProto::STRING);
  *plain.mutable_float_data() = value.floats();
  *plain.mutable_int64_data() = value.ints();
  if (kind == "value_float") plain.add_float_data(value.f());
  if (kind == "value_int") plain.add_int64_data(value.i());
  if (kind.ends_with('s')) plain.add_dims(value.floats_size() + value.ints_size());
  return FromOnnxTensor(name, plain);
}

TensorProto AsDense(const onnx::SparseTensorProto& sparse) {
  TensorProto dense;
  dense.set_name(sparse.values().name());
  dense.set_data_type(sparse.values().data_type());
  *dense.mutable_dims() = sparse.dims();
  return dense;
}

absl::StatusOr<v1::Tensor> FromOnnxType(const onnx::ValueInfoProto& info) {
  const std::string place = "tensor " + Quote(info.name());
  const onnx::TypeProto::Tensor& type = info.type().tensor_type();
  if (!type.has_shape()) return BadInput(place, " has no declared shape, or is not a plain tensor");
  v1::Tensor result;
  result.set_name(Printable(info.name()));
  SW_ASSIGN_OR_RETURN(*result.mutable_dtype(), At(place, OnnxDType(type.elem_type())));
  for (const onnx::TensorShapeProto::Dimension& dim : type.shape().dim()) {
    const int index = result.shape_size();
    const std::string& name = dim.dim_param();
    if (dim.has_dim_value() && dim.dim_value() >= 0) {
      result.add_shape()->set_string_value(absl::StrCat(dim.dim_value()));
    } else if (!name.empty() && name != "?" && name != "-1") {
      result.add_shape()->set_string_value(Printable(name));
    } else {
      result.add_shape()->set_string_value(index == 0 ? "batch" : SizeName(result.name(), index));
    }
  }
  return result;
}

}  // namespace shardwright
