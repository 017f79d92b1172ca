// What the handlers do for a search whose framework is a trainer, and for the trainers' entries of
// any other plan.
#pragma once

#include "service/handlers/search.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {

// A request's options, as its search is to read them.
struct SearchSettings {
  // The job has the settings and the runtime of `fixed`. For a trainer, it has that trainer's
  // runtime, and `fixed` has any overlap and offload that the job states.
  static absl::StatusOr<SearchSettings> Of(v1::SearchOptions search, v1::JobOptions job);

  v1::SearchOptions search;
  v1::JobOptions job;
};

// The plan of a search for a trainer, with the settings that it chose.
v1::Plan TrainerPlanToProto(PreparedJob job, const v1::Graph& graph, const SearchSettings& settings,
                            const PlannerResult& result);

// Takes those settings out of a saved plan's request, so that they are chosen again.
void ReopenChosenSettings(v1::PlanRequest& request);

// SearchPlan, with what each trainer's own search gives in the time that is left.
absl::StatusOr<v1::PlanResponse> SearchPlanAndTrainers(const v1::PlanRequest& request,
                                                       const CallLimits& limits,
                                                       const Api::ProgressObserver& observer,
                                                       const PlanObserver& on_best = nullptr);

}  // namespace shardwright
