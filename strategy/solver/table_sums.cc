#include "strategy/solver/table_sums.h"

#include "base/limits.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "strategy/solver/table_sums.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwright::solver::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void VectorLowerToSum(absl::Span<const Addend> addends, double grain, size_t rows, size_t columns,
                      double* least) {
  const hn::ScalableTag<double> tag;
  const auto infinity = hn::Set(tag, kInfinity);
  const auto per_grain = hn::Set(tag, 1 / grain);
  for (size_t r = 0; r < rows; ++r, least += columns) {
    for (size_t c = 0; c < columns; c += hn::Lanes(tag)) {
      auto sum = hn::Zero(tag);
      for (const Addend& addend : addends) {
        const double* row = addend.entries + r * addend.row_stride;
        const auto own =
            addend.column_stride == 0 ? hn::Set(tag, *row) : hn::LoadN(tag, row + c, columns - c);
        // Min keeps the compiler from fusing the two, which only some processors could do.
        sum = hn::Add(sum, hn::Min(hn::Mul(own, hn::Set(tag, addend.weight)), infinity));
      }
      const auto rounded = hn::Mul(hn::Trunc(hn::Mul(sum, per_grain)), hn::Set(tag, grain));
      hn::StoreN(hn::Min(hn::LoadN(tag, least + c, columns - c), rounded), tag, least + c,
                 columns - c);
    }
  }
}

void VectorAddRows(const double* from, absl::Span<const size_t> rows, size_t columns, double* to,
                   size_t width) {
  const hn::ScalableTag<double> tag;
  const size_t lanes = hn::Lanes(tag);
  for (const size_t offset : rows) {
    const double* row = from + offset;
    size_t c = 0;
    for (; c + lanes <= columns; c += lanes) {
      hn::StoreU(hn::Add(hn::LoadU(tag, to + c), hn::LoadU(tag, row + c)), tag, to + c);
    }
    for (; c < columns; ++c) to[c] += row[c];
    to += width;
  }
}

}  // namespace
}  // namespace shardwright::solver::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwright::solver {
namespace {

// Rows that are strided mostly lie side by side, so several of them share each cache line.
template <size_t kRows>
void AddStridedRows(const double* __restrict from, const size_t* rows, size_t stride,
                    size_t columns, double* __restrict to, size_t width) {
  for (size_t c = 0; c < columns; ++c, from += stride) {
    HWY_UNROLL(4)
    for (size_t r = 0; r < kRows; ++r) to[r * width + c] += from[rows[r]];
  }
}

}  // namespace

HWY_EXPORT(VectorLowerToSum);
HWY_EXPORT(VectorAddRows);

void LowerToSum(absl::Span<const Addend> addends, double grain, size_t rows, size_t columns,
                double* least) {
  HWY_DYNAMIC_DISPATCH(VectorLowerToSum)(addends, grain, rows, columns, least);
}

void AddRows(const double* from, absl::Span<const size_t> rows, size_t stride, size_t columns,
             double* to, size_t width) {
  if (stride == 1) {
    HWY_DYNAMIC_DISPATCH(VectorAddRows)(from, rows, columns, to, width);
    return;
  }
  size_t r = 0;
  for (; r + 4 <= rows.size(); r += 4) {
    AddStridedRows<4>(from, &rows[r], stride, columns, to + r * width, width);
  }
  for (; r < rows.size(); ++r) {
    AddStridedRows<1>(from, &rows[r], stride, columns, to + r * width, width);
  }
}

}  // namespace shardwright::solver
#endif
