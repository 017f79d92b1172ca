// What the estimates of fused attention and of the fused linear cross-entropy share.
#pragma once

#include "ops_info/rule.h"

namespace shardwright {

// A fused linear cross-entropy takes its rows in so many parts. torchtitan's default.
inline constexpr int kLossChunks = 8;

enum class Mask : uint8_t {
  kNone,
  kPadding,    // A truth value for each key.
  kDocuments,  // An integer for each token. A query sees the keys that have its own.
  kDense,      // Any other, such as a bias on the scores.
};

// Of attention, beside what its traits say of causality, windows and chunks.
inline Mask MaskOf(const Rule& rule) {
  if (rule.input_count <= (rule.traits.sinks ? 4 : 3)) return Mask::kNone;
  const TensorType& type = rule.operands[3].type;
  if (type.shape.size() != 4 || type.shape[1] > 1 || type.shape[2] > 1) return Mask::kDense;
  if (type.dtype == DType::kBool) return Mask::kPadding;
  return type.dtype == DType::kI64 ? Mask::kDocuments : Mask::kDense;
}

}  // namespace shardwright
