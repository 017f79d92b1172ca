// The last word on a plan. The evaluator knows nothing of the search: it checks that a sharding is
// legal, traces its blocks (tracer.h), and puts them together in time (timeline.h) and in memory
// (peak_memory.h).
#pragma once

#include <vector>

#include "costmodel/step/collective_counts.h"
#include "costmodel/step/job.h"
#include "costmodel/step/sharding.h"
#include "costmodel/step/timeline.h"

namespace shardwright {

struct StageCost {
  double forward_seconds, backward_seconds;  // For one micro-batch.
  int in_flight;
  double peak_bytes;  // Of its rank.
};

struct Evaluation : StepTimes {
  MemoryByKind peak;  // On the fullest device, at the fullest moment.
  OpId peak_op = 0;   // The number of operators, for the moment between forward and backward.
  Phase peak_phase = Phase::kForward;
  bool fits = false;
  std::vector<StageCost> stages;
  std::vector<CollectiveCalls> collectives;
};

// The job's model is that of one micro-batch. An illegal sharding is bad input; one that does not
// fit is not.
absl::StatusOr<Evaluation> Evaluate(const Job& job, const Sharding& sharding);

}  // namespace shardwright
