// The limit as a soft penalty, so that a search may pass through solutions that do not fit.
#pragma once

#include <array>
#include <vector>

#include "strategy/solver/portfolio/lanes.h"
#include "strategy/solver/portfolio/random.h"

namespace shardwright::solver {

// By watched step, a multiplier for each lane.
using LaneMultipliers = std::vector<std::array<double, kLanes>>;

// At stiffness 0 each step's excess costs its Lagrange multiplier, and room left earns as much. As
// the stiffness rises, room earns less, down to nothing at 1, and excess costs more.
class Penalty {
 public:
  Penalty() = default;
  // `unit` replaces the sum of the multipliers where that is smaller.
  Penalty(std::vector<double> multipliers, double unit, double stiffness);

  double Of(const std::vector<double>& excess) const;

  // A spread of slopes of the penalty, for solutions near one with this excess.
  LaneMultipliers Spread(const std::vector<double>& excess, RandomGenerator& random) const;
  // Changes four lanes, different ones each `round`, so that they see more of the penalty at
  // `excess` than lane `from` does.
  void Aim(const std::vector<double>& excess, int from, int round, LaneMultipliers& lanes) const;

 private:
  std::vector<double> multipliers_, below_, above_;
  double total_ = 0, stiffness_ = 0;
};

}  // namespace shardwright::solver
