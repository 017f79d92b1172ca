// Minimises cost plus weighted usage by variable elimination. Tables are known by how they were
// made, so a bucket that has met the same inputs before costs one lookup: identical layers are
// solved once, yet each is free to take its own values.
#include <algorithm>
#include <deque>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "base/limits.h"
#include "strategy/solver/interner.h"
#include "strategy/solver/lagrangian.h"
#include "strategy/solver/min_plus.h"
#include "strategy/solver/table_sums.h"

namespace shardwright::solver {
namespace {

// What a table entry and a factor's bookkeeping take, against one min-plus operation.
constexpr double kWorkPerEntry = 20;
constexpr double kWorkPerFactor = 4000;

// Rows of a product that make one task: enough work to be worth handing to another thread.
constexpr size_t kOperationsPerTask = 1 << 20;

using FewVariables = absl::InlinedVector<int, 4>;
using Strides = absl::InlinedVector<size_t, 4>;

// The offset of each combination of `variables`, in row-major order.
Strides Offsets(const FewVariables& variables, const FewVariables& sizes, const Strides& strides) {
  size_t count = 1;
  for (const int v : variables) count *= sizes[v];
  Strides offsets(count);
  size_t filled = 1;
  for (auto v = variables.rbegin(); v != variables.rend(); ++v) {
    const size_t before = std::exchange(filled, filled * sizes[*v]);
    for (size_t i = before; i < filled; ++i) offsets[i] = offsets[i - before] + strides[*v];
  }
  return offsets;
}

struct BucketInput {
  const double* entries;
  // How far a step in each variable moves in `entries`; 0 for one that the factor lacks. First the
  // result's variables, then the one that is eliminated.
  Strides strides;
};

struct Operand {
  const BucketInput* input;
  Strides slices, rows;  // B's rows are the values of x.
};

// result[y...] = min over x of the sum of the inputs at (y..., x), as min-plus matrix products.
// `sizes` holds the domains of the y and then of x.
//
// The last of the result's variables gives the columns. The inputs that have it add up to B, and
// the others to A. Any other variable of B's picks a slice, a product of its own; the rest give
// rows.
std::vector<double> MinimizeOver(const FewVariables& sizes, absl::Span<const BucketInput> inputs,
                                 ThreadPool& pool) {
  const int x = static_cast<int>(sizes.size()) - 1;
  const int last = x - 1;
  const auto in_b = [&](const BucketInput& input) { return last >= 0 && input.strides[last] != 0; };
  FewVariables slice_variables;
  FewVariables row_variables;
  Strides result_strides(x);
  size_t result_size = 1;
  for (int v = last; v >= 0; --v) {
    result_strides[v] = std::exchange(result_size, result_size * sizes[v]);
  }
  for (int v = 0; v < last; ++v) {
    const bool slices = std::ranges::any_of(
        inputs, [&](const BucketInput& input) { return in_b(input) && input.strides[v] != 0; });
    (slices ? slice_variables : row_variables).push_back(v);
  }
  absl::InlinedVector<Operand, 4> a_operands;
  absl::InlinedVector<Operand, 4> b_operands;
  for (const BucketInput& input : inputs) {
    (in_b(input) ? b_operands : a_operands)
        .push_back({&input, Offsets(slice_variables, sizes, input.strides),
                    Offsets(in_b(input) ? FewVariables{x} : row_variables, sizes, input.strides)});
  }
  const Strides result_slices = Offsets(slice_variables, sizes, result_strides);
  const Strides result_rows = Offsets(row_variables, sizes, result_strides);

  const int inner = sizes[x];
  const int columns = last >= 0 ? sizes[last] : 1;
  const auto width = static_cast<size_t>(CeilDiv(columns, kMinPlusColumns) * kMinPlusColumns);
  const size_t rows_per_task = (kOperationsPerTask / (inner * width) + 4) / 4 * 4;
  const auto tasks = static_cast<int>((result_rows.size() + rows_per_task - 1) / rows_per_task);
  std::vector<double> result(result_size);
  std::vector<double> b(inner * width);
  for (size_t slice = 0; slice < result_slices.size(); ++slice) {
    if (slice > 0) std::ranges::fill(b, 0.0);
    for (const Operand& operand : b_operands) {
      AddRows(operand.input->entries + operand.slices[slice], operand.rows,
              operand.input->strides[last], columns, b.data(), width);
    }
    pool.ParallelFor(tasks, [&](int task) {
      const size_t first = task * rows_per_task;
      const size_t rows = std::min(rows_per_task, result_rows.size() - first);
      std::vector<double> a(rows * inner);
      const auto c = std::make_unique_for_overwrite<double[]>(rows * width);
      for (const Operand& operand : a_operands) {
        AddRows(operand.input->entries + operand.slices[slice], {&operand.rows[first], rows},
                operand.input->strides[x], inner, a.data(), inner);
      }
      MinPlus(a.data(), b.data(), c.get(), static_cast<int>(rows), inner, static_cast<int>(width));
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
    table_of_.reserve(schedule_.scopes.size());
    for (size_t b = 0; b < schedule_.buckets.size(); ++b) {
      const int known = keys_.size();
      table_of_.push_back(BucketTable(schedule_.buckets[b], schedule_.scopes[table_of_.size()]));
      if ((keys_.size() > known || b % 4096 == 0) && should_stop()) return std::nullopt;
    }
    for (size_t f = 0; f < table_of_.size(); ++f) {
      if (schedule_.scopes[f].empty()) result_.least += tables_[table_of_[f]][0];
    }
    result_.work += kWorkPerFactor * static_cast<double>(table_of_.size());
    Decode();
    return std::move(result_);
  }

 private:
  int BucketTable(const Bucket& bucket, const Scope& scope) {
    const std::vector<double>* const mask = relaxed_.Mask(bucket.variable);
    key_ = {bucket.form, mask == nullptr ? kNoVariable : bucket.variable};
    for (const int f : bucket.factors) key_.push_back(table_of_[f]);
    const int known = keys_.size();
    const int table = first_bucket_table_ + keys_.Add(key_);
    if (keys_.size() == known) return table;

    Scope variables = scope;
    variables.push_back(bucket.variable);
    FewVariables sizes;
    for (const int v : variables) sizes.push_back(problem_.domains[v]);
    absl::InlinedVector<BucketInput, 4> inputs;
    for (const int f : bucket.factors) {
      inputs.push_back({tables_[table_of_[f]].data()});
      for (const int v : variables) {
        inputs.back().strides.push_back(Stride(problem_, schedule_.scopes[f], v));
      }
      result_.work += kWorkPerEntry * static_cast<double>(tables_[table_of_[f]].size());
    }
    if (mask != nullptr) {
      inputs.push_back({mask->data(), Strides(variables.size())});
      inputs.back().strides.back() = 1;
    }
    tables_.push_back(MinimizeOver(sizes, inputs, pool_));
    result_.work += static_cast<double>(tables_.back().size()) * (sizes.back() + kWorkPerEntry);
    return table;
  }

  size_t Offset(size_t factor, const Assignment& assignment) const {
    size_t offset = 0;
    for (const int v : schedule_.scopes[factor]) {
      offset = offset * problem_.domains[v] + assignment.values[v];
    }
    return offset;
  }

  // Of the variable whose buckets are those from `first` to before `end`. It must still be at 0.
  int BestValue(size_t first, size_t end, const Assignment& assignment) {
    const int x = schedule_.buckets[first].variable;
    costs_.assign(problem_.domains[x], 0);
    if (const std::vector<double>* mask = relaxed_.Mask(x)) costs_ = *mask;
    // Mini-buckets can lead to a dead end, where all costs are infinite; the mask holds even then.
    const auto first_allowed = std::ranges::min_element(costs_);
    for (size_t b = end; b-- > first;) {
      for (const int f : schedule_.buckets[b].factors) {
        const double* entries = tables_[table_of_[f]].data() + Offset(f, assignment);
        const size_t stride = Stride(problem_, schedule_.scopes[f], x);
        for (size_t value = 0; value < costs_.size(); ++value) {
          costs_[value] += entries[value * stride];
        }
      }
    }
    return static_cast<int>(std::min_element(first_allowed, costs_.end()) - costs_.begin());
  }

  // Last eliminated first: each variable takes its best value, given those after it.
  void Decode() {
    Assignment& assignment = result_.assignment.emplace();
    assignment.values.assign(problem_.domains.size(), 0);
    absl::flat_hash_map<std::pair<int, size_t>, int> known;  // By a bucket's table and its entry.
    for (size_t end = schedule_.buckets.size(), first = 0; end > 0; end = first) {
      const int x = schedule_.buckets[first = end - 1].variable;
      while (first > 0 && schedule_.buckets[first - 1].variable == x) --first;
      if (first + 1 < end) {
        assignment.values[x] = BestValue(first, end, assignment);
        continue;
      }
      const size_t factor = problem_.terms.size() + first;
      const auto [entry, added] =
          known.try_emplace({table_of_[factor], Offset(factor, assignment)});
      if (added) entry->second = BestValue(first, end, assignment);
      assignment.values[x] = entry->second;
    }
    relaxed_.ChooseOptions(assignment);
  }

  LagrangianProblem relaxed_;
  const Problem& problem_ = relaxed_.problem;
  const Schedule& schedule_;
  ThreadPool& pool_;
  std::vector<int> key_;
  Interner<int> keys_;  // Of the buckets' tables, in their order.
  std::vector<double> costs_;
  // By factor: the terms' tables, and then the buckets'.
  std::deque<std::vector<double>>& tables_ = relaxed_.tables;
  std::vector<int>& table_of_ = relaxed_.table_of;
  int first_bucket_table_ = static_cast<int>(tables_.size());
  LagrangianResult result_;
};

}  // namespace

std::optional<LagrangianResult> Eliminate(LagrangianProblem relaxed, const Schedule& schedule,
                                          ThreadPool& pool,
                                          const std::function<bool()>& should_stop) {
  return Eliminator(std::move(relaxed), schedule, pool).Run(should_stop);
}

}  // namespace shardwright::solver
