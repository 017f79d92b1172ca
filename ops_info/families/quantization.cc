// Operators between floats and the narrow codes that stand for them.
#include "ops_info/families/families.h"

namespace shardwright {
namespace {

// The inputs after the first are a scale and a zero point. There is one of each for the tensor, for
// each place on `axis`, or for each block along it. Neither is trained.
absl::StatusOr<Dims> BindScales(OpBuilder& op) {
  Dims dims = op.NewDims(op.shape(0));
  const int64_t block = op.Int("block_size", 0);
  op.Has("axis");
  for (int i = 1; i < op.input_count(); ++i) op.NoGradient(i);
  if (Elements(op.shape(1)) != 1) {
    SW_ASSIGN_OR_RETURN(const int axis, op.Axis(1, op.rank(0)));
    Dims scales = {dims[axis]};
    if (block > 0) {
      const int64_t size = op.shape(0)[axis];
      scales = dims;
      scales[axis] = op.NewDim(CeilDiv(size, block));
      dims[axis] = size % block == 0 ? Join(scales[axis], op.Whole(block)) : op.Whole(size);
    }
    for (int i = 1; i < op.input_count(); ++i) SW_RETURN_IF_ERROR(op.Bind(i, scales));
  }
  SW_RETURN_IF_ERROR(op.Bind(0, dims));
  return dims;
}

// With `straight_through`, training keeps the codes as floats, and hands the gradient back wherever
// a value was in range. That is how quantization-aware training runs.
absl::Status Quantize(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BindScales(op));
  SW_ASSIGN_OR_RETURN(const DType codes,
                      op.Type("output_dtype", op.input_count() > 2 ? op.dtype(2) : DType::kU8));
  const bool simulated = op.Int("straight_through", 0) != 0 && op.training();
  for (const char* name : {"saturate", "precision"}) op.Has(name);
  op.traits() = {.saves = Saves::kNothing, .flops_per_element = 4, .extra_saved_bytes = 1};
  op.Output(dims, simulated ? op.dtype(0) : codes);
  return absl::OkStatus();
}

absl::Status Dequantize(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BindScales(op));
  SW_ASSIGN_OR_RETURN(const DType dtype, op.Type("dtype", op.dtype(1)));
  op.traits() = {.saves = Saves::kSelectors, .flops_per_element = 2};
  op.Output(dims, dtype);
  return absl::OkStatus();
}

// From the bytes of blocks that hold their own scales.
absl::Status DequantizePacked(OpBuilder& op) {
  const std::vector<int64_t> shape = op.Ints("shape");
  if (shape.empty()) return BadInput("it needs the attribute 'shape'");
  SW_ASSIGN_OR_RETURN(const DType dtype, op.Type("dtype", DType::kF32));
  op.Has("format");
  op.traits().flops_per_element = 2;
  op.Output(op.NewDims(Shape(shape.begin(), shape.end()), FactorKind::kWhole), dtype);
  return absl::OkStatus();
}

// From words to the `count` codes that they hold along `axis`.
absl::Status UnpackCodes(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-1, op.rank(0)));
  const int64_t count = op.Int("count", -1);
  if (count < 0) return BadInput("it needs the attribute 'count', of 0 or more");
  Dims dims = op.Input(0);
  dims[axis] = op.Whole(count);
  for (const char* name : {"bits", "radix", "group_size"}) op.Has(name);
  op.Output(dims, DType::kU8);
  return absl::OkStatus();
}

absl::Status BitCast(OpBuilder& op) {
  if (!op.Has("to")) return BadInput("it needs the attribute 'to', such as \"i32\"");
  SW_ASSIGN_OR_RETURN(const DType to, op.Type("to", op.dtype(0)));
  op.NoGradient(0);
  op.traits() = {.flops_per_element = 0, .memory_passes = 0};
  op.Output(op.Input(0), to);
  return absl::OkStatus();
}

}  // namespace

std::vector<OperatorInfo> QuantizationOperators() {
  return {
      {"quantize", "onnx:QuantizeLinear", 2, 3, {}, Quantize},
      {"dequantize", "onnx:DequantizeLinear", 2, 3, {}, Dequantize},
      {"dequantize_packed", "onnx:DequantizePacked", 1, 1, {}, DequantizePacked},
      {"unpack_codes", "onnx:Unpack", 1, 1, {"count"}, UnpackCodes},
      {"bit_cast", "onnx:BitCast", 1, 1, {}, BitCast},
  };
}

}  // namespace shardwright
