// Minimises cost plus priced usage by variable elimination. Tables are known by how they were made,
// so a bucket that has met the same inputs before costs one lookup: identical layers are solved
// once, yet each is free to take its own values.
#pragma once

#include <functional>
#include <optional>

#include "strategy/solver/pricing.h"
#include "strategy/solver/schedule.h"

namespace shardwright::solver {

// Ties go to the lowest value. Nothing if `should_stop` said so.
std::optional<PricedResult> Eliminate(PricedProblem priced, const Schedule& schedule,
                                      ThreadPool& pool, const std::function<bool()>& should_stop);

}  // namespace shardwright::solver
