// The memory of a pipeline's ranks, from the traces of their blocks and the order of their work.
#pragma once

#include <vector>

#include "costmodel/step/job.h"
#include "costmodel/step/sharding.h"
#include "costmodel/step/trace.h"

namespace shardwright {

// After so many micro-batches for each rank, every stage has been as full as it gets.
inline constexpr int64_t kRoundsToFill = 4;

// The fullest moment of a device.
struct Peak {
  MemoryByKind bytes;
  int rank = 0;
  int block = 0;
  Phase phase = Phase::kForward;
  // By the rank's chunk: the micro-batches that it holds at that moment, and at any.
  std::vector<int> in_flight, most_in_flight;
};

// `cuts` are as from Staging::Cuts.
Peak PeakOfRank(const Job& job, Traces traces, const Pipeline& pipeline,
                const std::vector<int>& cuts, int rank);

// The total of PeakOfRank, up to rounding, while blocks change what they recompute.
class PeakTracker {
 public:
  PeakTracker(const Job& job, Traces traces, const Pipeline& pipeline, const std::vector<int>& cuts,
              int rank);

  // `trace` is that of one of the rank's blocks, with other recomputation.
  void Set(int block, const BlockTrace& trace);
  double Bytes();

 private:
  struct Totals {
    double held = 0, forward = 0, backward = 0;
  };
  struct Block : Totals {
    double gathered = 0, regathered = 0, unreduced = 0, arriving = 0;
    int chunk = 0;
  };
  struct Chunk : Totals {
    int begin = 0, end = 0;
    double sent = 0;
    bool stale = true;
  };
  void Refresh(Chunk& chunk) const;

  bool training_;
  std::vector<Block> blocks_;
  std::vector<Chunk> chunks_;
  std::vector<std::pair<int, bool>> passes_;  // A chunk, and whether it runs backward.
  double resident_bytes_, updating_bytes_;
};

// The fullest moment of one block's pass.
struct BlockPeak {
  int64_t action;  // In the rank's order.
  int block;
  MemoryByKind bytes;
};

// Those of a rank, in order, in a step of `played` micro-batches.
std::vector<BlockPeak> BlockPeaksOfRank(const Job& job, Traces traces, const Pipeline& pipeline,
                                        const std::vector<int>& cuts, int rank, int64_t played);

// Of the fullest rank.
Peak PeakOf(const Job& job, Traces traces, const Pipeline& pipeline, const std::vector<int>& cuts);

}  // namespace shardwright
