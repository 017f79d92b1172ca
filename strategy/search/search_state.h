// What a search has found so far.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "strategy/baselines/baselines.h"
#include "strategy/search/mesh_moves.h"
#include "strategy/search/parallel_configs.h"
#include "strategy/search/step_bound.h"

namespace shardwright {

struct Candidate {
  MeshChoice mesh;
  double promise = kInfinity;  // A step time that it may come near, once there is a sign of one.
  bool visited = false, searched = false;
  int batch_axes = 0;    // Of its last search, as in Space.
  bool whole = false;    // Its bound is for all its strategies.
  bool limited = false;  // Its bound may rest on the memory limit.
  double objective = kInfinity;
  double bound = 0;
  double work = 0;  // Of its last search.
};

// A configuration, and how its search stands.
struct ConfigSearch {
  ParallelConfig config;
  std::vector<Candidate> candidates;
  solver::Multipliers multipliers;
  double objective = kInfinity;
  double seconds = kInfinity;  // Of its best plan, or of the one that suggested it.
  double slack = 1;            // Its surrogate may overstate a plan's step by this factor.

  // Gives those of its meshes that promise, if it is better than theirs.
  void Want(const std::vector<MeshSizes>& meshes, double promise);
};

using Wave = std::vector<std::pair<ConfigSearch*, Candidate*>>;

struct SearchState {
  void Offer(const EvaluatedSharding& plan) {
    if (!best || plan.Beats(*best)) best = plan;
    if (refines && plan.evaluation.fits) met.push_back(plan);
  }
  double BestSeconds() const;  // Infinite until a plan fits.
  // Whether the best plan has the configuration's micro-batches and pipeline.
  bool Leads(const ConfigSearch& config_search) const;
  // The least surrogate of those that lead, or BestSeconds() if that is less.
  double Objective() const;

  // A few meshes to search at once, the most promising first: of those that promise at most
  // `seconds`; or with no `seconds`, of all that have not been searched in full. A biased
  // configuration has only the meshes that were asked for.
  Wave NextWave(std::optional<double> seconds);
  // The meshes next to `sizes`, but for those that have been searched with the configuration's
  // micro-batches and ranks, and those that its batch would fill worse.
  std::vector<MeshSizes> NewNeighbours(const ParallelConfig& config, const MeshSizes& sizes,
                                       int64_t node) const;
  // Whether the bound leaves room for a step of `seconds` in the configuration.
  bool MayReach(const ParallelConfig& config, double seconds) const;

  StepBound bound;
  Sweep sweep;
  std::vector<Baseline> baselines;
  std::vector<Seed> seeds;  // Fastest first.
  std::deque<ConfigSearch> config_searches;
  std::optional<EvaluatedSharding> best;  // If none fits, the one that needs least memory.
  bool refines = false;                   // The search will end on the simulator,
  std::vector<EvaluatedSharding> met;     // and start that from these.
  bool wide = false;                      // Some mesh was not searched exactly.
  bool few_runs = false;
  double work = 0, budget = 0;         // Of the solver, in its units.
  std::vector<std::string> too_large;  // Meshes that were skipped.
};

// Of a searched mesh. Four are searched only if the user gives exactly those.
int MostSearchedAxes(const std::optional<Mesh>& given);

}  // namespace shardwright
