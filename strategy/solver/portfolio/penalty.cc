#include "strategy/solver/portfolio/penalty.h"

#include <algorithm>
#include <numeric>

namespace shardwright::solver {
namespace {

// Excess at any step, with a multiplier or not, costs this share of all multipliers for each unit
// of stiffness.
constexpr double kCommonShare = 0.1;
// The lanes that scale all multipliers alike add at most this multiple of them.
constexpr double kMaxRise = 3;

}  // namespace

Penalty::Penalty(std::vector<double> multipliers, double unit, double stiffness)
    : multipliers_(std::move(multipliers)),
      total_(std::max(std::accumulate(multipliers_.begin(), multipliers_.end(), 0.0), unit)),
      stiffness_(stiffness) {
  for (const double multiplier : multipliers_) {
    below_.push_back(multiplier * std::max(0.0, 1 - stiffness));
    above_.push_back(multiplier * (1 + stiffness) + kCommonShare * stiffness * total_);
  }
}

double Penalty::Of(const std::vector<double>& excess) const {
  double sum = 0;
  for (size_t k = 0; k < excess.size(); ++k) {
    sum += excess[k] * (excess[k] > 0 ? above_ : below_)[k];
  }
  return sum;
}

LaneMultipliers Penalty::Spread(const std::vector<double>& excess, RandomGenerator& random) const {
  constexpr std::array kScales = {-1.0, -0.6, -0.3, -0.1, 0.0, 0.1, 0.3, 0.6, 1.0};
  constexpr int kRaises = kLanes - kScales.size() - 3;
  LaneMultipliers lanes(multipliers_.size());
  if (lanes.empty()) return lanes;
  const double up = std::min(stiffness_, kMaxRise);
  for (size_t k = 0; k < lanes.size(); ++k) {
    int l = 0;
    for (const double scale : kScales) {
      lanes[k][l++] = multipliers_[k] * (1 + scale * (scale < 0 ? std::min(stiffness_, 1.0) : up));
    }
    const bool over = excess[k] > 0;
    lanes[k][l++] = over ? above_[k] : below_[k];
    lanes[k][l++] = over ? std::min(above_[k], multipliers_[k] + 0.3 * total_) : multipliers_[k];
    lanes[k][l++] = above_[k];
    std::fill_n(lanes[k].begin() + l, kRaises, multipliers_[k]);
  }
  for (int l = kLanes - kRaises; l < kLanes; ++l) {
    int k = random.Below(lanes.size());
    for (int tries = 0; tries < 3; ++tries) {
      if (const int other = random.Below(lanes.size()); excess[other] > excess[k]) k = other;
    }
    lanes[k][l] = std::min(above_[k], multipliers_[k] + total_ * random.LogUniform(0.05, 2));
  }
  return lanes;
}

void Penalty::Aim(const std::vector<double>& excess, int from, int round,
                  LaneMultipliers& lanes) const {
  constexpr std::array kSteps = {0.03, 0.15, 0.6, 3.0};
  const auto [least, most] = std::ranges::minmax(excess);
  for (size_t k = 0; k < lanes.size(); ++k) {
    const double start = lanes[k][from];
    for (int i = 0; i < kSteps.size(); ++i) {
      const double change =
          excess[k] > 0 ? total_ * excess[k] / most : (least < 0 ? -start * excess[k] / least : 0);
      lanes[k][kLanes - 1 - (4 * round + i) % kLanes] =
          std::clamp(start + kSteps[i] * change, below_[k], above_[k]);
    }
  }
}

}  // namespace shardwright::solver
