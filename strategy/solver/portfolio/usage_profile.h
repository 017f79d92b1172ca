// What the variables hold at some of the time steps, in floating point.
#pragma once

#include <vector>

#include "absl/types/span.h"

namespace shardwright::solver {

struct UsageProfile {
  struct Piece {
    int begin, end;        // Indices into `steps`.
    const double* usages;  // By value. The FloatNetwork owns them.
  };

  int size() const { return static_cast<int>(steps.size()); }
  absl::Span<const Piece> Of(int variable) const {
    return absl::MakeConstSpan(pieces.data() + firsts[variable],
                               pieces.data() + firsts[variable + 1]);
  }

  // A profile for the `chosen` steps, which are in order. This one must have every step.
  UsageProfile Select(std::vector<int> chosen) const;

  // By step, the load less the capacity. `usage_of(variable, piece)` is what a piece holds.
  template <typename Function>
  std::vector<double> ExcessOf(Function usage_of) const {
    std::vector<double> excess(size() + 1);
    for (const int v : holders) {
      for (const Piece& piece : Of(v)) {
        const double usage = usage_of(v, piece);
        excess[piece.begin] += usage;
        excess[piece.end] -= usage;
      }
    }
    excess.pop_back();
    double load = 0;
    for (int k = 0; k < size(); ++k) {
      load += excess[k];
      excess[k] = load - capacities[k];
    }
    return excess;
  }
  std::vector<double> Excess(const std::vector<int>& values) const;

  std::vector<int> steps;
  std::vector<double> capacities;
  std::vector<int> holders;       // The variables that have pieces.
  std::vector<int> firsts = {0};  // By variable, its first piece.
  std::vector<Piece> pieces;
};

// Given every step's excess: a few of those that are over and not `watched`, the worst
// first, and well apart.
std::vector<int> WorstSteps(std::vector<double> excess, const std::vector<int>& watched);

}  // namespace shardwright::solver
