// Runs the planner so that its caller can leave on time.
//
// The planner looks at the clock often, but not within one pass over the model, which takes
// seconds on a very large graph. So it runs on a thread of its own. If it is slow to stop, the
// caller takes the best plan that it has reported, and leaves it to end by itself.
#pragma once

#include <memory>

#include "strategy/planner.h"
#include "strategy/prepared_job.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {

// As FindAllocatedPlan, or for a trainer as FindTrainerPlan. But `on_progress` is called on the
// calling thread, and none of the options' functions is called once this has returned. The result
// points into the job's model.
absl::StatusOr<PlannerResult> FindPlanOnTime(std::shared_ptr<const PreparedJob> job,
                                             const PlannerOptions& options,
                                             std::optional<Trainer> trainer);

// The same for work that has nothing to show until it ends: nothing, if it is left. It must own all
// that it reads.
std::optional<absl::StatusOr<std::string>> WriteOnTime(
    std::function<absl::StatusOr<std::string>()> write, const StopCheck& out_of_time);

// Whether work that its caller has left is still running.
bool SearchIsLeftRunning();

}  // namespace shardwright
