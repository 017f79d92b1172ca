#include "strategy/solver/branching.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace shardwright::solver {
namespace {

double WeightedUsage(const Problem& problem, const Assignment& assignment, int term,
                     const Multipliers& multipliers) {
  double sum = 0;
  for (const Usage& usage : assignment.OptionOf(problem, term).usages) {
    sum += MultiplierOf(usage, multipliers) * assignment.Entry(problem, term, usage.table);
  }
  return sum;
}

}  // namespace

std::optional<Restriction> ChooseBranch(const Problem& problem, const Schedule& schedule,
                                        const Restrictions& restrictions,
                                        const Multipliers& multipliers, const Assignment& leading,
                                        const Assignment& rival) {
  using enum Restriction::Subject;
  std::map<std::pair<Restriction::Subject, int>, Restrictions> by_subject;
  for (const Restriction& r : restrictions) by_subject[{r.subject, r.index}].push_back(r);

  std::optional<Restriction> best;
  std::tuple<bool, bool, double> best_score;
  const auto consider = [&](Restriction::Subject subject, int index, bool split, double weight) {
    const bool is_term = subject == kTerm;
    const int choice = is_term ? leading.options[index] : leading.values[index];
    const bool differs = choice != (is_term ? rival.options[index] : rival.values[index]);
    const std::tuple score(split, differs, weight);
    if (best && score <= best_score) return;
    const int size =
        is_term ? static_cast<int>(problem.terms[index].options.size()) : problem.domains[index];
    const Restrictions& own = by_subject[{subject, index}];
    int open = 0;
    for (int c = 0; c < size && open < 2; ++c) {
      open += std::ranges::all_of(own, [&](const Restriction& r) { return r.Allows(c); }) ? 1 : 0;
    }
    if (open < 2) return;
    best = {subject, index, choice, true};
    best_score = score;
  };
  for (const int v : schedule.split) consider(kVariable, v, true, 0);
  for (int t = 0; t < problem.terms.size(); ++t) {
    const double own = WeightedUsage(problem, leading, t, multipliers);
    const double weight =
        &leading == &rival ? own : std::abs(own - WeightedUsage(problem, rival, t, multipliers));
    const Term& term = problem.terms[t];
    consider(kVariable, term.row, false, weight);
    if (term.column != kNoVariable) consider(kVariable, term.column, false, weight);
    if (term.options.size() > 1) consider(kTerm, t, false, weight);
  }
  return best;
}

}  // namespace shardwright::solver
