// Turns the problem with a limit into one without: usage, times its multipliers, is added to the
// terms' costs.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/thread_pool.h"
#include "strategy/solver/elimination_order.h"
#include "strategy/solver/problem.h"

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

// What one search of a relaxed problem gave.
struct LagrangianResult {
  // No assignment has less cost plus weighted usage. Infinite if the restrictions leave none.
  double least = 0;
  std::optional<Assignment> assignment;  // Reaches `least`, if the search was exact.
  double work = 0;
};

class LagrangianProblem {
 public:
  // Relaxed costs are rounded down to multiples of `grain`, a power of two. Sums are then exact, so
  // equal choices tie exactly.
  LagrangianProblem(const Problem& problem, const Multipliers& multipliers,
                    const Restrictions& restrictions, double grain, ThreadPool& pool);

  // By value: 0, or infinity if the restrictions rule it out. Null if they rule out none.
  const std::vector<double>* Mask(int variable) const;
  // Gives each term its best option beside the assignment's values.
  void ChooseOptions(Assignment& assignment) const;

  const Problem& problem;
  double grain;
  // The least that a term's options come to, row-major over its variables in increasing order.
  // Terms that are alike share one.
  std::deque<std::vector<double>> tables;
  std::vector<int> table_of;  // By term.

 private:
  bool Allowed(int term, int option) const;
  int Columns(const Term& term) const;
  double WeightOf(const Usage& usage) const;  // As MultiplierOf.
  uint8_t BestOption(const Assignment& assignment, int term) const;
  std::vector<double> RelaxTerm(int term) const;

  const Multipliers& multipliers_;
  std::vector<int> multipliers_before_;  // By time step: how many of them are at earlier ones.
  absl::flat_hash_map<int, std::vector<double>> value_masks_, option_masks_;
};

// Minimises by variable elimination. Ties go to the lowest value. Nothing if `should_stop` said so.
std::optional<LagrangianResult> Eliminate(LagrangianProblem relaxed, const Schedule& schedule,
                                          ThreadPool& pool,
                                          const std::function<bool()>& should_stop);

}  // namespace shardwright::solver
