#pragma once

#include <vector>

#include "strategy/solver/wide/field.h"

namespace shardwright::solver {

// A quick way to a solution that fits, though not a cheap one: raises the prices of the steps that
// are over, and lets each variable in turn take its best value, until none is. Returns whether that
// succeeded, and adds to `work`.
bool Repair(const Field& field, std::vector<int>& values, double& work);

}  // namespace shardwright::solver
