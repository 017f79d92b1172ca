// Bounds on a step's time for every way to cut the blocks into stages, by dynamic programming.
//
// A stage that takes t for a micro-batch cannot start until the stages before it have run once, and
// then runs m times. So the stages from s on, starting at block i, take at least
//   rest(s, i) = min over j of max(m t(s, i, j), t(s, i, j) + rest(s + 1, j)).
// t includes a bound on what the stage must recompute in order to fit. O(blocks^2).
#pragma once

#include <array>
#include <vector>

#include "strategy/pipeline/recomputation.h"

namespace shardwright {

class StageBounds {
 public:
  // Cuts that take `ceiling` or more are left out.
  StageBounds(const Job& job, const RecomputeOptions& options, const Pipeline& pipeline,
              double ceiling);

  // For one micro-batch; infinite if the stage cannot fit.
  double StageSeconds(int stage, int begin, int end) const;
  double Rest(int stage, int begin) const { return rest_[stage][begin]; }
  int LastEnd(int stage, int begin) const;  // That is worth trying.

 private:
  // Sums over the blocks before.
  struct Sums {
    double seconds = 0, resident = 0, held = 0, lean = 0;
    std::array<double, 2> gain =
        {};  // From recomputing, if a byte is worth each of `multipliers_`.
  };

  const Job& job_;
  const RecomputeOptions& options_;
  Pipeline pipeline_;
  double ceiling_;
  std::array<double, 2> multipliers_ = {};
  std::vector<Sums> sums_;
  std::vector<std::vector<double>> rest_;
};

}  // namespace shardwright
