// Blocks cannot be cut, so some rank of a pipeline has more than its share.
#pragma once

#include <vector>

namespace shardwright {

// However items of these sizes are dealt to so many ranks, one rank gets at least this much.
double BusiestRank(const std::vector<double>& sizes, int ranks);

}  // namespace shardwright
