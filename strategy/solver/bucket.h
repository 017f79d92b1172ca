// The arithmetic of one bucket, laid out as min-plus matrix products.
#pragma once

#include <vector>

#include "base/thread_pool.h"

namespace shardwright::solver {

struct BucketInput {
  const double* entries;
  // How far a step in each variable moves in `entries`; 0 for one that the factor lacks. First the
  // result's variables, then the one that is eliminated.
  std::vector<size_t> strides;
};

// result[y...] = min over x of the sum of the inputs at (y..., x). `sizes` holds the domains of the
// y and then of x.
std::vector<double> MinimizeOver(const std::vector<int>& sizes,
                                 const std::vector<BucketInput>& inputs, ThreadPool& pool);

}  // namespace shardwright::solver
