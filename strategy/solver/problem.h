// The problem that the solver solves: give each variable a value and each term an option, so that
// the terms' costs add up to the least, while at every time step their usages stay within a limit.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/limits.h"

namespace shardwright::solver {

// Numbers by the values of a term's two variables. One row, or one column, stands for all.
struct Table {
  int rows = 1, columns = 1;
  std::vector<double> entries;

  double At(int row, int column) const {
    return entries[static_cast<size_t>(rows > 1 ? row : 0) * columns + (columns > 1 ? column : 0)];
  }
};

// Terms that are alike should share tables: the solver then does their work once.
using TableId = int;

struct Usage {
  TableId table;   // Finite, and not negative.
  int begin, end;  // The time steps that it is held for, `end` excluded.
  double scale = 1;
};

struct Option {
  TableId cost;  // Not negative; infinite where a combination is forbidden.
  std::vector<Usage> usages;
};

inline constexpr int kNoVariable = -1;

struct Term {
  int row;                   // A variable.
  int column = kNoVariable;  // Another one, if the term joins two.
  absl::InlinedVector<Option, 1> options;
};

struct Problem {
  std::vector<int> domains;  // Each variable's number of values. Number them in time order.
  std::vector<Table> tables;
  std::vector<Term> terms;
  int steps = 1;
  double limit = kInfinity;
};

struct Assignment {
  std::vector<int> values;       // By variable.
  std::vector<uint8_t> options;  // By term.

  const Option& OptionOf(const Problem& problem, int term) const {
    return problem.terms[term].options[options[term]];
  }
  double Entry(const Problem& problem, int term, TableId table) const {
    const Term& own = problem.terms[term];
    return problem.tables[table].At(values[own.row],
                                    own.column == kNoVariable ? 0 : values[own.column]);
  }
  bool operator==(const Assignment&) const = default;
};

// An assignment, evaluated against the problem itself.
struct Solution {
  Solution() = default;
  Solution(const Problem& problem, Assignment assignment);

  double peak() const { return loads[peak_step]; }

  Assignment assignment;
  double cost = 0;
  std::vector<double> loads;  // By time step.
  int peak_step = 0;
};

// A Lagrange multiplier: the cost of a unit of usage at one time step.
struct Multiplier {
  int step;
  double value;
};
using Multipliers = std::vector<Multiplier>;

// What a unit of the usage's table costs: its scale, times the multipliers of the steps it is held
// for.
double MultiplierOf(const Usage& usage, const Multipliers& multipliers);

}  // namespace shardwright::solver
