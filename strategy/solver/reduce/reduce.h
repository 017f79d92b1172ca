// Shrinks a network without losing its optimum, in exact arithmetic. Each round takes time linear
// in the edges, plus the entries of the distinct matrices; rounds go on while they gain enough.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "strategy/solver/reduce/contraction.h"
#include "strategy/solver/reduce/peeling.h"

namespace shardwright::solver {

// Each can be switched off, so that tests can show that it keeps the optimum.
struct Reductions {
  static Reductions None() { return {false, false, false, false, false, false, false}; }

  bool oversized = true;
  bool unsupported = true;
  bool dominated = true;
  bool ties = true;
  bool separable_edges = true;
  bool slack_steps = true;
  bool peeling = true;
};

struct Reduced {
  // The values of the original's variables.
  std::vector<int> Lift(std::vector<int> values) const;

  Network network;
  std::vector<std::pair<Peeling, Contraction>> rounds;
};

// If the original's optimum is below `cutoff`, the result has the same one. Nothing if it is proved
// that no solution is below the cutoff. `should_stop` leaves out the rest.
std::optional<Reduced> Reduce(Network network, Exact cutoff, const Reductions& reductions,
                              const std::function<bool()>& should_stop);

}  // namespace shardwright::solver
