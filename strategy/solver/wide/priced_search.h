// The wide search in the place of elimination, for a priced problem that is too wide for that.
#pragma once

#include "strategy/solver/pricing.h"
#include "strategy/solver/wide/search.h"

namespace shardwright::solver {

// The gap and the `cutoff` are on the priced cost less `offset`. No assignment is returned if none
// below the cutoff was found.
PricedResult SearchPriced(const PricedProblem& priced, double offset, double cutoff,
                          const SearchOptions& options, ThreadPool& pool);

}  // namespace shardwright::solver
