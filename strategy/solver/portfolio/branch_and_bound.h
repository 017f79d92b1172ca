// The worker that raises the bound: best-first branch and bound.
//
// Each part of the search space is reduced anew, in exact arithmetic, and bounded by the
// relaxation. Values that the bound rules out are dropped. A part is split on the variable whose
// weighted usage the relaxation is least sure of. One that reduces to nothing is a solution.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "strategy/solver/portfolio/incumbent.h"
#include "strategy/solver/portfolio/relaxation.h"
#include "strategy/solver/reduce/reduce.h"

namespace shardwright::solver {

class BranchAndBound {
 public:
  BranchAndBound(const Network& network, const Reductions& reductions, Multipliers multipliers,
                 std::function<bool()> should_stop);

  // Bounds one part, and returns how much work that was.
  double Step(Incumbent& incumbent);

  // False once the open parts would take too much memory.
  bool able() const;

 private:
  // The way from a part's values back to the whole's.
  struct Lineage {
    std::shared_ptr<const Lineage> parent;
    Reduced reduced;  // Without its network.
  };

  struct Part {
    std::shared_ptr<const Network> network;
    std::shared_ptr<const Lineage> lineage;
    std::vector<std::pair<int, int>> banned;  // Variables and values.
    Multipliers multipliers;
    double bytes = 0;
  };

  void Explore(const Part& part, Exact bound, Incumbent& incumbent);
  void Offer(const Part& part, std::vector<int> values, Incumbent& incumbent);
  void Open(Exact bound, Part part);

  const Network& network_;
  Reductions reductions_;
  std::function<bool()> should_stop_;
  std::map<std::pair<Exact, int64_t>, Part> open_;  // By bound, and then the newest first.
  std::vector<std::pair<Exact, int64_t>> dive_;     // While memory is short, what was opened.
  int64_t opened_ = 0;
  double bytes_ = 0;
  double work_ = 0;
};

}  // namespace shardwright::solver
