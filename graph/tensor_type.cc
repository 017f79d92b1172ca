#include "graph/tensor_type.h"

#include <array>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

struct DTypeInfo {
  std::string_view name;
  double bits;
  std::array<std::string_view, 3> synonyms;
};

// In the order of the enum.
constexpr std::array<DTypeInfo, 22> kDTypes = {{
    {"f64", 64, {"float64", "fp64", "double"}},
    {"f32", 32, {"float32", "fp32", "float"}},
    {"f16", 16, {"float16", "fp16", "half"}},
    {"bf16", 16, {"bfloat16"}},
    {"f8", 8, {"fp8", "float8e4m3fn", "float8e5m2"}},
    {"i64", 64, {"int64", "long", "s64"}},
    {"i32", 32, {"int32", "int", "s32"}},
    {"i16", 16, {"int16"}},
    {"i8", 8, {"int8"}},
    {"u64", 64, {"uint64"}},
    {"u32", 32, {"uint32"}},
    {"u16", 16, {"uint16"}},
    {"u8", 8, {"uint8"}},
    {"bool", 8, {"boolean"}},
    {"f4", 4, {"fp4", "float4e2m1"}},
    {"i4", 4, {"int4"}},
    {"u4", 4, {"uint4"}},
    {"i2", 2, {"int2"}},
    {"u2", 2, {"uint2"}},
    // With a scale in fp32 for every 64 elements, as in bitsandbytes.
    {"nf4", 4 + 32.0 / 64, {}},
    // With one for every 1,024, which covers a scale for each row of that length or more.
    {"qi8", 8 + 32.0 / 1024, {}},
    {"qf8", 8 + 32.0 / 1024, {}},
}};

}  // namespace

std::string_view DTypeName(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }

int DTypeBytes(DType dtype) {
  return (static_cast<int>(kDTypes[static_cast<int>(dtype)].bits) + 7) / 8;
}

double StoredBytes(DType dtype) { return kDTypes[static_cast<int>(dtype)].bits / 8.0; }

absl::StatusOr<DType> ParseDType(std::string_view text) {
  const std::string keyword = Keyword(text);
  const std::string_view wanted = absl::StripPrefix(keyword, "torch.");
  std::vector<std::string_view> names;
  for (const DTypeInfo& info : kDTypes) {
    if (wanted == info.name ||
        (!wanted.empty() && std::ranges::find(info.synonyms, wanted) != info.synonyms.end())) {
      return static_cast<DType>(names.size());
    }
    names.push_back(info.name);
  }
  return BadInput("unknown dtype ", Quote(text), "; use one of ", absl::StrJoin(names, ", "));
}

absl::StatusOr<DType> PaddleDType(int64_t number) {
  using enum DType;
  constexpr std::pair<int64_t, DType> kNumbers[] = {
      {0, kBool}, {1, kI16}, {2, kI32},   {3, kI64}, {4, kF16}, {5, kF32},  {6, kF64},  {19, kU64},
      {20, kU8},  {21, kI8}, {22, kBF16}, {32, kF8}, {33, kF8}, {36, kU16}, {37, kU32}, {38, kU64}};
  for (const auto& [own, dtype] : kNumbers) {
    if (own == number) return dtype;
  }
  return BadInput("Paddle's type number ", number, " is no float, integer or truth value");
}

int64_t Elements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = SaturatingProduct(count, size);
  return count;
}

std::string FormatShape(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

absl::Status CheckShape(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    return BadInput("rank ", shape.size(), " is over the limit of ", kMaxRank);
  }
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) return BadInput("shape ", FormatShape(shape), " has a negative size");
    count = SaturatingProduct(count, std::max<int64_t>(size, 1));
  }
  if (count > kMaxElements) {
    return BadInput("shape ", FormatShape(shape), " overflows the limit of 2^56 elements");
  }
  return absl::OkStatus();
}

}  // namespace shardwright
