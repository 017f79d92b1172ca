// A job on one mesh, as a problem for the solver.
//
// There is a variable for each operator's strategy, each parameter's stored layout, each shared
// value's held layout, and each output's ending. A term joins the two ends of each change of
// layout. Backward costs are charged to these same forward variables, which keeps the graph narrow.
// Time steps are the operators going forward, and then going backward.
#pragma once

#include <functional>
#include <vector>

#include "base/thread_pool.h"
#include "costmodel/job.h"
#include "strategy/solver/problem.h"
#include "strategy/space.h"

namespace shardwright {

struct CostGraph {
  // The decisions that a solution stands for, on the searched mesh.
  Sharding Decode(const Model& model, const solver::Assignment& assignment) const;

  Mesh mesh;
  bool few_runs = false;    // Whether Space::max_runs left anything out.
  solver::Problem problem;  // Seconds and bytes.
  double work = 0;          // To build it, in the solver's units.

  // What the variables and options mean.
  struct Domain {
    int variable = solver::kNoVariable;
    int list = 0;  // An index into `strategies` or `layouts`.
  };
  struct ValueTerms {
    Domain source, held;
    int to_held = -1;  // A term; its option 1, if it has one, regathers.
    std::vector<int> to_use;
  };
  std::vector<std::vector<Strategy>> strategies;
  std::vector<std::vector<Layout>> layouts;
  std::vector<Domain> ops, outputs;
  std::vector<ValueTerms> values;
};

// INVALID_ARGUMENT if a pin cannot hold; RESOURCE_EXHAUSTED if the tables would be too large.
absl::StatusOr<CostGraph> BuildCostGraph(const Job& job, const Space& space, ThreadPool& pool);

}  // namespace shardwright
