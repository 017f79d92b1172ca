// Finds the fastest plan that fits.
//
// Meshes are taken in order of rank, each as a cost graph for the solver. The best plan so far and
// its prices on memory carry over, so that one pass of elimination dismisses most meshes. Every
// plan goes through the evaluator, whose figures are the ones reported.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "strategy/baselines.h"
#include "strategy/cost_graph.h"

namespace shardwright {

struct Progress {
  int meshes_done, mesh_count;
  double best_seconds;  // Infinite until a plan fits.
};

struct PlannerOptions {
  std::optional<Mesh> mesh;
  std::vector<std::string> pins;
  double gap = 0.005;
  int threads = 1;
  uint64_t seed = 0;
  bool keep_cost_graph = false;
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  // Called from any thread. Ends the search as the deadline does, but even without any plan.
  std::function<bool()> cancelled = [] { return false; };
  // Called from the planning thread, once there is a plan to return.
  std::function<void(const Progress&)> on_progress = [](const Progress&) {};
};

enum class PlanStatus : uint8_t { kOptimal, kFeasible, kInfeasible, kUnknown };

struct MeshOutcome {
  Mesh mesh;
  double best_seconds;  // Infinite if no plan that fits was met.
  double lower_bound_seconds;
};

struct PlannerResult {
  PlanStatus status;
  PricedSharding plan;  // If none fits, the one that needs least memory.
  double objective_seconds;
  double lower_bound_seconds;  // Over every mesh, searched or not.
  std::vector<MeshOutcome> meshes;
  std::vector<Baseline> baselines;
  Warnings warnings;
  // If asked for, and if any mesh was searched: that of the one that gave the best plan.
  std::optional<CostGraph> cost_graph;
};

absl::StatusOr<PlannerResult> FindPlan(const Job& job, const PlannerOptions& options);

}  // namespace shardwright
