// Operators that read [batch, channels, space...] at places known only at run time. A place may lie
// anywhere, so the space that is read stays whole.
#include <algorithm>
#include <cmath>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

// Samples along each side of a region's bin, where their number follows from the region's size.
constexpr int64_t kTypicalBinSamples = 2;

// From matrices [batch, n, n + 1] to the places [batch, space..., n] of an image of `size`.
absl::Status AffineGrid(OpBuilder& op) {
  const std::vector<int64_t> size = op.Ints("size");
  if (size.size() != 4 && size.size() != 5) {
    return BadInput("it needs the attribute 'size': the batch, the channels, and 2 or 3 more");
  }
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3, 3));
  const int64_t n = std::ssize(size) - 2;
  Dims dims = op.NewDims(Shape(size.begin() + 2, size.end()), FactorKind::kWhole);
  dims.insert(dims.begin(), op.NewDim(op.shape(0)[0]));
  dims.push_back(op.Whole(n));
  SW_RETURN_IF_ERROR(op.Bind(0, {dims[0], dims.back(), op.Whole(n + 1)}));
  op.Has("align_corners");
  op.traits() = {.saves = Saves::kNothing, .flops_per_element = 2 * static_cast<double>(n + 1)};
  return Yield(op, dims);
}

// The second input is the places, [batch, space..., n].
absl::Status GridSample(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(1, op.rank(0), op.rank(0)));
  const int n = op.rank(0) - 2;
  const Dims image = op.Input(0);
  Dims dims = op.NewDims(op.shape(1));
  dims[0] = image[0];
  dims.back() = op.Whole(n);
  SW_RETURN_IF_ERROR(op.Bind(1, dims));
  dims.pop_back();
  dims.insert(dims.begin() + 1, image[1]);
  for (const char* name : {"align_corners", "padding_mode"}) op.Has(name);
  const std::string mode = op.Text("mode", "linear");
  const double reach = mode == "nearest" ? 1 : (mode.ends_with("cubic") ? 4 : 2);
  SpreadFlops(op, dims, 2 * std::pow(reach, n) * ElementsOf(op, dims));
  return Yield(op, dims);
}

// From images and regions [regions, corners] to [regions, channels, height, width]. A region may be
// of any image, so the batch stays whole.
absl::StatusOr<Dims> BindRegions(OpBuilder& op, int64_t corners, const std::vector<int64_t>& bins) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 4, 4));
  SW_RETURN_IF_ERROR(op.NeedRank(1, 2, 2));
  if (bins.size() != 2 || std::ranges::min(bins) < 1) {
    return BadInput("its result needs a height and a width, of 1 or more");
  }
  const Dim regions = op.NewDim(op.shape(1)[0]);
  SW_RETURN_IF_ERROR(op.Bind(1, {regions, op.Whole(corners)}));
  op.NoGradient(1);
  op.Has("spatial_scale");
  return Dims{regions, op.Input(0)[1], op.Whole(bins[0]), op.Whole(bins[1])};
}

// The third input is each region's image.
absl::Status RoiAlign(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims,
                      BindRegions(op, 4, {op.Int("output_height", 1), op.Int("output_width", 1)}));
  SW_RETURN_IF_ERROR(op.NeedIndices(2));
  SW_RETURN_IF_ERROR(op.Bind(2, {dims[0]}));
  op.Has("coordinate_transformation_mode");
  const int64_t ratio = op.Int("sampling_ratio", 0);
  const auto side = static_cast<double>(ratio > 0 ? ratio : kTypicalBinSamples);
  op.traits().saves = op.Text("mode", "avg") == "max" ? Saves::kInputs : Saves::kSelectors;
  SpreadFlops(op, dims, 8 * side * side * ElementsOf(op, dims));  // A sample weighs four pixels.
  return Yield(op, dims);
}

// A region's first number is its image.
absl::Status MaxRoiPool(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BindRegions(op, 5, op.Ints("pooled_shape")));
  op.traits().saves = Saves::kInputsAndResult;
  SpreadFlops(op, dims, kTypicalBinSamples * kTypicalBinSamples * ElementsOf(op, dims));
  return Yield(op, dims);
}

}  // namespace

std::vector<OperatorInfo> ResamplingOperators() {
  return {
      {"affine_grid", "onnx:AffineGrid", 1, 1, {"size"}, AffineGrid},
      {"grid_sample", "onnx:GridSample", 2, 2, {}, GridSample},
      {"roi_align", "onnx:RoiAlign", 3, 3, {}, RoiAlign},
      {"max_roi_pool", "onnx:MaxRoiPool", 2, 2, {}, MaxRoiPool},
  };
}

}  // namespace shardwright
