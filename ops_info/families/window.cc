// Operators that slide a window over [batch, channels, space...]. Space is never split: that would
// take an exchange of halos.
#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "ops_info/families/families.h"

namespace shardwright {
namespace {

constexpr int64_t kLargestWindowNumber = int64_t{1} << 28;

// An attribute with `count` numbers. A shorter list repeats: one number for all, or one pad a side.
absl::StatusOr<Shape> PerAxis(OpBuilder& op, std::string_view name, size_t count, int64_t least) {
  std::vector<int64_t> given = op.Ints(name, {least});
  if (op.framework() == Framework::kMindSpore && name != "pads" && given.size() == count + 2) {
    given.erase(given.begin(), given.begin() + 2);  // Those of the batch and the channels.
  }
  const bool fits =
      given.size() == 1 || given.size() == count || (name == "pads" && 2 * given.size() == count);
  if (!fits || *std::ranges::min_element(given) < least ||
      *std::ranges::max_element(given) > kLargestWindowNumber) {
    return BadInput("attribute ", name, " is ", FormatShape(Shape(given.begin(), given.end())),
                    ", but needs ", count, " numbers from ", least, " to 2^28");
  }
  Shape numbers(count);
  // Paddle and MindSpore list the two pads of each axis together.
  const bool paired =
      name == "pads" && given.size() == count && op.framework() >= Framework::kPaddle;
  for (size_t i = 0; i < count; ++i) {
    numbers[i] = given[paired ? i % (count / 2) * 2 + i / (count / 2) : i % given.size()];
  }
  return numbers;
}

Shape Space(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }

// The size of the result's space; for `transposed`, of the space that would give the input's.
absl::StatusOr<Shape> Slide(OpBuilder& op, const Shape& kernel, bool transposed) {
  Shape space = Space(op.shape(0));
  const size_t n = space.size();
  SW_ASSIGN_OR_RETURN(Shape strides, PerAxis(op, "strides", n, 1));
  // PyTorch's pools, which have no weight, step by their window.
  if (op.framework() == Framework::kAten && op.input_count() == 1 && !op.Has("strides")) {
    strides = kernel;
  }
  SW_ASSIGN_OR_RETURN(const Shape dilations, PerAxis(op, "dilations", n, 1));
  SW_ASSIGN_OR_RETURN(const Shape pads, PerAxis(op, "pads", 2 * n, 0));
  SW_ASSIGN_OR_RETURN(const Shape extra, PerAxis(op, "output_padding", n, 0));
  std::string auto_pad = op.Text("auto_pad", "notset");
  if (auto_pad == "explicit" || auto_pad == "pad") auto_pad = "notset";
  const bool same = auto_pad.starts_with("same");
  if (!same && auto_pad != "notset" && auto_pad != "valid") {
    return BadInput("auto_pad is ", Quote(auto_pad),
                    "; use NOTSET, SAME_UPPER, SAME_LOWER or VALID");
  }
  const bool ceil_mode = op.Int("ceil_mode", 0) != 0;
  if (transposed && op.Has("output_shape")) return PerAxis(op, "output_shape", n, 1);
  for (size_t d = 0; d < n; ++d) {
    const int64_t reach = SaturatingProduct(kernel[d] - 1, dilations[d]) + 1;
    const int64_t padding = auto_pad == "valid" ? 0 : pads[d] + pads[n + d];
    const int64_t size = space[d];
    if (same) {
      space[d] = transposed ? SaturatingProduct(size, strides[d]) : CeilDiv(size, strides[d]);
    } else if (transposed) {
      space[d] = SaturatingProduct(size - 1, strides[d]) + extra[d] + reach - padding;
    } else if (const int64_t room = size + padding - reach; room < 0) {
      return BadInput("mismatched shapes: a window of ", reach, " does not fit a size of ", size);
    } else {
      space[d] = (ceil_mode ? CeilDiv(room, strides[d]) : room / strides[d]) + 1;
      // Only Paddle lets a window start in the padding at the end.
      const bool outside = (space[d] - 1) * strides[d] >= size + pads[d];
      if (ceil_mode && outside && op.framework() != Framework::kPaddle) --space[d];
    }
  }
  return space;
}

Dims WithSpace(Dims dims, const Dims& space) {
  dims.insert(dims.end(), space.begin(), space.end());
  return dims;
}

absl::Status Convolve(OpBuilder& op, bool transposed) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(1, op.rank(0), op.rank(0)));
  const Shape& weight = op.shape(1);
  const int64_t groups = op.Int("group", 1);
  if (groups < 1 || weight[0] % groups != 0) {
    return BadInput("group=", groups, " does not divide the weight's ", weight[0], " channels");
  }
  op.Has("kernel_shape");  // The weight says the same.
  SW_ASSIGN_OR_RETURN(const Shape space, Slide(op, Space(weight), transposed));
  const Dim batch = op.NewDim(op.shape(0)[0]);
  const Dim group = op.NewDim(groups);
  const Dim to = op.NewDim(transposed ? weight[1] : weight[0] / groups);
  const Dim from = op.NewDim(transposed ? weight[0] / groups : weight[1], FactorKind::kSummed);
  const Dims in_space = op.NewDims(Space(op.shape(0)), FactorKind::kWhole);
  const Dims out_space = op.NewDims(space, FactorKind::kWhole);
  const Dims kernel = op.NewDims(Space(weight), FactorKind::kWhole);
  op.Set(group, GemmRole::kBatch);
  op.Set(batch, GemmRole::kRows);
  op.Set(to, GemmRole::kColumns);
  op.Set(from, GemmRole::kInner);
  for (const Dim& dim : transposed ? in_space : out_space) op.Set(dim, GemmRole::kRows);
  for (const Dim& dim : kernel) op.Set(dim, transposed ? GemmRole::kColumns : GemmRole::kInner);
  SW_RETURN_IF_ERROR(op.Bind(0, WithSpace({batch, Join(group, from)}, in_space)));
  const Dims channels = transposed ? Dims{Join(group, from), to} : Dims{Join(group, to), from};
  SW_RETURN_IF_ERROR(op.Bind(1, WithSpace(channels, kernel)));
  if (op.input_count() > 2) SW_RETURN_IF_ERROR(op.Bind(2, {Join(group, to)}));
  op.traits() = {.kernel = Kernel::kConvolution,
                 .linearity = Linearity::kEach,
                 .saves = Saves::kOtherInputs,
                 .addend = 2};
  return Yield(op, WithSpace({batch, Join(group, to)}, out_space));
}

absl::Status Conv(OpBuilder& op) { return Convolve(op, false); }
absl::Status ConvTranspose(OpBuilder& op) { return Convolve(op, true); }

// A convolution whose every tap is moved by an offset, the third input. A bias and a mask that
// scales each tap may follow. The taps are gathered into a matrix, which the weight multiplies.
absl::Status DeformConv(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(1, op.rank(0), op.rank(0)));
  const Shape& weight = op.shape(1);
  const int64_t groups = op.Int("group", 1);
  const int64_t offset_groups = op.Int("offset_group", 1);
  if (groups < 1 || offset_groups < 1 || weight[0] % groups != 0) {
    return BadInput("group=", groups, " and offset_group=", offset_groups,
                    " must divide the channels");
  }
  op.Has("kernel_shape");
  SW_ASSIGN_OR_RETURN(const Shape space, Slide(op, Space(weight), false));
  // Groups of offsets cut the channels in their own way.
  const bool shared = offset_groups == 1;
  const Dim batch = op.NewDim(op.shape(0)[0]);
  const Dim group = op.NewDim(groups, shared ? FactorKind::kFree : FactorKind::kWhole);
  const Dim to = op.NewDim(weight[0] / groups);
  const Dim from = op.NewDim(weight[1], shared ? FactorKind::kSummed : FactorKind::kWhole);
  const Dims in_space = op.NewDims(Space(op.shape(0)), FactorKind::kWhole);
  const Dims out_space = op.NewDims(space, FactorKind::kWhole);
  const Dims kernel = op.NewDims(Space(weight), FactorKind::kWhole);
  const Dim taps = op.Whole(SaturatingProduct(offset_groups, Elements(Space(weight))));
  op.Set(group, GemmRole::kBatch);
  op.Set(batch, GemmRole::kRows);
  op.Set(to, GemmRole::kColumns);
  op.Set(from, GemmRole::kInner);
  for (const Dim& dim : out_space) op.Set(dim, GemmRole::kRows);
  for (const Dim& dim : kernel) op.Set(dim, GemmRole::kInner);
  SW_RETURN_IF_ERROR(op.Bind(0, WithSpace({batch, Join(group, from)}, in_space)));
  SW_RETURN_IF_ERROR(op.Bind(1, WithSpace({Join(group, to), from}, kernel)));
  SW_RETURN_IF_ERROR(
      op.Bind(2, WithSpace({batch, Join(taps, op.Whole(std::ssize(space)))}, out_space)));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 3, {Join(group, to)}));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 4, WithSpace({batch, taps}, out_space)));
  const double gathered =
      ElementsOf(op, kernel) * ElementsOf(op, out_space) / std::max(1.0, ElementsOf(op, in_space));
  op.traits() = {.kernel = Kernel::kConvolution,
                 .addend = InputAt(op, 3),
                 .scratch_bytes = gathered * DTypeBytes(op.dtype(0))};
  return Yield(op, WithSpace({batch, Join(group, to)}, out_space));
}

// Adds up blocks [batch, channels x block, blocks] where they lie in an image.
absl::Status ColumnsToImage(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3, 3));
  const size_t n = op.Ints("image_shape").size();
  if (n == 0 || !op.Has("block_shape")) {
    return BadInput("it needs the attributes 'image_shape' and 'block_shape'");
  }
  SW_ASSIGN_OR_RETURN(const Shape image, PerAxis(op, "image_shape", n, 1));
  SW_ASSIGN_OR_RETURN(const Shape block, PerAxis(op, "block_shape", n, 1));
  const Dim batch = op.NewDim(op.shape(0)[0]);
  const Dim channels = op.NewDim(op.shape(0)[1] / Elements(block));
  SW_RETURN_IF_ERROR(
      op.Bind(0, {batch, Join(channels, op.Whole(Elements(block))), op.Whole(op.shape(0)[2])}));
  for (const char* name : {"strides", "pads", "dilations"}) op.Has(name);
  op.traits() = {.linearity = Linearity::kJoint, .saves = Saves::kNothing};
  return Yield(op, WithSpace({batch, channels}, op.NewDims(image, FactorKind::kWhole)));
}

// Puts each element where its index says. An index counts through the whole result, so nothing can
// be split unless `from_pool` says that it came from a max pool, and stays in its own image.
absl::Status MaxUnpool(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3));
  SW_RETURN_IF_ERROR(op.NeedIndices(1));
  const std::vector<int64_t> stated = op.Ints("output_shape");
  Shape space;
  if (stated.size() == op.rank(0)) {
    space.assign(stated.begin() + 2, stated.end());
    for (const char* name : {"kernel_shape", "strides", "pads"}) op.Has(name);
  } else {
    if (!op.Has("kernel_shape")) return BadInput("it needs the attribute 'kernel_shape'");
    SW_ASSIGN_OR_RETURN(const Shape kernel, PerAxis(op, "kernel_shape", op.rank(0) - 2, 1));
    SW_ASSIGN_OR_RETURN(space, Slide(op, kernel, true));
  }
  const Dims in = op.Input(0, op.Int("from_pool", 0) != 0 ? FactorKind::kFree : FactorKind::kWhole);
  SW_RETURN_IF_ERROR(op.Bind(1, in));
  MovesData(op.traits());
  return Yield(op, WithSpace({in[0], in[1]}, op.NewDims(space, FactorKind::kWhole)));
}

// Between [batch, channels x block x block, height, width] and the same with the blocks in space.
// The channels come last among the three, unless the mode is CRD. The blocks do not overlap, so
// space can be split between them.
absl::Status ShufflePixels(OpBuilder& op, bool to_space) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 4, 4));
  const int64_t size = op.Int("blocksize", 0);
  if (size < 1 || size > kLargestWindowNumber) {
    return BadInput("it needs the attribute 'blocksize', from 1 to 2^28");
  }
  const Shape& in = op.shape(0);
  const Dim batch = op.NewDim(in[0]);
  const Dim channels = op.NewDim(to_space ? in[1] / (size * size) : in[1]);
  const Dim height = op.NewDim(to_space ? in[2] : in[2] / size);
  const Dim width = op.NewDim(to_space ? in[3] : in[3] / size);
  const Dim block = op.Whole(size * size);
  const bool channels_first = op.Text("mode", "dcr") == "crd";
  const Dims deep = {batch, channels_first ? Join(channels, block) : Join(block, channels), height,
                     width};
  const Dims wide = {batch, channels, Join(height, op.Whole(size)), Join(width, op.Whole(size))};
  SW_RETURN_IF_ERROR(op.Bind(0, to_space ? deep : wide));
  MovesData(op.traits());
  return Yield(op, to_space ? wide : deep);
}

absl::Status DepthToSpace(OpBuilder& op) { return ShufflePixels(op, true); }
absl::Status SpaceToDepth(OpBuilder& op) { return ShufflePixels(op, false); }

enum class Pooling : uint8_t { kAverage, kMax, kNorm, kAverageGradient };

absl::Status Pool(OpBuilder& op, Pooling pooling, bool global) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3));
  Shape kernel = Space(op.shape(0));
  Shape space(kernel.size(), 1);
  if (!global) {
    if (!op.Has("kernel_shape")) return BadInput("it needs the attribute 'kernel_shape'");
    SW_ASSIGN_OR_RETURN(kernel, PerAxis(op, "kernel_shape", kernel.size(), 1));
    space = kernel;  // An adaptive pool names its result's size.
    if (op.Int("adaptive", 0) == 0) {
      SW_ASSIGN_OR_RETURN(space, Slide(op, kernel, pooling == Pooling::kAverageGradient));
    }
  }
  const Dims in = op.Input(0);
  const Dims dims = WithSpace({in[0], in[1]}, op.NewDims(space, FactorKind::kWhole));
  if (pooling == Pooling::kAverage || pooling == Pooling::kAverageGradient) MovesData(op.traits());
  op.traits().flops_per_element = 1;
  if (pooling == Pooling::kMax) {  // The position of each maximum.
    op.traits().extra_saved_bytes =
        8.0 * static_cast<double>(Elements(space)) /
        std::max(1.0, static_cast<double>(Elements(Space(op.shape(0)))));
  }
  op.Output(dims, op.dtype(0));
  if (pooling == Pooling::kMax) op.Output(dims, DType::kI64);
  return absl::OkStatus();
}

OperatorInfo PoolEntry(std::string_view name, std::string_view aliases, Pooling pooling,
                       bool global = false) {
  return {name, std::string(aliases),
          1,    1,
          {},   [=](OpBuilder& op) { return Pool(op, pooling, global); }};
}

// Paddle's, whose attributes say what kind it is.
absl::Status AnyPool(OpBuilder& op) {
  const std::string type = op.Text("pooling_type", "max");
  if (type != "max" && type != "avg") {
    return BadInput("pooling_type is ", Quote(type), "; use max or avg");
  }
  op.IgnoreAttributes();
  return Pool(op, type == "max" ? Pooling::kMax : Pooling::kAverage,
              op.Int("global_pooling", 0) != 0);
}

absl::Status LocalResponseNorm(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  const Dims dims = op.Input(0);
  op.Set(dims[1], FactorKind::kWhole);  // Its window slides over the channels.
  op.traits() = {
      .saves = Saves::kInputsAndResult,
      .flops_per_element = 2 * static_cast<double>(op.Int(op.Has("n") ? "n" : "size", 5)) + 8};
  return Yield(op, dims);
}

absl::Status Resize(OpBuilder& op) {
  std::vector<int64_t> sizes = op.Ints("sizes");
  const std::vector<double> scales = op.Numbers("scales");
  SW_ASSIGN_OR_RETURN(std::vector<int> axes, op.Axes(op.rank(0)));
  if (!op.Has("axes")) {
    for (int d = 0; d < op.rank(0); ++d) axes.push_back(d);
  }
  if ((sizes.empty() ? scales.size() : sizes.size()) != axes.size()) {
    return BadInput("it needs 'sizes' or 'scales', with one number for each axis");
  }
  const std::string policy = op.Text("keep_aspect_ratio_policy", "stretch");
  std::vector<double> ratios;
  for (int i = 0; i < sizes.size() && policy != "stretch"; ++i) {
    ratios.push_back(static_cast<double>(sizes[i]) / static_cast<double>(op.shape(0)[axes[i]]));
  }
  for (int i = 0; i < ratios.size(); ++i) {
    const double ratio =
        policy == "notlarger" ? std::ranges::min(ratios) : std::ranges::max(ratios);
    sizes[i] = SaturatingCast(std::round(ratio * static_cast<double>(op.shape(0)[axes[i]])));
  }
  Dims dims = op.Input(0);
  for (int i = 0; i < axes.size(); ++i) {
    const int64_t from = op.shape(0)[axes[i]];
    // Runtimes multiply in f32, where 10 times 0.7 is 7.
    const int64_t to =
        sizes.empty() ? SaturatingCast(static_cast<float>(from) * static_cast<float>(scales[i]))
                      : sizes[i];
    if (to != from || op.Has("axes")) dims[axes[i]] = op.Whole(to);
  }
  op.IgnoreAttributes();
  op.traits().saves = Saves::kNothing;
  return Yield(op, dims);
}

}  // namespace

std::vector<OperatorInfo> WindowOperators() {
  return {
      {"conv",
       "onnx:Conv aten:conv1d aten:conv2d aten:conv3d paddle:conv2d paddle:conv3d "
       "paddle:depthwise_conv2d "
       "mindspore:Conv2D",
       2,
       3,
       {},
       Conv},
      {"conv_transpose",
       "onnx:ConvTranspose aten:conv_transpose2d paddle:conv2d_transpose mindspore:Conv2DTranspose",
       2,
       3,
       {},
       ConvTranspose},
      {"deform_conv", "onnx:DeformConv", 3, 5, {}, DeformConv},
      {"col2im", "onnx:Col2Im", 1, 1, {"image_shape", "block_shape"}, ColumnsToImage},
      {"max_unpool", "onnx:MaxUnpool", 2, 2, {"output_shape"}, MaxUnpool},
      {"depth_to_space", "onnx:DepthToSpace", 1, 1, {}, DepthToSpace},
      {"space_to_depth", "onnx:SpaceToDepth", 1, 1, {}, SpaceToDepth},
      PoolEntry("max_pool", "onnx:MaxPool aten:max_pool2d mindspore:MaxPool", Pooling::kMax),
      PoolEntry("average_pool", "onnx:AveragePool aten:avg_pool2d mindspore:AvgPool",
                Pooling::kAverage),
      {"pool", "paddle:pool2d paddle:pool3d", 1, 1, {}, AnyPool},
      PoolEntry("lp_pool", "onnx:LpPool", Pooling::kNorm),
      PoolEntry("average_pool_grad", "onnx:AveragePoolGrad", Pooling::kAverageGradient),
      PoolEntry("global_max_pool", "onnx:GlobalMaxPool", Pooling::kMax, true),
      PoolEntry("global_average_pool", "onnx:GlobalAveragePool", Pooling::kAverage, true),
      PoolEntry("global_lp_pool", "onnx:GlobalLpPool", Pooling::kNorm, true),
      {"lrn", "onnx:LRN paddle:lrn mindspore:LRN", 1, 1, {}, LocalResponseNorm},
      {"resize", "onnx:Resize", 1, 1, {"", "scales", "sizes"}, Resize},
      {"upsample", "onnx:Upsample", 1, 1, {"scales"}, Resize},
  };
}

}  // namespace shardwright
