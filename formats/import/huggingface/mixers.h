// The blocks that mix a sequence by a recurrence, in place of attention.
//
// A weight that holds pieces of unequal size, one after the other, has no factor by which they
// could all be split. Its rows are taken to be grouped by head, as Megatron has them.
#pragma once

#include "formats/import/huggingface/layer.h"

namespace shardwright::huggingface {

// The short causal convolution before a recurrence, with its activation.
struct ShortConv {
  Value Add(const Scope& scope, const Value& x, int64_t channels) const;

  int64_t kernel = 0;
  bool bias = false;
  Activation activation;
};

struct Mamba {
  Value operator()(const Scope& scope, const Value& x) const;

  int64_t hidden = 0, inner = 0, state = 0, step_rank = 0;
  ShortConv conv;
  bool bias = false;
  bool normalizes = false;  // The step, B and C each have a norm with no weight.
};

struct Mamba2 {
  Value operator()(const Scope& scope, const Value& x) const;

  int64_t hidden = 0, heads = 0, head_size = 0, groups = 0, state = 0, chunk = 0;
  ShortConv conv;
  bool bias = false;
};

struct GatedDeltaNet {
  Value operator()(const Scope& scope, const Value& x) const;

  int64_t hidden = 0, key_heads = 0, key_size = 0, value_heads = 0, value_size = 0;
  ShortConv conv;
};

}  // namespace shardwright::huggingface
