// Minimises cost plus weighted usage by variable elimination. Tables are known by how they were
// made, so a bucket that has met the same inputs before costs one lookup: identical layers are
// solved once, yet each is free to take its own values.
#pragma once

#include <functional>
#include <optional>

#include "strategy/solver/elimination_order.h"
#include "strategy/solver/lagrangian.h"

namespace shardwright::solver {

// Ties go to the lowest value. Nothing if `should_stop` said so.
std::optional<LagrangianResult> Eliminate(LagrangianProblem relaxed, const Schedule& schedule,
                                          ThreadPool& pool,
                                          const std::function<bool()>& should_stop);

}  // namespace shardwright::solver
