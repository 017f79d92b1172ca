// The form in which problems are reduced. All of it is exact, and nothing in it is negative but
// `constant` and the capacities.
#pragma once

#include <vector>

#include "strategy/solver/integer_problem.h"

namespace shardwright::solver {

// Stands for infinity. A few of them can be added without overflow.
inline constexpr Exact kNever = Exact{1} << 120;

inline Exact CappedSum(Exact a, Exact b) { return a + b < kNever ? a + b : kNever; }

struct Network {
  // What a variable holds over a run of steps, by its value.
  struct Piece {
    int begin, end;
    std::vector<Exact> usages;
  };
  struct Variable {
    std::vector<Exact> costs;
    std::vector<Piece> pieces;  // In order, and apart.

    int size() const { return static_cast<int>(costs.size()); }
  };
  struct Edge {
    int row, column;
    int matrix;
  };
  struct Matrix {
    int rows, columns;
    std::vector<Exact> entries;

    Exact At(int row, int column) const {
      return entries[static_cast<size_t>(row) * columns + column];
    }
  };

  // kNever if the values are forbidden or do not fit.
  Exact Cost(const std::vector<int>& values) const;
  // About how many numbers it holds.
  double EntryCount() const;
  // By variable, the edges that touch it.
  std::vector<std::vector<int>> Incidence() const;

  Exact constant = 0;
  std::vector<Variable> variables;
  std::vector<Edge> edges;
  std::vector<Matrix> matrices;
  std::vector<Exact> capacities;  // By step.
  std::vector<int> times;         // By step: its number before any were dropped.
};

// The same problem, with a variable for each node.
Network ToNetwork(const IntegerProblem& problem);

}  // namespace shardwright::solver
