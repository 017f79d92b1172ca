// Runs a batch in parts. That gives the whole batch's results only if the samples meet in nothing
// but sums. A *total* is such a sum, over all the micro-batches.
//
// Other trainers only add up what each micro-batch gives, so in their graphs the sums must go
// straight to the outputs. One exception is made, for the count of labels that a mean loss divides
// by, since that can be taken beforehand.
//
// Plan.apply, which runs a module's graph, does more:
// - It takes beforehand each total that depends on no parameter. Any operator may read those.
// - Any other total is a running sum, and so is exact in the last micro-batch. Such a total is
//   *late*, as is all that follows from it. Only operators without the batch may read what is late.
// - Where the loss is affine in the late totals, their gradients need none of their values.
//   Elsewhere the whole batch runs forward first.
#pragma once

#include <vector>

#include "passes/model.h"

namespace shardwright {

struct BatchParts {
  int64_t size = 1;                        // The number of micro-batches must divide this.
  std::vector<std::optional<Part>> where;  // By tensor.
  // By value.
  std::vector<bool> summed;  // An operator sums it over the batch.
  std::vector<bool> late;
  std::vector<bool> reads_totals;  // Its gradient needs the values of late totals.
  std::vector<bool> runs_ahead;    // By operator: it also runs for a total taken beforehand.
  bool needs_totals = false;       // A loss `reads_totals`.
};

// The error names the first operator that mixes samples.
absl::StatusOr<BatchParts> SeparateSamples(const Model& model);

// The model of one of `count` micro-batches. Operators, tensors, values and blocks keep their ids.
Model MicroBatchOf(Model model, const BatchParts& parts, int64_t count);

// The same model, with attention as separate kernels that store the scores.
Model WithPlainAttention(Model model);

}  // namespace shardwright
