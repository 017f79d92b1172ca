// The least that it costs to have each saved activation again in the backward pass: it stays in
// memory, or lies on the host, or its operator runs again, if the block's kind of recomputation
// allows that. What that operator reads must then be had in turn, at a cost that its readers share.
// O(operators).
#pragma once

#include <vector>

#include "strategy/bound/setting.h"

namespace shardwright {

class ActivationLoads {
 public:
  // The setting and `kernels`, by rule, must outlive this. With a `level`, every layer recomputes
  // so.
  ActivationLoads(const BoundSetting& setting, const std::vector<RuleKernels>& kernels,
                  std::optional<Recompute> level);

  // Of what the block saves, with so many micro-batches in flight.
  void AddLeast(int block, double in_flight, bool host_bound, LoadSum& sum);
  double work() const { return work_; }  // In the solver's units.

 private:
  enum class Repeat : uint8_t { kNever, kActivation, kIfCheaper, kAlways };
  // A kind of recomputation, or all sets of modules at once.
  struct Level {
    std::vector<Repeat> ops;
    bool for_layers = true;
  };
  struct Saving {
    double bytes = 0;
    Kernels rerun;

    Saving& Add(const Saving& other, double times = 1);
  };
  struct Prices {
    double byte, second, launch;

    double Of(const Saving& saving) const;
  };

  void AddLevel(Recompute level, Repeat repeat, bool for_layers);
  Saving Least(int block, const Level& level, const Prices& prices);

  const BoundSetting& setting_;
  const Model& model_;
  const std::vector<RuleKernels>& kernels_;
  std::vector<Level> levels_;
  std::vector<double> arriving_;  // By block: the bytes that it is the last to save of others'.
  // By value.
  std::vector<double> bytes_;
  std::vector<bool> saved_, leaves_;
  std::vector<Saving> needs_;  // For one that is not saved: what having it again costs each reader.
  double work_ = 0;
};

}  // namespace shardwright
