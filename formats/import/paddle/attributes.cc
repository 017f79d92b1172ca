#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/paddle/import.h"

namespace shardwright {
namespace {

using Numbers = std::vector<double>;

// Nothing for one that is only there as a default: no text, an empty list, or the type -1.
absl::StatusOr<std::optional<Attribute>> Meaning(std::string_view name, const Attribute& value) {
  const bool is_type = name == "dtype" || name == "to";
  if (const auto* text = std::get_if<std::string>(&value)) {
    if (double number = 0; absl::SimpleAtod(*text, &number)) return Numbers{number};
    if (text->empty() || text->starts_with("Undefined")) return std::nullopt;
    return is_type && text->starts_with("float8") ? "f8" : value;
  }
  const auto& numbers = std::get<Numbers>(value);
  if ((numbers.empty() && name != "shape") || (is_type && numbers[0] < 0)) return std::nullopt;
  if (!is_type) return value;
  SW_ASSIGN_OR_RETURN(const DType dtype, PaddleDType(SaturatingCast(numbers[0])));
  return std::string(DTypeName(dtype));
}

// Operands come before scales, and those before the attributes that give a size.
void RestateResize(const PaddleOp& from, size_t space, Attributes& attrs) {
  Numbers axes(space);
  std::iota(axes.begin(), axes.end(), 2);
  attrs["axes"] = axes;
  const Numbers scales = NumbersAt(attrs, "scales");
  if (!scales.empty() && scales[0] > 0) {
    if (scales.size() == 1) attrs["scales"] = Numbers(space, scales[0]);
    return;
  }
  Numbers sizes;
  for (const std::string_view name : {"out_d", "out_h", "out_w"}) {
    std::ranges::copy_if(NumbersAt(from.attrs, name), std::back_inserter(sizes),
                         [](double size) { return size > 0; });
  }
  if (sizes.size() == space) attrs.try_emplace("sizes", sizes);
}

// Paddle lists the two pads of each axis together, and pad3d starts from the last axis.
absl::Status RestatePads(const PaddleOp& from, size_t rank, Attributes& attrs) {
  const Numbers pairs = NumbersAt(attrs, "pads");
  const size_t count = pairs.size() / 2;
  if (count == 0 || count > rank) return BadInput("its paddings must be constant pairs of numbers");
  Numbers pads(2 * rank);
  for (size_t i = 0; i < count; ++i) {
    const size_t axis = from.type == "pad3d" ? rank - 1 - i : rank - count + i;
    pads[axis] = pairs[2 * i];
    pads[rank + axis] = pairs[2 * i + 1];
  }
  attrs["pads"] = pads;
  return absl::OkStatus();
}

}  // namespace

Numbers NumbersAt(const Attributes& attrs, std::string_view name) {
  const auto found = attrs.find(name);
  const auto* numbers = found == attrs.end() ? nullptr : std::get_if<Numbers>(&found->second);
  return numbers == nullptr ? Numbers() : *numbers;
}

absl::StatusOr<Attributes> AttributesOf(const PaddleOp& op, const PaddleSlots& slots) {
  Attributes attrs;
  for (const std::string_view word : SplitWords(slots.attributes)) {
    const auto [old, renamed] = Sides(word);
    const std::string name(renamed.empty() ? old : renamed);
    for (const auto& [given, value] : op.attrs) {
      if (!absl::EqualsIgnoreCase(given, old)) continue;
      SW_ASSIGN_OR_RETURN(std::optional<Attribute> meaning, Meaning(name, value));
      if (meaning) attrs[name] = *std::move(meaning);
    }
  }
  return attrs;
}

bool HasChannelsLast(const PaddleOp& op) {
  return std::ranges::any_of(op.attrs, [](const auto& attribute) {
    const auto* text = std::get_if<std::string>(&attribute.second);
    return (attribute.first == "data_format" || attribute.first == "data_layout") &&
           text != nullptr && text->size() > 2 && text->ends_with('C');
  });
}

absl::Status RestateAttributes(const PaddleOp& from, size_t rank, OpSource& op) {
  if (NumbersAt(op.attrs, "output_shape").empty()) op.attrs.erase("output_shape");
  if (op.type == "pad") return RestatePads(from, rank, op.attrs);
  if (op.type == "resize" && rank > 2) RestateResize(from, rank - 2, op.attrs);
  const auto mode = from.attrs.find("mode");
  if (op.type == "prelu" && mode != from.attrs.end() && mode->second == Attribute("channel") &&
      !HasChannelsLast(from)) {
    op.attrs["axis"] = Numbers{1};
  }
  return absl::OkStatus();
}

}  // namespace shardwright
