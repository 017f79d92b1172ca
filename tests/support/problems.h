// Seeded problems for the solver, and their optima by exhaustive search.
#pragma once

#include <optional>

#include "strategy/solver/integer_problem.h"
#include "strategy/solver/problem.h"
#include "tests/support/expect.h"

namespace shardwright::solver {

// Up to six variables, with options, and with usage on edges.
Problem RandomProblem(Random& random, int edges_per_variable);
// Sets a limit that often binds, and returns the optimum under it.
double SetLimit(Problem& problem, Random& random);

// Up to seven nodes, with ties, forbidden costs, separable, repeated and looping edges, and empty
// intervals. Some have negative numbers, or numbers that a double cannot hold.
IntegerProblem RandomIntegerProblem(Random& random);
// A grid of `side` by `side` nodes under a limit that binds, too large for exhaustive search.
IntegerProblem Grid(Random& random, int side, int strategies);

// Evaluated apart from the solver's own code. Nothing if the assignment does not fit.
std::optional<Exact> CheckedCost(const IntegerProblem& problem, const std::vector<int>& assignment);
std::optional<Exact> Optimum(const IntegerProblem& problem);

}  // namespace shardwright::solver
