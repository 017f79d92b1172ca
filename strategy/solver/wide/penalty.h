// The limit as a soft penalty, so that a search may pass through solutions that do not fit.
#pragma once

#include <array>
#include <vector>

#include "strategy/solver/wide/dice.h"
#include "strategy/solver/wide/lanes.h"

namespace shardwright::solver {

// By watched step, a price for each lane.
using LanePrices = std::vector<std::array<double, kLanes>>;

// At stiffness 0 each step's excess costs its Lagrange price, and room left earns as much. As the
// stiffness rises, room earns less, down to nothing at 1, and excess costs more.
class Penalty {
 public:
  Penalty() = default;
  // `unit` stands in for the sum of the prices where that is smaller.
  Penalty(std::vector<double> prices, double unit, double stiffness);

  double Of(const std::vector<double>& excess) const;

  // A spread of slopes of the penalty, for solutions near one with this excess.
  LanePrices Spread(const std::vector<double>& excess, Dice& dice) const;
  // Changes four lanes, different ones each `round`, so that they see more of the penalty at
  // `excess` than lane `from` does.
  void Aim(const std::vector<double>& excess, int from, int round, LanePrices& lanes) const;

 private:
  std::vector<double> prices_, below_, above_;
  double total_ = 0, stiffness_ = 0;
};

}  // namespace shardwright::solver
