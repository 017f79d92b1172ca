#include "ops_info/families/families.h"

#include <algorithm>

namespace shardwright {

int InputAt(OpBuilder& op, int place) {
  int input = place;
  for (const int64_t omitted : op.Ints("omitted_inputs")) {
    if (omitted == place) return kNone;
    if (omitted < place) --input;
  }
  return input >= 0 && input < op.input_count() ? input : kNone;
}

absl::Status BindIfGiven(OpBuilder& op, int place, const Dims& dims) {
  const int input = InputAt(op, place);
  return input == kNone ? absl::OkStatus() : op.Bind(input, dims);
}

double ElementsOf(const OpBuilder& op, const Dims& dims) {
  double elements = 1;
  for (const Dim& dim : dims) elements *= static_cast<double>(op.Size(dim));
  return elements;
}

void SpreadFlops(OpBuilder& op, const Dims& dims, double flops) {
  double largest = std::max(ElementsOf(op, dims), 1.0);
  for (int i = 0; i < op.input_count(); ++i) {
    largest = std::max(largest, static_cast<double>(Elements(op.shape(i))));
  }
  op.traits().flops_per_element = flops / largest;
}

}  // namespace shardwright
