// Operators that make a tensor from shapes and numbers alone.
#include <algorithm>
#include <cmath>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

absl::Status ShapeOf(OpBuilder& op) {
  const int64_t rank = op.rank(0);
  const auto clamp = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank);
  };
  const int64_t start = clamp(op.Int("start", 0));
  const int64_t end = clamp(op.Int("end", rank));
  op.Output({op.Whole(std::max<int64_t>(end - start, 0))}, DType::kI64);
  op.Fold([&op, start](const Index& at) { return static_cast<double>(op.shape(0)[start + at[0]]); },
          /*from_shapes=*/true);
  return absl::OkStatus();
}

absl::Status SizeOf(OpBuilder& op) {
  op.Output({}, DType::kI64);
  op.Fold([&op](const Index& /*at*/) { return static_cast<double>(Elements(op.shape(0))); },
          /*from_shapes=*/true);
  return absl::OkStatus();
}

absl::Status Fill(OpBuilder& op) {
  if (!op.Has("shape")) return BadInput("it needs the attribute 'shape'");
  const std::vector<int64_t> shape = op.Ints("shape");
  SW_ASSIGN_OR_RETURN(const DType dtype, ParseDType(op.Text("dtype", "f32")));
  const std::vector<double> value = op.Numbers("value");
  op.Output(op.NewDims(Shape(shape.begin(), shape.end())), dtype);
  op.Fold([value](const Index& /*at*/) { return value.empty() ? 0 : value[0]; });
  return absl::OkStatus();
}

absl::Status Random(OpBuilder& op) {
  SW_RETURN_IF_ERROR(Fill(op));
  op.Fold(nullptr);
  op.traits().flops_per_element = 8;
  return absl::OkStatus();
}

absl::Status Range(OpBuilder& op) {
  const auto number = [&](std::string_view name, double fallback) {
    const std::vector<double> numbers = op.Numbers(name);
    return numbers.size() == 1 ? numbers[0] : fallback;
  };
  const double start = number("start", 0);
  const double step = number("delta", 1);
  const double count = std::ceil((number("limit", NAN) - start) / step);
  if (!std::isfinite(count)) {
    return BadInput("it needs a finite 'limit' and a 'delta' that is not 0");
  }
  SW_ASSIGN_OR_RETURN(const DType dtype, ParseDType(op.Text("dtype", "i64")));
  op.Output({op.NewDim(SaturatingCast(std::max(count, 0.0)))}, dtype);
  op.Fold([start, step](const Index& at) { return start + step * static_cast<double>(at[0]); });
  return absl::OkStatus();
}

}  // namespace

std::vector<OperatorInfo> GeneratorOperators() {
  return {
      {"shape", "onnx:Shape paddle:shape mindspore:Shape", 1, 1, {}, ShapeOf},
      {"size", "onnx:Size aten:numel mindspore:Size", 1, 1, {}, SizeOf},
      {"fill",
       "onnx:ConstantOfShape aten:full paddle:fill_constant mindspore:Fill",
       0,
       0,
       {"shape"},
       Fill},
      {"random", "aten:rand aten:randn", 0, 0, {}, Random},
      {"range",
       "onnx:Range aten:arange paddle:range mindspore:Range",
       0,
       0,
       {"start", "limit", "delta"},
       Range},
  };
}

}  // namespace shardwright
