// Cross-entropy, whose classes may be split like any row of a softmax.
#include "base/text.h"
#include "ops_info/families/families.h"

namespace shardwright {
namespace {

struct Scores {
  Dims all, rows;
};

std::string ReductionMode(OpBuilder& op) {
  return op.Text("reduction", op.framework() == Framework::kPaddle ? "none" : "mean");
}

// Scores have the labels' dimensions and one more, of classes: on `axis`, or else the last one if
// the shapes allow it, or else, as in ONNX and PyTorch, the second. Labels may also keep that
// dimension, with the size 1, or with a probability for each class.
absl::StatusOr<Scores> BindScores(OpBuilder& op, int scores, int labels) {
  SW_RETURN_IF_ERROR(op.NeedRank(scores, 1));
  const bool kept = op.rank(labels) == op.rank(scores);
  const bool soft = kept && IsFloat(op.dtype(labels));
  if (!soft) SW_RETURN_IF_ERROR(op.NeedIndices(labels));
  const Shape leading(op.shape(scores).begin(), op.shape(scores).end() - 1);
  const bool second = op.framework() == Framework::kOnnx || op.framework() == Framework::kAten;
  const bool last = op.rank(scores) < 3 || (!second && (kept || leading == op.shape(labels)));
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(last ? -1 : 1, op.rank(scores)));
  Scores dims{.all = op.Input(scores)};
  Dims with_one = dims.all;
  with_one[axis] = {};
  dims.rows = dims.all;
  dims.rows.erase(dims.rows.begin() + axis);
  SW_RETURN_IF_ERROR(op.Bind(labels, soft ? dims.all : (kept ? with_one : dims.rows)));
  if (op.framework() == Framework::kPaddle) dims.rows = with_one;
  op.NoGradient(labels);
  op.Has("soft_label");
  op.Set(dims.all[axis], FactorKind::kStatistics);
  if (op.input_count() > labels + 1) {
    // Every rank needs the weight of each of its labels, wherever that class lies.
    SW_RETURN_IF_ERROR(op.Bind(labels + 1, {op.Whole(op.Size(dims.all[axis]))}));
    op.NoGradient(labels + 1);
  }
  const std::string reduction = ReductionMode(op);
  if (reduction != "mean" && reduction != "sum" && reduction != "none") {
    return BadInput("reduction is ", Quote(reduction), "; use mean, sum or none");
  }
  // It works in fp32, on a copy of the scores, and keeps the log-probabilities.
  op.traits() = {.saves = Saves::kSelectors,
                 .flops_per_element = 12,
                 .memory_passes = 7,  // Each way: a cast, and two passes or more in fp32.
                 .extra_saved_bytes = 4,
                 .scratch_bytes = 4,
                 .forward_statistics = {1, 2},  // The maximum; the sum and the label's score.
                 .counts_rows = reduction == "mean"};
  return dims;
}

absl::Status CrossEntropy(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(Scores dims, BindScores(op, 0, 1));
  if (ReductionMode(op) != "none") {
    for (const Dim& dim : std::exchange(dims.rows, {})) op.Set(dim, FactorKind::kSummed);
  }
  op.Output(dims.rows, op.dtype(0) == DType::kF64 ? DType::kF64 : DType::kF32);
  return Yield(op, dims.all);
}

// From the loss's gradient, the log-probabilities and the labels to the scores' gradient.
absl::Status CrossEntropyGrad(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Scores dims, BindScores(op, 1, 2));
  SW_RETURN_IF_ERROR(op.Broadcast(0, dims.rows));
  op.traits() = {.flops_per_element = 8};
  op.Output(dims.all, op.dtype(1));
  return absl::OkStatus();
}

}  // namespace

std::vector<OperatorInfo> LossOperators() {
  return {
      {"cross_entropy",
       "onnx:SoftmaxCrossEntropyLoss onnx:NegativeLogLikelihoodLoss aten:cross_entropy_loss "
       "aten:nll_loss paddle:softmax_with_cross_entropy paddle:cross_entropy "
       "mindspore:SparseSoftmaxCrossEntropyWithLogits",
       2,
       3,
       {},
       CrossEntropy},
      {"cross_entropy_grad", "onnx:SoftmaxCrossEntropyLossGrad", 3, 4, {}, CrossEntropyGrad},
  };
}

}  // namespace shardwright
