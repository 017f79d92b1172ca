// Holds a plan's layout against a trainer's constraints, which are in strategy/trainers/.
#pragma once

#include "formats/export/trainer_job.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {

// Of the plan's model, under the job's runtime. A plan without its graph tells only a few.
absl::StatusOr<JobFacts> FactsOf(const TrainerJob& job);

// CheckRuns, with the layout in its error.
absl::Status CheckRuns(Trainer trainer, const TrainerJob& job);

}  // namespace shardwright
