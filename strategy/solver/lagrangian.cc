#include "strategy/solver/lagrangian.h"

#include <algorithm>
#include <bit>

namespace shardwright::solver {

LagrangianProblem::LagrangianProblem(const Problem& problem, const Multipliers& multipliers,
                                     const Restrictions& restrictions, double grain,
                                     ThreadPool& pool)
    : problem(problem), grain(grain), multipliers_(multipliers) {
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
  for (int t = 0; t < problem.terms.size(); ++t) {
    const Term& term = problem.terms[t];
    key = {problem.domains[term.row], Columns(term), term.row < term.column ? 1 : 0};
    for (int o = 0; o < term.options.size(); ++o) {
      if (!Allowed(t, o)) continue;
      key.push_back(~term.options[o].cost);
      for (const Usage& usage : term.options[o].usages) {
        const double multiplier = MultiplierOf(usage, multipliers_);
        if (multiplier > 0) {
          key.insert(key.end(), {usage.table, std::bit_cast<int64_t>(multiplier)});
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

std::vector<double> LagrangianProblem::RelaxTerm(int t) const {
  const Term& term = problem.terms[t];
  const size_t rows = problem.domains[term.row];
  const size_t columns = Columns(term);
  const bool upright = term.row < term.column;
  std::vector<double> least(rows * columns, kInfinity);
  const auto round_down = [&, per_grain = 1 / grain](double value) {
    const double grains = value * per_grain;
    return grains < 0x1p52 ? static_cast<double>(static_cast<int64_t>(grains)) * grain : value;
  };
  std::vector<double> line(columns);
  std::vector<std::pair<const Table*, double>> addends;
  for (int o = 0; o < term.options.size(); ++o) {
    if (!Allowed(t, o)) continue;
    addends = {{&problem.tables[term.options[o].cost], 1}};
    for (const Usage& usage : term.options[o].usages) {
      const double multiplier = MultiplierOf(usage, multipliers_);
      if (multiplier > 0) addends.emplace_back(&problem.tables[usage.table], multiplier);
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
        entry = std::min(entry, round_down(line[c]));
      }
    }
  }
  return least;
}

void LagrangianProblem::ChooseOptions(Assignment& assignment) const {
  assignment.options.assign(problem.terms.size(), 0);
  for (int t = 0; t < problem.terms.size(); ++t) {
    const auto& options = problem.terms[t].options;
    uint8_t& best = assignment.options[t];
    double least = kInfinity;
    for (int o = 0; options.size() > 1 && o < options.size(); ++o) {
      if (!Allowed(t, o)) continue;
      double cost = assignment.Entry(problem, t, options[o].cost);
      for (const Usage& usage : options[o].usages) {
        cost += MultiplierOf(usage, multipliers_) * assignment.Entry(problem, t, usage.table);
      }
      if (cost < least || !Allowed(t, best)) std::tie(best, least) = std::pair(o, cost);
    }
  }
}

}  // namespace shardwright::solver
