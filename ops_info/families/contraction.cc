// Matrix products and their generalisation, einsum.
#include <algorithm>

#include "ops_info/families/equation.h"
#include "ops_info/families/families.h"

namespace shardwright {
namespace {

void Multiplies(OpBuilder& op) {
  op.traits() = {
      .kernel = Kernel::kMatmul, .linearity = Linearity::kEach, .saves = Saves::kOtherInputs};
}

// [..., m, k] x [..., k, n] with NumPy's rules for vectors and leading dimensions, plus a bias.
absl::Status Product(OpBuilder& op, int a, int b, int bias, bool transpose_b) {
  SW_RETURN_IF_ERROR(op.NeedRank(a, 1));
  SW_RETURN_IF_ERROR(op.NeedRank(b, 1));
  const bool transpose_a = op.Int("transA", 0) != 0 && op.rank(a) > 1;
  const auto leading = [&](int i) {
    return Shape(op.shape(i).begin(), op.shape(i).end() - std::min(op.rank(i), 2));
  };
  const auto from_end = [&](int i, int back) {
    return op.shape(i)[std::max(op.rank(i) - back, 0)];
  };
  const int64_t inner = from_end(a, transpose_a ? 2 : 1);
  if (from_end(b, transpose_b ? 1 : 2) != inner) {
    return BadInput("mismatched shapes: cannot multiply ", FormatShape(op.shape(a)),
                    transpose_a ? " transposed" : "", " by ", FormatShape(op.shape(b)),
                    transpose_b ? " transposed" : "", "; the inner sizes are ", inner, " and ",
                    from_end(b, transpose_b ? 1 : 2));
  }
  SW_ASSIGN_OR_RETURN(const Dims batch, op.BroadcastDims({leading(a), leading(b)}));
  // Against a single matrix, leading dimensions are only more rows.
  for (const Dim& dim : batch) op.Set(dim, op.rank(b) > 2 ? GemmRole::kBatch : GemmRole::kRows);
  Dims result = batch;
  std::array<Dim, 2> own;
  for (const int side : {0, 1}) {
    const int input = side == 0 ? a : b;
    if (op.rank(input) == 1) continue;
    own[side] = op.NewDim(from_end(input, (side == 0 ? transpose_a : !transpose_b) ? 1 : 2));
    op.Set(own[side], side == 0 ? GemmRole::kRows : GemmRole::kColumns);
    result.push_back(own[side]);
  }
  const Dim k = op.NewDim(inner, FactorKind::kSummed);
  op.Set(k, GemmRole::kInner);
  for (const int side : {0, 1}) {
    const bool k_first = side == 0 ? transpose_a : !transpose_b;
    Dims dims = batch;
    if (!own[side].empty() && !k_first) dims.push_back(own[side]);
    dims.push_back(k);
    if (!own[side].empty() && k_first) dims.push_back(own[side]);
    SW_RETURN_IF_ERROR(op.Broadcast(side == 0 ? a : b, dims));
  }
  Multiplies(op);
  if (bias < op.input_count()) {
    SW_RETURN_IF_ERROR(op.Broadcast(bias, result));
    op.traits().addend = bias;
  }
  op.Output(result, op.dtype(a));
  return absl::OkStatus();
}

absl::Status Matmul(OpBuilder& op) { return Product(op, 0, 1, 2, op.Int("transB", 0) != 0); }
absl::Status Linear(OpBuilder& op) { return Product(op, 0, 1, 2, true); }
absl::Status Addmm(OpBuilder& op) { return Product(op, 1, 2, 0, false); }

// Each operand is seen as a matrix, whose rows are its first `x_num_col_dims` or `y_num_col_dims`
// dimensions.
absl::Status FlatMatmul(OpBuilder& op) {
  std::array<int64_t, 2> cut = {op.Int("x_num_col_dims", 1), op.Int("y_num_col_dims", 1)};
  for (const int i : {0, 1}) {
    if (cut[i] < 1 || cut[i] >= op.rank(i)) {
      return BadInput(i == 0 ? "x" : "y", "_num_col_dims is ", cut[i],
                      ", but that input has shape ", FormatShape(op.shape(i)),
                      "; use 1 to its rank less 1");
    }
  }
  const Shape inner(op.shape(0).begin() + cut[0], op.shape(0).end());
  const Shape theirs(op.shape(1).begin(), op.shape(1).begin() + cut[1]);
  if (Elements(inner) != Elements(theirs)) {
    return BadInput("mismatched shapes: cannot multiply ", FormatShape(op.shape(0)), " by ",
                    FormatShape(op.shape(1)), "; the inner sizes are ", Elements(inner), " and ",
                    Elements(theirs));
  }
  Dims result = op.Input(0);
  Dims weight(result.begin() + cut[0], result.end());
  result.resize(cut[0]);
  Dim summed;
  for (const Dim& dim : weight) summed = Join(summed, dim);
  const bool shared = inner == theirs || cut[1] == 1;
  if (inner != theirs) weight = shared ? Dims{summed} : op.NewDims(theirs, FactorKind::kWhole);
  op.Set(summed, shared ? FactorKind::kSummed : FactorKind::kWhole);
  op.Set(summed, GemmRole::kInner);
  for (const Dim& dim : result) op.Set(dim, GemmRole::kRows);
  for (int64_t d = cut[1]; d < op.rank(1); ++d) {
    weight.push_back(result.emplace_back(op.NewDim(op.shape(1)[d])));
    op.Set(result.back(), GemmRole::kColumns);
  }
  SW_RETURN_IF_ERROR(op.Bind(1, weight));
  Multiplies(op);
  return Yield(op, result);
}

// Rows of [..., in], each through the one of the weights [experts, out, in] that a third input of
// [...] names. The rows broadcast, so that one token can go to several experts.
absl::Status GroupedLinear(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(1, 3, 3));
  SW_RETURN_IF_ERROR(op.NeedIndices(2));
  Dims dims = op.Input(2);
  for (const Dim& dim : dims) op.Set(dim, GemmRole::kRows);
  const Dims weight = op.Input(1);
  op.Set(weight[1], GemmRole::kColumns);
  op.Set(weight[2], GemmRole::kInner);
  op.Set(weight[2], FactorKind::kSummed);
  dims.push_back(weight[2]);
  SW_RETURN_IF_ERROR(op.Broadcast(0, dims));
  dims.back() = weight[1];
  Multiplies(op);
  return Yield(op, dims);
}

// ONNX's. Each row of [rows, in] goes through all the weights [groups, in, out] that its row of a
// third input [rows, k] names, to [rows, k, out]. A fourth input is each group's bias.
absl::Status GroupedMatmul(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(1, 3, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(2, 2, 2));
  SW_RETURN_IF_ERROR(op.NeedIndices(2));
  const bool transposed = op.Int("transB", 0) != 0;
  const Dims choices = op.Input(2);
  const Dims weight = op.Input(1);
  const Dim& in = weight[transposed ? 2 : 1];
  const Dim& out = weight[transposed ? 1 : 2];
  SW_RETURN_IF_ERROR(op.Bind(0, {choices[0], in}));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 3, {weight[0], out}));
  op.Set(Join(choices[0], choices[1]), GemmRole::kRows);
  op.Set(out, GemmRole::kColumns);
  op.Set(in, GemmRole::kInner);
  op.Set(in, FactorKind::kSummed);
  Multiplies(op);
  op.traits().addend = 3;
  return Yield(op, {choices[0], choices[1], out});
}

// A sparse mixture of perceptrons. Each row of [..., hidden] goes through the experts that `choice`
// [..., k] names, and their results are added up, weighted by `scores` [..., k]. The first weights
// are [experts, inner, hidden], or with a gate [experts, 2 x inner, hidden]; the second, [experts,
// hidden, inner]. Both may be `transposed`, and the gate's halves `interleaved`. Two more inputs
// are their biases.
absl::Status Experts(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  SW_RETURN_IF_ERROR(op.NeedRank(1, 3, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(2, 3, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(3, 2));
  SW_RETURN_IF_ERROR(op.NeedIndices(3));
  const Dims dims = op.Input(0);
  const Dim& hidden = dims.back();
  const Dim experts = op.Whole(op.shape(2)[0]);
  const bool transposed = op.Int("transposed", 0) != 0;
  const bool interleaved = op.Int("interleaved", 0) != 0;
  const Dim inner = op.NewDim(op.shape(2)[transposed ? 1 : 2], FactorKind::kSummed);
  const Dim halves = op.shape(1)[transposed ? 2 : 1] == op.Size(inner) ? Dim{} : op.Whole(2);
  const Dim wide = interleaved ? Join(inner, halves) : Join(halves, inner);
  const auto weights = [&](const Dim& out, const Dim& in) {
    return transposed ? Dims{experts, in, out} : Dims{experts, out, in};
  };
  SW_RETURN_IF_ERROR(op.Bind(1, weights(wide, hidden)));
  SW_RETURN_IF_ERROR(op.Bind(2, weights(hidden, inner)));
  if (op.input_count() == 6) return BadInput("it has one bias, but takes none or two");
  if (op.input_count() > 5) {
    SW_RETURN_IF_ERROR(op.Bind(5, {experts, wide}));
    SW_RETURN_IF_ERROR(op.Bind(6, {experts, hidden}));
  }
  Dims choices = dims;
  choices.back() = op.Whole(op.shape(3).back());
  for (const int input : {3, 4}) SW_RETURN_IF_ERROR(op.Bind(input, choices));
  for (const Dim& dim : choices) op.Set(dim, GemmRole::kRows);
  op.Set(hidden, FactorKind::kWhole);
  op.Set(hidden, GemmRole::kInner);
  op.Set(inner, GemmRole::kColumns);
  op.Set(experts, GemmRole::kExperts);
  op.Has("activation");
  op.Has("weigh_input");
  op.traits() = {.kernel = Kernel::kExperts, .clamps = !op.Numbers("limit").empty()};
  return Yield(op, dims);
}

absl::Status Einsum(OpBuilder& op) {
  if (!op.Has("equation")) {
    return BadInput("it needs an 'equation' with a term for each input, such as \"bi,io->bo\"");
  }
  SW_ASSIGN_OR_RETURN(const Equation equation, Equation::Bind(op, op.Text("equation", ""), false));
  for (const auto& [name, label] : equation.labels) {
    if (!label.kept) op.Set(label.dim, FactorKind::kSummed);
  }
  Multiplies(op);
  if (op.input_count() == 1) op.traits().kernel = Kernel::kMemory;
  return Yield(op, equation.results[0]);
}

}  // namespace

std::vector<OperatorInfo> ContractionOperators() {
  return {
      {"matmul",
       "onnx:MatMul onnx:Gemm aten:mm aten:bmm aten:matmul paddle:matmul paddle:matmul_v2 "
       "paddle:bmm "
       "mindspore:MatMul mindspore:BatchMatMul",
       2,
       3,
       {},
       Matmul},
      {"linear", "aten:linear mindspore:Dense", 2, 3, {}, Linear},
      {"flat_matmul", "paddle:mul", 2, 2, {}, FlatMatmul},
      {"grouped_linear", "", 3, 3, {}, GroupedLinear},
      {"grouped_matmul", "onnx:GroupedMatMul", 3, 4, {}, GroupedMatmul},
      {"experts", "", 5, 7, {}, Experts},
      {"addmm", "aten:addmm aten:baddbmm paddle:addmm", 3, 3, {}, Addmm},
      {"einsum",
       "onnx:Einsum aten:einsum paddle:einsum mindspore:Einsum",
       1,
       kAnyCount,
       {},
       Einsum},
  };
}

}  // namespace shardwright
