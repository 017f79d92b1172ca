#include "strategy/solver/min_plus.h"

#include <algorithm>
#include <cstddef>

#include "base/limits.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "strategy/solver/min_plus.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwright::solver::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Two vectors from each of kRows rows stay in registers while k runs.
template <int kRows>
void MinPlusRows(const double* a, const double* b, double* c, size_t inner, size_t columns) {
  const hn::CappedTag<double, kMinPlusColumns> tag;
  const size_t lanes = hn::Lanes(tag);
  for (size_t left = 0; left < columns; left += 2 * lanes) {
    const size_t right = std::min(left + lanes, columns - lanes);
    hn::Vec<decltype(tag)> least[kRows][2];
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) least[r][0] = least[r][1] = hn::Set(tag, kInfinity);
    for (size_t k = 0; k < inner; ++k) {
      const auto b_left = hn::LoadU(tag, b + k * columns + left);
      const auto b_right = hn::LoadU(tag, b + k * columns + right);
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) {
        const auto from_a = hn::Set(tag, a[r * inner + k]);
        least[r][0] = hn::Min(least[r][0], hn::Add(from_a, b_left));
        least[r][1] = hn::Min(least[r][1], hn::Add(from_a, b_right));
      }
    }
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      hn::StoreU(least[r][0], tag, c + r * columns + left);
      hn::StoreU(least[r][1], tag, c + r * columns + right);
    }
  }
}

void VectorMinPlus(const double* a, const double* b, double* c, size_t rows, size_t inner,
                   size_t columns) {
  size_t r = 0;
  for (; r + 4 <= rows; r += 4) MinPlusRows<4>(a + r * inner, b, c + r * columns, inner, columns);
  for (; r < rows; ++r) MinPlusRows<1>(a + r * inner, b, c + r * columns, inner, columns);
}

}  // namespace
}  // namespace shardwright::solver::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwright::solver {

HWY_EXPORT(VectorMinPlus);

void MinPlus(const double* a, const double* b, double* c, int rows, int inner, int columns) {
  HWY_DYNAMIC_DISPATCH(VectorMinPlus)(a, b, c, rows, inner, columns);
}

void ScalarMinPlus(const double* a, const double* b, double* c, int rows, int inner, int columns) {
  for (size_t r = 0; r < rows; ++r) {
    double* out = c + r * columns;
    std::fill_n(out, columns, kInfinity);
    for (size_t k = 0; k < inner; ++k) {
      const double from_a = a[r * inner + k];
      for (size_t j = 0; j < columns; ++j) out[j] = std::min(out[j], from_a + b[k * columns + j]);
    }
  }
}

}  // namespace shardwright::solver
#endif
