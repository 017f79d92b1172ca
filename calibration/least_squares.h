// Fits positive unknowns to measured times, by Eigen's Levenberg-Marquardt on their logarithms.
//
// Large errors count by their size and not their square, so a few wild timings do little harm. Each
// unknown is drawn toward where it starts, so one that the timings say nothing of stays there.
#pragma once

#include <functional>
#include <vector>

#include "absl/types/span.h"
#include "base/thread_pool.h"

namespace shardwright {

struct Unknown {
  double start, least, most;
  double spread;  // How far its logarithm may be expected to move.
};

struct Observation {
  double measured;
  double weight;
  std::vector<int> unknowns;  // Those that it may depend on.
};

struct Estimate {
  std::vector<double> values;
  // By observation: predictions from the start, from `values`, and from a fit without it.
  std::vector<double> before, after, left_out;
  // By observation: how many are predicted alike, itself included. Those are left out together.
  std::vector<int> repeats;
};

// Positive, and called from any thread.
using Predictor = std::function<double(int observation, absl::Span<const double> values)>;

// The result does not depend on the threads. Once `should_stop`, it is the best so far.
Estimate FitLogarithms(const std::vector<Unknown>& unknowns,
                       const std::vector<Observation>& observations, const Predictor& predict,
                       ThreadPool& pool, const std::function<bool()>& should_stop);

}  // namespace shardwright
