#include "formats/import/huggingface/net.h"

#include <array>
#include <numeric>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_writer.h"

namespace shardwright::huggingface {
namespace {

constexpr int64_t kExampleLength = 2048;
constexpr int64_t kFewLayers = 1000;  // No more than these can be written before they are counted.
constexpr int kLastOperators = 3;     // A norm, a head and a loss.

void Declare(v1::Tensor& tensor, const std::string& name, const Symbols& shape,
             std::string_view dtype) {
  tensor.set_name(name);
  tensor.set_dtype(dtype);
  for (const std::string& size : shape) {
    if (int64_t number = 0; absl::SimpleAtoi(size, &number)) {
      tensor.add_shape()->set_number_value(static_cast<double>(number));
    } else {
      tensor.add_shape()->set_string_value(size);
    }
  }
}

}  // namespace

int64_t Product(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, SaturatingProduct);
}

int Net::TakeMtp() {
  graph_.set_mtp(mtp_);
  return mtp_;
}

int64_t Net::Given(std::string_view dimension) const {
  for (const auto& [name, size] : dims_) {
    if (Keyword(name) == Keyword(dimension)) return std::max<int64_t>(Saturate(size), 1);
  }
  return 0;
}

void Net::Dimension(const v1::Dimension& dimension) {
  if (mode_ == Mode::kWrite) *graph_.add_dims() = dimension;
}

void Net::Sequence(int64_t positions, bool is_limit) {
  v1::Dimension seq;
  seq.set_name("seq");
  seq.set_example(positions > 0 ? positions : kExampleLength);
  seq.set_max(is_limit ? positions : 0);
  seq.set_advised_max(is_limit ? 0 : positions);
  Dimension(seq);
}

Value Net::Input(const std::string& name, const Symbols& shape, std::string_view dtype) {
  if (mode_ == Mode::kWrite) Declare(*graph_.add_inputs(), name, shape, dtype);
  return name;
}

Value Net::Constant(const std::string& name, const Symbols& shape, std::string_view dtype) {
  if (mode_ == Mode::kWrite && constants_.insert(name).second) {
    Declare(*graph_.add_constants(), name, shape, dtype);
  }
  return name;
}

Value Net::Parameter(const std::string& name, const Sizes& shape) {
  if (mode_ == Mode::kCount) return name;
  v1::Tensor& parameter = *graph_.add_parameters();
  parameter.set_name(name);
  parameter.set_dtype("bf16");
  SetShape(parameter, shape);
  return name;
}

void Net::Op(const std::string& name, std::string_view type, const std::vector<Value>& inputs,
             const std::vector<Value>& results, const Attributes& attributes) {
  ++operators_;
  if (mode_ != Mode::kWrite) return;
  v1::Op& op = *graph_.add_ops();
  op.set_name(name);
  op.set_type(type);
  op.mutable_inputs()->Assign(inputs.begin(), inputs.end());
  op.mutable_outputs()->Assign(results.begin(), results.end());
  for (const Attribute& attribute : attributes) {
    if (attribute.numbers.empty()) {
      SetText(op, attribute.name, attribute.text);
    } else {
      SetNumbers(op, attribute.name, attribute.numbers);
    }
  }
}

void Net::Outputs(const std::vector<Value>& training, const std::vector<Value>& inference) {
  graph_.mutable_outputs()->Assign(training.begin(), training.end());
  graph_.mutable_inference_outputs()->Assign(inference.begin(), inference.end());
}

void Net::Repeat(int64_t layers, absl::FunctionRef<void(int64_t layer)> add) {
  if (layers > kFewLayers) {
    const int64_t before = operators_;
    const Mode mode = std::exchange(mode_, Mode::kCount);
    for (int64_t i = 0; i < layers && status_.ok(); ++i) {
      add(i);
      if (operators_ + kLastOperators <= kMaxOperators) continue;
      Fail(BadInput(layers, " layers would be over the limit of ", FormatCount(kMaxOperators),
                    " operators; the most is ", i));
    }
    mode_ = mode;
    operators_ = before;
  }
  for (int64_t i = 0; i < layers && status_.ok(); ++i) add(i);
}

void Net::Hold(absl::FunctionRef<void()> add) {
  const Mode mode = std::exchange(mode_, std::max(mode_, Mode::kHold));
  add();
  mode_ = mode;
}

absl::StatusOr<v1::Graph> Net::Finish() && {
  SW_RETURN_IF_ERROR(status_);
  return std::move(graph_);
}

std::string Scope::Name(std::string_view child) const {
  return absl::StrCat(name_, name_.empty() || child.empty() ? "" : ".", child);
}

Scope Scope::Item(int64_t number, int64_t layer) const {
  return Scope(*net_, Name(absl::StrCat(number)), layer);
}

Value Scope::Parameter(std::string_view child, const Sizes& shape) const {
  return net_->Parameter(Name(child), shape);
}

Value Scope::Op(std::string_view child, std::string_view type, const std::vector<Value>& inputs,
                const Attributes& attributes) const {
  const std::string name = Name(child);
  Value result = name + ".out";
  net_->Op(name, type, inputs, {result}, attributes);
  return result;
}

Value Scope::Linear(std::string_view child, const Value& x, int64_t in, int64_t out, bool bias,
                    bool transposed) const {
  const Scope own = *this / child;
  std::vector inputs = {x, own.Parameter("weight", transposed ? Sizes{in, out} : Sizes{out, in})};
  if (bias) inputs.push_back(own.Parameter("bias", {out}));
  return own.Op("", transposed ? "matmul" : "linear", inputs);
}

Value Scope::Embedding(std::string_view child, const Value& ids, int64_t rows, int64_t size) const {
  return Op(child, "embedding", {(*this / child).Parameter("weight", {rows, size}), ids});
}

Value Scope::Dropout(std::string_view child, const Value& x, double ratio) const {
  return ratio > 0 ? Op(child, "dropout", {x}, {{"ratio", ratio}}) : x;
}

Value Scope::Reshape(std::string_view child, const Value& x, const Sizes& shape) const {
  return Op(child, "reshape", {x}, {{"shape", shape}});
}

Value Scope::Transpose(std::string_view child, const Value& x, const Sizes& order) const {
  return Op(child, "transpose", {x}, {{"perm", order}});
}

std::vector<Value> Scope::Split(std::string_view child, const Value& x, const Sizes& sizes,
                                const std::vector<std::string_view>& pieces) const {
  constexpr std::array kOrdinals = {"out", "second", "third"};
  std::vector<Value> results;
  results.reserve(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    results.push_back(pieces.empty() ? (*this / child).Name(kOrdinals.at(i)) : Name(pieces[i]));
  }
  net_->Op(Name(child), "split", {x}, results, {{"axis", -1}, {"split", sizes}});
  return results;
}

Value Scope::Concat(std::string_view child, const std::vector<Value>& pieces) const {
  return Op(child, "concat", pieces, {{"axis", -1}});
}

Value Scope::Token(std::string_view child, const Value& x, int64_t position) const {
  const int64_t end = position == -1 ? kSaturated : position + 1;
  const Value one = Op(child, "slice", {x}, {{"axes", 1}, {"starts", position}, {"ends", end}});
  return Reshape(absl::StrCat(child, "_row"), one, {0, -1});
}

}  // namespace shardwright::huggingface
