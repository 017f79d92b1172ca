// Takes parts of one sharding into another of the same model on the same mesh.
//
// Where two shardings differ, the differences fall into connected components. One can be taken over
// alone, and each resharding in the result is then one that a parent has (partition crossover,
// Whitley et al. 2009). Here components also end where blocks do, and like ones in different layers
// go together. A parameter always goes with its readers, so what both parents obey of pins and of
// fixed choices still holds. O(operators).
#pragma once

#include <vector>

#include "costmodel/step/sharding.h"

namespace shardwright {

struct ShardingPart {
  std::vector<OpId> ops;
  std::vector<int> values;
};

enum class Grain : uint8_t {
  kSections,    // What lies before the layers, in them, and after them.
  kComponents,  // Each kind of component.
  kLayers,      // Either half of the layers that differ, and the first and the last.
};

// None is all that differs.
std::vector<ShardingPart> DifferingParts(const Model& model, const Sharding& own,
                                         const Sharding& donor, Grain grain);

// `own`, but for the part, which is as in `donor`.
Sharding WithPart(const Model& model, Sharding own, const Sharding& donor,
                  const ShardingPart& part);

// Of the decisions for operators and values. It is the same only within one process.
size_t HashOfLayouts(const Sharding& sharding);

}  // namespace shardwright
