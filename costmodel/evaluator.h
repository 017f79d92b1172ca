// The last word on a plan. The evaluator knows nothing of the search: it checks that a sharding is
// legal, then plays one step forward and backward, allocating and freeing each buffer, and adds up
// the time. Computation and communication do not overlap.
#pragma once

#include <vector>

#include "costmodel/collectives.h"
#include "costmodel/job.h"
#include "costmodel/memory.h"
#include "costmodel/sharding.h"

namespace shardwright {

enum class Phase : uint8_t { kForward, kBackward, kUpdate };

struct CollectiveCalls {
  Collective collective;
  Phase phase;
  TensorId tensor;
  bool statistics;  // It moves a few numbers for each row of `tensor`, and not the tensor.
  int count;
  double seconds;  // Of all the calls.
};

struct Evaluation {
  double compute_seconds = 0;
  double communication_seconds = 0;
  MemoryByKind peak;  // On the fullest device, at the fullest moment.
  OpId peak_op = 0;   // The number of operators, for the moment between forward and backward.
  Phase peak_phase = Phase::kForward;
  bool fits = false;
  std::vector<CollectiveCalls> collectives;  // In order of first call.

  double step_seconds() const { return compute_seconds + communication_seconds; }
};

// An illegal sharding is bad input; one that does not fit is not.
absl::StatusOr<Evaluation> Evaluate(const Job& job, const Sharding& sharding);

}  // namespace shardwright
