// Finds the fastest plan that fits.
//
// The sweep of conventional layouts (sweep.h) gives a first plan, and shows which micro-batches,
// pipelines and recomputation are promising: the regimes. In each, meshes are taken in order of
// rank, as cost graphs for the solver (mesh_search.h). The best plan so far and its prices on
// memory carry over, so that one pass of elimination dismisses most meshes. Every plan has its
// stages and recomputation chosen (arrange.h) and goes through the evaluator, whose figures are
// reported. What is claimed of the result is decided in verdict.h.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "strategy/baselines.h"
#include "strategy/cost_graph.h"

namespace shardwright {

struct PlannerResult;

struct Progress {
  int meshes_done, mesh_count;
  double best_seconds;  // Infinite until a plan fits.
  // What the search would return if it ended now, with no warning of that. Valid during the report.
  std::function<PlannerResult()> best;
};

struct PlannerOptions {
  bool OutOfTime() const {
    return cancelled() || hurried() || std::chrono::steady_clock::now() >= deadline;
  }
  // For the plan of a search that is out of time.
  std::string StopWarning() const;

  std::optional<Mesh> mesh;  // Of a stage, or with the pipeline's axis before it.
  std::vector<std::string> pins;
  Choices fixed;
  Dialect dialect = Dialect::kAny;
  bool full_sweep = false;
  double gap = 0.005;
  int threads = 1;
  uint64_t seed = 0;
  bool keep_cost_graph = false;
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  // Called from any thread. Ends the search as the deadline does, but even without any plan.
  std::function<bool()> cancelled = [] { return false; };
  // Called from any thread. As if the deadline had come.
  std::function<bool()> hurried = [] { return false; };
  // Called from the planning thread, from the first plan on.
  std::function<void(const Progress&)> on_progress = [](const Progress&) {};
};

enum class PlanStatus : uint8_t { kOptimal, kFeasible, kInfeasible, kUnknown };

// Its times are those of the surrogate (stand_in.h).
struct MeshOutcome {
  Mesh mesh;
  Pipeline pipeline;
  int64_t micro_batches;
  int recomputed_blocks;
  double best_seconds;  // Infinite if no plan that fits was met.
  double lower_bound_seconds;
};

struct PlannerResult {
  PlanStatus status;
  PricedSharding plan;         // If none fits, the one that needs least memory.
  double lower_bound_seconds;  // On the step time of any plan that the options allow.
  double floor_seconds;        // On the step time of any plan.
  int64_t layouts_priced, layouts_pruned;
  std::vector<MeshOutcome> meshes;
  std::vector<Baseline> baselines;
  Warnings warnings;
  // If asked for, and if any mesh was searched: that of the one that gave the best plan.
  std::optional<CostGraph> cost_graph;
};

// The result may point into the job's model.
absl::StatusOr<PlannerResult> FindPlan(const Job& job, const PlannerOptions& options);

}  // namespace shardwright
