// Finds the values that no solution below a cutoff needs.
#pragma once

#include <array>
#include <boost/dynamic_bitset.hpp>
#include <functional>
#include <optional>
#include <vector>

#include "strategy/solver/reduce/network.h"

namespace shardwright::solver {

using Values = boost::dynamic_bitset<uint64_t>;

// The values that are left to each variable of a network.
class Domains {
 public:
  // A cost of `ceiling` or more, above the network's constant, counts as forbidden.
  Domains(const Network& network, Exact ceiling);

  const Values& operator[](int variable) const { return values_[variable]; }
  const std::vector<int>& edges(int variable) const { return incidence_[variable]; }
  bool AnyEmpty() const;

  // Values that alone exceed a step's capacity.
  void DropOversized();
  // Values that some neighbour allows nothing beside: arc consistency.
  void DropUnsupported();
  // Values that another one equals or beats, in usage and in cost, whatever the neighbours do.
  void DropDominated(const std::function<bool()>& should_stop);

  // If each value of `variable` allows just one at the edge's other end: those, by value.
  std::optional<std::vector<int>> Tie(int variable, int edge) const;

 private:
  // By a value of `variable`, those allowed at the edge's other end. Empty if all always are.
  const std::vector<Values>& Allowed(int variable, int edge) const;
  class Comparison;

  const Network& network_;
  Exact ceiling_;
  std::vector<std::vector<int>> incidence_;
  std::vector<Values> values_;
  std::vector<std::array<std::vector<Values>, 2>> allowed_;  // By matrix: by row, and by column.
};

}  // namespace shardwright::solver
