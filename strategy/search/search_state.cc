#include "strategy/search/search_state.h"

#include <algorithm>
#include <map>

#include "costmodel/collectives/resharding_cache.h"

namespace shardwright {
namespace {

// The meshes of a wave do not see each other's results, so the plan does not depend on the threads.
// Few large cost graphs are in memory together.
constexpr int kWaveRoom = 4;
constexpr std::array<int, kMaxListedAxes + 1> kRoomByRank = {0, 1, 1, 2, 4};
constexpr double kManyAxesHandicap = 1.1;

}  // namespace

void ConfigSearch::Want(const std::vector<MeshSizes>& meshes, double promise) {
  for (Candidate& c : candidates) {
    if (std::ranges::count(meshes, c.mesh.searched.sizes) > 0) {
      c.promise = std::min(c.promise, promise);
    }
  }
}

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

std::vector<MeshSizes> SearchState::NewNeighbours(const ParallelConfig& config,
                                                  const MeshSizes& sizes, int64_t node) const {
  std::vector<MeshSizes> meshes = NeighbouringMeshes(sizes, node);
  const int64_t samples = config.model->Batch();
  std::erase_if(meshes, [&](const MeshSizes& other) {
    return samples % sizes[0] == 0 && samples % other[0] != 0;
  });
  for (const ConfigSearch& other : config_searches) {
    if (other.config.model->micro_batches != config.model->micro_batches ||
        other.config.staging.pipeline.ranks != config.staging.pipeline.ranks) {
      continue;
    }
    for (const Candidate& c : other.candidates) {
      if (c.visited) std::erase(meshes, c.mesh.searched.sizes);
    }
  }
  return meshes;
}

bool SearchState::MayReach(const ParallelConfig& config, double seconds) const {
  return std::ranges::none_of(bound.configs, [&](const ConfigBound& own) {
    return own.ranks == config.staging.pipeline.ranks &&
           own.micro_batches == config.model->micro_batches && own.seconds > seconds;
  });
}

Wave SearchState::NextWave(std::optional<double> seconds) {
  std::multimap<std::pair<double, int>, std::pair<ConfigSearch*, Candidate*>> sorted;
  for (ConfigSearch& config_search : config_searches) {
    for (Candidate& c : config_search.candidates) {
      const int rank = c.mesh.searched.rank();
      if (seconds ? c.visited || c.promise == kInfinity || c.promise > *seconds
                  : c.visited && c.batch_axes == 0) {
        continue;
      }
      if (!config_search.config.bounds() && c.promise == kInfinity) continue;
      const double promise =
          seconds ? c.promise : config_search.seconds * (rank < kLeanAxes ? 1 : kManyAxesHandicap);
      sorted.emplace(std::pair(promise, rank), std::pair(&config_search, &c));
    }
  }
  Wave wave;
  int room = kWaveRoom;
  for (const auto& [promise, next] : sorted) {
    room -= kRoomByRank[next.second->mesh.searched.rank()];
    if (room < 0) break;
    wave.push_back(next);
  }
  return wave;
}

int MostSearchedAxes(const std::optional<Mesh>& given) {
  return given && CoarseningsOfRank(*given, kMaxListedAxes + 1).empty() ? kMaxListedAxes
                                                                        : kLeanAxes;
}

}  // namespace shardwright
