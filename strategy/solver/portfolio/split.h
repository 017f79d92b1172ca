// The decision that the relaxation is least sure of, and that matters most.
#pragma once

#include <array>
#include <vector>

#include "strategy/solver/portfolio/relaxation.h"

namespace shardwright::solver {

struct Split {
  int variable = 0;
  // Its values in two parts: by weighted usage, or else the likeliest against the rest. Both are
  // empty if no variable has a choice.
  std::array<std::vector<int>, 2> sides;
};

// `open` is, by variable, the values that are left.
Split ChooseSplit(const FloatNetwork& floats, const Relaxation& relaxation, double temperature,
                  const std::vector<std::vector<int>>& open);

}  // namespace shardwright::solver
