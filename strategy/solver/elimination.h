// Minimises cost plus priced usage by variable elimination. Tables are known by how they were made,
// so a bucket that has met the same inputs before costs one lookup: identical layers are solved
// once, yet each is free to take its own values.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/thread_pool.h"
#include "strategy/solver/problem.h"
#include "strategy/solver/schedule.h"

namespace shardwright::solver {

// Says that a variable's value, or a term's option, is or is not `choice`.
struct Restriction {
  enum Subject : uint8_t { kVariable, kTerm };
  Subject subject;
  int index;
  int choice;
  bool equal;

  bool Allows(int candidate) const { return (candidate == choice) == equal; }
  bool Allows(const Assignment& assignment) const {
    return Allows(subject == kVariable ? assignment.values[index] : assignment.options[index]);
  }
};
using Restrictions = std::vector<Restriction>;

struct Elimination {
  // No assignment has less cost plus priced usage. Infinite if the restrictions leave none.
  double least = 0;
  Assignment assignment;  // Reaches `least`, if the schedule is exact.
  double work = 0;        // In units of about one min-plus operation.
};

// Priced costs are rounded down to multiples of `grain`, a power of two. Sums are then exact, so
// equal choices tie exactly, and ties go to the lowest value. Nothing if `should_stop` said so.
std::optional<Elimination> Eliminate(const Problem& problem, const Schedule& schedule,
                                     const Prices& prices, const Restrictions& restrictions,
                                     double grain, ThreadPool& pool,
                                     const std::function<bool()>& should_stop);

}  // namespace shardwright::solver
