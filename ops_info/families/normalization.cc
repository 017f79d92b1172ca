// Operators that scale each element by statistics of its row. The row may be split, at the cost
// of all-reducing those statistics.
#include <algorithm>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

absl::Status Softmax(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 1));
  SW_ASSIGN_OR_RETURN(std::vector<int> axes, op.Axes(op.rank(0)));
  if (axes.empty()) axes = {op.rank(0) - 1};
  if (op.Int("through_last", 0) != 0) {  // ONNX before opset 13.
    for (int d = axes[0] + 1; d < op.rank(0); ++d) axes.push_back(d);
  }
  const Dims dims = op.Input(0);
  for (const int axis : axes) op.Set(dims[axis], FactorKind::kStatistics);
  op.traits() = {.saves = Saves::kResult,
                 .flops_per_element = 12,
                 .forward_statistics = {1, 1},  // The maximum, then the sum.
                 .backward_statistics = {1}};
  return Yield(op, dims);
}

// Of scores [..., queries, keys]. What is masked depends on where a query is, so those stay whole.
absl::Status CausalSoftmax(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  const Dims dims = op.Input(0);
  op.Set(Join(dims[dims.size() - 2], dims.back()), FactorKind::kWhole);
  op.traits() = {.saves = Saves::kResult, .flops_per_element = 6};  // Half the scores are masked.
  return Yield(op, dims);
}

// Scales [batch, features] by the counts, sums and sums of squares of earlier batches. This batch's
// own are handed back as their gradients.
absl::Status DataNorm(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2, 2));
  const Dims dims = op.Input(0);
  for (int i = 1; i < op.input_count(); ++i) SW_RETURN_IF_ERROR(op.Bind(i, {dims[1]}));
  op.traits().flops_per_element = 2;
  return Yield(op, dims);
}

// `count` is the number of statistics: 2 for a mean and a variance.
void Normalizes(OpBuilder& op, const Dim& row, int count) {
  op.Set(row, FactorKind::kStatistics);
  op.traits() = {
      .flops_per_element = 4.0 * count,
      .extra_saved_bytes = 4.0 * count / std::max(1.0, static_cast<double>(op.Size(row))),
      .forward_statistics = {count},
      .backward_statistics = {count},
      // A variance from summed squares loses too many digits in fp32.
      .statistic_bytes = count == 2 ? 8 : 4};
}

absl::Status NormalizeTrailing(OpBuilder& op, int count) {
  const int64_t row_rank = std::max<int64_t>(
      {1, op.input_count() > 1 ? op.rank(1) : 0, std::ssize(op.Ints("normalized_shape"))});
  // ONNX's scale broadcasts, and so says nothing of the row.
  const int64_t usual = op.framework() == Framework::kOnnx ? -1 : -row_rank;
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(usual, op.rank(0)));

  const Dims dims = op.Input(0);
  Dims statistics = dims;
  Dim row;
  for (int d = axis; d < op.rank(0); ++d) row = Join(row, std::exchange(statistics[d], {}));
  for (int i = 1; i < op.input_count(); ++i) {
    // Paddle's weights are flat, however many dimensions the row has.
    const bool flat = axis + 1 < op.rank(0) && op.shape(i) == Shape{op.Size(row)};
    SW_RETURN_IF_ERROR(flat ? op.Bind(i, {row}) : op.Broadcast(i, dims));
  }
  Normalizes(op, row, count);
  op.Output(dims, op.dtype(0));
  for (int i = 0; i < count; ++i) op.Output(statistics, DType::kF32);
  return absl::OkStatus();
}

absl::Status LayerNorm(OpBuilder& op) { return NormalizeTrailing(op, 2); }
absl::Status RmsNorm(OpBuilder& op) { return NormalizeTrailing(op, 1); }

Dim SpaceOf(const Dims& dims) {
  Dim space;
  for (int d = 2; d < dims.size(); ++d) space = Join(space, dims[d]);
  return space;
}

// Training takes statistics over the whole batch, as the unsharded model does.
absl::Status BatchNorm(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  const Dims dims = op.Input(0);
  for (int i = 1; i < op.input_count(); ++i) {
    SW_RETURN_IF_ERROR(op.Bind(i, {dims[1]}));
    if (i >= 3) op.NoGradient(i);  // The running mean and variance.
  }
  op.IgnoreAttributes();
  if (op.training() || op.output_count() > 1) {
    Normalizes(op, Join(dims[0], SpaceOf(dims)), 2);
    op.traits().memory_passes = 1.5;  // The input is read twice.
  }
  op.Output(dims, op.dtype(0));
  for (int i = 0; i < 4; ++i) op.Output({dims[1]}, op.dtype(op.input_count() - 1));
  return absl::OkStatus();
}

absl::Status NormalizeGroups(OpBuilder& op, int64_t groups) {
  const int64_t channels = op.shape(0)[1];
  if (groups < 1 || channels % groups != 0) {
    return BadInput("num_groups=", groups, " does not divide the ", channels, " channels");
  }
  Dims dims = op.NewDims(op.shape(0));
  const Dim group = op.NewDim(groups);
  const Dim member = op.NewDim(channels / groups);
  dims[1] = Join(group, member);
  SW_RETURN_IF_ERROR(op.Bind(0, dims));
  for (int i = 1; i < op.input_count(); ++i) {
    SW_RETURN_IF_ERROR(op.Bind(i, {op.shape(i) == Shape{groups} ? group : dims[1]}));
  }
  Normalizes(op, Join(member, SpaceOf(dims)), 2);
  op.traits().memory_passes = 1.5;
  return Yield(op, dims);
}

absl::Status GroupNorm(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  return NormalizeGroups(op, op.Int("group", 0));
}

absl::Status InstanceNorm(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3));
  return NormalizeGroups(op, op.shape(0)[1]);
}

absl::Status LpNorm(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-1, op.rank(0)));
  const Dims dims = op.Input(0);
  Normalizes(op, dims[axis], 1);
  return Yield(op, dims);
}

absl::Status MeanVarianceNorm(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(std::vector<int> axes, op.Axes(op.rank(0)));
  if (!op.Has("axes")) {
    SW_RETURN_IF_ERROR(op.NeedRank(0, 4));
    axes = {0, 2, 3};
  }
  const Dims dims = op.Input(0);
  Dim row;
  for (int d = 0; d < op.rank(0); ++d) {
    if (axes.empty() || std::ranges::count(axes, d) > 0) row = Join(row, dims[d]);
  }
  Normalizes(op, row, 2);
  op.traits().memory_passes = 1.5;
  return Yield(op, dims);
}

// A one at the greatest element of each row, and zeros elsewhere.
absl::Status Hardmax(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-1, op.rank(0)));
  const int end = op.Int("through_last", 0) != 0 ? op.rank(0) : axis + 1;
  const Dims dims = op.Input(0);
  for (int d = axis; d < end; ++d) op.Set(dims[d], FactorKind::kWhole);
  op.NoGradient(0);
  return Yield(op, dims);
}

}  // namespace

std::vector<OperatorInfo> NormalizationOperators() {
  return {
      {"softmax", "onnx:Softmax aten:softmax paddle:softmax mindspore:Softmax", 1, 1, {}, Softmax},
      {"log_softmax",
       "onnx:LogSoftmax aten:log_softmax paddle:log_softmax mindspore:LogSoftmax",
       1,
       1,
       {},
       Softmax},
      {"causal_softmax", "paddle:fused_softmax_mask_upper_triangle", 1, 1, {}, CausalSoftmax},
      {"data_norm", "paddle:data_norm", 4, 6, {}, DataNorm},
      {"layer_norm",
       "onnx:LayerNormalization aten:layer_norm aten:native_layer_norm paddle:layer_norm "
       "mindspore:LayerNorm",
       1,
       3,
       {},
       LayerNorm},
      {"rms_norm",
       "onnx:RMSNormalization onnx:SimplifiedLayerNormalization aten:rms_norm mindspore:RmsNorm",
       1,
       2,
       {},
       RmsNorm},
      {"batch_norm",
       "onnx:BatchNormalization aten:batch_norm paddle:batch_norm mindspore:BatchNorm",
       1,
       5,
       {},
       BatchNorm},
      {"group_norm",
       "onnx:GroupNormalization aten:group_norm paddle:group_norm mindspore:GroupNorm",
       1,
       3,
       {},
       GroupNorm},
      {"instance_norm",
       "onnx:InstanceNormalization aten:instance_norm paddle:instance_norm",
       1,
       3,
       {},
       InstanceNorm},
      {"lp_norm", "onnx:LpNormalization mindspore:L2Normalize", 1, 1, {}, LpNorm},
      {"mean_variance_norm", "onnx:MeanVarianceNormalization", 1, 1, {}, MeanVarianceNorm},
      {"hardmax", "onnx:Hardmax", 1, 1, {}, Hardmax},
  };
}

}  // namespace shardwright
