// One solution, which need not fit, and the moves that lower its cost plus a penalty on memory.
#pragma once

#include <vector>

#include "strategy/solver/portfolio/penalty.h"
#include "strategy/solver/portfolio/relaxation.h"

namespace shardwright::solver {

class LocalSearch {
 public:
  // Starts with the relaxation's steps and multipliers.
  LocalSearch(const FloatNetwork& floats, const Relaxation& relaxation, std::vector<int> values);

  void JumpTo(std::vector<int> values);
  void SetStiffness(double stiffness);
  // Moves each multiplier a little the way that its step is over or under, from the next
  // SetStiffness().
  void NudgeMultipliers();

  // Takes the best solution of the region that it can find, if that is better. Returns the gain.
  double Move(const Region& region, double max_entries, RandomGenerator& random);
  // Looks at every step, and watches those that are over from now on. Returns whether none is.
  bool CheckAllSteps();
  bool FitsWatchedSteps() const;

  const std::vector<int>& values() const { return values_; }
  double cost() const { return cost_; }
  double penalised_cost() const { return cost_ + penalty_.Of(excess_); }
  const UsageProfile& profile() const { return profile_; }
  const std::vector<double>& excess() const { return excess_; }  // By step of profile().
  double TakeWork() { return std::exchange(work_, 0); }

 private:
  struct Outcome {
    double cost = 0;       // The change.
    double penalised = 0;  // The change, with the penalty's.
    std::vector<double> excess;
  };

  void LayOutTables(const OrderedRegion& ordered);
  Lanes ScoreCandidates(const Region& region, const LaneMultipliers& multipliers);
  Outcome Try(const Region& region, const std::vector<uint8_t>& choices);

  const FloatNetwork* floats_;
  std::vector<int> values_;
  double cost_ = 0;
  UsageProfile profile_;
  std::vector<double> multipliers_, excess_;
  double stiffness_ = 0;
  Penalty penalty_;
  double work_ = 0;

  // Reused from move to move.
  std::vector<int> places_;  // By variable: its place in the region, or -1.
  LaneTables tables_;
  std::vector<float> own_costs_;  // By candidate: the change, while the other members stay.
};

}  // namespace shardwright::solver
