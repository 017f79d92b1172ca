// Finds the fastest layout that fits, of those that a trainer runs as estimated (trainer_space.h).
//
// It is a branch and bound (Land and Doig 1960). A branch is a group of splits, or one split with
// its micro-batches, and its bounds are those of layout_bound.h. Until a layout fits, the search
// goes depth first; then the most promising branch is next. What is left when it stops gives the
// lower bound, so a search that ends has proved its layout the fastest. If none fits, the same
// search looks for the smallest.
#pragma once

#include "costmodel/hardware/mixed_cluster.h"
#include "strategy/planner.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {

// As FindAllocatedPlan. The job's overlap holds only if `options.fixed` has that key, and its
// offload only if the job fixes it. With `options.quick` it reports no progress, and spends less on
// a proof. It starts with the degrees and the `micro` of the layouts in `options.start`.
//
// The result's allocation has the settings that were chosen in its cluster. Its one baseline is the
// plan itself.
absl::StatusOr<PlannerResult> FindTrainerPlan(Trainer trainer, const Job& job, ClusterParts parts,
                                              const PlannerOptions& options);

// The keys `overlap` and, if anything is offloaded, `offload`.
Choices ChosenSettings(const PlannerResult& result);

}  // namespace shardwright
