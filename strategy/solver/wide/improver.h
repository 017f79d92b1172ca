// The worker that looks for cheap solutions.
//
// It cools the relaxation, rounds it to a solution, and improves that by regions while the penalty
// on memory stiffens. Then, again and again, it starts over from a new rounding or from the best
// solution under a softer penalty, and fuses what comes of it with the best.
#pragma once

#include <optional>

#include "strategy/solver/wide/guide.h"
#include "strategy/solver/wide/standing.h"

namespace shardwright::solver {

class Improver {
 public:
  // `soft` chooses between soft and hard minima; each does better on some problems.
  Improver(const Network& network, const Field& field, const Prices& prices, bool soft,
           uint64_t seed);

  // Does a little, and returns how much work that was.
  double Step(Standing& standing);

  // Whether it has been through its first solution's every stage.
  bool settled() const { return epoch_ > 0; }
  Prices prices() const { return relaxation_.prices(); }

 private:
  enum Stage : uint8_t { kCool, kRound, kStiffen, kFuse };

  void Cool(Standing& standing);
  void Round();
  void Stiffen(Standing& standing);
  void Fuse(Standing& standing);
  void Begin(Stage stage);
  void BeginEpoch(const Standing& standing);
  double MakeMove(const Standing& standing);
  void Record(Standing& standing);

  const Network& network_;
  const Field& field_;
  bool soft_;
  Random random_;
  Relaxation relaxation_;
  std::optional<Relaxation> rounding_;
  std::optional<Guide> guide_;
  std::optional<Walker> walker_;
  Pool pool_;

  Stage stage_ = kCool;
  int epoch_ = 0;
  int steps_ = 0;          // In this stage.
  double stage_work_ = 0;  // The same.
  double work_ = 0;        // In this step.
  double unit_ = 0;        // A variable's share of the bound: the scale of temperatures.
  double stiffness_ = 0;
  double first_stiffness_ = 0, budget_ = 0;
  double survey_work_ = 0;
  int failures_ = 0;
};

}  // namespace shardwright::solver
