// Operators that work element by element, with broadcasting.
#include <algorithm>
#include <cmath>
#include <functional>

#include "base/text.h"
#include "ops_info/families/families.h"

namespace shardwright {
namespace {

struct Pointwise {
  Saves saves = Saves::kInputs;
  Linearity linearity = Linearity::kNone;
  double flops = 1;
  bool boolean = false;  // The result is a truth value.
  // For shape arithmetic. A function of one input gets that input twice.
  double (*fold)(double, double) = nullptr;
};

// Paddle and early ONNX line the shorter input up with the longer at `axis`, and not at the end.
bool BroadcastsAtAxis(OpBuilder& op) {
  return op.input_count() == 2 && op.Int("axis", -1) != -1 && op.rank(0) != op.rank(1);
}

absl::StatusOr<Dims> BroadcastAt(OpBuilder& op, int axis) {
  const int shorter = op.rank(0) < op.rank(1) ? 0 : 1;
  const int rank = op.rank(1 - shorter);
  const int end = std::min(axis + op.rank(shorter), rank);
  Shape padded = op.shape(shorter);
  padded.insert(padded.end(), rank - end, 1);
  SW_ASSIGN_OR_RETURN(Dims dims, op.BroadcastDims({op.shape(1 - shorter), padded}));
  SW_RETURN_IF_ERROR(op.Broadcast(1 - shorter, dims));
  SW_RETURN_IF_ERROR(op.Broadcast(shorter, Dims(dims.begin() + axis, dims.begin() + end)));
  return dims;
}

absl::StatusOr<Dims> BroadcastAll(OpBuilder& op) {
  if (BroadcastsAtAxis(op)) {
    SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-1, std::max(op.rank(0), op.rank(1))));
    return BroadcastAt(op, axis);
  }
  std::vector<Shape> shapes(op.input_count());
  for (int i = 0; i < op.input_count(); ++i) shapes[i] = op.shape(i);
  SW_ASSIGN_OR_RETURN(Dims dims, op.BroadcastDims(shapes));
  for (int i = 0; i < op.input_count(); ++i) SW_RETURN_IF_ERROR(op.Broadcast(i, dims));
  return dims;
}

// As in PyTorch: a float beats an integer, then a tensor beats a scalar, then the wider type wins.
DType Promoted(const OpBuilder& op, int first) {
  const auto weight = [&](int i) {
    return std::tuple(IsFloat(op.dtype(i)), Elements(op.shape(i)) != 1, DTypeBytes(op.dtype(i)));
  };
  int best = first;
  for (int i = first + 1; i < op.input_count(); ++i) {
    if (weight(i) > weight(best)) best = i;
  }
  return op.dtype(best);
}

OperatorInfo Entry(std::string_view name, std::string_view aliases, int least, int most,
                   Pointwise kind) {
  const auto describe = [kind, most](OpBuilder& op) -> absl::Status {
    SW_ASSIGN_OR_RETURN(const Dims dims, BroadcastAll(op));
    op.Output(dims, kind.boolean ? DType::kBool : Promoted(op, 0));
    op.traits() = {.linearity = kind.linearity,
                   .saves = kind.saves,
                   .flops_per_element = kind.flops,
                   .free_backward = kind.linearity == Linearity::kJoint && op.input_count() > 1};
    if (kind.fold == nullptr || BroadcastsAtAxis(op)) return absl::OkStatus();
    op.Fold([&op, kind, most](const Index& at) {
      if (most > 1 && op.input_count() == 1) return op.At(0, at);
      double value = kind.fold(op.At(0, at), op.At(std::min(1, op.input_count() - 1), at));
      for (int i = 2; i < op.input_count(); ++i) value = kind.fold(value, op.At(i, at));
      // ONNX's operands have one type, so an f64 beside an f32 was widened by the job's type.
      const bool single =
          op.dtype(0) == DType::kF32 || op.dtype(op.input_count() - 1) == DType::kF32;
      return single && op.framework() == Framework::kOnnx ? double{static_cast<float>(value)}
                                                          : value;
    });
    return absl::OkStatus();
  };
  return {name, std::string(aliases), least, most, {}, describe};
}

OperatorInfo Unary(std::string_view name, std::string_view aliases, Pointwise kind = {}) {
  return Entry(name, aliases, 1, 1, kind);
}

OperatorInfo Binary(std::string_view name, std::string_view aliases, Pointwise kind = {}) {
  return Entry(name, aliases, 2, 2, kind);
}

Pointwise Test(double (*fold)(double, double) = nullptr) { return {.boolean = true, .fold = fold}; }
Pointwise Step(double (*fold)(double, double)) { return {.saves = Saves::kNothing, .fold = fold}; }
double Truth(bool value) { return value ? 1 : 0; }

template <typename Operation>
double OnBits(double a, double b) {
  return static_cast<double>(Operation()(SaturatingCast(a), SaturatingCast(b)));
}

// A function that takes an exponential or the like, and saves its input or its result.
constexpr Pointwise kSmooth{.flops = 8};
constexpr Pointwise kSmoothFromResult{.saves = Saves::kResult, .flops = 8};

// Its exponent is a second input or an attribute. ONNX's result has the type of the base.
absl::Status Power(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BroadcastAll(op));
  op.Output(dims, op.framework() == Framework::kOnnx ? op.dtype(0) : Promoted(op, 0));
  op.traits().flops_per_element = 8;
  const std::vector<double> stated = op.Numbers(op.Has("factor") ? "factor" : "exponent");
  if (op.input_count() == 2 ? BroadcastsAtAxis(op) : stated.size() != 1) return absl::OkStatus();
  op.Fold([&op, stated](const Index& at) {
    return std::pow(op.At(0, at), op.input_count() == 2 ? op.At(1, at) : stated[0]);
  });
  return absl::OkStatus();
}

// Its least and then its greatest value are further inputs, or attributes.
absl::Status Clip(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BroadcastAll(op));
  op.Output(dims, Promoted(op, 0));
  if (op.framework() != Framework::kOnnx || BroadcastsAtAxis(op)) return absl::OkStatus();
  const auto bound = [&op](std::string_view name, double fallback) {
    const std::vector<double> numbers = op.Numbers(name);
    return numbers.size() == 1 ? numbers[0] : fallback;
  };
  op.Fold([&op, least = bound("min", -kInfinity), most = bound("max", kInfinity)](const Index& at) {
    return std::min(std::max(op.At(0, at), op.input_count() > 1 ? op.At(1, at) : least),
                    op.input_count() > 2 ? op.At(2, at) : most);
  });
  return absl::OkStatus();
}

absl::Status Where(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BroadcastAll(op));
  op.Output(dims, Promoted(op, 1));
  op.NoGradient(0);
  op.traits().saves = Saves::kSelectors;
  op.Fold([&op](const Index& at) { return op.At(op.At(0, at) != 0 ? 1 : 2, at); });
  return absl::OkStatus();
}

absl::Status Cast(OpBuilder& op) {
  DType to = op.dtype(op.input_count() - 1);
  if (op.input_count() == 1) {
    if (!op.Has("to")) return BadInput("it needs the attribute 'to', such as \"bf16\"");
    SW_ASSIGN_OR_RETURN(to, op.Type("to", to));
  } else {
    op.NoGradient(1);
  }
  op.Output(op.Input(0), to);
  op.IgnoreAttributes();
  op.traits() = {.saves = Saves::kNothing, .flops_per_element = 0};
  if (to == op.dtype(0) && op.input_count() == 1) op.traits().kernel = Kernel::kView;
  // A second input gives only its type.
  op.Fold([&op](const Index& at) { return op.At(0, at); }, /*from_shapes=*/op.HasValues(0));
  return absl::OkStatus();
}

absl::Status Dropout(OpBuilder& op) {
  const Dims dims = op.Input(0);
  op.Output(dims, op.dtype(0));
  op.Output(dims, DType::kBool);
  op.IgnoreAttributes();
  op.traits().saves = Saves::kNothing;
  if (op.output_count() == 1) {
    const std::vector<double> ratio = op.Numbers(op.Has("p") ? "p" : "ratio");
    const bool active = op.training() && ratio != std::vector<double>{0} &&
                        op.Numbers("keep_prob") != std::vector<double>{1};
    op.traits().kernel = active ? Kernel::kMemory : Kernel::kView;
    op.traits().extra_saved_bytes = active ? 1 : 0;  // The mask.
  }
  return absl::OkStatus();
}

// x times the number `scale`, plus the number `bias`.
absl::Status Scale(OpBuilder& op) {
  const bool linear = !op.Has("bias") || op.Numbers("bias") == std::vector<double>{0};
  op.traits() = {.linearity = linear ? Linearity::kJoint : Linearity::kNone,
                 .saves = Saves::kNothing,
                 .flops_per_element = 2};
  const std::vector<double> scale = op.Numbers("scale");
  const std::vector<double> bias = op.Numbers("bias");
  if (op.framework() == Framework::kPaddle && scale.size() == 1 && bias.size() == 1) {
    const double added = bias[0] * (op.Int("bias_after_scale", 1) != 0 ? 1 : scale[0]);
    op.Fold(
        [&op, times = scale[0], added](const Index& at) { return op.At(0, at) * times + added; });
  }
  return Yield(op, op.Input(0));
}

absl::Status Increment(OpBuilder& op) {
  op.Has("step");
  op.traits().saves = Saves::kNothing;
  return Yield(op, op.Input(0));
}

// MindSpore's one operator for three functions.
absl::Status Activation(OpBuilder& op) {
  const std::string type = op.Text("activation_type", "");
  if (type != "relu" && type != "relu6" && type != "sigmoid") {
    return BadInput("activation_type is ", Quote(type), "; use relu, relu6 or sigmoid");
  }
  return FindOperator(type, 1)->describe(op);
}

// A bias for each channel.
absl::Status BiasAdd(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  const Dims dims = op.Input(0);
  const bool last = op.Text("data_format", "nchw").ends_with('c');
  SW_RETURN_IF_ERROR(op.Bind(1, {last ? dims.back() : dims[1]}));
  op.traits() = {.linearity = Linearity::kJoint, .saves = Saves::kNothing, .free_backward = true};
  return Yield(op, dims);
}

// x, with the third input where the second is true.
absl::Status MaskedFill(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BroadcastAll(op));
  op.NoGradient(1);
  op.traits().saves = Saves::kSelectors;
  return Yield(op, dims);
}

absl::Status StopGradient(OpBuilder& op) {
  op.NoGradient(0);
  op.traits() = {.flops_per_element = 0, .memory_passes = 0};
  return Yield(op, op.Input(0));
}

absl::Status Modulo(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Dims dims, BroadcastAll(op));
  op.Fold([&op, truncated = op.Int("fmod", 0) != 0](const Index& at) {
    const double a = op.At(0, at);
    const double b = op.At(1, at);
    return truncated ? std::fmod(a, b) : a - b * std::floor(a / b);
  });
  return Yield(op, dims);
}

// The last dimension of each operand holds the parts of one number: 2 of a complex, 1 of a real.
absl::Status OnParts(OpBuilder& op) {
  std::vector<Shape> shapes(op.input_count());
  for (int i = 0; i < op.input_count(); ++i) {
    SW_RETURN_IF_ERROR(op.NeedRank(i, 1));
    shapes[i].assign(op.shape(i).begin(), op.shape(i).end() - 1);
  }
  SW_ASSIGN_OR_RETURN(Dims dims, op.BroadcastDims(shapes));
  dims.emplace_back();
  for (int i = 0; i < op.input_count(); ++i) {
    dims.back() = op.Whole(op.shape(i).back());
    SW_RETURN_IF_ERROR(op.Broadcast(i, dims));
  }
  const int64_t parts = op.Int("parts", 2);
  if (parts != 1 && parts != 2) return BadInput("parts is ", parts, "; use 1 or 2");
  dims.back() = op.Whole(parts);
  op.Output(dims, Promoted(op, 0));
  op.traits().flops_per_element = 8;
  return absl::OkStatus();
}

absl::Status ComplexProduct(OpBuilder& op) {
  SW_RETURN_IF_ERROR(OnParts(op));
  op.traits() = {
      .linearity = Linearity::kEach, .saves = Saves::kOtherInputs, .flops_per_element = 3};
  return absl::OkStatus();
}

// A complex parameter is declared as f64, which is as wide. This gives its two parts.
absl::Status ViewAsReal(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 0, kMaxRank - 1));
  Dims dims = op.Input(0);
  dims.push_back(op.Whole(2));
  op.Output(dims, DType::kF32);
  op.traits() = {.saves = Saves::kNothing, .flops_per_element = 0, .memory_passes = 0};
  return absl::OkStatus();
}

}  // namespace

std::vector<OperatorInfo> PointwiseOperators() {
  using D = double;
  return {
      // Arithmetic.
      Binary("add", "onnx:Add aten:add paddle:elementwise_add mindspore:Add",
             {Saves::kNothing, Linearity::kJoint, 1, false, [](D a, D b) { return a + b; }}),
      Binary("sub", "onnx:Sub aten:sub paddle:elementwise_sub mindspore:Sub",
             {Saves::kNothing, Linearity::kJoint, 1, false, [](D a, D b) { return a - b; }}),
      Binary("mul", "onnx:Mul aten:mul paddle:elementwise_mul mindspore:Mul",
             {Saves::kOtherInputs, Linearity::kEach, 1, false, [](D a, D b) { return a * b; }}),
      Binary("div", "onnx:Div aten:div paddle:elementwise_div mindspore:Div mindspore:RealDiv",
             {Saves::kInputs, Linearity::kFirst, 1, false, [](D a, D b) { return a / b; }}),
      Unary("neg", "onnx:Neg aten:neg mindspore:Neg",
            {Saves::kNothing, Linearity::kJoint, 1, false, [](D a, D) { return -a; }}),
      Entry("add_n", "onnx:Sum paddle:sum mindspore:AddN", 1, kAnyCount,
            {Saves::kNothing, Linearity::kJoint, 1, false, [](D a, D b) { return a + b; }}),
      Entry("mean_n", "onnx:Mean", 1, kAnyCount, {Saves::kNothing, Linearity::kJoint}),
      Entry("maximum", "onnx:Max aten:maximum paddle:elementwise_max mindspore:Maximum", 1,
            kAnyCount, {.fold = [](D a, D b) { return std::max(a, b); }}),
      Entry("minimum", "onnx:Min aten:minimum paddle:elementwise_min mindspore:Minimum", 1,
            kAnyCount, {.fold = [](D a, D b) { return std::min(a, b); }}),
      {"pow", "onnx:Pow aten:pow paddle:pow paddle:elementwise_pow mindspore:Pow", 1, 2, {}, Power},
      {"clip", "onnx:Clip aten:clamp aten:hardtanh paddle:clip", 1, 3, {}, Clip},
      {"scale", "paddle:scale mindspore:Muls", 1, 1, {}, Scale},
      {"increment", "paddle:increment", 1, 1, {}, Increment},
      {"bias_add", "mindspore:BiasAdd", 2, 2, {}, BiasAdd},
      {"masked_fill", "paddle:masked_fill mindspore:MaskedFill", 2, 3, {}, MaskedFill},
      Binary("floor_div", "aten:floor_divide paddle:elementwise_floordiv mindspore:FloorDiv",
             Step([](D a, D b) { return std::floor(a / b); })),
      Binary("log_loss", "paddle:log_loss", kSmooth),
      Binary("sigmoid_loss",
             "paddle:sigmoid_cross_entropy_with_logits mindspore:SigmoidCrossEntropyWithLogits",
             kSmooth),
      Entry("elementwise", "", 1, kAnyCount, {}),
      {"stop_gradient", "aten:detach mindspore:StopGradient", 1, 1, {}, StopGradient},
      {"mod",
       "onnx:Mod aten:remainder paddle:elementwise_mod mindspore:FloorMod",
       2,
       2,
       {},
       Modulo},
      Unary("abs", "onnx:Abs aten:abs paddle:abs mindspore:Abs",
            {.fold = [](D a, D) { return std::abs(a); }}),
      Unary("square", "aten:square paddle:square mindspore:Square",
            {.fold = [](D a, D) { return a * a; }}),
      Unary("reciprocal", "onnx:Reciprocal aten:reciprocal paddle:reciprocal mindspore:Reciprocal",
            {.saves = Saves::kResult, .fold = [](D a, D) { return 1 / a; }}),
      Unary("sqrt", "onnx:Sqrt aten:sqrt paddle:sqrt mindspore:Sqrt",
            {.saves = Saves::kResult, .fold = [](D a, D) { return std::sqrt(a); }}),
      Unary("rsqrt", "aten:rsqrt paddle:rsqrt mindspore:Rsqrt", {.saves = Saves::kResult}),
      Unary("floor", "onnx:Floor aten:floor paddle:floor mindspore:Floor",
            Step([](D a, D) { return std::floor(a); })),
      Unary("ceil", "onnx:Ceil aten:ceil paddle:ceil mindspore:Ceil",
            Step([](D a, D) { return std::ceil(a); })),
      Unary("round", "onnx:Round aten:round paddle:round mindspore:Round",
            Step([](D a, D) { return std::nearbyint(a); })),
      Unary("sign", "onnx:Sign aten:sign paddle:sign mindspore:Sign",
            Step([](D a, D) { return Truth(a > 0) - Truth(a < 0); })),

      // Complex numbers.
      {"complex_elementwise", "", 1, kAnyCount, {}, OnParts},
      {"complex_mul", "", 2, 2, {}, ComplexProduct},
      {"view_as_real", "", 1, 1, {}, ViewAsReal},

      // Transcendental functions.
      Unary("exp", "onnx:Exp aten:exp paddle:exp mindspore:Exp",
            {.saves = Saves::kResult, .flops = 8, .fold = [](D a, D) { return std::exp(a); }}),
      Unary("log", "onnx:Log aten:log paddle:log mindspore:Log",
            {.flops = 8, .fold = [](D a, D) { return std::log(a); }}),
      Unary("expm1", "onnx:Expm1", kSmoothFromResult),
      Unary("log1p", "onnx:Log1p", kSmooth),
      Unary("erf", "onnx:Erf aten:erf paddle:erf mindspore:Erf", kSmooth),
      Unary("sin", "onnx:Sin aten:sin paddle:sin mindspore:Sin", kSmooth),
      Unary("cos", "onnx:Cos aten:cos paddle:cos mindspore:Cos", kSmooth),
      Unary("tan", "onnx:Tan aten:tan", kSmoothFromResult),
      Unary("asin", "onnx:Asin aten:asin", kSmooth),
      Unary("acos", "onnx:Acos aten:acos", kSmooth),
      Unary("atan", "onnx:Atan aten:atan", kSmooth),
      Unary("sinh", "onnx:Sinh aten:sinh", kSmooth),
      Unary("cosh", "onnx:Cosh aten:cosh", kSmooth),
      Unary("asinh", "onnx:Asinh aten:asinh", kSmooth),
      Unary("acosh", "onnx:Acosh aten:acosh", kSmooth),
      Unary("atanh", "onnx:Atanh aten:atanh", kSmooth),

      // Activations.
      {"activation", "mindspore:Activation", 1, 1, {}, Activation},
      Unary("relu", "onnx:Relu aten:relu paddle:relu mindspore:ReLU",
            {.saves = Saves::kResult, .fold = [](D a, D) { return std::max(a, 0.0); }}),
      Unary("relu6", "aten:relu6 paddle:relu6 mindspore:ReLU6"),
      Unary("leaky_relu", "onnx:LeakyRelu aten:leaky_relu paddle:leaky_relu"),
      Unary("thresholded_relu", "onnx:ThresholdedRelu paddle:thresholded_relu"),
      Binary("prelu", "onnx:PRelu"),
      Unary("elu", "onnx:Elu aten:elu paddle:elu mindspore:Elu", kSmooth),
      Unary("selu", "onnx:Selu aten:selu paddle:selu mindspore:SeLU", kSmooth),
      Unary("celu", "onnx:Celu aten:celu paddle:celu mindspore:CeLU", kSmooth),
      Unary("gelu", "onnx:Gelu aten:gelu paddle:gelu mindspore:GeLU mindspore:FastGeLU", kSmooth),
      Unary("silu", "onnx:Swish aten:silu paddle:silu paddle:swish mindspore:SiLU", kSmooth),
      Binary("swiglu", "onnx:SwiGLU", {.flops = 9}),
      Binary("geglu", "onnx:GeGLU", {.flops = 9}),
      Unary("mish", "onnx:Mish aten:mish paddle:mish mindspore:Mish", kSmooth),
      Unary("sigmoid", "onnx:Sigmoid aten:sigmoid paddle:sigmoid mindspore:Sigmoid",
            kSmoothFromResult),
      Unary("log_sigmoid", "aten:log_sigmoid paddle:logsigmoid", kSmooth),
      Unary("tanh", "onnx:Tanh aten:tanh paddle:tanh mindspore:Tanh", kSmoothFromResult),
      Unary("hard_sigmoid",
            "onnx:HardSigmoid aten:hardsigmoid paddle:hard_sigmoid mindspore:HSigmoid"),
      Unary("hard_swish", "onnx:HardSwish aten:hardswish paddle:hard_swish mindspore:HSwish"),
      Unary("softplus", "onnx:Softplus aten:softplus paddle:softplus mindspore:Softplus", kSmooth),
      Unary("softsign", "onnx:Softsign paddle:softsign mindspore:Softsign"),
      Unary("shrink", "onnx:Shrink aten:softshrink aten:hardshrink"),
      Binary("relu_grad",
             "onnx:ReluGrad aten:threshold_backward paddle:relu_grad mindspore:ReluGrad"),

      // Comparisons, logic and bits.
      Binary("equal", "onnx:Equal aten:eq paddle:equal mindspore:Equal",
             Test([](D a, D b) { return Truth(a == b); })),
      Binary("not_equal", "aten:ne paddle:not_equal mindspore:NotEqual",
             Test([](D a, D b) { return Truth(a != b); })),
      Binary("less", "onnx:Less aten:lt paddle:less_than mindspore:Less",
             Test([](D a, D b) { return Truth(a < b); })),
      Binary("less_equal", "onnx:LessOrEqual aten:le paddle:less_equal mindspore:LessEqual",
             Test([](D a, D b) { return Truth(a <= b); })),
      Binary("greater", "onnx:Greater aten:gt paddle:greater_than mindspore:Greater",
             Test([](D a, D b) { return Truth(a > b); })),
      Binary("greater_equal",
             "onnx:GreaterOrEqual aten:ge paddle:greater_equal mindspore:GreaterEqual",
             Test([](D a, D b) { return Truth(a >= b); })),
      Binary("logical_and", "onnx:And aten:logical_and paddle:logical_and mindspore:LogicalAnd",
             Test([](D a, D b) { return Truth(a != 0 && b != 0); })),
      Binary("logical_or", "onnx:Or aten:logical_or paddle:logical_or mindspore:LogicalOr",
             Test([](D a, D b) { return Truth(a != 0 || b != 0); })),
      Binary("logical_xor", "onnx:Xor aten:logical_xor paddle:logical_xor",
             Test([](D a, D b) { return Truth((a != 0) != (b != 0)); })),
      Unary("logical_not", "onnx:Not aten:logical_not paddle:logical_not mindspore:LogicalNot",
            Test([](D a, D) { return Truth(a == 0); })),
      Unary("is_nan", "onnx:IsNaN aten:isnan mindspore:IsNan", Test()),
      Unary("is_inf", "onnx:IsInf aten:isinf mindspore:IsInf", Test()),
      Binary("bitwise_and", "onnx:BitwiseAnd aten:bitwise_and", {.fold = OnBits<std::bit_and<>>}),
      Binary("bitwise_or", "onnx:BitwiseOr aten:bitwise_or", {.fold = OnBits<std::bit_or<>>}),
      Binary("bitwise_xor", "onnx:BitwiseXor aten:bitwise_xor", {.fold = OnBits<std::bit_xor<>>}),
      Unary("bitwise_not", "onnx:BitwiseNot aten:bitwise_not"),
      Binary("bit_shift", "onnx:BitShift"),

      {"where", "onnx:Where aten:where paddle:where mindspore:Select", 3, 3, {}, Where},
      {"cast",
       "onnx:Cast onnx:CastLike aten:to aten:_to_copy paddle:cast mindspore:Cast",
       1,
       2,
       {},
       Cast},
      {"dropout",
       "onnx:Dropout aten:dropout paddle:dropout mindspore:Dropout",
       1,
       1,
       {"ratio", ""},
       Dropout},
  };
}

}  // namespace shardwright
