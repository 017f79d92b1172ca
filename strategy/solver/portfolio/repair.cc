#include "strategy/solver/portfolio/repair.h"

#include <algorithm>

#include "strategy/solver/portfolio/work.h"

namespace shardwright::solver {
namespace {

constexpr int kMaxRepairRounds = 80;
constexpr double kGrowth = 1.5;
// At first, filling all the steps that are over costs this share of the cost.
constexpr double kFirstShare = 0.01;

}  // namespace

bool Repair(const FloatNetwork& floats, std::vector<int>& values, double& work) {
  const UsageProfile& profile = floats.profile;
  std::vector<double> sums(profile.size() + 1);  // Of the multipliers before each step.
  std::vector<double> costs;
  double raise = kFirstShare * (floats.Cost(values) + 1);
  for (int round = 0; round < kMaxRepairRounds; ++round, raise *= kGrowth) {
    const std::vector<double> excess = profile.Excess(values);
    double weight = 0;
    for (int s = 0; s < profile.size(); ++s) {
      weight += std::max(excess[s], 0.0) * (excess[s] + profile.capacities[s]);
    }
    if (weight == 0 && round > 0) return true;
    double added = 0;
    for (int s = 0; s < profile.size(); ++s) {
      if (excess[s] > 0) added += raise * excess[s] / weight;
      sums[s + 1] += added;
    }
    for (int v = 0; v < floats.size(); ++v) {
      const FloatNetwork::Variable& own = floats.variables[v];
      costs.assign(&floats.costs[own.offset], &floats.costs[own.offset] + own.size);
      for (const FloatNetwork::Arc& arc : floats.ArcsOf(v)) {
        const float* row = arc.columns + static_cast<size_t>(values[arc.other]) * own.padded;
        for (int a = 0; a < own.size; ++a) costs[a] += row[a];
      }
      for (const UsageProfile::Piece& piece : profile.Of(v)) {
        const double multiplier = sums[piece.end] - sums[piece.begin];
        for (int a = 0; a < own.size; ++a) costs[a] += multiplier * piece.usages[a];
      }
      const auto best = std::ranges::min_element(costs);
      if (*best < costs[values[v]]) values[v] = static_cast<int>(best - costs.begin());
      work += kWorkPerScalar * own.padded *
              static_cast<double>(floats.ArcsOf(v).size() + profile.Of(v).size() + 2);
    }
  }
  return false;
}

}  // namespace shardwright::solver
