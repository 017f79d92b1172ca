// Operators that reduce or scan along axes.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

struct Reduction {
  FactorKind kind;  // What splitting a reduced axis takes.
  Traits traits;
  double (*combine)(double, double) = nullptr;  // For shape arithmetic.
};

// ONNX alone keeps reduced axes by default.
bool KeepsDims(OpBuilder& op) {
  return op.Int("keepdims", op.framework() == Framework::kOnnx ? 1 : 0) != 0;
}

Dims Without(const Dims& dims, const std::vector<int>& axes, bool keep) {
  Dims result;
  for (int d = 0; d < dims.size(); ++d) {
    const bool reduced = std::ranges::count(axes, d) > 0;
    if (!reduced || keep) result.push_back(reduced ? Dim{} : dims[d]);
  }
  return result;
}

absl::Status Reduce(OpBuilder& op, const Reduction& reduction) {
  SW_ASSIGN_OR_RETURN(std::vector<int> axes, op.Axes(op.rank(0)));
  if (op.Int("reduce_all", 0) != 0) axes.clear();
  if (op.Int("noop_with_empty_axes", 0) == 0 && axes.empty()) {
    for (int d = 0; d < op.rank(0); ++d) axes.push_back(d);
  }
  const Dims dims = op.Input(0);
  for (const int axis : axes) op.Set(dims[axis], reduction.kind);
  op.traits() = reduction.traits;
  const bool keep = KeepsDims(op);
  if (reduction.combine != nullptr && Elements(op.shape(0)) > 0) {
    op.Fold([&op, axes, keep, reduction](const Index& at) {
      // A box of the input: all of each reduced axis, and one place on the others.
      Index corner(op.rank(0));
      Shape box(op.rank(0), 1);
      for (int d = 0, own = 0; d < op.rank(0); ++d) {
        const bool reduced = std::ranges::count(axes, d) > 0;
        (reduced ? box[d] : corner[d]) = reduced ? op.shape(0)[d] : at[own];
        if (!reduced || keep) ++own;
      }
      const int64_t first = Offset(corner, op.shape(0));
      double value = op.Values(0)[first];
      for (Index inner(box.size()); Advance(inner, box);) {
        value = reduction.combine(value, op.Values(0)[first + Offset(inner, op.shape(0))]);
      }
      return value;
    });
  }
  return Yield(op, Without(dims, axes, keep));
}

OperatorInfo Entry(std::string_view name, std::string_view aliases, const Reduction& reduction) {
  return {name,     std::string(aliases),
          1,        1,
          {"axes"}, [=](OpBuilder& op) { return Reduce(op, reduction); }};
}

absl::Status ArgExtreme(OpBuilder& op) {
  std::vector<int> axes(op.rank(0));
  std::iota(axes.begin(), axes.end(), 0);
  const bool flat = op.Int("flatten", 0) != 0;
  if ((op.Has("axis") || op.framework() != Framework::kAten) && !flat) {
    SW_ASSIGN_OR_RETURN(const int axis,
                        op.Axis(op.framework() == Framework::kMindSpore ? -1 : 0, op.rank(0)));
    axes = {axis};
  }
  op.Has("select_last_index");
  op.Output(Without(op.Input(0), axes, KeepsDims(op)), DType::kI64);
  return absl::OkStatus();
}

absl::Status TopK(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-1, op.rank(0)));
  const int64_t k = op.Int("k", -1);
  if (k < 0 || k > op.shape(0)[axis]) {
    return BadInput("it needs the attribute 'k', from 0 to ", op.shape(0)[axis]);
  }
  Dims dims = op.Input(0);
  dims[axis] = op.Whole(k);
  op.IgnoreAttributes();
  op.traits() = {.saves = Saves::kResult, .memory_passes = 4};
  op.Output(dims, op.dtype(0));
  op.Output(dims, DType::kI64);
  return absl::OkStatus();
}

// The sorted values, and where they came from.
absl::Status Sort(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-1, op.rank(0)));
  const Dims dims = op.Input(0);
  op.Set(dims[axis], FactorKind::kWhole);
  op.IgnoreAttributes();
  const auto length = static_cast<double>(std::max<int64_t>(op.shape(0)[axis], 2));
  op.traits() = {.saves = Saves::kNothing,
                 .flops_per_element = std::ceil(std::log2(length)),
                 .memory_passes = 4,  // A radix sort's, of a byte each.
                 .extra_saved_bytes = 8};
  op.Output(dims, op.dtype(0));
  op.Output(dims, DType::kI64);
  return absl::OkStatus();
}

absl::Status CumulativeSum(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  const Dims dims = op.Input(0);
  op.Set(dims[axis], FactorKind::kWhole);
  op.IgnoreAttributes();
  op.traits() = {.linearity = Linearity::kJoint, .saves = Saves::kNothing};
  if (op.framework() != Framework::kOnnx) return Yield(op, dims);
  const int64_t step = op.Int("reverse", 0) != 0 ? 1 : -1;
  op.Fold([&op, axis, step, exclusive = op.Int("exclusive", 0) != 0](Index at) {
    double sum = 0;
    for (at[axis] += exclusive ? step : 0; at[axis] >= 0 && at[axis] < op.shape(0)[axis];
         at[axis] += step) {
      sum += op.At(0, at);
    }
    return sum;
  });
  return Yield(op, dims);
}

// Along `axes`, which get the `sizes`. The last dimension holds the parts of one number: 2 of a
// complex, 1 of a real. The result's has `parts`.
absl::Status Fourier(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  SW_ASSIGN_OR_RETURN(const std::vector<int> axes, op.Axes(op.rank(0) - 1));
  const std::vector<int64_t> sizes = op.Ints("sizes");
  const int64_t parts = op.Int("parts", 2);
  if (sizes.size() != axes.size() || std::ranges::any_of(sizes, [](int64_t n) { return n < 1; })) {
    return BadInput("it needs the attribute 'sizes', with 1 or more for each of its 'axes'");
  }
  if (parts != 1 && parts != 2) return BadInput("parts is ", parts, "; use 1 or 2");
  Dims dims = op.Input(0);
  double steps = 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    steps += std::log2(static_cast<double>(std::max(sizes[i], op.shape(0)[axes[i]])));
    dims[axes[i]] = op.Whole(sizes[i]);
  }
  dims.back() = op.Whole(parts);
  op.traits() = {.linearity = Linearity::kJoint,
                 // PyTorch keeps a real input, though it reads only its size.
                 .saves = op.shape(0).back() == 1 ? Saves::kInputs : Saves::kNothing,
                 .flops_per_element = 2.5 * steps,  // 5 n log n, for the 2 n parts.
                 .memory_passes = static_cast<double>(axes.size())};
  return Yield(op, dims);
}

// A scan that is not linear, of so many operations a step.
absl::Status Accumulate(OpBuilder& op, double flops) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  const Dims dims = op.Input(0);
  op.Set(dims[axis], FactorKind::kWhole);
  for (const char* name : {"reverse", "exclusive"}) op.Has(name);
  op.traits() = {.saves = Saves::kInputsAndResult, .flops_per_element = flops};
  return Yield(op, dims);
}

absl::Status CumulativeProduct(OpBuilder& op) { return Accumulate(op, 1); }
absl::Status CumulativeLogSumExp(OpBuilder& op) { return Accumulate(op, 16); }

// Of each matrix of [..., n, n], by an LU factorization: 2 n^3 / 3 operations.
absl::Status Determinant(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  Dims dims = op.NewDims(op.shape(0));
  const int64_t n = op.shape(0).back();
  dims[dims.size() - 2] = op.Whole(n);
  SW_RETURN_IF_ERROR(op.Bind(0, dims));
  dims.resize(dims.size() - 2);
  op.traits() = {.saves = Saves::kInputsAndResult,
                 .flops_per_element = 2 * static_cast<double>(n) / 3,
                 .memory_passes = 2,  // The factors are written too.
                 .extra_saved_bytes = static_cast<double>(DTypeBytes(op.dtype(0)))};
  return Yield(op, dims);
}

}  // namespace

std::vector<OperatorInfo> ReductionOperators() {
  using enum FactorKind;
  const Traits linear{.linearity = Linearity::kJoint, .saves = Saves::kNothing};
  const Traits one_number{.saves = Saves::kInputsAndResult, .forward_statistics = {1}};
  Traits extreme = one_number;
  extreme.backward_statistics = {1};  // Ties share the gradient, so they are counted.
  Traits two_numbers = one_number;
  two_numbers.forward_statistics = {1, 1};
  return {
      Entry("reduce_sum", "onnx:ReduceSum aten:sum paddle:reduce_sum mindspore:ReduceSum",
            {kSummed, linear, [](double a, double b) { return a + b; }}),
      Entry("reduce_mean",
            "onnx:ReduceMean aten:mean paddle:reduce_mean paddle:mean mindspore:ReduceMean",
            {kSummed, linear}),
      Entry("reduce_max", "onnx:ReduceMax aten:amax aten:max paddle:reduce_max mindspore:ReduceMax",
            {kStatistics, extreme, [](double a, double b) { return std::max(a, b); }}),
      Entry("reduce_min", "onnx:ReduceMin aten:amin aten:min paddle:reduce_min mindspore:ReduceMin",
            {kStatistics, extreme, [](double a, double b) { return std::min(a, b); }}),
      Entry("reduce_prod", "onnx:ReduceProd aten:prod paddle:reduce_prod mindspore:ReduceProd",
            {kWhole, {}, [](double a, double b) { return a * b; }}),
      Entry("reduce",
            "aten:any aten:all aten:var aten:std aten:linalg_vector_norm paddle:reduce_all "
            "paddle:reduce_any mindspore:ReduceAll mindspore:ReduceAny",
            {kWhole, {}}),
      Entry("reduce_l1", "onnx:ReduceL1", {kSummed, {}}),
      Entry("reduce_sum_square", "onnx:ReduceSumSquare paddle:squared_l2_norm", {kSummed, {}}),
      Entry("reduce_l2", "onnx:ReduceL2", {kStatistics, one_number}),
      Entry("reduce_log_sum", "onnx:ReduceLogSum", {kStatistics, one_number}),
      Entry("reduce_log_sum_exp", "onnx:ReduceLogSumExp aten:logsumexp paddle:logsumexp",
            {kStatistics, two_numbers}),
      {"argmax", "onnx:ArgMax aten:argmax paddle:arg_max mindspore:Argmax", 1, 1, {}, ArgExtreme},
      {"argmin", "onnx:ArgMin aten:argmin paddle:arg_min mindspore:Argmin", 1, 1, {}, ArgExtreme},
      {"top_k",
       "onnx:TopK aten:topk paddle:top_k paddle:top_k_v2 mindspore:TopK",
       1,
       1,
       {"k"},
       TopK},
      {"fft", "", 1, 1, {}, Fourier},
      {"sort", "paddle:argsort mindspore:Sort", 1, 1, {}, Sort},
      {"cumsum",
       "onnx:CumSum aten:cumsum paddle:cumsum mindspore:CumSum",
       1,
       1,
       {"axis"},
       CumulativeSum},
      {"cumprod", "onnx:CumProd", 1, 1, {"axis"}, CumulativeProduct},
      {"log_cumsum_exp", "onnx:LogCumSumExp", 1, 1, {}, CumulativeLogSumExp},
      {"det", "onnx:Det", 1, 1, {}, Determinant},
  };
}

}  // namespace shardwright
