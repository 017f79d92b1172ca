#include "strategy/solver/master_problem.h"

#include <algorithm>

#include "strategy/solver/simplex.h"

namespace shardwright::solver {
namespace {

// Each step with a multiplier sets the layers before it apart from those after, which defeats
// memoisation.
constexpr size_t kMaxSteps = 32;
constexpr double kFitTolerance = 1e-10;

using Row = Simplex::Row;

// In dual form: the multipliers that make the cheapest relaxed solution dearest.
MasterSolution SolveOnSteps(const std::vector<const Solution*>& solutions, double limit,
                            double penalty, const std::vector<int>& steps) {
  const double cost_unit = solutions[0]->cost > 0 ? solutions[0]->cost : 1;
  const double usage_unit = std::max(limit, 1.0);
  std::vector<Row> rows;
  for (const Solution* solution : solutions) {
    Row& row = rows.emplace_back(Row{1});
    for (const int step : steps) row.push_back((limit - solution->loads[step]) / usage_unit);
    row.push_back(solution->cost / cost_unit);
  }
  Row& cap = rows.emplace_back(steps.size() + 2, 1);
  cap.front() = 0;
  cap.back() = penalty * usage_unit / cost_unit;
  const Simplex simplex(std::move(rows));

  MasterSolution master{.value = simplex.Primal(0) * cost_unit};
  for (size_t i = 0; i < solutions.size(); ++i) master.weights.push_back(simplex.Dual(i));
  for (size_t k = 0; k < steps.size(); ++k) {
    const double multiplier = simplex.Primal(k + 1) * cost_unit / usage_unit;
    if (multiplier > 0) master.multipliers.push_back({steps[k], multiplier});
  }
  return master;
}

}  // namespace

MasterSolution SolveMasterProblem(const std::vector<const Solution*>& solutions, double limit,
                                  double penalty, std::vector<int>& steps) {
  while (true) {
    MasterSolution master = SolveOnSteps(solutions, limit, penalty, steps);
    std::vector<double> loads(solutions[0]->loads.size());
    for (size_t i = 0; i < solutions.size(); ++i) {
      if (master.weights[i] == 0) continue;
      for (size_t s = 0; s < loads.size(); ++s) {
        loads[s] += master.weights[i] * solutions[i]->loads[s];
      }
    }
    const auto worst = static_cast<int>(std::ranges::max_element(loads) - loads.begin());
    master.fits = loads[worst] <= limit * (1 + kFitTolerance);
    if (master.fits || steps.size() >= kMaxSteps || std::ranges::count(steps, worst) > 0) {
      return master;
    }
    steps.push_back(worst);
  }
}

}  // namespace shardwright::solver
