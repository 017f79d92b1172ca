#pragma once

#include <vector>

#include "strategy/solver/portfolio/float_network.h"

namespace shardwright::solver {

// A quick way to a solution that fits, though not a cheap one: raises the multipliers of the steps
// that are over, and lets each variable in turn take its best value, until none is. Returns whether
// that succeeded, and adds to `work`.
bool Repair(const FloatNetwork& floats, std::vector<int>& values, double& work);

}  // namespace shardwright::solver
