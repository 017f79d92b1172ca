// Matrix products and their generalisation, einsum.
#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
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

// Einsum's labels are letters; the dimensions that "..." stands for get -1, -2, ... from the right.
using Labels = std::vector<int>;

absl::StatusOr<Labels> ParseLabels(std::string_view term, int ellipsis_rank) {
  Labels labels;
  for (bool seen = false; !term.empty(); term.remove_prefix(1)) {
    if (term.starts_with("...") && !std::exchange(seen, true)) {
      for (int i = ellipsis_rank; i > 0; --i) labels.push_back(-i);
      term.remove_prefix(2);
    } else if (absl::ascii_isalpha(term[0])) {
      labels.push_back(term[0]);
    } else {
      return BadInput("its equation has ", Quote(term.substr(0, 1)), " where a letter is needed");
    }
  }
  return labels;
}

absl::Status Einsum(OpBuilder& op) {
  std::string equation = op.Text("equation", "");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::vector<std::string> terms = absl::StrSplit(equation.substr(0, arrow), ',');
  if (!op.Has("equation") || terms.size() != op.input_count()) {
    return BadInput("it needs an 'equation' with a term for each input, such as \"bi,io->bo\"");
  }
  struct Label {
    int64_t size = 1;
    int uses = 0;
    bool in_first = false, in_others = false;
    Dim dim;
  };
  std::map<int, Label> labels;
  std::vector<Labels> inputs(terms.size());
  int ellipsis_rank = 0;
  for (int i = 0; i < terms.size(); ++i) {
    const int unnamed = std::max(op.rank(i) + 3 - static_cast<int>(terms[i].size()), 0);
    SW_ASSIGN_OR_RETURN(inputs[i], ParseLabels(terms[i], unnamed));
    SW_RETURN_IF_ERROR(op.NeedRank(i, std::ssize(inputs[i]), std::ssize(inputs[i])));
    for (int d = 0; d < op.rank(i); ++d) {
      Label& label = labels[inputs[i][d]];
      if (label.size == 1) label.size = op.shape(i)[d];
      ++label.uses;
      (i == 0 ? label.in_first : label.in_others) = true;
      ellipsis_rank = std::max(ellipsis_rank, -inputs[i][d]);
    }
  }
  Labels result;
  if (arrow != std::string::npos) {
    SW_ASSIGN_OR_RETURN(result, ParseLabels(equation.substr(arrow + 2), ellipsis_rank));
  }
  for (auto& [name, label] : labels) {
    if (arrow == std::string::npos && (name < 0 || label.uses == 1)) result.push_back(name);
    const bool kept = std::ranges::count(result, name) > 0;
    label.dim = op.NewDim(label.size, kept ? FactorKind::kFree : FactorKind::kSummed);
    const GemmRole side = label.in_first ? GemmRole::kRows : GemmRole::kColumns;
    const bool shared = label.in_first && label.in_others;
    op.Set(label.dim, !kept ? GemmRole::kInner : shared ? GemmRole::kBatch : side);
  }
  const auto dims_of = [&](const Labels& names) {
    Dims dims;
    for (const int name : names) dims.push_back(labels[name].dim);
    return dims;
  };
  for (const int name : result) {
    if (!labels.contains(name) || std::ranges::count(result, name) > 1) {
      return BadInput("equation ", Quote(equation), " has a result label that is new or repeated");
    }
  }
  for (int i = 0; i < inputs.size(); ++i) SW_RETURN_IF_ERROR(op.Broadcast(i, dims_of(inputs[i])));
  Multiplies(op);
  if (op.input_count() == 1) op.traits().kernel = Kernel::kMemory;
  return Yield(op, dims_of(result));
}

}  // namespace

std::vector<OperatorInfo> ContractionOperators() {
  return {
      {"matmul",
       "onnx:MatMul onnx:Gemm aten:mm aten:bmm aten:matmul paddle:matmul paddle:matmul_v2 "
       "mindspore:MatMul mindspore:BatchMatMul",
       2,
       3,
       {},
       Matmul},
      {"linear", "aten:linear mindspore:Dense", 2, 3, {}, Linear},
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
