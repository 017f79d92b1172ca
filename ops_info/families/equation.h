// Equations such as "...ik,kj->...ij", which name the dimensions of operands with letters.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops_info/op_builder.h"

namespace shardwright {

struct Equation {
  struct Label {
    int64_t size = 1;
    int uses = 0;  // Among the inputs.
    bool in_first = false, in_others = false;
    bool kept = false;  // Some result has it.
    Dim dim;            // A free factor, with its role in a matrix product.
  };

  // Binds the operator's inputs. Einsum has one result, which may be left implicit. A `custom`
  // operator has a term for each result, and may have labels there whose sizes only it declares.
  static absl::StatusOr<Equation> Bind(OpBuilder& op, std::string text, bool custom);

  // By letter. The dimensions that "..." stands for are -1, -2, ... from the right.
  std::map<int, Label> labels;
  std::vector<Dims> results;
};

}  // namespace shardwright
