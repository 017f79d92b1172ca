// Minimises cost plus weighted usage by variable elimination. Tables are known by how they were
// made, so a bucket that has met the same inputs before costs one lookup: identical layers are
// solved once, yet each is free to take its own values.
#include <algorithm>
#include <deque>

#include "absl/container/flat_hash_map.h"
#include "base/limits.h"
#include "strategy/solver/lagrangian.h"
#include "strategy/solver/min_plus.h"

namespace shardwright::solver {
namespace {

// What a table entry and a factor's bookkeeping take, against one min-plus operation.
constexpr double kWorkPerEntry = 20;
constexpr double kWorkPerFactor = 4000;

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

struct BucketInput {
  const double* entries;
  // How far a step in each variable moves in `entries`; 0 for one that the factor lacks. First the
  // result's variables, then the one that is eliminated.
  std::vector<size_t> strides;
};

struct Operand {
  const BucketInput* input;
  std::vector<size_t> slices, rows;
};

// result[y...] = min over x of the sum of the inputs at (y..., x), as min-plus matrix products.
// `sizes` holds the domains of the y and then of x.
//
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

class Eliminator {
 public:
  Eliminator(LagrangianProblem relaxed, const Schedule& schedule, ThreadPool& pool)
      : relaxed_(std::move(relaxed)), schedule_(schedule), pool_(pool) {}

  std::optional<LagrangianResult> Run(const std::function<bool()>& should_stop) && {
    for (const auto& table : tables_) {
      result_.work += kWorkPerEntry * static_cast<double>(table.size());
    }
    for (size_t b = 0; b < schedule_.buckets.size(); ++b) {
      const size_t known = tables_.size();
      table_of_.push_back(BucketTable(schedule_.buckets[b], schedule_.scopes[table_of_.size()]));
      if ((tables_.size() > known || b % 4096 == 0) && should_stop()) return std::nullopt;
    }
    for (size_t f = 0; f < table_of_.size(); ++f) {
      if (schedule_.scopes[f].empty()) result_.least += tables_[table_of_[f]][0];
    }
    result_.work += kWorkPerFactor * static_cast<double>(table_of_.size());
    Decode();
    return std::move(result_);
  }

 private:
  size_t Stride(const Scope& scope, int variable) const {
    size_t stride = 1;
    for (auto v = scope.rbegin(); v != scope.rend(); stride *= problem_.domains[*v++]) {
      if (*v == variable) return stride;
    }
    return 0;
  }

  int BucketTable(const Bucket& bucket, const Scope& scope) {
    Scope variables = scope;
    variables.push_back(bucket.variable);
    const std::vector<double>* const mask = relaxed_.Mask(bucket.variable);
    key_ = {std::ssize(variables), mask == nullptr ? kNoVariable : bucket.variable};
    for (const int v : variables) key_.push_back(problem_.domains[v]);
    for (const int f : bucket.factors) {
      key_.push_back(table_of_[f]);
      for (const int v : variables) {
        key_.push_back(static_cast<int64_t>(Stride(schedule_.scopes[f], v)));
      }
    }
    const auto [known, added] = known_.try_emplace(key_, tables_.size());
    if (!added) return known->second;

    std::vector<int> sizes;
    for (const int v : variables) sizes.push_back(problem_.domains[v]);
    std::vector<BucketInput> inputs;
    for (const int f : bucket.factors) {
      inputs.push_back({tables_[table_of_[f]].data()});
      for (const int v : variables) inputs.back().strides.push_back(Stride(schedule_.scopes[f], v));
      result_.work += kWorkPerEntry * static_cast<double>(tables_[table_of_[f]].size());
    }
    if (mask != nullptr) {
      inputs.push_back({mask->data(), std::vector<size_t>(variables.size())});
      inputs.back().strides.back() = 1;
    }
    tables_.push_back(MinimizeOver(sizes, inputs, pool_));
    result_.work += static_cast<double>(tables_.back().size()) * (sizes.back() + kWorkPerEntry);
    return known->second;
  }

  // Last eliminated first: each variable takes its best value, given those after it.
  void Decode() {
    Assignment& assignment = result_.assignment.emplace();
    assignment.values.assign(problem_.domains.size(), 0);
    std::vector<double> costs;
    for (auto bucket = schedule_.buckets.rbegin(); bucket != schedule_.buckets.rend();) {
      const int x = bucket->variable;
      costs.assign(problem_.domains[x], 0);
      if (const std::vector<double>* mask = relaxed_.Mask(x)) costs = *mask;
      // Mini-buckets can lead to a dead end, where all costs are infinite; the mask holds even
      // then.
      const auto first_allowed = std::ranges::min_element(costs);
      for (; bucket != schedule_.buckets.rend() && bucket->variable == x; ++bucket) {
        for (const int f : bucket->factors) {
          size_t offset = 0;
          for (const int v : schedule_.scopes[f]) {
            offset = offset * problem_.domains[v] + assignment.values[v];
          }
          const double* entries = tables_[table_of_[f]].data() + offset;
          const size_t stride = Stride(schedule_.scopes[f], x);
          for (size_t value = 0; value < costs.size(); ++value) {
            costs[value] += entries[value * stride];
          }
        }
      }
      assignment.values[x] =
          static_cast<int>(std::min_element(first_allowed, costs.end()) - costs.begin());
    }
    relaxed_.ChooseOptions(assignment);
  }

  LagrangianProblem relaxed_;
  const Problem& problem_ = relaxed_.problem;
  const Schedule& schedule_;
  ThreadPool& pool_;
  std::vector<int64_t> key_;
  absl::flat_hash_map<std::vector<int64_t>, int> known_;
  // By factor: the terms' tables, and then the buckets'.
  std::deque<std::vector<double>>& tables_ = relaxed_.tables;
  std::vector<int>& table_of_ = relaxed_.table_of;
  LagrangianResult result_;
};

}  // namespace

std::optional<LagrangianResult> Eliminate(LagrangianProblem relaxed, const Schedule& schedule,
                                          ThreadPool& pool,
                                          const std::function<bool()>& should_stop) {
  return Eliminator(std::move(relaxed), schedule, pool).Run(should_stop);
}

}  // namespace shardwright::solver
