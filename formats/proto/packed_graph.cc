#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <cmath>

#include "absl/strings/ascii.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/io/byte_stream.h"
#include "formats/io/json_fields.h"
#include "formats/proto/graph.h"
#include "formats/proto/version.h"
#include "graph/tensor_type.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

void Unquote(google::protobuf::Value& value) {
  constexpr double kLargestExact = 0x1p53;
  if (value.has_list_value()) {
    for (google::protobuf::Value& item : *value.mutable_list_value()->mutable_values()) {
      Unquote(item);
    }
  } else if (const std::optional<double> number = NumberOf(value);
             number && std::abs(*number) < kLargestExact) {
    value.set_number_value(*number);
  }
}

void Tidy(v1::Tensor& tensor) {
  for (google::protobuf::Value& size : *tensor.mutable_shape()) Unquote(size);
  if (tensor.dtype().empty()) return;
  if (const absl::StatusOr<DType> dtype = ParseDType(tensor.dtype()); dtype.ok()) {
    tensor.set_dtype(DTypeName(*dtype));
  }
}

void Tidy(v1::Op& op) {
  for (auto& [name, value] : *op.mutable_attrs()) Unquote(value);
  // An operator without a name is named after its type as it is written.
  if (!op.name().empty() && FindOperator(op.type(), op.inputs_size()) != nullptr) {
    absl::AsciiStrToLower(op.mutable_type());
  }
}

}  // namespace

absl::StatusOr<std::string> PackGraph(v1::Graph graph) {
  graph.set_format_version(kFormatVersion);
  for (auto* tensors : {graph.mutable_inputs(), graph.mutable_parameters(),
                        graph.mutable_constants(), graph.mutable_results()}) {
    for (v1::Tensor& tensor : *tensors) Tidy(tensor);
  }
  for (v1::Op& op : *graph.mutable_ops()) Tidy(op);
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream stream(&sink);
    stream.SetSerializationDeterministic(true);
    if (!graph.SerializeToCodedStream(&stream)) return BadInput("it is over the limit of 2 GiB");
  }
  return Gzip(StreamOf(bytes));
}

absl::StatusOr<v1::Graph> UnpackGraph(std::string_view packed) {
  ByteStream stream = Gunzipped(StreamOf(packed));
  std::string bytes;
  while (true) {
    SW_ASSIGN_OR_RETURN(const std::string_view block, stream());
    if (block.empty()) break;
    if (std::ssize(bytes) + std::ssize(block) >= kMaxFileBytes) {
      return BadInput("it unpacks to more than the limit of 2 GiB");
    }
    bytes += block;
  }
  v1::Graph graph;
  if (!graph.ParseFromString(bytes)) return BadInput("it holds no graph");
  return graph;
}

}  // namespace shardwright
