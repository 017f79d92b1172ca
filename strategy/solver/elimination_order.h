// The order in which variables are eliminated, worked out on the problem's Boost.Graph cost graph.
//
// A bucket adds up the factors that mention one variable and minimises that variable away, leaving
// a factor over its neighbours (Dechter, "Bucket elimination", 1999). The order prefers few
// neighbours, and takes the repeated parts of a graph from the inside out, so that identical layers
// meet identical buckets. Where a table would be too large, a variable gets several smaller
// buckets, each minimised alone; the result is then a lower bound (Dechter and Rish,
// "Mini-buckets", 2003).
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "strategy/solver/problem.h"

namespace shardwright::solver {

// Variables in increasing order. A factor's table is row-major over them. Variables with only one
// value are left out of every scope.
using Scope = absl::InlinedVector<int, 3>;

// How far a step in `variable` moves in a table over `scope`; 0 if that lacks it.
size_t Stride(const Problem& problem, const Scope& scope, int variable);

struct Bucket {
  int variable;
  absl::InlinedVector<int, 4> factors;
  int form = 0;  // Equal for buckets whose tables have the same sizes and strides.
};

struct Schedule {
  // By factor: first one for each term, then one for each bucket's result.
  std::vector<Scope> scopes;
  std::vector<Bucket> buckets;  // In order; those of one variable are adjacent.
  std::vector<int> split;       // The variables that have several buckets.

  bool exact() const { return split.empty(); }
};

struct ScheduleOptions {
  // Tables over three or more variables have at most so many entries, each and in all.
  double max_table_entries = 1 << 18;
  double max_total_entries = 1 << 24;
  uint64_t seed = 0;  // Varies which variables are split.
};

Schedule MakeSchedule(const Problem& problem, const ScheduleOptions& options);

}  // namespace shardwright::solver
