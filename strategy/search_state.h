// What a search has found so far.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "strategy/baselines.h"
#include "strategy/regimes.h"
#include "strategy/step_bound.h"

namespace shardwright {

struct Candidate {
  MeshChoice mesh;
  bool visited = false, searched = false;
  double objective = kInfinity;
  double bound = 0;
  double work = 0;  // Of its last search.
};

// A regime, and how its search stands.
struct Campaign {
  Regime regime;
  std::vector<Candidate> candidates;
  solver::Prices prices;
  double objective = kInfinity;
  double seconds = kInfinity;  // Of its best plan.
};

struct SearchState {
  double BestSeconds() const;  // Infinite until a plan fits.
  // Whether the best plan has the campaign's micro-batches and pipeline.
  bool Leads(const Campaign& campaign) const;
  double Objective()
      const;  // The least stand-in of those that lead, or BestSeconds() if that is less.

  // The campaign's meshes of that rank, in the order in which to search them.
  std::vector<Candidate*> ByPromise(Campaign& campaign, int rank, const Cluster& cluster) const;

  StepBound bound;
  Sweep sweep;
  std::vector<Baseline> baselines;
  std::deque<Campaign> campaigns;
  std::optional<PricedSharding> best;  // If none fits, the one that needs least memory.
  bool wide = false;                   // Some mesh was not searched exactly.
  bool few_runs = false;
  std::vector<std::string> too_large;  // Meshes that were skipped.
};

// Of a searched mesh. Four are searched only if the user gives exactly those.
int MostSearchedAxes(const std::optional<Mesh>& given);

}  // namespace shardwright
