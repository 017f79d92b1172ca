#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace shardwright {

struct LayoutSpec {
  int64_t dp = 1;   // Data parallelism, on the outer mesh axis.
  int64_t tp = 1;   // Megatron's tensor parallelism, on the inner one.
  bool sp = false;  // Between tensor-parallel blocks, split the sequence.
  int zero = 0;     // Shard the optimizer's state (1), the gradients too (2), the weights too (3).

  // Reads "dp=8,tp=8,sp=1,zero=1". By default `dp` takes the devices left over.
  static absl::StatusOr<LayoutSpec> Parse(std::string_view text, int64_t devices);
  std::string ToString() const;
};

}  // namespace shardwright
