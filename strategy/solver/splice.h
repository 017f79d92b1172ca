// A multiplier on usage flips identical layers all together, so the solutions on either side of the
// right multiplier are far apart: one wastes room, and the other does not fit. Taking the early
// variables from one and the late ones from the other fills the room to within part of a layer.
#pragma once

#include <optional>
#include <vector>

#include "strategy/solver/problem.h"

namespace shardwright::solver {

class Splicer {
 public:
  explicit Splicer(const Problem& problem);

  // The cheapest solution that fits, costs less than `cutoff`, and follows `head` up to some
  // variable and `tail` from there on.
  std::optional<Solution> Best(const Solution& head, const Solution& tail, double cutoff) const;

 private:
  int BestCut(const Solution& head, const Solution& tail, const std::vector<int>& steps,
              double cutoff) const;
  // Moves one variable to `head`'s value, with the options of the terms that end there.
  void Take(const Assignment& head, int variable, Assignment& current) const;

  const Problem& problem_;
  std::vector<std::vector<int>> terms_of_;  // By variable.
};

}  // namespace shardwright::solver
