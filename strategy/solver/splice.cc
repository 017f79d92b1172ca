#include "strategy/solver/splice.h"

#include <algorithm>

namespace shardwright::solver {

Splicer::Splicer(const Problem& problem) : problem_(problem), terms_of_(problem.domains.size()) {
  for (int t = 0; t < problem.terms.size(); ++t) {
    const Term& term = problem.terms[t];
    terms_of_[term.row].push_back(t);
    if (term.column != kNoVariable) terms_of_[term.column].push_back(t);
  }
}

void Splicer::Take(const Assignment& head, int variable, Assignment& current) const {
  current.values[variable] = head.values[variable];
  for (const int t : terms_of_[variable]) {
    if (std::max(problem_.terms[t].row, problem_.terms[t].column) == variable) {
      current.options[t] = head.options[t];
    }
  }
}

// The last variable to take from `head`, or kNoVariable if no cut will do.
int Splicer::BestCut(const Solution& head, const Solution& tail, const std::vector<int>& steps,
                     double cutoff) const {
  Assignment current = tail.assignment;
  double cost = tail.cost;
  int forbidden = 0;
  std::vector<double> loads(steps.size());
  for (size_t k = 0; k < steps.size(); ++k) loads[k] = tail.loads[steps[k]];
  const auto count = [&](int variable, int sign) {
    for (const int t : terms_of_[variable]) {
      const Option& option = current.OptionOf(problem_, t);
      const double own = current.Entry(problem_, t, option.cost);
      if (own == kInfinity) forbidden += sign;
      if (own < kInfinity) cost += sign * own;
      for (const Usage& usage : option.usages) {
        for (size_t k = 0; k < steps.size(); ++k) {
          if (steps[k] < usage.begin || steps[k] >= usage.end) continue;
          loads[k] += sign * usage.scale * current.Entry(problem_, t, usage.table);
        }
      }
    }
  };
  int best = kNoVariable;
  for (int v = 0; v < terms_of_.size(); ++v) {
    const auto same_option = [&](int t) {
      return current.options[t] == head.assignment.options[t];
    };
    if (current.values[v] == head.assignment.values[v] &&
        std::ranges::all_of(terms_of_[v], same_option)) {
      continue;
    }
    count(v, -1);
    Take(head.assignment, v, current);
    count(v, 1);
    if (forbidden == 0 && cost < cutoff && *std::ranges::max_element(loads) <= problem_.limit) {
      cutoff = cost;
      best = v;
    }
  }
  return best;
}

std::optional<Solution> Splicer::Best(const Solution& head, const Solution& tail,
                                      double cutoff) const {
  // Cuts are tried against a few time steps. One that overfills another step adds it, so many
  // times.
  constexpr int kMaxRounds = 8;
  std::vector<int> steps = {head.peak_step, tail.peak_step};
  for (int round = 0; round < kMaxRounds; ++round) {
    const int cut = BestCut(head, tail, steps, cutoff);
    if (cut == kNoVariable) break;
    Assignment joined = tail.assignment;
    for (int v = 0; v <= cut; ++v) Take(head.assignment, v, joined);
    Solution solution(problem_, std::move(joined));
    if (solution.peak() <= problem_.limit) return solution;
    steps.push_back(solution.peak_step);
  }
  return std::nullopt;
}

}  // namespace shardwright::solver
