// A model with its repeated layers left out. Whatever treats identical layers alike, as a
// conventional layout does, can be evaluated on this, and the results repeated.
#pragma once

#include <vector>

#include "passes/model.h"

namespace shardwright {

struct FoldedModel {
  Model model;
  std::vector<int> representative;  // By block of the whole model: the one here that is like it.
};

// Keeps the first and last layer of each run, and one of each kind between them. Where the layers
// follow a pattern, it keeps about one period.
FoldedModel FoldRepeatedLayers(const Model& model);

}  // namespace shardwright
