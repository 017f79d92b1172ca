#include "strategy/solver/portfolio/usage_profile.h"

#include <algorithm>

namespace shardwright::solver {

UsageProfile UsageProfile::Select(std::vector<int> chosen) const {
  UsageProfile part{.steps = std::move(chosen)};
  std::vector<int> before(size() + 1);  // By step, how many chosen ones come before it.
  for (const int step : part.steps) {
    part.capacities.push_back(capacities[step]);
    before[step + 1] = 1;
  }
  for (int step = 0; step < size(); ++step) before[step + 1] += before[step];
  for (int v = 0; v + 1 < firsts.size(); ++v) {
    for (const Piece& piece : Of(v)) {
      if (before[piece.begin] == before[piece.end]) continue;
      part.pieces.push_back({before[piece.begin], before[piece.end], piece.usages});
    }
    if (part.pieces.size() > part.firsts.back()) part.holders.push_back(v);
    part.firsts.push_back(static_cast<int>(part.pieces.size()));
  }
  return part;
}

std::vector<double> UsageProfile::Excess(const std::vector<int>& values) const {
  return ExcessOf([&](int v, const Piece& piece) { return piece.usages[values[v]]; });
}

std::vector<int> WorstSteps(std::vector<double> excess, const std::vector<int>& watched) {
  constexpr size_t kMaxNewSteps = 10;
  // Steps that are chosen together lie at least this share of all steps apart.
  constexpr double kSeparation = 0.02;
  const int count = static_cast<int>(excess.size());
  const int reach = static_cast<int>(count * kSeparation);
  // Beside a watched step that is further over, a step may well be mended along with it.
  const std::vector<double> given = excess;
  for (const int step : watched) {
    for (int s = std::max(step - reach, 0); s <= std::min(step + reach, count - 1); ++s) {
      if (given[s] <= given[step]) excess[s] = 0;
    }
  }
  std::vector<int> worst;
  while (count > 0 && worst.size() < kMaxNewSteps) {
    const int step = static_cast<int>(std::ranges::max_element(excess) - excess.begin());
    if (excess[step] <= 0) break;
    worst.push_back(step);
    std::fill(excess.begin() + std::max(step - reach, 0),
              excess.begin() + std::min(step + reach + 1, count), 0);
  }
  return worst;
}

}  // namespace shardwright::solver
