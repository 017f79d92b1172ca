#include <algorithm>

#include "formats/export/exporters.h"

namespace shardwright {

v1::Capture ToInputs(const Model& model) {
  v1::Capture capture;
  for (TensorId t = 0; t < model.graph.tensors.size(); ++t) {
    const Tensor& tensor = model.graph.tensors[t];
    if (tensor.role != Role::kInput || model.value_of[t] == kNone || model.value(t).uses.empty()) {
      continue;
    }
    v1::Tensor& input = *capture.add_inputs();
    input.set_name(tensor.name);
    input.set_dtype(DTypeName(tensor.type.dtype));
    for (const int64_t size : tensor.type.shape) {
      input.add_shape()->set_number_value(static_cast<double>(size));
    }
    if (tensor.batched()) input.mutable_shape(tensor.batch_dim)->set_string_value("batch");
  }
  // Later results may be kept in a wider type.
  const auto first = std::ranges::find_if(model.values, [&](const Value& value) {
    return value.from_input && value.from_parameter && IsFloat(model.tensor(value).type.dtype);
  });
  if (first != model.values.end()) capture.set_dtype(DTypeName(model.tensor(*first).type.dtype));
  capture.set_inference(!model.training);
  return capture;
}

}  // namespace shardwright
