// A step played out for people to look at: when each rank does what, and what the fullest holds.
#pragma once

#include <vector>

#include "costmodel/step/job.h"
#include "costmodel/step/sharding.h"
#include "costmodel/step/timeline.h"

namespace shardwright {

struct StepEvents {
  struct Sample {
    double start, end;
    MemoryByKind bytes;  // At the fullest moment between those.
  };
  // Of a pass: in which the device waits for communication, and in which its network is busy.
  struct TimeFractions {
    double waiting, network;
  };
  const TimeFractions& FractionsOf(const Span& pass) const {
    return (pass.kind == Span::kBackward ? backward : forward)[pass.stage];
  }

  int64_t micro_batches;  // Fewer than the step's, if whole rounds were left out of its middle.
  double seconds;
  std::vector<Span> spans;
  std::vector<TimeFractions> forward, backward;  // By stage.
  int fullest_rank;
  std::vector<Sample> memory;  // Of that rank, in order.
};

// The sharding must be legal. There are about `most` passes at most, and as many samples.
absl::StatusOr<StepEvents> ListStepEvents(const Job& job, const Sharding& sharding, int64_t most);

}  // namespace shardwright
