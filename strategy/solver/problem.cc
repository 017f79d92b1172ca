#include "strategy/solver/problem.h"

#include <algorithm>
#include <numeric>

namespace shardwright::solver {

Solution::Solution(const Problem& problem, Assignment given)
    : assignment(std::move(given)), loads(problem.steps + 1) {
  for (int term = 0; term < problem.terms.size(); ++term) {
    const Option& option = assignment.OptionOf(problem, term);
    cost += assignment.Entry(problem, term, option.cost);
    for (const Usage& usage : option.usages) {
      const double amount = usage.scale * assignment.Entry(problem, term, usage.table);
      loads[usage.begin] += amount;
      loads[usage.end] -= amount;
    }
  }
  loads.pop_back();
  std::partial_sum(loads.begin(), loads.end(), loads.begin());
  peak_step = static_cast<int>(std::ranges::max_element(loads) - loads.begin());
}

double MultiplierOf(const Usage& usage, const Multipliers& multipliers) {
  double sum = 0;
  for (const Multiplier& multiplier : multipliers) {
    if (multiplier.step >= usage.begin && multiplier.step < usage.end) sum += multiplier.value;
  }
  return sum * usage.scale;
}

}  // namespace shardwright::solver
