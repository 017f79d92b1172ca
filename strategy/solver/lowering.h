// States a Problem as an IntegerProblem, in which only nodes hold memory, each over one interval.
//
// The first nodes are the problem's variables. A term whose usage depends on both its variables, or
// on its option, gets a node that chooses one variable's value together with the usages. Each usage
// then gets a node that chooses its amount. Forbidden costs tie these nodes to those they follow.
#pragma once

#include "absl/status/statusor.h"
#include "strategy/solver/integer_problem.h"
#include "strategy/solver/problem.h"

namespace shardwright::solver {

// Costs are multiplied by `cost_scale` and rounded; usages are rounded up, and the limit down.
// RESOURCE_EXHAUSTED if the edges would have more than `max_entries` costs in all.
absl::StatusOr<IntegerProblem> Lower(const Problem& problem, double cost_scale, double max_entries);

}  // namespace shardwright::solver
