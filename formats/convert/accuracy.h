// The error that a plan states. What was measured for its runtime on its device counts for less the
// farther the job is from those runs, and the error of an unmeasured job takes its place. That in
// turn grows beyond all the public runs. docs/accuracy.md has the formula and its test.
#pragma once

#include <vector>

#include "costmodel/quantities.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

// Of a step of `model`, which has the whole batch, that is predicted to take `seconds`.
v1::Accuracy AccuracyOf(const Model& model, const Cluster& cluster,
                        const v1::Calibration& calibration, double seconds);

// Widens the ranges of a fit to take in one of its steps.
void Cover(const std::vector<Range>& step, v1::Calibration::Fit& fit);

}  // namespace shardwright
