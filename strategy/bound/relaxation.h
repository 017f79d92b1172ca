// All plans with one count of pipeline ranks and of micro-batches, relaxed so that each operator
// chooses on its own. For any multipliers on the loads, no plan costs less.
#pragma once

#include <deque>
#include <map>

#include "strategy/bound/activation_loads.h"
#include "strategy/bound/product_loads.h"
#include "strategy/bound/schedule_facts.h"
#include "strategy/space/workload.h"

namespace shardwright {

class Relaxation {
 public:
  // It covers the plans whose step is at most `ceiling`. `rates` are for one stage's devices; they,
  // the workload and `alone` must outlive it.
  Relaxation(const Workload& workload, const Choices& fixed, int64_t micro_batches, double ceiling,
             LinkRates& rates, const MeshTopology& alone);
  Relaxation(const Relaxation&) = delete;

  const BoundSetting& setting() const { return setting_; }
  Loads OfAverageRank(const Loads& multipliers, const ScheduleFacts& facts);
  double CostOfBusiestRank(const Loads& multipliers, const ScheduleFacts& facts);

  // Of the average rank, what lies outside the blocks: starting passes, sending, and waiting for
  // sends.
  Loads Overhead(const ScheduleFacts& facts) const;
  double Travelling(const ScheduleFacts& facts) const;  // As in StepSums::Constants.
  double work() const;                                  // So far, in the solver's units.

 private:
  // One of the folded model's.
  struct BlockFacts {
    double repeats = 0;
    bool host_bound = false;
    Loads constant;                  // What no choice changes.
    double forward = 0, urgent = 0;  // Of a micro-batch: seconds that the next stage waits for.
    std::vector<size_t> products, parameters;
  };
  // Where one of the whole model's lies: the fewest and the most ranks from its own to the last.
  struct Place {
    int block;
    double fewest, most;

    auto operator<=>(const Place&) const = default;
  };

  bool IsSearched(OpId op) const;
  void AddBlocks();
  void AddOperators();
  void AddPlaces(double ceiling);
  void AddSends();
  void AddPassStarts(const ScheduleFacts& facts, LoadSum& sum) const;
  void AddSaving(const Place& place, const ScheduleFacts& facts, LoadSum& sum);

  const FoldedModel& folded_;
  const Model& model_;
  BoundSetting setting_;
  double ranks_;
  std::vector<RuleKernels> kernels_;
  std::vector<BlockFacts> blocks_;
  // Each with how many times the whole model has it.
  std::deque<std::pair<ProductLoads, double>> products_;
  std::deque<std::pair<ParameterLoads, double>> parameters_;  // Those of other operators.
  std::map<Place, int> places_;
  ActivationLoads activations_;
  std::array<double, 2> sends_ = {};  // From the first rank to the last, and back.
  double work_ = 0;
};

}  // namespace shardwright
