// The operator-level search on one mesh, for given micro-batches, pipeline and recomputation.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "strategy/intra_op/cost_graph.h"
#include "strategy/solver/solver.h"
#include "strategy/space/workload.h"

namespace shardwright {

inline constexpr double kWorkPerEvaluatedOp = 1e5;  // In the solver's units.

// What the surrogate takes every layer to do, beyond what its configuration says.
enum class Savings : uint8_t {
  kAsGiven,
  kOffloadedActivations,
  kRecomputation,
  kOffloadedState,  // And its activations.
};

// A change to the surrogate, which leads the solver to other plans.
struct Bias {
  // Each launch costs this many times what it takes the host. That finds plans with fewer of them.
  double host_weight = 0;
  double hiding = 1;         // As in Surrogate.
  double link_slowness = 1;  // Of the network, or of the links in a node if a stage has no other.
  double memory_share = 1;   // Of the limit.
  Savings savings = Savings::kAsGiven;
  std::optional<int64_t> zero, replicate, tp, cp, ep;  // As if they were fixed.

  bool operator==(const Bias&) const = default;
};

// What the operator-level search takes as given.
struct ParallelConfig {
  std::shared_ptr<const Model> model;  // Of one micro-batch.
  // The cuts, recomputation and offload are chosen again afterwards.
  Staging staging;
  Bias bias;

  bool bounds() const { return bias == Bias{}; }  // Whether its costs are the surrogate's.
  bool operator==(const ParallelConfig& other) const {
    return model->micro_batches == other.model->micro_batches &&
           staging.pipeline == other.staging.pipeline &&
           staging.RecomputedBlocks() == other.staging.RecomputedBlocks() &&
           staging.offload.empty() == other.staging.offload.empty() && bias == other.bias;
  }
};

struct MeshAttempt {
  std::optional<EvaluatedSharding> plan;  // Only if it may be the best so far.
  double objective = kInfinity;           // The surrogate's seconds, as is the bound.
  double bound = 0;
  solver::Multipliers multipliers;
  bool exact = true;
  bool few_runs = false;
  double work = 0;
};

struct Proposal {
  std::optional<Sharding> sharding;  // With the configuration's staging.
  solver::Multipliers multipliers;
  double work = 0;
};

// Thread-safe.
class MeshSearch {
 public:
  MeshSearch(const Workload& workload, const Pins& pins, const Choices& fixed, ThreadPool& pool,
             StopCheck should_stop = NeverStop)
      : workload_(workload),
        pins_(pins),
        fixed_(fixed),
        pool_(pool),
        should_stop_(std::move(should_stop)) {}

  // Whether the surrogate is the step time itself, and its memory the evaluator's.
  bool IsExact(const ParallelConfig& config) const;

  // These fail as BuildCostGraph does. The cutoff is in the surrogate's seconds, and
  // `batch_axes` is as in Space.
  absl::StatusOr<CostGraph> Build(const ParallelConfig& config, const MeshChoice& mesh,
                                  int batch_axes = 0) const;
  absl::StatusOr<MeshAttempt> Fastest(const ParallelConfig& config, const MeshChoice& mesh,
                                      int batch_axes, solver::SolveOptions options) const;
  // The solver's answer, if it has one. It is not evaluated.
  Proposal Propose(const ParallelConfig& config, const MeshChoice& mesh, int batch_axes,
                   solver::SolveOptions options) const;
  // Its plan does not depend on the job's limit, unless it fits.
  absl::StatusOr<MeshAttempt> Smallest(const ParallelConfig& config, const MeshChoice& mesh,
                                       const solver::SolveOptions& options) const;

  // The sharding with the best cuts and recomputation for it, evaluated. Adds to `work`.
  absl::StatusOr<EvaluatedSharding> Partitioned(const ParallelConfig& config, Sharding sharding,
                                                double& work) const;

 private:
  const Workload& workload_;
  const Pins& pins_;
  const Choices& fixed_;
  ThreadPool& pool_;
  StopCheck should_stop_;
};

}  // namespace shardwright
