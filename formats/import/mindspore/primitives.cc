#include <algorithm>

#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/text.h"
#include "formats/import/mindspore/mindir.h"

namespace shardwright {
namespace {

using Numbers = std::vector<double>;

// clang-format off
constexpr Primitive kPrimitives[] = {
  {"MatMul BatchMatMul MatMulExt BatchMatMulExt Mm", "mindspore:MatMul", "_ _ transpose_a transpose_b"},
  {"Dense", "", "_ _ _"},
  {"Addmm Baddbmm", "addmm", "_ _ _ - -"},
  {"BiasAdd", "", "_ _ format"},
  {"Conv2DExt", "conv", "_ _ _ strides pads dilations group"},
  {"Conv2DTranspose", "", "_ _ output_shape"},
  {"AvgPool", "", "_ kernel_size strides pad_mode format"},
  {"AvgPool2D", "aten:avg_pool2d", "_ kernel_size strides pads ceil_mode - -"},

  {"Softmax LogSoftmax", "", "_ axis"},
  {"LogSoftmaxExt", "log_softmax", "_ axis -"},
  {"LayerNorm", "", "_ _ _ begin_norm_axis - -"},
  {"LayerNormExt", "layer_norm", "_ normalized_shape _ _ -"},
  {"RmsNorm", "", "_ _ -"},
  {"GroupNorm", "", "_ group _ _ -"},
  {"BatchNorm", "", "_ _ _ _ _ - - - format -"},
  {"BatchNormExt", "batch_norm", "_ _ _ _ _ - - - -"},
  {"Dropout", "", "_ keep_prob - -"},
  {"DropoutExt", "dropout", "_ p - -"},

  {"AddExt ScalarAdd", "add", "_ _ -"},
  {"SubExt ScalarSub", "sub", "_ _ -"},
  {"ScalarMul", "mul"},
  {"ScalarDiv", "div"},
  {"ScalarFloorDiv", "floor_div"},
  {"ScalarMod", "mod"},
  {"AddScalar SubScalar", "scale", "_ bias -"},
  {"Muls Divs", "scale", "_ scale"},
  {"PowTensorScalar", "pow", "_ -"},
  {"GeluExt", "gelu", "_ -"},
  {"LeakyReLUExt", "leaky_relu", "_ -"},
  {"Elu EluExt", "elu", "_ -"},
  {"ClampScalar HardTanh", "clip", "_ - -"},
  {"ClipByValue ClampTensor", "clip"},
  {"Cast ScalarCast", "cast", "_ -"},
  {"ScalarToTensor TupleToTensor TensorToScalar TensorToTuple Contiguous TensorMove Clone",
   "identity", "_ -"},

  {"ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceAll ReduceAny", "",
   "_ axis keep_dims -"},
  {"SumExt", "reduce_sum", "_ axis keep_dims -"},
  {"MeanExt", "reduce_mean", "_ axis keep_dims -"},
  {"Argmax Argmin", "", "_ axis -"},
  {"ArgMaxExt", "aten:argmax", "_ axis keep_dims"},
  {"ArgMinExt", "aten:argmin", "_ axis keep_dims"},
  {"ArgMaxWithValue", "reduce_max", "_ axis keep_dims"},
  {"ArgMinWithValue", "reduce_min", "_ axis keep_dims"},
  {"CumSum CumsumExt", "cumsum", "_ axis - -"},
  {"TopK TopkExt", "top_k", "_ k axis - -"},
  {"SoftmaxCrossEntropyWithLogits", "cross_entropy"},

  {"Gather", "", "_ _ axis batch_dims"},
  {"GatherD", "", "_ axis _"},
  {"Embedding", "", "_ _ - - - - -"},
  {"OneHot OneHotExt", "mindspore:OneHot", "_ depth - - axis"},

  {"Reshape View", "reshape", "_ shape"},
  {"Transpose TransposeView", "transpose", "_ perm"},
  {"TransposeExt TransposeExtView", "transpose", "_ dim0 dim1"},
  {"ExpandDims ExpandDimsView", "expand_dims", "_ axis"},
  {"Squeeze", "", "_ axis"},
  {"FlattenExt", "aten:flatten", "_ start_dim end_dim"},
  {"Concat", "", "_ axis"},
  {"Stack StackExt", "stack", "_ axis"},
  {"Split", "", "_ axis -"},
  {"SplitTensor SplitTensorView SplitWithSize SplitWithSizeView", "split", "_ split axis"},
  {"StridedSlice", "slice",
   "_ starts ends steps begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"},
  {"SliceExt SliceExtView", "slice", "_ axes starts ends steps"},
  {"SelectExt SelectExtView", "slice", "_ axes starts"},
  {"Tile", "", "_ repeats"},
  {"BroadcastTo BroadcastToView", "expand", "_ shape"},
  {"Tril Triu TrilExt", "triangle", "_ -"},

  {"Shape TensorShape DynamicShape", "shape"},
  {"Ones Zeros", "fill", "shape -"},
  {"FillScalar FillV2", "fill", "shape - -"},
  {"OnesLikeExt ZerosLikeExt", "fill_like", "_ -"},
  {"Range Arange", "range", "start limit delta -"},
};

constexpr std::string_view kAttributes[] = {
  "activation_type", "axis", "begin_mask", "begin_norm_axis", "dilation", "ellipsis_mask",
  "end_mask", "format", "group", "keep_dims", "keep_prob", "kernel_size", "new_axis_mask",
  "pad_list", "pad_mode", "shape", "shrink_axis_mask", "stride", "strides", "transpose_a",
  "transpose_b"};
// clang-format on

// Later files number them.
constexpr std::string_view kPadModes[] = {"pad", "same", "valid"};

// Takes it out. 0 if it is absent.
int64_t TakeNumber(Attributes& attrs, const std::string& name) {
  const auto node = attrs.extract(name);
  const auto* numbers = node.empty() ? nullptr : std::get_if<Numbers>(&node.mapped());
  return numbers == nullptr || numbers->empty() ? 0 : SaturatingCast(numbers->front());
}

Numbers* NumbersAt(Attributes& attrs, std::string_view name) {
  const auto found = attrs.find(name);
  return found == attrs.end() ? nullptr : std::get_if<Numbers>(&found->second);
}

// Each mask has a bit for each axis: its start is open, its end is, or it takes one element.
bool ApplyMasks(Attributes& attrs) {
  const int64_t open_starts = TakeNumber(attrs, "begin_mask");
  const int64_t open_ends = TakeNumber(attrs, "end_mask");
  const int64_t single = TakeNumber(attrs, "shrink_axis_mask");
  if ((TakeNumber(attrs, "ellipsis_mask") | TakeNumber(attrs, "new_axis_mask")) != 0) return false;
  if ((open_starts | open_ends | single) == 0) return true;
  Numbers* starts = NumbersAt(attrs, "starts");
  Numbers* ends = NumbersAt(attrs, "ends");
  Numbers* steps = NumbersAt(attrs, "steps");
  if (starts == nullptr || ends == nullptr || steps == nullptr || starts->size() > kMaxRank ||
      ends->size() != starts->size() || steps->size() != starts->size()) {
    return false;
  }
  Numbers dropped;
  for (size_t d = 0; d < starts->size(); ++d) {
    const double far = static_cast<double>((*steps)[d] > 0 ? kSaturated : -kSaturated);
    if ((single >> d & 1) != 0) {
      (*ends)[d] = (*starts)[d] == -1 ? static_cast<double>(kSaturated) : (*starts)[d] + 1;
      (*steps)[d] = 1;
      dropped.push_back(static_cast<double>(d));
      continue;
    }
    if ((open_starts >> d & 1) != 0) (*starts)[d] = -far;
    if ((open_ends >> d & 1) != 0) (*ends)[d] = far;
  }
  attrs["decrease_axis"] = dropped;
  return true;
}

bool SelectOne(Attributes& attrs) {
  const Numbers* start = NumbersAt(attrs, "starts");
  if (start == nullptr || start->size() != 1 || !attrs.contains("axes")) return false;
  attrs["ends"] =
      Numbers{start->front() == -1 ? static_cast<double>(kSaturated) : start->front() + 1};
  attrs["decrease_axis"] = attrs["axes"];
  return true;
}

}  // namespace

Primitive PrimitiveNamed(std::string_view name) {
  for (const Primitive& primitive : kPrimitives) {
    for (const std::string_view each : absl::StrSplit(primitive.names, ' ')) {
      if (each == name) return primitive;
    }
  }
  return {};
}

bool MattersHere(std::string_view attribute) {
  return std::ranges::count(kAttributes, attribute) > 0;
}

bool RestateAttributes(std::string_view primitive, Attributes& attrs) {
  if (const auto format = attrs.extract("format"); !format.empty()) {
    const auto* text = std::get_if<std::string>(&format.mapped());
    const bool first = text == nullptr ? format.mapped() == Attribute(Numbers{0})
                                       : Keyword(*text).starts_with("nc");
    if (!first && primitive != "BiasAdd") return false;
    if (!first) attrs["data_format"] = "NHWC";
  }
  if (NumbersAt(attrs, "pad_mode") != nullptr) {
    const int64_t mode = TakeNumber(attrs, "pad_mode");
    if (mode < 0 || mode >= std::ssize(kPadModes)) return false;
    attrs["pad_mode"] = std::string(kPadModes[mode]);
  }
  if (primitive == "SoftmaxCrossEntropyWithLogits") attrs["reduction"] = "none";
  if (primitive == "StridedSlice") return ApplyMasks(attrs);
  if (primitive.starts_with("SelectExt")) return SelectOne(attrs);
  return TakeNumber(attrs, "batch_dims") == 0;
}

}  // namespace shardwright
