// What preparing a model had to assume or leave out. formats/text words each as a warning.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardwright {

struct Caveat {
  enum Kind : uint8_t {
    kAssumedSize,       // Of the dimension `subject`.
    kPastAdvisedSize,   // The dimension `subject` has a `size` over `limit`.
    kNoSequence,        // A length was given, and no dimension takes it.
    kAssumedF32,        // For the tensors `names`.
    kDeadOperators,     // `names`.
    kUnknownType,       // `subject`, of the operators `names`.
    kOwnRule,           // The same.
    kControlFlow,       // `names`.
    kIgnoredAttribute,  // `attribute` of the type `subject`, in the operators `names`.
    kEvenRouting,
  };
  Kind kind;
  std::string subject, attribute;
  std::vector<std::string> names;
  int64_t size = 0, limit = 0;
};

using Caveats = std::vector<Caveat>;

}  // namespace shardwright
