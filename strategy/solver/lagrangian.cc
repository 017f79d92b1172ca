#include "strategy/solver/lagrangian.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "strategy/solver/table_sums.h"

namespace shardwright::solver {

LagrangianProblem::LagrangianProblem(const Problem& problem, const Multipliers& multipliers,
                                     const Restrictions& restrictions, double grain,
                                     ThreadPool& pool)
    : problem(problem),
      grain(grain),
      multipliers_(multipliers),
      multipliers_before_(problem.steps + 1) {
  for (const Multiplier& multiplier : multipliers) ++multipliers_before_[multiplier.step + 1];
  std::partial_sum(multipliers_before_.begin(), multipliers_before_.end(),
                   multipliers_before_.begin());
  for (const Restriction& restriction : restrictions) {
    const bool is_term = restriction.subject == Restriction::kTerm;
    std::vector<double>& mask = (is_term ? option_masks_ : value_masks_)[restriction.index];
    mask.resize(is_term ? problem.terms[restriction.index].options.size()
                        : problem.domains[restriction.index]);
    for (int choice = 0; choice < mask.size(); ++choice) {
      if (!restriction.Allows(choice)) mask[choice] = kInfinity;
    }
  }

  absl::flat_hash_map<std::vector<int64_t>, int> known;
  std::vector<int64_t> key;
  std::vector<int> distinct;
  table_of.reserve(problem.terms.size());
  for (int t = 0; t < problem.terms.size(); ++t) {
    const Term& term = problem.terms[t];
    key = {problem.domains[term.row], Columns(term), term.row < term.column ? 1 : 0};
    for (int o = 0; o < term.options.size(); ++o) {
      if (!Allowed(t, o)) continue;
      key.push_back(~term.options[o].cost);
      for (const Usage& usage : term.options[o].usages) {
        const double multiplier = WeightOf(usage);
        if (multiplier > 0) {
          key.push_back(usage.table);
          key.push_back(std::bit_cast<int64_t>(multiplier));
        }
      }
    }
    const auto [entry, added] = known.try_emplace(key, distinct.size());
    table_of.push_back(entry->second);
    if (added) distinct.push_back(t);
  }
  tables.resize(distinct.size());
  pool.ParallelFor(static_cast<int>(distinct.size()),
                   [&](int i) { tables[i] = RelaxTerm(distinct[i]); });
}

const std::vector<double>* LagrangianProblem::Mask(int variable) const {
  const auto mask = value_masks_.find(variable);
  return mask == value_masks_.end() ? nullptr : &mask->second;
}

bool LagrangianProblem::Allowed(int term, int option) const {
  const auto mask = option_masks_.find(term);
  return mask == option_masks_.end() || mask->second[option] == 0;
}

int LagrangianProblem::Columns(const Term& term) const {
  return term.column == kNoVariable ? 1 : problem.domains[term.column];
}

double LagrangianProblem::WeightOf(const Usage& usage) const {
  const bool any = multipliers_before_[usage.begin] < multipliers_before_[usage.end];
  return any ? MultiplierOf(usage, multipliers_) : 0;
}

std::vector<double> LagrangianProblem::RelaxTerm(int t) const {
  const Term& term = problem.terms[t];
  // A single column is summed as a row.
  const bool flat = Columns(term) == 1;
  const size_t rows = flat ? 1 : problem.domains[term.row];
  const size_t columns = flat ? problem.domains[term.row] : Columns(term);
  std::vector<double> least(rows * columns, kInfinity);
  absl::InlinedVector<Addend, 16> addends;
  const auto add = [&](TableId id, double weight) {
    const Table& table = problem.tables[id];
    const size_t down = table.rows > 1 ? table.columns : 0;
    const size_t across = table.columns > 1 ? 1 : 0;
    addends.push_back({table.entries.data(), down, flat ? down : across, weight});
  };
  for (int o = 0; o < term.options.size(); ++o) {
    if (!Allowed(t, o)) continue;
    addends.clear();
    add(term.options[o].cost, 1);
    for (const Usage& usage : term.options[o].usages) {
      if (const double multiplier = WeightOf(usage); multiplier > 0) add(usage.table, multiplier);
    }
    LowerToSum(addends, grain, rows, columns, least.data());
  }
  if (rows == 1 || term.row < term.column) return least;
  std::vector<size_t> starts(columns);
  std::iota(starts.begin(), starts.end(), 0);
  std::vector<double> transposed(least.size());
  AddRows(least.data(), starts, columns, rows, transposed.data(), rows);
  return transposed;
}

uint8_t LagrangianProblem::BestOption(const Assignment& assignment, int t) const {
  const auto& options = problem.terms[t].options;
  uint8_t best = 0;
  double least = kInfinity;
  for (int o = 0; o < options.size(); ++o) {
    if (!Allowed(t, o)) continue;
    double cost = assignment.Entry(problem, t, options[o].cost);
    for (const Usage& usage : options[o].usages) {
      cost += WeightOf(usage) * assignment.Entry(problem, t, usage.table);
    }
    if (cost < least || !Allowed(t, best)) std::tie(best, least) = std::pair(o, cost);
  }
  return best;
}

void LagrangianProblem::ChooseOptions(Assignment& assignment) const {
  assignment.options.assign(problem.terms.size(), 0);
  absl::flat_hash_map<std::array<int, 3>, uint8_t> known;  // By table and values.
  for (int t = 0; t < problem.terms.size(); ++t) {
    const Term& term = problem.terms[t];
    if (term.options.size() == 1) continue;
    if (option_masks_.contains(t)) {
      assignment.options[t] = BestOption(assignment, t);
      continue;
    }
    const int column = term.column == kNoVariable ? 0 : assignment.values[term.column];
    const auto [entry, added] =
        known.try_emplace(std::array{table_of[t], assignment.values[term.row], column});
    if (added) entry->second = BestOption(assignment, t);
    assignment.options[t] = entry->second;
  }
}

}  // namespace shardwright::solver
