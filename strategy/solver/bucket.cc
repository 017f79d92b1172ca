#include "strategy/solver/bucket.h"

#include <algorithm>

#include "base/limits.h"
#include "strategy/solver/min_plus.h"

namespace shardwright::solver {
namespace {

// Rows of a product that make one task: enough work to be worth handing to another thread.
constexpr size_t kOperationsPerTask = 1 << 20;

// The offset of each combination of `variables`, in row-major order.
std::vector<size_t> Offsets(const std::vector<int>& variables, const std::vector<int>& sizes,
                            const std::vector<size_t>& strides) {
  std::vector<size_t> offsets = {0};
  for (const int v : variables) {
    std::vector<size_t> longer;
    longer.reserve(offsets.size() * sizes[v]);
    for (const size_t offset : offsets) {
      for (int value = 0; value < sizes[v]; ++value) longer.push_back(offset + value * strides[v]);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

void AddStrided(double* __restrict to, const double* __restrict from, size_t stride, size_t count) {
  if (stride == 1) {
    for (size_t i = 0; i < count; ++i) to[i] += from[i];
  } else {
    for (size_t i = 0; i < count; ++i) to[i] += from[i * stride];
  }
}

struct Operand {
  const BucketInput* input;
  std::vector<size_t> slices, rows;
};

}  // namespace

// The last of the result's variables gives the columns. The inputs that have it add up to B, and
// the others to A. Any other variable of B's picks a slice, a product of its own; the rest give
// rows.
std::vector<double> MinimizeOver(const std::vector<int>& sizes,
                                 const std::vector<BucketInput>& inputs, ThreadPool& pool) {
  const int x = static_cast<int>(sizes.size()) - 1;
  const int last = x - 1;
  const auto in_b = [&](const BucketInput& input) { return last >= 0 && input.strides[last] != 0; };
  std::vector<int> slice_variables;
  std::vector<int> row_variables;
  std::vector<size_t> result_strides(x);
  size_t result_size = 1;
  for (int v = last; v >= 0; --v) {
    result_strides[v] = std::exchange(result_size, result_size * sizes[v]);
  }
  for (int v = 0; v < last; ++v) {
    const bool slices = std::ranges::any_of(
        inputs, [&](const BucketInput& input) { return in_b(input) && input.strides[v] != 0; });
    (slices ? slice_variables : row_variables).push_back(v);
  }
  std::vector<Operand> a_operands;
  std::vector<Operand> b_operands;
  for (const BucketInput& input : inputs) {
    (in_b(input) ? b_operands : a_operands)
        .push_back({&input, Offsets(slice_variables, sizes, input.strides),
                    Offsets(row_variables, sizes, input.strides)});
  }
  const std::vector<size_t> result_slices = Offsets(slice_variables, sizes, result_strides);
  const std::vector<size_t> result_rows = Offsets(row_variables, sizes, result_strides);

  const int inner = sizes[x];
  const int columns = last >= 0 ? sizes[last] : 1;
  const auto width = static_cast<size_t>(CeilDiv(columns, kMinPlusColumns) * kMinPlusColumns);
  const size_t rows_per_task = (kOperationsPerTask / (inner * width) + 4) / 4 * 4;
  const auto tasks = static_cast<int>((result_rows.size() + rows_per_task - 1) / rows_per_task);
  std::vector<double> result(result_size);
  std::vector<double> b(inner * width);
  for (size_t slice = 0; slice < result_slices.size(); ++slice) {
    std::ranges::fill(b, 0);
    for (const Operand& operand : b_operands) {
      const BucketInput& input = *operand.input;
      for (size_t k = 0; k < inner; ++k) {
        AddStrided(&b[k * width], input.entries + operand.slices[slice] + k * input.strides[x],
                   input.strides[last], columns);
      }
    }
    pool.ParallelFor(tasks, [&](int task) {
      const size_t first = task * rows_per_task;
      const size_t rows = std::min(rows_per_task, result_rows.size() - first);
      std::vector<double> a(rows * inner);
      std::vector<double> c(rows * width);
      for (const Operand& operand : a_operands) {
        const BucketInput& input = *operand.input;
        for (size_t r = 0; r < rows; ++r) {
          AddStrided(&a[r * inner], input.entries + operand.slices[slice] + operand.rows[first + r],
                     input.strides[x], inner);
        }
      }
      MinPlus(a.data(), b.data(), c.data(), static_cast<int>(rows), inner, static_cast<int>(width));
      for (size_t r = 0; r < rows; ++r) {
        std::copy_n(&c[r * width], columns, &result[result_slices[slice] + result_rows[first + r]]);
      }
    });
  }
  return result;
}

}  // namespace shardwright::solver
