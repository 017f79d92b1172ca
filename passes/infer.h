// Shape inference, with shape arithmetic folded away as it goes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "graph/graph.h"
#include "ops_info/rule.h"
#include "passes/caveat.h"

namespace shardwright {

struct InferOptions {
  bool training = true;
  std::optional<DType> float_type;  // Replaces every floating-point type.
  // May change an operator once its constant inputs are attributes. Returns any new operators that
  // are to run before it.
  std::function<std::vector<Op>(Op&)> adjust;
};

struct Inferred {
  std::vector<Rule> rules;  // By operator.
  std::vector<std::string> unknown_types;
  Caveats caveats;
};

// Whether it is a custom operator, whatever its type is called.
bool HasOwnRule(const Op& op);

// Types every result. Afterwards operators carry our names for their types, constant inputs that
// give shapes or axes have become attributes, and small constant results have replaced the
// operators that made them.
absl::StatusOr<Inferred> InferShapes(Graph& graph, const InferOptions& options);

}  // namespace shardwright
