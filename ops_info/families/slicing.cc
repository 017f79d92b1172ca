// Operators that cut, join or repeat tensors along dimensions known in advance.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

// The axes that a list of `count` numbers speaks of: `axes`, or else the first ones.
absl::StatusOr<std::vector<int>> AxesOrLeading(OpBuilder& op, size_t count) {
  SW_ASSIGN_OR_RETURN(std::vector<int> axes, op.Axes(op.rank(0)));
  if (axes.empty() && count <= op.rank(0)) {
    axes.resize(count);
    std::iota(axes.begin(), axes.end(), 0);
  }
  if (axes.size() != count) {
    return BadInput("its attributes speak of ", count, " axes, but it has ",
                    axes.empty() ? op.rank(0) : axes.size());
  }
  return axes;
}

absl::Status Concat(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  Dims dims = op.NewDims(op.shape(0));
  int64_t total = 0;
  for (int i = 0; i < op.input_count(); ++i) {
    SW_RETURN_IF_ERROR(op.NeedRank(i, op.rank(0), op.rank(0)));
    dims[axis] = op.Whole(op.shape(i)[axis]);
    SW_RETURN_IF_ERROR(op.Bind(i, dims));
    total = SaturatingSum(total, op.shape(i)[axis]);
  }
  dims[axis] = op.Whole(total);
  MovesData(op.traits());
  op.Fold([&op, axis](Index at) {
    int i = 0;
    while (at[axis] >= op.shape(i)[axis]) at[axis] -= op.shape(i++)[axis];
    return op.At(i, at);
  });
  return Yield(op, dims);
}

absl::Status Stack(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0) + 1));
  Dims dims = op.Input(0);
  for (int i = 1; i < op.input_count(); ++i) SW_RETURN_IF_ERROR(op.Bind(i, dims));
  dims.insert(dims.begin() + axis, op.Whole(op.input_count()));
  MovesData(op.traits());
  op.Fold([&op, axis](Index at) {
    const auto input = static_cast<int>(at[axis]);
    at.erase(at.begin() + axis);
    return op.At(input, at);
  });
  return Yield(op, dims);
}

absl::Status Unstack(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  Dims dims = op.Input(0);
  dims.erase(dims.begin() + axis);
  const int64_t count = std::min<int64_t>(op.shape(0)[axis], op.output_count());
  for (int64_t i = 0; i < count; ++i) op.Output(dims, op.dtype(0));
  MovesData(op.traits());
  return absl::OkStatus();
}

absl::Status Split(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  const int64_t total = op.shape(0)[axis];
  const int count = op.output_count();
  std::vector<int64_t> sizes = op.Ints("split");
  if (const int64_t stated = op.Int("num", 0); stated > 0 && stated != count) {
    return BadInput("attribute num is ", stated, ", but the number of its outputs is ", count);
  }
  if (sizes.empty()) sizes = {CeilDiv(total, count)};
  if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
    *open = total - 1 - std::accumulate(sizes.begin(), sizes.end(), int64_t{0}, SaturatingSum);
  }
  if (sizes.size() == 1 && count > 1) {
    sizes.resize(count, sizes[0]);
    sizes.back() = total - SaturatingProduct(sizes[0], count - 1);
  }
  if (op.Int("num_outputs", count) != count || sizes.size() != count ||
      *std::ranges::min_element(sizes) < 0 ||
      std::accumulate(sizes.begin(), sizes.end(), int64_t{0}, SaturatingSum) != total) {
    return BadInput("mismatched shapes: cannot split a size of ", total, " into ", count,
                    " outputs of the sizes ", FormatShape(Shape(sizes.begin(), sizes.end())));
  }
  // Equal pieces share one inner factor, which is how a fused QKV weight comes to split by head.
  const bool equal = std::ranges::count(sizes, sizes[0]) == count;
  Dims dims = op.NewDims(op.shape(0));
  const Dim piece = op.NewDim(sizes[0]);
  dims[axis] = equal ? Join(op.Whole(count), piece) : op.Whole(total);
  SW_RETURN_IF_ERROR(op.Bind(0, dims));
  for (const int64_t size : sizes) {
    dims[axis] = equal ? piece : op.Whole(size);
    op.Output(dims, op.dtype(0));
  }
  MovesData(op.traits());
  std::vector<int64_t> starts(count);
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), int64_t{0});
  op.FoldEach([&op, axis, starts](int result, Index at) {
    at[axis] += starts[result];
    return op.At(0, at);
  });
  return absl::OkStatus();
}

absl::Status Slice(OpBuilder& op) {
  const std::vector<int64_t> starts = op.Ints("starts");
  const std::vector<int64_t> ends = op.Ints("ends");
  const std::vector<int64_t> steps = op.Ints("steps", std::vector<int64_t>(starts.size(), 1));
  if (!op.Has("starts") || ends.size() != starts.size() || steps.size() != starts.size()) {
    return BadInput("it needs the attributes 'starts' and 'ends' (and 'steps') of equal length");
  }
  SW_ASSIGN_OR_RETURN(const std::vector<int> axes, AxesOrLeading(op, starts.size()));
  Dims dims = op.Input(0);
  Index first(op.rank(0), 0);
  Index stride(op.rank(0), 1);
  for (int i = 0; i < axes.size(); ++i) {
    const int64_t size = op.shape(0)[axes[i]];
    const int64_t step = steps[i];
    if (step == 0) return BadInput("a step is 0");
    const auto clamp = [&](int64_t at) {
      return std::clamp<int64_t>(at < 0 ? at + size : at, step > 0 ? 0 : -1,
                                 step > 0 ? size : size - 1);
    };
    // Backward from before the first element, ONNX takes that element, and NumPy nothing.
    const bool starts_inside = op.framework() == Framework::kOnnx && size > 0;
    const int64_t start = std::max<int64_t>(clamp(starts[i]), starts_inside ? 0 : -1);
    const int64_t span = (clamp(ends[i]) - start) * (step > 0 ? 1 : -1);
    const int64_t length = CeilDiv(std::max<int64_t>(span, 0), std::abs(step));
    first[axes[i]] = start;
    stride[axes[i]] = step;
    if (length != size || step != 1) dims[axes[i]] = op.Whole(length);
  }
  // Paddle drops some of the axes that are left with one element.
  std::vector<int> dropped;
  for (const int64_t given : op.Ints("decrease_axis")) {
    SW_ASSIGN_OR_RETURN(const int axis, ResolveAxis(given, op.rank(0)));
    if (op.Size(dims[axis]) != 1 || std::ranges::count(dropped, axis) > 0) {
      return BadInput("cannot drop axis ", axis, ", of size ", op.Size(dims[axis]));
    }
    dropped.insert(std::ranges::upper_bound(dropped, axis), axis);
  }
  for (const int axis : std::views::reverse(dropped)) dims.erase(dims.begin() + axis);
  MovesData(op.traits());
  op.traits().sparse_input = 0;
  op.Fold([&op, first, stride, dropped](Index at) {
    for (const int axis : dropped) at.insert(at.begin() + axis, 0);
    for (int d = 0; d < at.size(); ++d) at[d] = first[d] + at[d] * stride[d];
    return op.At(0, at);
  });
  return Yield(op, dims);
}

absl::Status Pad(OpBuilder& op) {
  const std::vector<int64_t> pads = op.Ints("pads");
  if (pads.empty() || pads.size() % 2 != 0) {
    return BadInput("it needs the attribute 'pads': the amounts before each axis, then after each");
  }
  const size_t count = pads.size() / 2;
  if (!op.Has("axes") && count != op.rank(0)) {
    return BadInput("'pads' has ", pads.size(), " numbers, but needs ", 2 * op.rank(0));
  }
  SW_ASSIGN_OR_RETURN(const std::vector<int> axes, AxesOrLeading(op, count));
  Dims dims = op.Input(0);
  for (int i = 0; i < count; ++i) {
    if (pads[i] == 0 && pads[count + i] == 0) continue;
    dims[axes[i]] = op.Whole(op.shape(0)[axes[i]] + pads[i] + pads[count + i]);
  }
  op.traits() = {.saves = Saves::kNothing, .flops_per_element = 0};
  return Yield(op, dims);
}

// Crops or pads `axes` about their middles, to `shape`.
absl::Status CenterCropPad(OpBuilder& op) {
  const std::vector<int64_t> sizes = op.Ints("shape");
  if (sizes.empty()) return BadInput("it needs the attribute 'shape'");
  SW_ASSIGN_OR_RETURN(const std::vector<int> axes, AxesOrLeading(op, sizes.size()));
  Dims dims = op.Input(0);
  for (size_t i = 0; i < axes.size(); ++i) {
    if (sizes[i] != op.shape(0)[axes[i]]) dims[axes[i]] = op.Whole(sizes[i]);
  }
  MovesData(op.traits());
  return Yield(op, dims);
}

absl::Status Expand(OpBuilder& op) {
  if (!op.Has("shape")) return BadInput("it needs the attribute 'shape'");
  Shape to;
  for (const int64_t size : op.Ints("shape")) to.push_back(size == -1 ? 1 : size);
  SW_RETURN_IF_ERROR(CheckShape(to));
  SW_ASSIGN_OR_RETURN(const Dims dims, op.BroadcastDims({op.shape(0), to}));
  SW_RETURN_IF_ERROR(op.Broadcast(0, dims));
  MovesData(op.traits());
  op.Fold([&op](const Index& at) { return op.At(0, at); });
  return Yield(op, dims);
}

absl::Status Tile(OpBuilder& op) {
  std::vector<int64_t> repeats = op.Ints("repeats");
  if (op.framework() >= Framework::kAten && repeats.size() < op.rank(0)) {
    repeats.insert(repeats.begin(), op.rank(0) - repeats.size(), 1);
  }
  if (repeats.size() < op.rank(0)) return BadInput("'repeats' needs one number for each axis");
  Dims dims = op.Input(0);
  dims.insert(dims.begin(), repeats.size() - dims.size(), Dim{});
  for (int d = 0; d < dims.size(); ++d) dims[d] = Join(op.NewDim(repeats[d]), dims[d]);
  MovesData(op.traits());
  op.Fold([&op](Index at) {
    at.erase(at.begin(), at.end() - op.rank(0));
    for (int d = 0; d < at.size(); ++d) at[d] %= op.shape(0)[d];
    return op.At(0, at);
  });
  return Yield(op, dims);
}

absl::Status Triangle(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  const Dims dims = op.Input(0);
  op.Set(Join(dims[dims.size() - 2], dims.back()), FactorKind::kWhole);
  op.IgnoreAttributes();
  MovesData(op.traits());
  return Yield(op, dims);
}

// Puts the elements along `axes`, or along every axis, in another order.
absl::Status Reorder(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const std::vector<int> axes, op.Axes(op.rank(0)));
  const Dims dims = op.Input(0, axes.empty() ? FactorKind::kWhole : FactorKind::kFree);
  for (const int axis : axes) op.Set(dims[axis], FactorKind::kWhole);
  op.Has("shifts");
  MovesData(op.traits());
  return Yield(op, dims);
}

}  // namespace

std::vector<OperatorInfo> SlicingOperators() {
  return {
      {"concat", "onnx:Concat aten:cat paddle:concat mindspore:Concat", 1, kAnyCount, {}, Concat},
      {"stack", "paddle:stack mindspore:Stack", 1, kAnyCount, {}, Stack},
      {"unstack", "paddle:unstack paddle:unbind mindspore:Unstack", 1, 1, {}, Unstack},
      {"split",
       "onnx:Split aten:split aten:split_with_sizes aten:chunk paddle:split mindspore:Split",
       1,
       1,
       {"split"},
       Split},
      {"slice",
       "onnx:Slice aten:slice paddle:slice paddle:strided_slice",
       1,
       1,
       {"starts", "ends", "axes", "steps"},
       Slice},
      {"pad", "onnx:Pad", 1, 1, {"pads", "", "axes"}, Pad},
      {"center_crop_pad", "onnx:CenterCropPad", 1, 1, {"shape"}, CenterCropPad},
      {"expand",
       "onnx:Expand aten:expand paddle:expand_v2 mindspore:BroadcastTo",
       1,
       1,
       {"shape"},
       Expand},
      {"tile", "onnx:Tile aten:repeat paddle:tile mindspore:Tile", 1, 1, {"repeats"}, Tile},
      {"flip", "aten:flip paddle:flip", 1, 1, {}, Reorder},
      {"roll", "aten:roll paddle:roll", 1, 1, {}, Reorder},
      {"triangle",
       "onnx:Trilu aten:tril aten:triu paddle:tril_triu mindspore:Tril mindspore:Triu",
       1,
       1,
       {""},
       Triangle},
  };
}

}  // namespace shardwright
