// The least that one operator and its parameters cost, over all strategies on all meshes.
//
// Only the degrees matter here: over how many devices each factor is split, and how many repeat the
// work. They are searched by branch and bound. Kernels are first taken to be shared perfectly, and
// are estimated at their real shapes only for degrees that could then be the cheapest.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "strategy/bound/forced_traffic.h"
#include "strategy/bound/operator_times.h"
#include "strategy/bound/parameter_loads.h"

namespace shardwright {

class ProductLoads {
 public:
  using Parameters = std::vector<std::pair<int, ParameterLoads>>;  // By the operand that each is.

  // The setting, the rule and its kernels must outlive this. `weights` is as in OperatorTimes.
  ProductLoads(const BoundSetting& setting, const Rule& rule, const RuleKernels& whole,
               unsigned weights, OpTraffic traffic, Parameters parameters, bool host_bound);

  // If `own_block`, without the traffic that may run in another block.
  void AddLeast(bool own_block, LoadSum& sum);
  double work() const { return work_; }  // In the solver's units.

 private:
  // Choices that leave each operand in the same state.
  struct Group {
    std::vector<Choice> choices;
    std::vector<State> states;  // By operand.
    int forced = 0;             // How much of the forced traffic it adds to.
  };
  using Degrees = absl::InlinedVector<int64_t, 8>;  // The repeats, and then by group.
  struct Best {
    double cost = kInfinity;
    Degrees degrees;
    int64_t in_node = 1;  // Of the devices that share its parameters.
    size_t estimate = 0;
  };

  template <typename Predicate>
  int64_t Ways(int operand, Predicate counts) const;
  int64_t SharingWays(int operand) const;
  double Rate(const ForcedTraffic& path, double seconds_per_byte) const;
  void AddForced(int64_t in_node, LoadSum& sum) const;
  double ParameterCost(size_t index, int64_t ways, int64_t in_node);
  void EstimateSplits(size_t group, size_t choice, int64_t rest, Mesh& mesh, Strategy& strategy,
                      std::vector<OperatorTimes>& estimates);
  void Try(double shared);
  void Descend(int64_t rest, double shared);

  const BoundSetting& setting_;
  const Rule& rule_;
  const RuleKernels& whole_;
  unsigned weights_;
  OpTraffic traffic_;
  Parameters parameters_;
  bool host_bound_;
  bool apart_;                 // The devices of a node share either parameters or activations.
  std::vector<Group> groups_;  // Those that force most traffic first.
  std::vector<int64_t> divisors_;
  absl::flat_hash_map<Degrees, std::vector<OperatorTimes>> estimates_;
  double work_ = 0;

  // Of the current search.
  Loads multipliers_;
  bool own_block_ = false;
  Best best_;
  double unavoidable_ = 0;  // What the parameters cost with no other device that needs them.
  absl::flat_hash_map<std::tuple<size_t, int64_t, int64_t>, double> parameter_costs_;
  Degrees degrees_;
};

}  // namespace shardwright
