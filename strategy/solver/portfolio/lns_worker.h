// The worker that looks for cheap solutions.
//
// It cools the relaxation, rounds it to a solution, and improves that by regions while the penalty
// on memory stiffens. Then, epoch after epoch, it starts over, and fuses what comes of that with
// the best solution. It starts from a new rounding, often after a dive that settles the weightiest
// decisions another way; or from the best solution, under a softer penalty.
#pragma once

#include <optional>
#include <vector>

#include "strategy/solver/portfolio/incumbent.h"
#include "strategy/solver/portfolio/neighborhoods.h"

namespace shardwright::solver {

class LnsWorker {
 public:
  // `soft` chooses between soft and hard minima; each does better on some problems.
  LnsWorker(const Network& network, const FloatNetwork& floats, bool soft, uint64_t seed);

  // Does a little, and returns how much work that was.
  double Step(Incumbent& incumbent);

  int epochs() const { return epoch_; }  // That are over.
  Multipliers multipliers() const { return relaxation_.multipliers(); }

 private:
  enum Stage : uint8_t { kCool, kDive, kRound, kStiffen, kFuse };

  // Each takes a step of its stage, and returns the stage that comes next.
  Stage Cool(Incumbent& incumbent);
  Stage Dive(Incumbent& incumbent);
  Stage Round(Incumbent& incumbent);
  Stage Stiffen(Incumbent& incumbent);
  Stage Fuse(Incumbent& incumbent);

  Stage BeginEpoch(const Incumbent& incumbent);
  void Move(Incumbent& incumbent);
  void OfferRepaired(std::vector<int> values, Incumbent& incumbent);
  void Remember(const std::vector<int>& values);

  const Network& network_;
  const FloatNetwork& floats_;
  bool soft_;
  RandomGenerator random_;
  Relaxation relaxation_;
  std::optional<Relaxation> rounding_;
  std::vector<std::vector<int>> open_;  // By variable, the values that a dive has left.
  std::optional<Neighborhoods> neighborhoods_;
  std::optional<LocalSearch> local_search_;
  std::vector<std::vector<int>> pool_;             // Earlier solutions, the latest last.
  std::shared_ptr<const std::vector<int>> rival_;  // The best one when this epoch began.

  Stage stage_ = kCool;
  int epoch_ = 0;
  int64_t next_cooling_;
  int steps_ = 0;          // In this stage.
  double stage_work_ = 0;  // In this stage.
  double work_ = 0;        // In this step.
  double unit_ = 0;        // A variable's share of the bound: the scale of temperatures.
  double dissent_ = 0;
  double first_stiffness_ = 0;
  double budget_ = 0;  // For stiffening, in this epoch.
  double work_since_survey_ = 0;
  int failures_ = 0;  // Moves in a row that gained nothing.
};

}  // namespace shardwright::solver
