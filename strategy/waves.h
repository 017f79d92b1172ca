// Searches meshes a few at a time, within a budget, and records what they give.
#pragma once

#include "strategy/planner.h"
#include "strategy/search/search_state.h"

namespace shardwright {

// All arguments must outlive it.
class WaveRunner {
 public:
  WaveRunner(const Workload& workload, const PlannerOptions& options, const MeshSearch& search,
             ThreadPool& pool, SearchState& found)
      : workload_(workload), options_(options), search_(search), pool_(pool), found_(found) {}

  // Without any plan to return, the search goes on whatever the time.
  bool ShouldStop() const { return found_.best ? options_.OutOfTime() : options_.cancelled(); }
  double ToBeat() const { return std::min(found_.BestSeconds(), options_.known_seconds); }
  // Why the first mesh that could not be searched was refused.
  const absl::Status& first_refusal() const { return first_refusal_; }

  // If `lean`, the outer axes of a large mesh only split the batch.
  absl::Status Fastest(const Wave& wave, bool lean, double branching_budget);
  // Offers the plan that needs least memory on that mesh.
  absl::Status Smallest(const ParallelConfig& config, const MeshChoice& mesh);

 private:
  solver::SolveOptions SolveOptions() const;
  solver::SolveOptions OptionsFor(const ConfigSearch& config_search, size_t wave_size,
                                  double branching_budget) const;
  // Keeps a reason for which a mesh was not searched; any other failure is returned.
  absl::Status Note(const absl::Status& status, const MeshChoice& mesh);
  void Record(ConfigSearch& config_search, Candidate& candidate, const MeshAttempt& attempt,
              bool branched);

  const Workload& workload_;
  const PlannerOptions& options_;
  const MeshSearch& search_;
  ThreadPool& pool_;
  SearchState& found_;
  absl::Status first_refusal_;
};

// The search climbs on from plans that come this near to the best.
inline constexpr double kNearTheBest = 1.02;

}  // namespace shardwright
