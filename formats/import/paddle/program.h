// A Paddle program in one form, whichever of its formats it came from: operators have the types and
// slot names of ProgramDesc, and each variable is written once.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "formats/import/builder/graph_builder.h"

namespace shardwright {

// The type of every operator with a body.
inline constexpr std::string_view kPaddleControlFlow = "conditional_block";
// Before an attribute's name, the slot of the variables that give its value.
inline constexpr char kAttributeSlot = '@';

struct PaddleVariable : Declared {
  bool stored = false;  // It lasts from step to step.
  bool frozen = false;
  bool ragged = false;  // Its rows are the steps of several sequences.
};

using Slots = std::map<std::string, std::vector<std::string>, std::less<>>;

struct PaddleOp {
  std::string name;  // If empty, that of its first result.
  std::string type;
  Slots inputs, outputs;  // Only tensors, and no empty slot.
  Attributes attrs;
  bool backward = false;  // The file says that it is of the backward pass or the optimizer.
};

struct PaddleProgram {
  absl::node_hash_map<std::string, PaddleVariable> variables;
  std::vector<PaddleOp> ops;
  std::vector<std::string> fed, fetched;  // Either may be empty.
};

}  // namespace shardwright
