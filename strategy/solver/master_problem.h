// The cheapest convex combination of known solutions that stays within the limit: the master
// problem of Dantzig-Wolfe decomposition. Its multipliers are the next ones worth trying, and its
// value is above any bound that multipliers can give. It is a linear programme with a few dozen
// rows.
#pragma once

#include <vector>

#include "strategy/solver/problem.h"

namespace shardwright::solver {

struct MasterSolution {
  std::vector<double> weights;  // By solution.
  Multipliers multipliers;
  double value = 0;  // With the penalty for any excess.
  bool fits = false;
};

// Going over the limit costs `penalty` a unit at the worst step. Only `steps` are constrained at
// first; any other that the combination overfills is added to them.
MasterSolution SolveMasterProblem(const std::vector<const Solution*>& solutions, double limit,
                                  double penalty, std::vector<int>& steps);

}  // namespace shardwright::solver
