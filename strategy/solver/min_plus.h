// The kernel of variable elimination: a matrix product with (min, +) in place of (+, x).
#pragma once

namespace shardwright::solver {

// The length of a row of `b` and `c` must be a multiple of this.
inline constexpr int kMinPlusColumns = 8;

// c[r][j] = min over k of a[r][k] + b[k][j], for dense row-major matrices. Uses the widest vectors
// that this processor has.
void MinPlus(const double* a, const double* b, double* c, int rows, int inner, int columns);

// The same, one number at a time: the reference for tests and benchmarks.
void ScalarMinPlus(const double* a, const double* b, double* c, int rows, int inner, int columns);

}  // namespace shardwright::solver
