// What reducing does to usages and time steps.
#pragma once

#include "strategy/solver/reduce/contraction.h"

namespace shardwright::solver {

// Gives `contracted` its pieces and capacities. What a variable holds whatever its value comes off
// the capacities.
void ContractUsages(const Network& old, const Contraction& contraction, Network& contracted);

// Drops the steps that no assignment overfills, and those that fit whenever a neighbour does.
// Capacities are first rounded down to the greatest common divisor of the usages.
void DropSlackSteps(Network& network);

}  // namespace shardwright::solver
