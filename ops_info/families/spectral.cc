// Fourier transforms, and the tables that go with them. A last dimension of 1 holds real numbers,
// and one of 2 complex numbers.
#include <algorithm>
#include <cmath>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

absl::Status NeedRealOrComplex(const OpBuilder& op) {
  if (op.shape(0).back() == 1 || op.shape(0).back() == 2) return absl::OkStatus();
  return BadInput("its signal has shape ", FormatShape(op.shape(0)),
                  ", but needs a last dimension of 1 (real) or 2 (complex)");
}

// A complex FFT of n points takes 5 n log2(n) operations, and a real one half as many.
double FftFlops(int64_t points, bool real) {
  const auto n = static_cast<double>(points);
  return (real ? 2.5 : 5) * n * std::log2(n);
}

absl::Status Dft(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  SW_RETURN_IF_ERROR(NeedRealOrComplex(op));
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-2, op.rank(0)));
  if (axis + 1 == op.rank(0)) return BadInput("its last axis holds the parts of complex numbers");
  const bool one_sided = op.Int("onesided", 0) != 0;
  const bool to_real = op.Int("inverse", 0) != 0 && one_sided;
  const int64_t given = op.shape(0)[axis];
  const int64_t points = op.Int("dft_length", to_real ? 2 * (given - 1) : given);
  if (points < 1) return BadInput("its length is ", points, ", but must be 1 or more");
  Dims dims = op.Input(0);
  dims[axis] = op.Whole(one_sided && !to_real ? points / 2 + 1 : points);
  dims.back() = op.Whole(to_real ? 1 : 2);
  Shape others = op.shape(0);
  others[axis] = others.back() = 1;
  op.traits() = {.linearity = Linearity::kFirst, .saves = Saves::kNothing};
  SpreadFlops(
      op, dims,
      static_cast<double>(Elements(others)) * FftFlops(points, to_real || op.shape(0).back() == 1));
  return Yield(op, dims);
}

// The one number of an input that gives a size.
absl::StatusOr<int64_t> SizeGivenBy(const OpBuilder& op, int input, std::string_view name) {
  if (input == kNone || !op.HasValues(input) || op.Values(input).size() != 1 ||
      !(op.Values(input)[0] >= 1)) {
    return BadInput("its ", name, " must be a constant of 1 or more, or follow from shapes");
  }
  return SaturatingCast(op.Values(input)[0]);
}

// From [batch, samples, 1 or 2], a step, a window and a frame's length, to [batch, frames,
// frequencies, 2]. PyTorch leaves out the last dimension of a real signal.
absl::Status Stft(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2, 3));
  if (op.rank(0) == 3) SW_RETURN_IF_ERROR(NeedRealOrComplex(op));
  SW_ASSIGN_OR_RETURN(const int64_t step, SizeGivenBy(op, InputAt(op, 1), "frame_step"));
  const int window = InputAt(op, 2);
  const int64_t samples = op.shape(0)[1];
  int64_t points = window == kNone ? samples : Elements(op.shape(window));
  if (const int length = InputAt(op, 3); length != kNone) {
    SW_ASSIGN_OR_RETURN(points, SizeGivenBy(op, length, "frame_length"));
  }
  if (points < 1 || points > samples) {
    return BadInput("mismatched shapes: a frame of ", points, " does not fit ", samples,
                    " samples");
  }
  if (window != kNone) {
    SW_RETURN_IF_ERROR(op.Bind(window, {op.Whole(points)}));
    op.NoGradient(window);
  }
  const int64_t frames = (samples - points) / step + 1;
  const Dims dims = {op.Input(0)[0], op.Whole(frames),
                     op.Whole(op.Int("onesided", 1) != 0 ? points / 2 + 1 : points), op.Whole(2)};
  // The windowed frames are written, and read again by the transform.
  op.traits() = {.linearity = Linearity::kFirst, .saves = Saves::kSelectors, .memory_passes = 2};
  SpreadFlops(op, dims,
              static_cast<double>(op.shape(0)[0]) * static_cast<double>(frames) *
                  FftFlops(points, op.rank(0) == 2 || op.shape(0)[2] == 1));
  return Yield(op, dims);
}

absl::Status SpectralTable(OpBuilder& op, const Shape& shape) {
  SW_ASSIGN_OR_RETURN(const DType dtype, op.Type("dtype", DType::kF32));
  op.Output(op.NewDims(shape, FactorKind::kWhole), dtype);
  op.traits().flops_per_element = 8;
  return absl::OkStatus();
}

absl::Status WindowFunction(OpBuilder& op) {
  const int64_t size = op.Int("size", 0);
  if (size < 1) return BadInput("it needs the attribute 'size', of 1 or more");
  op.Has("periodic");
  return SpectralTable(op, {size});
}

absl::Status MelFilters(OpBuilder& op) {
  const int64_t bins = op.Int("num_mel_bins", 0);
  const int64_t points = op.Int("dft_length", 0);
  if (bins < 1 || points < 1) {
    return BadInput("it needs the attributes 'num_mel_bins' and 'dft_length', of 1 or more");
  }
  return SpectralTable(op, {points / 2 + 1, bins});
}

}  // namespace

std::vector<OperatorInfo> SpectralOperators() {
  return {
      {"dft", "onnx:DFT", 1, 1, {"dft_length", "axis"}, Dft},
      {"stft", "onnx:STFT", 2, 4, {}, Stft},
      {"window_function",
       "onnx:BlackmanWindow onnx:HammingWindow onnx:HannWindow",
       0,
       0,
       {"size"},
       WindowFunction},
      {"mel_filters",
       "onnx:MelWeightMatrix",
       0,
       0,
       {"num_mel_bins", "dft_length", "", "", ""},
       MelFilters},
  };
}

}  // namespace shardwright
