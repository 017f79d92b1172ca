// What the orders of pipeline.h have in common, for p ranks and m micro-batches: all those with one
// stage on a rank, or all those with several.
//
// A rank is idle until its first pass has arrived. It is also idle for as long as its forward
// passes fall short of the time that the first micro-batch takes to come back to it. For a stage
// with n micro-batches in flight by then, the second adds up over the ranks to (p - n) forward
// passes, and to as many passes of the inputs' gradients if later stages are too few to fill it.
// Some schedules give early stages more than p, which makes their term negative. The mean of the
// two sums has no such term.
#pragma once

#include <algorithm>

#include "base/limits.h"
#include "costmodel/step/pipeline.h"

namespace shardwright {

struct ScheduleFacts {
  ScheduleFacts(int ranks, int64_t micro_batches, bool several, bool training)
      : ranks(ranks), micro_batches(static_cast<double>(micro_batches)), chunks(several ? 2 : 1) {
    const int64_t round = Pipeline{ranks}.Round(micro_batches);
    const int64_t in_flight = several ? 2 * round : ranks;
    if (training) round_trips = static_cast<double>(CeilDiv(micro_batches, in_flight));
    if (several) {
      first = static_cast<double>(std::min<int64_t>(micro_batches, int64_t{2} * ranks));
      last = static_cast<double>(std::min(micro_batches, round + 1));
    }
    if (training && (!several || micro_batches <= ranks)) {
      warm_up_share = 1;
    } else if (training && round == ranks) {
      warm_up_share = 0.5;
    }
  }

  int ranks;
  double micro_batches;
  double chunks;  // At least.
  // For each stage, at most: the forward passes that run before its rank's gathers of the whole
  // step have ended, and the backward passes that run once its reductions have begun.
  double first = 1, last = 1;
  // So many micro-batches go through all stages and back, each after the one before.
  double round_trips = 1;
  double warm_up_share = 0;  // The second sum's weight in that mean.
};

}  // namespace shardwright
