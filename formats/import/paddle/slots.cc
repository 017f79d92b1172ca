#include "formats/import/paddle/slots.h"

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_split.h"

namespace shardwright {
namespace {

// clang-format off
constexpr PaddleSlots kSlots[] = {
  {"matmul matmul_v2 bmm", "X Y", "Out", "trans_x trans_y transpose_x transpose_y"},
  {"mul", "X Y", "Out", "x_num_col_dims y_num_col_dims"},
  {"addmm", "Input X Y", "Out", ""},
  {"einsum", "Operands", "Out", "equation"},
  {"conv2d conv3d depthwise_conv2d conv2d_transpose", "Input Filter Bias OutputSize=output_shape",
   "Output",
   "strides paddings dilations groups padding_algorithm output_padding output_size=output_shape"},
  {"pool2d pool3d", "X KsizeTensor=ksize", "Out",
   "ksize strides paddings pooling_type global_pooling adaptive ceil_mode padding_algorithm"},
  {"batch_norm sync_batch_norm", "X Scale Bias Mean Variance MomentumTensor=", "Y", "", "batch_norm"},
  {"layer_norm", "X Scale Bias", "Y", "begin_norm_axis"},
  {"group_norm instance_norm", "X Scale Bias", "Y", "groups"},
  {"data_norm", "X BatchSize BatchSum BatchSquareSum scale_w bias", "Y", ""},
  {"lrn", "X", "Out", "n"},
  {"norm", "X", "Out", "axis", "lp_norm"},
  {"nearest_interp nearest_interp_v2 linear_interp linear_interp_v2 bilinear_interp "
   "bilinear_interp_v2 bicubic_interp bicubic_interp_v2 trilinear_interp trilinear_interp_v2",
   "X OutSize=sizes SizeTensor=sizes Scale=scales", "Out", "scale=scales", "resize"},
  {"pad pad2d pad3d", "X Paddings=pads PadValue=", "Out", "paddings=pads", "pad"},
  {"dropout", "X Seed= ProbTensor=dropout_prob", "Out", "dropout_prob p=dropout_prob"},

  {"scale", "X ScaleTensor=scale?", "Out", "scale bias bias_after_scale"},
  {"clip", "X Min=min? Max=max?", "Out", ""},
  {"pow", "X FactorTensor=factor?", "Out", "factor y=factor"},
  {"cast", "X", "Out", "out_dtype=to dtype=to"},
  {"where", "Condition X Y", "Out", ""},
  {"masked_fill", "X Mask Value", "Out", ""},
  {"prelu", "X Alpha", "Out", "", "prelu"},
  {"square_error_cost expand_as_v2", "X Y", "Out", "", "elementwise"},
  {"label_smooth log1p expm1 tanh_shrink hard_shrink softshrink brelu stanh", "X", "Out", "",
   "elementwise"},

  {"reduce_sum reduce_mean reduce_max reduce_min reduce_prod reduce_all reduce_any logsumexp",
   "X Axis=dim", "Out", "dim axis=dim dims=dim keep_dim keepdim reduce_all"},
  {"p_norm", "X", "Out", "axis keepdim asvector=reduce_all", "reduce_l2"},
  {"arg_max arg_min", "X Axis=axis", "Out", "axis keepdims flatten"},
  {"top_k top_k_v2", "X K=k", "Out Indices", "k axis"},
  {"argsort", "X", "Out Indices"},
  {"cumsum", "X Axis=axis"},

  {"softmax_with_cross_entropy", "Logits Label", "Loss Softmax"},
  {"cross_entropy cross_entropy2", "X Label", "Y", "", "paddle:cross_entropy"},
  {"log_loss", "Predicted Labels", "Loss", ""},
  {"sigmoid_cross_entropy_with_logits", "X Label pos_weight=", "Out", ""},

  {"lookup_table lookup_table_v2 c_embedding", "W Ids", "Out", ""},
  {"gather index_select", "X Index Axis=axis", "Out", "axis dim", "paddle:gather"},
  {"gather_nd", "X Index", "Out", ""},
  {"take_along_axis", "Input Index", "Result"},
  {"one_hot one_hot_v2", "X depth_tensor=depth", "Out", "depth"},

  {"reshape reshape2", "X Shape=shape ShapeTensor=shape", "Out", "shape", "paddle:reshape2"},
  {"transpose transpose2", "X", "Out", "axis=perm perm", "paddle:transpose2"},
  {"squeeze squeeze2", "X AxesTensor=axes", "Out", "axes", "paddle:squeeze2"},
  {"unsqueeze unsqueeze2", "X AxesTensor=axes AxesTensorList=axes", "Out", "axes",
   "paddle:unsqueeze2"},
  {"flatten flatten2", "X", "Out", "axis", "paddle:flatten2"},
  {"flatten_contiguous_range", "X", "Out", "start_axis stop_axis"},
  {"share_data print", "X In", "Out", "", "identity"},
  {"concat", "X AxisTensor=axis"},
  {"stack unstack", "X", "Y"},
  {"split", "X AxisTensor=axis SectionsTensorList=sections", "Out", "axis sections"},
  {"slice strided_slice",
   "Input StartsTensor=starts StartsTensorList=starts EndsTensor=ends EndsTensorList=ends "
   "StridesTensor=strides StridesTensorList=strides",
   "Out", "axes starts ends strides decrease_axis"},
  {"expand_v2", "X Shape=shape expand_shapes_tensor=shape", "Out", "shape"},
  {"expand", "X ExpandTimes=repeats expand_times_tensor=repeats", "Out", "expand_times=repeats",
   "paddle:tile"},
  {"tile", "X RepeatTimes=repeats repeat_times_tensor=repeats", "Out", "repeat_times=repeats"},
  {"roll", "X ShiftsTensor="},

  {"shape", "Input", "Out", ""},
  {"range", "Start End Step", "Out", "dtype"},
  {"fill_constant", "ShapeTensor=shape ShapeTensorList=shape ValueTensor=value?", "Out",
   "shape dtype value str_value=value"},
  {"assign_value", "", "Out",
   "shape dtype values value=values bool_values=values fp32_values=values fp64_values=values "
   "int32_values=values int64_values=values"},
  {"fill_any_like fill_zeros_like", "X ValueTensor=value?", "Out", "dtype value"},
  {"fill_constant_batch_size_like", "Input", "Out",
   "shape dtype value input_dim_idx output_dim_idx"},
  {"gaussian_random uniform_random", "ShapeTensor=shape ShapeTensorList=shape Min= Max=", "Out",
   "shape dtype"},

  {"lstm gru", "Input Weight Bias H0= C0=", "Hidden Cell", ""},
  {"rnn", "Input PreState WeightList SequenceLength= DropoutState=", "Out State", "is_bidirec"},
  {"sequence_pool", "X", "Out", "pooltype"},
  {"lod_reset", "X Y=", "Out", ""},
  {"write_to_array read_from_array", "X I", "Out", ""},
  {"beam_search", "pre_ids pre_scores ids scores", "selected_ids selected_scores parent_idx", ""},
  {"beam_search_decode", "Ids Scores", "SentenceIds SentenceScores", ""},
};

constexpr PirForm kPirForms[] = {
  {"add", "elementwise_add"},
  {"subtract", "elementwise_sub"},
  {"multiply", "elementwise_mul"},
  {"divide", "elementwise_div"},
  {"maximum", "elementwise_max"},
  {"minimum", "elementwise_min"},
  {"remainder", "elementwise_mod"},
  {"floor_divide", "elementwise_floordiv"},
  {"add_n", "sum"},
  {"hardswish", "hard_swish"},
  {"hardsigmoid", "hard_sigmoid"},
  {"scale", "", "X ScaleTensor"},
  {"clip", "", "X Min Max"},
  {"where", "", "Condition X Y"},
  {"prelu", "", "X Alpha"},
  {"masked_fill", "", "X Mask Value"},
  {"dropout", "", "X Seed ProbTensor"},

  {"matmul", "matmul_v2"},
  {"addmm", "", "Input X Y"},
  {"einsum", "", "Operands"},
  {"conv2d conv3d depthwise_conv2d conv2d_transpose", "", "Input Filter OutputSize", "Output"},
  {"pool2d pool3d", "", "X KsizeTensor"},
  {"nearest_interp linear_interp bilinear_interp bicubic_interp trilinear_interp", "",
   "X OutSize SizeTensor Scale"},
  {"rnn", "", "Input PreState WeightList SequenceLength DropoutState", "Out DropoutState State"},
  {"batch_norm sync_batch_norm", "", "X Mean Variance Scale Bias", "Y"},
  {"layer_norm group_norm instance_norm", "", "X Scale Bias", "Y"},

  {"sum", "reduce_sum", "X Axis"},
  {"mean", "reduce_mean", "X Axis"},
  {"max", "reduce_max", "X Axis"},
  {"min", "reduce_min", "X Axis"},
  {"prod", "reduce_prod", "X Axis"},
  {"all", "reduce_all"},
  {"any", "reduce_any"},
  {"mean_all", "mean"},
  {"argmax", "arg_max", "X Axis"},
  {"argmin", "arg_min", "X Axis"},
  {"topk", "top_k_v2", "X K", "Out Indices"},
  {"argsort", "", "X", "Out Indices"},
  {"cumsum", "", "X Axis"},
  {"cross_entropy_with_softmax", "softmax_with_cross_entropy", "Logits Label", "Softmax Loss"},
  {"log_loss", "", "Predicted Labels", "Loss"},
  {"sigmoid_cross_entropy_with_logits", "", "X Label pos_weight"},

  {"embedding", "lookup_table_v2", "Ids W"},
  {"c_embedding", "", "W Ids"},
  {"gather index_select gather_nd", "", "X Index Axis"},
  {"take_along_axis", "", "Input Index", "Result"},
  {"one_hot", "one_hot_v2", "X depth_tensor"},

  {"reshape", "", "X Shape"},
  {"squeeze unsqueeze", "", "X AxesTensor"},
  {"flatten", "flatten_contiguous_range"},
  {"concat", "", "X AxisTensor"},
  {"stack unstack", "", "X", "Y"},
  {"expand_as", "expand_as_v2"},
  {"pad", "", "X PadValue"},
  {"pad3d", "", "X Paddings"},
  {"split", "", "X SectionsTensorList AxisTensor"},
  {"split_with_num", "split", "X AxisTensor"},
  {"slice strided_slice", "", "Input StartsTensor EndsTensor StridesTensor"},
  {"expand", "expand_v2", "X Shape"},
  {"tile", "", "X RepeatTimes"},
  {"roll", "", "X ShiftsTensor"},
  {"tril triu", "tril_triu"},

  {"shape shape64", "shape", "Input"},
  {"arange", "range", "Start End Step"},
  {"full", "fill_constant"},
  {"full_with_tensor", "fill_constant", "ValueTensor ShapeTensor"},
  {"full_int_array", "assign_value"},
  {"full_like", "fill_any_like", "X ValueTensor"},
  {"gaussian", "gaussian_random", "ShapeTensor"},
  {"uniform", "uniform_random", "ShapeTensor Min Max"},
};
// clang-format on

template <typename Row, size_t N>
const Row& Find(const Row (&rows)[N], std::string_view Row::* names, std::string_view name) {
  static const absl::NoDestructor<absl::flat_hash_map<std::string_view, const Row*>> kIndex([&] {
    absl::flat_hash_map<std::string_view, const Row*> index;
    for (const Row& row : rows) {
      for (const std::string_view each : absl::StrSplit(row.*names, ' ')) index[each] = &row;
    }
    return index;
  }());
  static constexpr Row kUsual;
  const auto found = kIndex->find(name);
  return found == kIndex->end() ? kUsual : *found->second;
}

}  // namespace

const PaddleSlots& SlotsOf(std::string_view type) {
  return Find(kSlots, &PaddleSlots::types, type);
}

std::vector<std::string_view> SplitWords(std::string_view list) {
  return absl::StrSplit(list, ' ', absl::SkipEmpty());
}

std::pair<std::string_view, std::string_view> Sides(std::string_view word) {
  return absl::StrSplit(word, '=');
}

PirForm PirFormOf(std::string_view name) {
  PirForm form = Find(kPirForms, &PirForm::names, name);
  if (form.type.empty()) form.type = name;
  return form;
}

}  // namespace shardwright
