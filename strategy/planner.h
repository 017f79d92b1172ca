// Finds the fastest plan that fits.
//
// The sweep of conventional layouts (sweep.h) gives a first plan, and shows which configurations
// and meshes are promising. Each such pair is a cost graph for the solver (mesh_search.h), and the
// search climbs from the best to their neighbours (waves.h). The best plan so far and its
// multipliers on memory carry over, so that one pass of elimination dismisses most meshes. Every
// plan has its stages and recomputation chosen (stage_partitioning.h) and goes through the
// evaluator, whose numbers are reported. What is claimed of the result is decided in
// search_result.h.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "strategy/baselines/baselines.h"
#include "strategy/baselines/conventional.h"
#include "strategy/intra_op/cost_graph.h"

namespace shardwright {

struct DeviceAllocation;
struct PlannerResult;

struct Progress {
  int meshes_done, mesh_count;
  double best_seconds;  // Infinite until a plan fits.
  // What the search would return if it ended now, with no StopReason. Valid during the report.
  std::function<PlannerResult()> best;
};

enum class StopReason : uint8_t { kNone, kDeadline, kHurried, kCancelled };

struct PlannerOptions {
  StopReason ReasonToStop() const {
    if (cancelled()) return StopReason::kCancelled;
    if (hurried()) return StopReason::kHurried;
    return std::chrono::steady_clock::now() >= deadline ? StopReason::kDeadline : StopReason::kNone;
  }
  bool OutOfTime() const { return ReasonToStop() != StopReason::kNone; }

  std::optional<Mesh> mesh;  // Of a stage, or with the pipeline's axis before it.
  std::vector<std::string> pins;
  Choices fixed;
  TargetFramework framework = TargetFramework::kAny;
  bool full_sweep = false;
  double gap = 0.005;
  int threads = 1;
  uint64_t seed = 0;
  bool keep_cost_graph = false;
  // The step of a plan that is known elsewhere. What cannot beat it need not be searched.
  double known_seconds = kInfinity;
  // Only conventional layouts, with their best stages and recomputation, if one of those fits.
  bool quick = false;
  // For one point of a series, which needs no baselines and no bound: the work that its solver may
  // take once a plan fits, of which a core does about 10^10 a second.
  std::optional<double> point_budget;
  // The seeds of a point with more memory. If a layout near them fits, or a plan is known, there is
  // no sweep.
  std::vector<LayoutSpec> start;
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  // Called from any thread. Ends the search as the deadline does, but even without any plan.
  std::function<bool()> cancelled = [] { return false; };
  // Called from any thread. As if the deadline had come.
  std::function<bool()> hurried = [] { return false; };
  // Called from the planning thread, from the first plan on.
  std::function<void(const Progress&)> on_progress = [](const Progress&) {};
};

enum class PlanStatus : uint8_t { kOptimal, kFeasible, kInfeasible, kUnknown };

// Its times are those of the surrogate (surrogate.h).
struct MeshOutcome {
  Mesh mesh;
  Pipeline pipeline;
  int64_t micro_batches;
  int recomputed_blocks;
  double best_seconds;  // Infinite if no plan that fits was met.
  double lower_bound_seconds;
};

// What a search left undone, and what is wasteful in its plan.
struct SearchCaveats {
  StopReason stopped = StopReason::kNone;
  std::vector<IdleAxis> idle_axes;
  absl::Status micro_batching;              // If no plan fits: why the batch cannot run in parts.
  bool host_bound = false;                  // Much of the step waits for kernel launches.
  int64_t unreached_layouts = 0;            // Conventional ones.
  std::vector<std::string> skipped_meshes;  // Too large to search.
  bool gap_left_open = false;               // On a graph too wide for exact search.
  // If the search was limited so: the most runs of adjacent axes for an operator, and for the mesh.
  std::optional<int> operator_runs, mesh_runs;
};

struct PlannerResult {
  PlanStatus status;
  EvaluatedSharding plan;      // If none fits, the one that needs least memory.
  double lower_bound_seconds;  // On the step time of any plan that the options allow.
  double floor_seconds;        // On the step time of any plan.
  int64_t layouts_evaluated, layouts_pruned;
  std::vector<MeshOutcome> meshes;
  std::vector<Baseline> baselines;
  std::vector<LayoutSpec> seeds;  // The best first.
  SearchCaveats caveats;
  // If asked for, and if any mesh was searched: that of the one that gave the best plan.
  std::optional<CostGraph> cost_graph;
  std::shared_ptr<const DeviceAllocation>
      allocation;  // From FindAllocatedPlan: the plan's devices.
};

// The result may point into the job's model.
absl::StatusOr<PlannerResult> FindPlan(const Job& job, const PlannerOptions& options);

}  // namespace shardwright
