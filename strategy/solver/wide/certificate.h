// Turns any messages and prices into a lower bound that rounding cannot make false.
//
// One sweep in double precision rewrites cost plus priced usage as a constant plus terms that are
// not negative. That holds whatever the messages were. The constant, less a bound on all rounding
// errors, is below every solution that fits.
#pragma once

#include <vector>

#include "strategy/solver/wide/field.h"

namespace shardwright::solver {

struct Certificate {
  double bound = 0;  // On the field's cost of the solutions that fit.
  // Over all values: solutions with that value cost at least `bound` plus this.
  std::vector<float> surcharges;
};

// `prices` are by step of `ledger`, and not negative. `sent` is as in Messages.
Certificate Certify(const Field& field, const Ledger& ledger, const std::vector<double>& prices,
                    const std::vector<float>& sent);

}  // namespace shardwright::solver
