// Exact elimination of the variables that hold nothing and have at most two neighbours.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "strategy/solver/reduce/network.h"

namespace shardwright::solver {

struct Peeling {
  struct Peeled {
    int variable;
    int first, second;  // Its neighbours; -1 for one that it lacks.
    int columns;        // The second's number of values.
    int choices;        // By the neighbours' values, its best one.
  };

  // Gives the peeled variables their best values beside the others'.
  void Lift(std::vector<int>& values) const;

  std::vector<Peeled> order;
  std::vector<std::vector<uint16_t>> choices;
};

// Leaves each peeled variable with one value and no edge. The network must come from Contract().
Peeling Peel(Network& network, const std::function<bool()>& should_stop);

}  // namespace shardwright::solver
