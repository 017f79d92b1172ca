// A cost graph as the usual integer programme, solved by HiGHS: a binary variable for each value of
// each variable, and for each term a continuous one for each legal pair of values and option, tied
// to its two ends by marginal constraints.
#pragma once

#include <vector>

#include "strategy/solver/problem.h"

namespace shardwright {

struct HighsOutcome {
  int columns = 0, rows = 0;
  double seconds = 0;  // Of solving alone, without building the programme.
  double cost = kInfinity;
  double bound = 0;
};

// Memory is constrained at `steps` only. Stops at the relative `gap` or at the time limit. HiGHS
// can overrun that by minutes; it is then left running, and the process must end with std::_Exit().
HighsOutcome SolveWithHighs(const solver::Problem& problem, const std::vector<int>& steps,
                            double gap, double time_limit_seconds);

}  // namespace shardwright
