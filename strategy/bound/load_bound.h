// A lower bound on the evaluator's step time, for every mesh, strategy, cut and schedule.
//
// It branches on the pipeline's ranks, the micro-batches, and whether a rank has several stages.
// Each branch starts from step_bound.h, and the least is raised until it can rise no further:
//
// 1. A step is no shorter than weighted sums of its average rank's loads (step_sums.h). Those are
//    least where each operator takes what is cheapest for it (relaxation.h). Column generation
//    finds the best weights.
// 2. The same weights give each block a cost, and blocks cannot be cut (busiest_rank.h).
// 3. On few devices, where memory is no concern, neighbouring operators have to agree or pay for a
//    resharding (paced_bound.h).
#pragma once

#include <vector>

#include "strategy/search/step_bound.h"
#include "strategy/space/stop_check.h"

namespace shardwright {

// `start` with a higher bound, of at most `known_seconds`. It is the same on every run, unless
// `should_stop` ends it.
StepBound RaiseBound(StepBound start, const Workload& workload, const Choices& fixed,
                     double known_seconds, const StopCheck& should_stop = NeverStop);

}  // namespace shardwright
