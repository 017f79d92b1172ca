// The sums of a rank's loads that its step is no shorter than, and the best weights for them.
//
// A pass ends only when its own transfers have. The step's gathers run beside the first forward
// passes, and its reductions beside the last backward passes. So a step has five parts: those two,
// the other passes of either direction, and the update. Each part lasts as long as its kernels with
// all that they wait for; as each link's transfers; and as the kernels with what one link slows
// them by. The whole step lasts as long as its launches, and as its micro-batches' round trips.
//
// Any weights that add up to 1 for each part give a bound, to which any multiple of the memory
// beyond a limit may be added.
#pragma once

#include <vector>

#include "strategy/bound/loads.h"
#include "strategy/bound/schedule_facts.h"

namespace shardwright {

class StepSums {
 public:
  using Weights = std::vector<double>;  // By sum. Every StepSums has as many.

  struct Constants {
    double slowdown;
    bool defers;                 // Weights' gradients may wait.
    double travelling;           // Seconds of a round trip's sends that no rank is busy with.
    double memory, host_memory;  // The limits.
    double scale;                // About the step's seconds.
  };
  // A bound for the plans whose loads cost at least this much under `multipliers`.
  struct Combination {
    Loads multipliers;
    double constant = 0;
    double share = 1;  // Of the step.

    double Seconds(double cost) const { return share > 0 ? (cost + constant) / share : 0; }
  };

  StepSums(const ScheduleFacts& facts, const Constants& constants);

  // What `weights` leave of a part goes to its kernels and all that they wait for. If `any_rank`,
  // it leaves out what holds only for the average one.
  Combination Combine(const Weights& weights, bool any_rank = false) const;
  bool WeighsMemory(const Weights& weights) const;

  // The weights under which the least of `columns` is highest, and its bound.
  std::pair<Weights, double> BestFor(const std::vector<Loads>& columns) const;

 private:
  static constexpr int kParts = 5;
  struct Sum {
    unsigned parts;  // A bit for each that it bounds. A limit on memory has none.
    Loads loads;
    double constant = 0;
  };

  void AddPasses(int part, bool backward, double share, bool once, bool idle, double slowdown);

  std::vector<Sum> sums_;
  std::array<size_t, kParts> plain_ = {};  // By part.
  size_t round_trips_ = 0;
  double scale_;
};

}  // namespace shardwright
