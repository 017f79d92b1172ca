#pragma once

#include <optional>
#include <vector>

#include "strategy/solver/elimination_order.h"
#include "strategy/solver/lagrangian.h"

namespace shardwright::solver {

// A choice that `leading` makes and that the restrictions still leave open, to be tried both ways.
// It is, in order of preference: a variable that the schedule splits; where `leading` and `rival`
// differ most in weighted usage; the heaviest weighted user, if they are one and the same. Nothing
// if every choice is settled.
std::optional<Restriction> ChooseBranch(const Problem& problem, const Schedule& schedule,
                                        const Restrictions& restrictions,
                                        const Multipliers& multipliers, const Assignment& leading,
                                        const Assignment& rival);

}  // namespace shardwright::solver
