#include <cstring>

#include "base/text.h"
#include "formats/import/builder/graph_builder.h"
#include "formats/import/mindspore/mindir.h"

namespace shardwright {
namespace {

using enum DType;

constexpr std::pair<int, DType> kElements[] = {
    {1, kF32},  {2, kU8},   {3, kI8},   {4, kU16},  {5, kI16},  {6, kI32},   {7, kI64},
    {9, kBool}, {10, kF16}, {11, kF64}, {12, kU32}, {13, kU64}, {16, kBF16}, {17, kF64}};

constexpr int kTuple = 20, kList = 21;

template <typename Element>
std::vector<double> Decode(const std::string& bytes) {
  std::vector<Element> own(bytes.size() / sizeof(Element));
  if (!own.empty()) std::memcpy(own.data(), bytes.data(), own.size() * sizeof(Element));
  return {own.begin(), own.end()};
}

void AddTypes(const mindir::Attribute& attribute, std::vector<TensorType>& types) {
  for (const mindir::Tensor& tensor : attribute.tensors()) {
    TensorType type = TypeOf(tensor).value_or(TensorType{});
    if (type.shape == Shape{0}) type.shape.clear();  // So a Python number is declared.
    types.push_back(std::move(type));
  }
  for (const mindir::Attribute& item : attribute.items()) AddTypes(item, types);
}

}  // namespace

std::optional<TensorType> TypeOf(const mindir::Tensor& tensor) {
  for (const auto& [number, dtype] : kElements) {
    if (number == tensor.element()) {
      return TensorType{{tensor.sizes().begin(), tensor.sizes().end()}, dtype};
    }
  }
  return std::nullopt;
}

std::optional<std::vector<double>> ElementsOf(const mindir::Tensor& tensor) {
  const std::optional<TensorType> type = TypeOf(tensor);
  if (!type || tensor.data().size() > kMostKeptValues * DTypeBytes(type->dtype)) {
    return std::nullopt;
  }
  if (type->dtype == kF64) return Decode<double>(tensor.data());
  if (type->dtype == kF32) return Decode<float>(tensor.data());
  if (type->dtype == kI64) return Decode<int64_t>(tensor.data());
  if (type->dtype == kI32) return Decode<int32_t>(tensor.data());
  if (type->dtype == kBool) return Decode<uint8_t>(tensor.data());
  return std::nullopt;
}

std::optional<Attribute> LiteralOf(const mindir::Attribute& attribute) {
  if (attribute.has_text()) return Printable(attribute.text());
  if (!attribute.texts().empty()) return Printable(attribute.texts(0));
  std::vector<double> numbers(attribute.singles().begin(), attribute.singles().end());
  numbers.insert(numbers.end(), attribute.reals().begin(), attribute.reals().end());
  for (const int64_t number : attribute.integers()) numbers.push_back(static_cast<double>(number));
  if (attribute.has_single()) numbers.push_back(attribute.single());
  if (attribute.has_real()) numbers.push_back(attribute.real());
  if (attribute.has_integer()) numbers.push_back(static_cast<double>(attribute.integer()));
  for (const mindir::Attribute& item : attribute.items()) {
    const std::optional<Attribute> own = LiteralOf(item);
    const auto* more = own ? std::get_if<std::vector<double>>(&*own) : nullptr;
    if (more == nullptr) return std::nullopt;
    numbers.insert(numbers.end(), more->begin(), more->end());
  }
  if (numbers.empty() && attribute.kind() != kTuple && attribute.kind() != kList) {
    return std::nullopt;
  }
  return numbers;
}

const mindir::Tensor* TensorIn(const mindir::Attribute& attribute) {
  if (attribute.has_tensor()) return &attribute.tensor();
  return attribute.tensors().empty() ? nullptr : &attribute.tensors(0);
}

std::vector<TensorType> ResultTypes(const mindir::Node& node) {
  std::vector<TensorType> types;
  for (const mindir::Attribute& attribute : node.attributes()) {
    if (attribute.name() == "shape" || attribute.name().empty()) AddTypes(attribute, types);
  }
  return types;
}

}  // namespace shardwright
