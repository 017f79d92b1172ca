// Makes a smaller network, in which each variable stands for one or more of the old ones.
#pragma once

#include <vector>

#include "strategy/solver/reduce/network.h"
#include "strategy/solver/reduce/pruning.h"

namespace shardwright::solver {

struct Contraction {
  static constexpr int kSettled = -1;

  struct Image {
    int variable;  // A new one, or kSettled.
    int map;       // By that variable's value, the old one's. One entry if settled.
  };

  // The old variables' values, given the new ones'.
  std::vector<int> Lift(const std::vector<int>& values) const;

  std::vector<Image> images;  // By old variable.
  std::vector<std::vector<int>> maps;
  std::vector<int> sizes;  // By new variable.
};

// Keeps the values in `domains`, none of which may be empty. With `merge_ties`, a variable whose
// value follows from a neighbour's becomes part of that neighbour; but where that would make the
// matrices or usages too large, only of one that has not many more values.
Contraction PlanContraction(const Network& network, const Domains& domains, bool merge_ties);

// The result has at most one edge between two variables, and each distinct matrix once. Costs of
// `ceiling` or more become kNever. With `fold_edges`, each row and column of a matrix gives its
// least entry to its variable, and an edge with nothing left is dropped.
Network Contract(const Network& network, const Contraction& contraction, Exact ceiling,
                 bool fold_edges);

// Gives `contracted` its pieces and capacities. What a variable holds whatever its value comes off
// the capacities.
void ContractUsages(const Network& old, const Contraction& contraction, Network& contracted);

// Drops the steps that no assignment overfills, and those that fit whenever a neighbour does.
// Capacities are first rounded down to the greatest common divisor of the usages.
void DropSlackSteps(Network& network);

}  // namespace shardwright::solver
