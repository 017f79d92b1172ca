#pragma once

#include <optional>
#include <vector>

#include "strategy/solver/pricing.h"
#include "strategy/solver/schedule.h"

namespace shardwright::solver {

// A choice that `leading` makes and that the restrictions still leave open, to be tried both ways.
// It is, in order of preference: a variable that the schedule splits; where `leading` and `rival`
// differ most in priced usage; the heaviest priced user, if they are one and the same. Nothing if
// every choice is settled.
std::optional<Restriction> ChooseBranch(const Problem& problem, const Schedule& schedule,
                                        const Restrictions& restrictions, const Prices& prices,
                                        const Assignment& leading, const Assignment& rival);

}  // namespace shardwright::solver
