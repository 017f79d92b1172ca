#include "strategy/search/search_state.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "costmodel/collectives/resharding_cache.h"

namespace shardwright {

double SearchState::BestSeconds() const {
  return best && best->evaluation.fits ? best->evaluation.step_seconds() : kInfinity;
}

bool SearchState::Leads(const ConfigSearch& config_search) const {
  return best && best->model->micro_batches == config_search.config.model->micro_batches &&
         best->sharding.staging.pipeline == config_search.config.staging.pipeline;
}

double SearchState::Objective() const {
  double objective = BestSeconds();
  for (const ConfigSearch& config_search : config_searches) {
    if (objective < kInfinity && config_search.config.bounds() && Leads(config_search)) {
      objective = std::min(objective, config_search.objective);
    }
  }
  return objective;
}

// A mesh can do whatever its coarsenings can, so those with a good one come first.
std::vector<Candidate*> SearchState::ByPromise(ConfigSearch& config_search, int rank,
                                               const Cluster& cluster) const {
  std::map<std::vector<int64_t>, double> bounds;
  for (const Candidate& c : config_search.candidates) bounds[c.mesh.searched.sizes] = c.bound;
  const auto node = static_cast<double>(cluster.levels[0].size);
  std::multimap<std::pair<double, double>, Candidate*> sorted;
  for (Candidate& c : config_search.candidates) {
    if (c.mesh.searched.rank() != rank) continue;
    std::vector<double> coarser;
    for (int axis = 1; axis < rank; ++axis) {
      std::vector<int64_t> sizes = c.mesh.searched.sizes;
      sizes[axis - 1] *= sizes[axis];
      sizes.erase(sizes.begin() + axis);
      coarser.push_back(bounds[sizes]);
    }
    // The best plan's own mesh leads. Among equals, so does an inner axis nearer to a node.
    if (best && best->sharding.mesh.sizes == c.mesh.searched.sizes) coarser.push_back(0);
    const double misfit =
        std::abs(std::log2(static_cast<double>(c.mesh.searched.sizes.back()) / node));
    sorted.emplace(std::pair(coarser.empty() ? 0 : std::ranges::min(coarser), misfit), &c);
  }
  std::vector<Candidate*> order;
  order.reserve(sorted.size());
  for (const auto& [promise, candidate] : sorted) order.push_back(candidate);
  return order;
}

int MostSearchedAxes(const std::optional<Mesh>& given) {
  return given && CoarseningsOfRank(*given, kMaxListedAxes + 1).empty() ? kMaxListedAxes
                                                                        : kLeanAxes;
}

}  // namespace shardwright
