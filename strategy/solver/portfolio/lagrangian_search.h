// The portfolio search for a relaxed problem that is too wide for elimination.
#pragma once

#include "strategy/solver/lagrangian.h"
#include "strategy/solver/portfolio/search.h"

namespace shardwright::solver {

// The gap and the `cutoff` are on the relaxed cost less `offset`. No assignment is returned if none
// below the cutoff was found.
LagrangianResult SearchLagrangian(const LagrangianProblem& relaxed, double offset, double cutoff,
                                  const SearchOptions& options, ThreadPool& pool);

}  // namespace shardwright::solver
