// Sums of dense row-major tables, in the widest vectors that this processor has. Every processor
// gives the same numbers.
#pragma once

#include <cstddef>

#include "absl/types/span.h"

namespace shardwright::solver {

// `weight` times a table. A stride of 0 repeats its one row, or its one column.
struct Addend {
  const double* entries;
  size_t row_stride, column_stride;  // The second is 0 or 1.
  double weight;
};

// Lowers each entry of `least` to the sum of the addends, rounded down to a multiple of `grain`.
// That must be a power of two.
void LowerToSum(absl::Span<const Addend> addends, double grain, size_t rows, size_t columns,
                double* least);

// to[r * width + c] += from[rows[r] + c * stride], for each c below `columns`.
void AddRows(const double* from, absl::Span<const size_t> rows, size_t stride, size_t columns,
             double* to, size_t width);

}  // namespace shardwright::solver
