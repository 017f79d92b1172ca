// Evaluates the conventional layouts that split the operators alike, as far as they could lead.
//
// They are evaluated on the folded model. Sharding parameters, recomputing and dividing a
// micro-batch again never make the rest of the work shorter, so each trace bounds many layouts.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "strategy/baselines/families.h"
#include "strategy/baselines/sweep.h"

namespace shardwright {

struct EvaluatedLayout {
  LayoutSpec spec;
  double seconds = kInfinity;  // Infinite if it does not fit.
  double bytes = kInfinity;    // Infinite if there is no layout.

  bool Beats(const EvaluatedLayout& other) const;  // Ties go to the simpler.
};

struct SplitResults {
  // By family, and last of all layouts.
  std::array<EvaluatedLayout, kFamilies.size() + 1> leaders;
  // By pipeline and micro-batches, with the time that is expected of it as a seed.
  std::map<std::pair<Pipeline, int64_t>, EvaluatedLayout> seeds;
  int64_t evaluated = 0, pruned = 0, unreached = 0;
  double work = 0;  // In the solver's units.

  void OfferSeed(const EvaluatedLayout& seed);
  void Add(const SplitResults& other);
};

// `split` is one of ListSplits(). If it is the `simplest`, then whatever `should_stop` says, its
// first count is evaluated until a layout fits, and on a model that is not very large, in full.
absl::Status SweepSplit(const Workload& workload, const SweepOptions& options,
                        const std::vector<LayoutSpec>& split, bool simplest, SplitResults& results);

}  // namespace shardwright
