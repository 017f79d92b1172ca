#include "ops_info/op_builder.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/numbers.h"
#include "base/text.h"

namespace shardwright {
namespace {

// Shape arithmetic never needs more: a pad of the largest rank has 32 numbers.
constexpr int64_t kMaxFoldedElements = 64;
constexpr size_t kFewOperands = 8;

// Our attribute, and what PyTorch, Paddle or MindSpore call it; both as keywords.
constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {
    {"axis", "dim"},
    {"axis", "beginnormaxis"},
    {"axes", "dims"},
    {"keepdims", "keepdim"},
    {"perm", "dims"},
    {"perm", "axes"},
    {"perm", "axis"},
    {"perm", "inputperm"},
    {"shape", "size"},
    {"to", "dtype"},
    {"transa", "transposea"},
    {"transa", "transposex"},
    {"transa", "transx"},
    {"transb", "transposeb"},
    {"transb", "transposey"},
    {"transb", "transy"},
    {"strides", "stride"},
    {"pads", "padding"},
    {"pads", "paddings"},
    {"dilations", "dilation"},
    {"group", "groups"},
    {"group", "numgroups"},
    {"kernelshape", "ksize"},
    {"kernelshape", "kernelsize"},
    {"causal", "iscausal"},
    {"split", "sizes"},
    {"split", "sections"},
    {"starts", "start"},
    {"ends", "end"},
    {"steps", "step"},
    {"steps", "strides"},
    {"to", "outdtype"},
    {"to", "dsttype"},
    {"ratio", "dropoutprob"},
    {"autopad", "paddingalgorithm"},
    {"autopad", "padmode"},
    {"pads", "pad"},
    {"pads", "padlist"},
    {"repeats", "repeattimes"},
    {"repeats", "multiples"},
    {"startdim", "startaxis"},
    {"enddim", "stopaxis"},
    {"numoutputs", "outputnum"},
    {"depth", "numclasses"},
};

// Attributes that change values but never a shape, a rule or a cost.
constexpr std::string_view kHarmless[] = {"alpha",
                                          "approximate",
                                          "beta",
                                          "beginparamsaxis",
                                          "bias",
                                          "biasafterscale",
                                          "broadcast",
                                          "consumedinputs",
                                          "countincludepad",
                                          "detectnegative",
                                          "detectpositive",
                                          "direction",
                                          "eps",
                                          "epsilon",
                                          "exponent",
                                          "factor",
                                          "gamma",
                                          "ignoreindex",
                                          "inplace",
                                          "lambd",
                                          "max",
                                          "min",
                                          "mode",
                                          "momentum",
                                          "negativeslope",
                                          "offset",
                                          "omittedinputs",
                                          "p",
                                          "ratio",
                                          "scale",
                                          "seed",
                                          "size",
                                          "slope",
                                          "softcap",
                                          "stashtype",
                                          "storageorder",
                                          "threshold",
                                          "trainingmode",
                                          "value"};

// A size depends on the last digit: 10 times 0.7 is 7 in f32, and less in f64. A narrower float is
// rounded as f32, since it is the job's type that has narrowed it, and that changes no shape.
double RoundedTo(DType dtype, double value) {
  if (dtype == DType::kBool) return value != 0 ? 1 : 0;
  const bool is_signed = dtype == DType::kI16 || dtype == DType::kI8;
  if (is_signed || dtype == DType::kU16 || dtype == DType::kU8) {  // It wraps around.
    const double span = std::exp2(8 * DTypeBytes(dtype));
    const double whole = std::trunc(value), least = is_signed ? -span / 2 : 0;
    return whole - span * std::floor((whole - least) / span);
  }
  if (!IsFloat(dtype)) return std::trunc(value);
  return dtype == DType::kF64 ? value : static_cast<float>(value);
}

}  // namespace

Dim Join(Dim outer, const Dim& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return outer;
}

absl::StatusOr<int> ResolveAxis(int64_t axis, int rank) {
  if (axis >= -rank && axis < rank) return static_cast<int>(axis < 0 ? axis + rank : axis);
  if (rank == 0) return BadInput("axis ", axis, " is out of range: a scalar has no axis");
  return BadInput("axis ", axis, " is out of range; use ", -rank, " to ", rank - 1);
}

int64_t Offset(const Index& index, const Shape& shape) {
  int64_t offset = 0;
  for (int d = 0; d < shape.size(); ++d) offset = offset * shape[d] + index[d];
  return offset;
}

bool Advance(Index& index, const Shape& shape) {
  for (int d = static_cast<int>(shape.size()) - 1; d >= 0; --d) {
    if (++index[d] < shape[d]) return true;
    index[d] = 0;
  }
  return false;
}

OpBuilder::OpBuilder(const Attributes& attrs, std::vector<const Tensor*> inputs, Usage usage)
    : attrs_(attrs),
      inputs_(std::move(inputs)),
      usage_(std::move(usage)),
      operand_dims_(inputs_.size()),
      differentiable_(inputs_.size(), true) {}

absl::Status OpBuilder::NeedRank(int input, int least, int most) const {
  if (rank(input) >= least && rank(input) <= most) return absl::OkStatus();
  return BadInput("input ", Quote(inputs_[input]->name), " has shape ", FormatShape(shape(input)),
                  ", but needs rank ", least,
                  most == least      ? ""
                  : most == kMaxRank ? " or more"
                                     : absl::StrCat(" to ", most));
}

absl::Status OpBuilder::NeedIndices(int input) const {
  if (!IsFloat(dtype(input))) return absl::OkStatus();
  return BadInput("input ", Quote(inputs_[input]->name), " has dtype ", DTypeName(dtype(input)),
                  ", but indices need an integer type such as i64");
}

const Attribute* OpBuilder::Find(std::string_view name) {
  const std::string wanted = Keyword(name);
  const Attributes::value_type* found = nullptr;
  for (const auto& attribute : attrs_) {
    const std::string key = Keyword(attribute.first);
    const std::pair<std::string_view, std::string_view> pair(wanted, key);
    if (key == wanted || (found == nullptr && std::ranges::count(kSynonyms, pair) > 0)) {
      found = &attribute;
    }
  }
  if (found == nullptr) return nullptr;
  read_.insert(found->first);
  return &found->second;
}

std::vector<double> OpBuilder::Numbers(std::string_view name) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr) return {};
  if (const auto* numbers = std::get_if<std::vector<double>>(attribute)) return *numbers;
  const auto& text = std::get<std::string>(*attribute);
  if (double number = 0; absl::SimpleAtod(text, &number)) return {number};
  if (bool truth = false; absl::SimpleAtob(text, &truth)) return {truth ? 1.0 : 0.0};
  error_.Update(BadInput("attribute ", name, " is ", Quote(text), ", but needs numbers"));
  return {};
}

std::vector<int64_t> OpBuilder::Ints(std::string_view name, std::vector<int64_t> fallback) {
  if (!Has(name)) return fallback;
  std::vector<int64_t> ints;
  for (const double number : Numbers(name)) {
    if (number != std::floor(number)) {
      error_.Update(BadInput("attribute ", name, " holds ", number, ", but needs whole numbers"));
    }
    ints.push_back(SaturatingCast(number));
  }
  return ints;
}

int64_t OpBuilder::Int(std::string_view name, int64_t fallback) {
  const std::vector<int64_t> ints = Ints(name, {fallback});
  if (ints.size() == 1) return ints[0];
  error_.Update(BadInput("attribute ", name, " has ", ints.size(), " numbers, but needs one"));
  return fallback;
}

std::string OpBuilder::Text(std::string_view name, std::string_view fallback) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr) return std::string(fallback);
  if (const auto* text = std::get_if<std::string>(attribute)) {
    return name == "equation" || name == "rule" ? *text : Keyword(*text);
  }
  error_.Update(BadInput("attribute ", name, " is a number, but needs text"));
  return std::string(fallback);
}

absl::StatusOr<DType> OpBuilder::Type(std::string_view name, DType fallback) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr) return fallback;
  if (framework() == Framework::kPaddle && !std::holds_alternative<std::string>(*attribute)) {
    return PaddleDType(Int(name, -1));
  }
  return ParseDType(Text(name, DTypeName(fallback)));
}

absl::StatusOr<int> OpBuilder::Axis(int64_t fallback, int rank) {
  const int64_t axis = Int("axis", fallback);
  SW_RETURN_IF_ERROR(error_);
  return ResolveAxis(axis, rank);
}

absl::StatusOr<std::vector<int>> OpBuilder::Axes(int rank) {
  const std::vector<int64_t> given = Ints(Has("axes") ? "axes" : "axis");
  SW_RETURN_IF_ERROR(error_);
  std::vector<int> axes;
  for (const int64_t each : given) {
    SW_ASSIGN_OR_RETURN(const int axis, ResolveAxis(each, rank));
    if (std::ranges::count(axes, axis) > 0) return BadInput("axis ", each, " is given twice");
    axes.push_back(axis);
  }
  return axes;
}

Dim OpBuilder::NewDim(int64_t size, FactorKind kind) {
  rule_.factors.push_back({.size = size, .kind = kind});
  return {static_cast<int>(rule_.factors.size()) - 1};
}

Dims OpBuilder::NewDims(const Shape& shape, FactorKind kind) {
  Dims dims;
  for (const int64_t size : shape) dims.push_back(NewDim(size, kind));
  return dims;
}

int64_t OpBuilder::Size(const Dim& dim) const {
  int64_t size = 1;
  for (const int factor : dim) size = SaturatingProduct(size, rule_.factors[factor].size);
  return size;
}

void OpBuilder::Set(const Dim& dim, FactorKind kind) {
  for (const int factor : dim) rule_.factors[factor].kind = kind;
}

void OpBuilder::Set(const Dim& dim, GemmRole role) {
  for (const int factor : dim) rule_.factors[factor].role = role;
}

Dims OpBuilder::Input(int input, FactorKind kind) {
  return operand_dims_[input] = NewDims(shape(input), kind);
}

absl::Status OpBuilder::Mismatch(int input, const Dims& dims) const {
  Shape wanted;
  for (const Dim& dim : dims) wanted.push_back(Size(dim));
  return BadInput("mismatched shapes: input ", Quote(inputs_[input]->name), " has shape ",
                  FormatShape(shape(input)), ", where ", FormatShape(wanted), " is needed");
}

absl::Status OpBuilder::Bind(int input, const Dims& dims) {
  if (!std::ranges::equal(dims, shape(input), {}, [&](const Dim& dim) { return Size(dim); })) {
    return Mismatch(input, dims);
  }
  operand_dims_[input] = dims;
  return absl::OkStatus();
}

absl::Status OpBuilder::Broadcast(int input, const Dims& dims) {
  if (rank(input) > dims.size()) return Mismatch(input, dims);
  Dims own(dims.end() - rank(input), dims.end());
  for (int d = 0; d < rank(input); ++d) {
    if (shape(input)[d] == Size(own[d])) continue;
    if (shape(input)[d] != 1) return Mismatch(input, dims);
    own[d] = {};
  }
  operand_dims_[input] = own;
  return absl::OkStatus();
}

absl::StatusOr<Dims> OpBuilder::BroadcastDims(const std::vector<Shape>& shapes) {
  Shape common;
  for (const Shape& shape : shapes) {
    const Shape before = common;
    if (shape.size() > common.size()) {
      common.insert(common.begin(), shape.size() - common.size(), 1);
    }
    for (int d = 0; d < shape.size(); ++d) {
      int64_t& size = common[common.size() - shape.size() + d];
      if (size != 1 && shape[d] != 1 && shape[d] != size) {
        return BadInput("mismatched shapes: ", FormatShape(before), " and ", FormatShape(shape),
                        " do not broadcast");
      }
      if (size == 1) size = shape[d];
    }
  }
  return NewDims(common);
}

void OpBuilder::Output(const Dims& dims, DType dtype) {
  if (output_dtypes_.size() == output_count()) return;
  operand_dims_.push_back(dims);
  output_dtypes_.push_back(dtype);
}

void OpBuilder::Fold(std::function<double(const Index&)> element, bool from_shapes) {
  element_ = nullptr;
  if (element) {
    element_ = [own = std::move(element)](int /*result*/, const Index& at) { return own(at); };
  }
  from_shapes_ = from_shapes;
}

void OpBuilder::FoldEach(std::function<double(int result, const Index&)> element) {
  element_ = std::move(element);
  folds_each_ = true;
}

double OpBuilder::At(int input, const Index& index) {
  Index own(index.end() - rank(input), index.end());
  for (int d = 0; d < rank(input); ++d) {
    if (shape(input)[d] == 1) own[d] = 0;
    if (own[d] < 0 || own[d] >= shape(input)[d]) {
      error_.Update(BadInput("index ", own[d], " is out of range for ", Quote(inputs_[input]->name),
                             " of shape ", FormatShape(shape(input))));
      return 0;
    }
  }
  return Values(input)[Offset(own, shape(input))];
}

std::vector<double> OpBuilder::Evaluate(int result) {
  const auto& [shape, dtype] = rule_.output(result).type;
  std::vector<double> values;
  if (Elements(shape) == 0) return values;
  Index index(shape.size());
  do {
    values.push_back(RoundedTo(dtype, element_(result, index)));
  } while (Advance(index, shape));
  return values;
}

// Turns each operand's dimensions into the parts of the factors, and makes whole any factor that
// could not be split safely.
void OpBuilder::PlaceFactors() {
  const bool empty = std::ranges::any_of(
      rule_.operands, [](const Operand& operand) { return Elements(operand.type.shape) == 0; });
  if (empty) {
    rule_.factors.clear();
    rule_.traits.kernel = Kernel::kMemory;
    return;
  }
  // Each piece of a long concatenation has a whole factor of its own. Placing those in every
  // operand would take quadratic space, and tell nothing.
  for (Factor& factor : rule_.factors) {
    if (rule_.operands.size() <= kFewOperands || factor.kind != FactorKind::kWhole ||
        factor.role != GemmRole::kNone) {
      factor.parts.resize(rule_.operands.size());
    }
  }
  for (int i = 0; i < rule_.operands.size(); ++i) {
    for (int d = 0; d < operand_dims_[i].size(); ++d) {
      int64_t outer = 1;
      for (const int id : operand_dims_[i][d]) {
        Factor& factor = rule_.factors[id];
        const int64_t inner = rule_.operands[i].type.shape[d] / (outer * factor.size);
        const Part part{.dim = d, .outer = outer, .inner = inner};
        outer *= factor.size;
        if (factor.parts.empty()) continue;
        if (factor.parts[i]) factor.kind = FactorKind::kWhole;  // A diagonal.
        factor.parts[i] = part;
      }
    }
  }
  std::erase_if(rule_.factors, [](const Factor& factor) { return factor.parts.empty(); });
  for (Factor& factor : rule_.factors) {
    for (int i = rule_.input_count; i < rule_.operands.size(); ++i) {
      const bool summable = rule_.operands[i].type.dtype != DType::kBool;
      if (!factor.parts[i] &&
          (factor.kind == FactorKind::kFree || (factor.kind == FactorKind::kSummed && !summable))) {
        factor.kind = FactorKind::kWhole;
      }
    }
  }
}

absl::StatusOr<OpBuilder::Result> OpBuilder::Finish() && {
  SW_RETURN_IF_ERROR(error_);
  if (output_dtypes_.size() < output_count()) {
    return BadInput("it lists ", output_count(), " outputs, but gives at most ",
                    output_dtypes_.size());
  }
  if (Has("result_dtype")) {
    SW_ASSIGN_OR_RETURN(output_dtypes_[0], ParseDType(Text("result_dtype", "")));
  }
  rule_.input_count = input_count();
  for (int i = 0; i < input_count(); ++i) {
    rule_.operands.push_back(
        {.type = inputs_[i]->type, .differentiable = differentiable_[i] && IsFloat(dtype(i))});
  }
  for (int i = 0; i < output_count(); ++i) {
    TensorType type{.dtype = output_dtypes_[i]};
    for (const Dim& dim : operand_dims_[input_count() + i]) type.shape.push_back(Size(dim));
    SW_RETURN_IF_ERROR(shardwright::At("its result", CheckShape(type.shape)));
    rule_.operands.push_back({.type = type});
  }
  if (rule_.traits.addend >= input_count()) rule_.traits.addend = -1;

  Result result;
  const auto known = [](const Tensor* input) { return input->values.has_value(); };
  const auto small = [](const Operand& own) {
    return Elements(own.type.shape) <= kMaxFoldedElements;
  };
  if (element_ && (output_count() == 1 || folds_each_) &&
      std::all_of(rule_.operands.begin() + input_count(), rule_.operands.end(), small) &&
      (from_shapes_ || std::ranges::all_of(inputs_, known))) {
    for (int i = 0; i < output_count(); ++i) result.values.push_back(Evaluate(i));
    SW_RETURN_IF_ERROR(error_);
  }
  for (const auto& [name, value] : attrs_) {
    if (!ignore_attributes_ && !read_.contains(name) &&
        std::ranges::count(kHarmless, Keyword(name)) == 0) {
      result.unread_attributes.push_back(name);
    }
  }
  PlaceFactors();
  result.rule = std::move(rule_);
  return result;
}

}  // namespace shardwright
