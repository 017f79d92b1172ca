#include "strategy/solver/elimination.h"

#include <algorithm>
#include <deque>

#include "absl/container/flat_hash_map.h"
#include "strategy/solver/bucket.h"

namespace shardwright::solver {
namespace {

// What a table entry and a factor's bookkeeping take, against one min-plus operation.
constexpr double kWorkPerEntry = 20;
constexpr double kWorkPerFactor = 4000;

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
