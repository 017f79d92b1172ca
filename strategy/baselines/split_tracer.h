// The traces of a split and a count, with one value of `replicate`, on the folded model.
#pragma once

#include <vector>

#include "costmodel/step/tracer.h"
#include "strategy/baselines/layout_bound.h"

namespace shardwright {

// With one stage of ZeRO, and one level of recomputation.
struct TracedLevel {
  std::vector<BlockTrace> blocks;
  std::vector<const BlockTrace*> traces;  // By block of the whole model, into `blocks`.
  std::vector<BlockCost> loads;
  LoadSums sums;
  double link_seconds;  // For which parameters keep the average rank's busier network busy.
};

class SplitTracer {
 public:
  // The job's model is the folded one.
  SplitTracer(const Job& job, const FoldedModel& folded, const LayoutSpec& spec);

  // Adds to `work`.
  absl::StatusOr<TracedLevel> Trace(const Model& whole, int zero, Recompute level, double& work);

 private:
  const FoldedModel& folded_;
  LayoutSpec spec_;
  Sharding sharding_;
  Tracer tracer_;
  bool played_ = false;
};

// The traces of a layout in which the layers that it names recompute in full.
std::vector<const BlockTrace*> MixTraces(const Model& whole, const LayoutSpec& spec,
                                         const std::vector<int>& cuts, const TracedLevel& none,
                                         const TracedLevel& full);

}  // namespace shardwright
