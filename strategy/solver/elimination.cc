#include "strategy/solver/elimination.h"

#include <algorithm>
#include <bit>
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
  Eliminator(const Problem& problem, const Schedule& schedule, const Prices& prices,
             const Restrictions& restrictions, double grain, ThreadPool& pool)
      : problem_(problem), schedule_(schedule), prices_(prices), grain_(grain), pool_(pool) {
    for (const Restriction& restriction : restrictions) {
      const bool is_term = restriction.subject == Restriction::kTerm;
      std::vector<double>& mask = (is_term ? option_masks_ : value_masks_)[restriction.index];
      mask.resize(is_term ? problem.terms[restriction.index].options.size()
                          : problem.domains[restriction.index]);
      for (int choice = 0; choice < mask.size(); ++choice) {
        if (!restriction.Allows(choice)) mask[choice] = kInfinity;
      }
    }
  }

  std::optional<Elimination> Run(const std::function<bool()>& should_stop) && {
    PriceTerms();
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
  bool Allowed(int term, int option) const {
    const auto mask = option_masks_.find(term);
    return mask == option_masks_.end() || mask->second[option] == 0;
  }

  // The table that `key_` describes, and whether it has yet to be filled.
  std::pair<int, bool> Intern() {
    const auto [entry, added] = known_.try_emplace(key_, tables_.size());
    if (added) tables_.emplace_back();
    return {entry->second, added};
  }

  void PriceTerms() {
    std::vector<int> distinct;
    for (int t = 0; t < problem_.terms.size(); ++t) {
      const Term& term = problem_.terms[t];
      key_ = {-1, problem_.domains[term.row], Columns(term), term.row < term.column ? 1 : 0};
      for (int o = 0; o < term.options.size(); ++o) {
        if (!Allowed(t, o)) continue;
        key_.push_back(~term.options[o].cost);
        for (const Usage& usage : term.options[o].usages) {
          const double price = PriceOf(usage, prices_);
          if (price > 0) key_.insert(key_.end(), {usage.table, std::bit_cast<int64_t>(price)});
        }
      }
      const auto [id, added] = Intern();
      table_of_.push_back(id);
      if (added) distinct.push_back(t);
    }
    pool_.ParallelFor(static_cast<int>(distinct.size()),
                      [&](int i) { tables_[table_of_[distinct[i]]] = PriceTerm(distinct[i]); });
    for (const auto& table : tables_) {
      result_.work += kWorkPerEntry * static_cast<double>(table.size());
    }
  }

  int Columns(const Term& term) const {
    return term.column == kNoVariable ? 1 : problem_.domains[term.column];
  }

  // The least that the term's options come to, row-major over its scope.
  std::vector<double> PriceTerm(int t) const {
    const Term& term = problem_.terms[t];
    const size_t rows = problem_.domains[term.row];
    const size_t columns = Columns(term);
    const bool upright = term.row < term.column;
    std::vector<double> least(rows * columns, kInfinity);
    std::vector<double> line(columns);
    std::vector<std::pair<const Table*, double>> addends;
    for (int o = 0; o < term.options.size(); ++o) {
      if (!Allowed(t, o)) continue;
      addends = {{&problem_.tables[term.options[o].cost], 1}};
      for (const Usage& usage : term.options[o].usages) {
        const double price = PriceOf(usage, prices_);
        if (price > 0) addends.emplace_back(&problem_.tables[usage.table], price);
      }
      for (size_t r = 0; r < rows; ++r) {
        std::ranges::fill(line, 0);
        for (const auto [table, weight] : addends) {
          const double* from = &table->entries[table->rows > 1 ? r * table->columns : 0];
          const size_t stride = table->columns > 1 ? 1 : 0;
          for (size_t c = 0; c < columns; ++c) line[c] += weight * from[c * stride];
        }
        for (size_t c = 0; c < columns; ++c) {
          double& entry = least[upright ? r * columns + c : c * rows + r];
          entry = std::min(entry, RoundDown(line[c]));
        }
      }
    }
    return least;
  }

  double RoundDown(double value) const {
    const double grains = value * per_grain_;
    return grains < 0x1p52 ? static_cast<double>(static_cast<int64_t>(grains)) * grain_ : value;
  }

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
    const auto mask = value_masks_.find(bucket.variable);
    key_ = {std::ssize(variables), mask == value_masks_.end() ? kNoVariable : bucket.variable};
    for (const int v : variables) key_.push_back(problem_.domains[v]);
    for (const int f : bucket.factors) {
      key_.push_back(table_of_[f]);
      for (const int v : variables) {
        key_.push_back(static_cast<int64_t>(Stride(schedule_.scopes[f], v)));
      }
    }
    const auto [id, added] = Intern();
    if (!added) return id;

    std::vector<int> sizes;
    for (const int v : variables) sizes.push_back(problem_.domains[v]);
    std::vector<BucketInput> inputs;
    for (const int f : bucket.factors) {
      inputs.push_back({tables_[table_of_[f]].data()});
      for (const int v : variables) inputs.back().strides.push_back(Stride(schedule_.scopes[f], v));
      result_.work += kWorkPerEntry * static_cast<double>(tables_[table_of_[f]].size());
    }
    if (mask != value_masks_.end()) {
      inputs.push_back({mask->second.data(), std::vector<size_t>(variables.size())});
      inputs.back().strides.back() = 1;
    }
    tables_[id] = MinimizeOver(sizes, inputs, pool_);
    result_.work += static_cast<double>(tables_[id].size()) * (sizes.back() + kWorkPerEntry);
    return id;
  }

  // Last eliminated first: each variable takes its best value, given those after it.
  void Decode() {
    Assignment& assignment = result_.assignment;
    assignment.values.assign(problem_.domains.size(), 0);
    std::vector<double> costs;
    for (auto bucket = schedule_.buckets.rbegin(); bucket != schedule_.buckets.rend();) {
      const int x = bucket->variable;
      costs.assign(problem_.domains[x], 0);
      if (const auto mask = value_masks_.find(x); mask != value_masks_.end()) costs = mask->second;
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
    assignment.options.assign(problem_.terms.size(), 0);
    for (int t = 0; t < problem_.terms.size(); ++t) {
      if (problem_.terms[t].options.size() > 1) assignment.options[t] = BestOption(t);
    }
  }

  uint8_t BestOption(int t) const {
    int best = 0;
    double least = kInfinity;
    for (int o = 0; o < problem_.terms[t].options.size(); ++o) {
      if (!Allowed(t, o)) continue;
      const Option& option = problem_.terms[t].options[o];
      double cost = result_.assignment.Entry(problem_, t, option.cost);
      for (const Usage& usage : option.usages) {
        cost += PriceOf(usage, prices_) * result_.assignment.Entry(problem_, t, usage.table);
      }
      if (cost < least || !Allowed(t, best)) std::tie(best, least) = std::pair(o, cost);
    }
    return static_cast<uint8_t>(best);
  }

  const Problem& problem_;
  const Schedule& schedule_;
  const Prices& prices_;
  double grain_;
  double per_grain_ = 1 / grain_;
  ThreadPool& pool_;
  absl::flat_hash_map<int, std::vector<double>> value_masks_, option_masks_;  // 0 or infinity.
  std::vector<int64_t> key_;
  absl::flat_hash_map<std::vector<int64_t>, int> known_;
  std::deque<std::vector<double>> tables_;
  std::vector<int> table_of_;  // By factor.
  Elimination result_;
};

}  // namespace

std::optional<Elimination> Eliminate(const Problem& problem, const Schedule& schedule,
                                     const Prices& prices, const Restrictions& restrictions,
                                     double grain, ThreadPool& pool,
                                     const std::function<bool()>& should_stop) {
  return Eliminator(problem, schedule, prices, restrictions, grain, pool).Run(should_stop);
}

}  // namespace shardwright::solver
