// Turns any messages and multipliers into a lower bound that rounding cannot make false.
//
// One sweep in double precision rewrites cost plus weighted usage as a constant plus terms that are
// not negative. That holds whatever the messages were. The constant, less a bound on all rounding
// errors, is below every solution that fits.
#pragma once

#include <vector>

#include "strategy/solver/portfolio/float_network.h"

namespace shardwright::solver {

struct Certificate {
  double bound = 0;  // On the network's cost of the solutions that fit.
  // Over all values: solutions with that value cost at least `bound` plus this.
  std::vector<float> surcharges;
};

// `multipliers` are by step of `profile`, and not negative. `sent` is as in Messages.
Certificate Certify(const FloatNetwork& floats, const UsageProfile& profile,
                    const std::vector<double>& multipliers, const std::vector<float>& sent);

}  // namespace shardwright::solver
