// Chooses the regions to search, by what the relaxation believes.
#pragma once

#include <vector>

#include "strategy/solver/wide/walker.h"

namespace shardwright::solver {

class Guide {
 public:
  Guide(const Field& field, const Messages& messages);

  // Notes where the solution is furthest from the relaxation's. Regions mostly start there.
  void Survey(const Walker& walker);

  // About `size` variables, each with its present value and its best few by noisy belief.
  Region ByBelief(const Walker& walker, int size, int candidates, Dice& dice);
  // The same, with the values that they have in `others`. It grows through those that differ.
  Region ByExample(const Walker& walker, const std::vector<const std::vector<int>*>& others,
                   int size, Dice& dice);

  double TakeWork() { return std::exchange(work_, 0); }

 private:
  double Tension(int v, const Field::Arc& arc, int own, int others) const;
  int Seed(const Walker& walker, Dice& dice);
  template <typename Admit>
  void Grow(int seed, int size, Dice& dice, Admit admit);

  const Field* field_;
  Messages messages_;
  std::vector<float> least_tensions_;     // By arc to a later variable.
  std::vector<double> running_tensions_;  // By variable, summed up to it.
  std::vector<int> visits_;               // By variable, the last region that met it.
  int visit_ = 0;
  double work_ = 0;
};

}  // namespace shardwright::solver
