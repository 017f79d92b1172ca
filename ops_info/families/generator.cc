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
  op.traits() = {.saves = Saves::kNothing, .flops_per_element = 0, .sparse_input = 0};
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

// With `value`, or with `values` in row-major order.
absl::Status FillDims(OpBuilder& op, const Dims& dims, DType usual) {
  SW_ASSIGN_OR_RETURN(const DType dtype, op.Type("dtype", usual));
  const std::vector<double> values = op.Numbers(op.Has("values") ? "values" : "value");
  Shape shape;
  for (const Dim& dim : dims) shape.push_back(op.Size(dim));
  op.Output(dims, dtype);
  if (op.input_count() > 0) {
    op.NoGradient(0);
    op.traits().sparse_input = 0;
  }
  const bool listed = op.Has("values") && values.size() != 1;
  if (listed && values.size() != Elements(shape)) return absl::OkStatus();
  op.Fold(
      [=](const Index& at) { return values.empty() ? 0 : values[listed ? Offset(at, shape) : 0]; },
      /*from_shapes=*/true);
  return absl::OkStatus();
}

absl::Status Fill(OpBuilder& op) {
  if (!op.Has("shape")) return BadInput("it needs the attribute 'shape'");
  const std::vector<int64_t> shape = op.Ints("shape");
  return FillDims(op, op.NewDims(Shape(shape.begin(), shape.end())), DType::kF32);
}

// Like its input; or, given a `shape`, only in dimension `output_dim_idx`, which is the input's
// `input_dim_idx`.
absl::Status FillLike(OpBuilder& op) {
  const Dims like = op.Input(0);
  if (!op.Has("shape")) return FillDims(op, like, op.dtype(0));
  const std::vector<int64_t> shape = op.Ints("shape");
  SW_ASSIGN_OR_RETURN(const int from, ResolveAxis(op.Int("input_dim_idx", 0), op.rank(0)));
  SW_ASSIGN_OR_RETURN(const int to,
                      ResolveAxis(op.Int("output_dim_idx", 0), static_cast<int>(shape.size())));
  Dims dims;
  for (int d = 0; d < shape.size(); ++d) dims.push_back(d == to ? like[from] : op.NewDim(shape[d]));
  return FillDims(op, dims, DType::kF32);
}

absl::Status Draws(OpBuilder& op) {
  op.Fold(nullptr);
  for (const char* name : {"mean", "low", "high"}) op.Has(name);
  op.traits().flops_per_element = 8;
  return absl::OkStatus();
}

absl::Status Random(OpBuilder& op) {
  SW_RETURN_IF_ERROR(Fill(op));
  return Draws(op);
}

// Each element may have its own distribution, which the input gives.
absl::Status RandomLike(OpBuilder& op) {
  SW_RETURN_IF_ERROR(FillDims(op, op.Input(0), op.dtype(0)));
  return Draws(op);
}

// Draws `sample_size` classes for each row of [batch, classes].
absl::Status Multinomial(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2, 2));
  SW_ASSIGN_OR_RETURN(const DType dtype, op.Type("dtype", DType::kI32));
  op.Output({op.Input(0)[0], op.Whole(op.Int("sample_size", 1))}, dtype);
  op.NoGradient(0);
  return Draws(op);
}

// Ones on the diagonal `k`, in its input's shape.
absl::Status EyeLike(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2, 2));
  SW_RETURN_IF_ERROR(FillDims(op, op.Input(0, FactorKind::kWhole), op.dtype(0)));
  op.Fold([k = op.Int("k", 0)](const Index& at) { return at[1] - at[0] == k ? 1.0 : 0.0; },
          /*from_shapes=*/true);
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
  SW_ASSIGN_OR_RETURN(const DType dtype, op.Type("dtype", DType::kI64));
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
       "onnx:ConstantOfShape aten:full paddle:fill_constant paddle:assign_value mindspore:Fill",
       0,
       0,
       {"shape"},
       Fill},
      {"fill_like",
       "paddle:fill_any_like paddle:fill_zeros_like paddle:fill_constant_batch_size_like "
       "mindspore:OnesLike mindspore:ZerosLike",
       1,
       1,
       {},
       FillLike},
      {"random",
       "onnx:RandomNormal onnx:RandomUniform aten:rand aten:randn paddle:gaussian_random "
       "paddle:uniform_random",
       0,
       0,
       {},
       Random},
      {"random_like",
       "onnx:Bernoulli onnx:RandomNormalLike onnx:RandomUniformLike",
       1,
       1,
       {},
       RandomLike},
      {"multinomial", "onnx:Multinomial", 1, 1, {}, Multinomial},
      {"eye_like", "onnx:EyeLike", 1, 1, {}, EyeLike},
      {"range",
       "onnx:Range aten:arange paddle:range mindspore:Range",
       0,
       0,
       {"start", "limit", "delta"},
       Range},
  };
}

}  // namespace shardwright
