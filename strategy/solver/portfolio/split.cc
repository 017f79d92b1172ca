#include "strategy/solver/portfolio/split.h"

#include <algorithm>
#include <cmath>

namespace shardwright::solver {
namespace {

// How the neighbours' stake in a variable weighs against its own weighted usage.
constexpr double kNeighbourWeight = 0.2;

}  // namespace

Split ChooseSplit(const FloatNetwork& floats, const Relaxation& relaxation, double temperature,
                  const std::vector<std::vector<int>>& open) {
  const std::vector<float> marginals = relaxation.Marginals(temperature);
  std::vector<double> sums = {0};
  for (const double multiplier : relaxation.step_multipliers()) {
    sums.push_back(sums.back() + multiplier);
  }
  Split best;
  double best_score = -1;
  std::vector<double> usages;
  for (int v = 0; v < floats.size(); ++v) {
    if (open[v].size() < 2) continue;
    const float* const chances = &marginals[floats.variables[v].offset];
    usages.assign(floats.variables[v].size, 0);
    for (const UsageProfile::Piece& piece : relaxation.profile().Of(v)) {
      for (const int a : open[v]) {
        usages[a] += (sums[piece.end] - sums[piece.begin]) * piece.usages[a];
      }
    }
    double mean = 0;
    for (const int a : open[v]) mean += chances[a] * usages[a];
    double spread = 0;
    for (const int a : open[v]) spread += chances[a] * std::abs(usages[a] - mean);
    const int likeliest = *std::ranges::max_element(open[v], {}, [&](int a) { return chances[a]; });
    double doubt = 0;  // The same spread, of what the neighbours send.
    for (const FloatNetwork::Arc& arc : floats.ArcsOf(v)) {
      const float* const sent = &relaxation.messages().sent[arc.inbox];
      double mean_sent = 0;
      for (const int a : open[v]) mean_sent += chances[a] * sent[a];
      for (const int a : open[v]) doubt += chances[a] * std::abs(sent[a] - mean_sent);
    }
    doubt = kNeighbourWeight * doubt +
            (1 - chances[likeliest]) * temperature * static_cast<double>(floats.ArcsOf(v).size());
    if (std::abs(spread + doubt) <= best_score) continue;
    best_score = std::abs(spread + doubt);
    best = {v};
    for (const int a : open[v]) best.sides[usages[a] > mean ? 1 : 0].push_back(a);
    if (2 * spread > doubt && !best.sides[0].empty() && !best.sides[1].empty()) continue;
    best.sides = {};
    for (const int a : open[v]) best.sides[a == likeliest ? 1 : 0].push_back(a);
  }
  return best;
}

}  // namespace shardwright::solver
