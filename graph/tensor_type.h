// Element types and shapes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"

namespace shardwright {

enum class DType : uint8_t {
  kF64,
  kF32,
  kF16,
  kBF16,
  kF8,
  kI64,
  kI32,
  kI16,
  kI8,
  kU64,
  kU32,
  kU16,
  kU8,
  kBool,
  // Packed several to a byte. They only store quantized values, so none counts as a float.
  kF4,
  kI4,
  kU4,
  kI2,
  kU2,
  // A frozen matrix, with its scales. Whoever reads it first dequantises it.
  kNF4,
  kQI8,
  kQF8,
};

std::string_view DTypeName(DType dtype);
int DTypeBytes(DType dtype);      // Of an element on its own: at least 1.
double StoredBytes(DType dtype);  // Of an element in a tensor.
inline bool IsFloat(DType dtype) { return dtype <= DType::kF8; }
inline bool IsQuantized(DType dtype) { return dtype >= DType::kNF4; }

// Reads our names ("bf16") and the usual long ones ("bfloat16", "torch.float32"), in any case.
absl::StatusOr<DType> ParseDType(std::string_view text);

// From the number that Paddle's files give a type.
absl::StatusOr<DType> PaddleDType(int64_t number);

using Shape = absl::InlinedVector<int64_t, 5>;

// Saturates rather than overflows.
int64_t Elements(const Shape& shape);

std::string FormatShape(const Shape& shape);  // "[64, 1024]"

// Checks the limits on rank and elements.
absl::Status CheckShape(const Shape& shape);

struct TensorType {
  Shape shape;
  DType dtype = DType::kF32;

  double bytes() const { return static_cast<double>(Elements(shape)) * StoredBytes(dtype); }
  bool operator==(const TensorType&) const = default;
  template <typename H>
  friend H AbslHashValue(H h, const TensorType& t) {
    return H::combine(std::move(h), t.shape, t.dtype);
  }
};

}  // namespace shardwright
