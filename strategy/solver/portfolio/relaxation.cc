#include "strategy/solver/portfolio/relaxation.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "strategy/solver/portfolio/work.h"

namespace shardwright::solver {
namespace {

// A multiplier changes by a ratio whose logarithm, its stride, grows while the step stays on one
// side of its capacity, and shrinks when it crosses.
constexpr double kFirstStride = 0.1;
constexpr double kLeastStride = 1e-4;
constexpr double kMostStride = 0.3;
constexpr double kStrideGrowth = 1.15;
constexpr double kStrideShrinkage = 0.6;

constexpr int kReviewEvery = 10;          // Iterations between looks at all the steps.
constexpr double kNewMultiplier = 0.003;  // Of the sum of all.
constexpr int kHardeningSweeps = 4;
constexpr double kLargestCost = kPadding * 1e-6;
constexpr double kNegligibleMultiplier = 1e-7;  // Of the sum of all.

}  // namespace

Relaxation::Relaxation(const FloatNetwork& floats, const Multipliers& multipliers)
    : floats_(&floats),
      messages_{{floats.costs.begin(), floats.costs.end()},
                std::vector<float>(floats.costs.size()),
                std::vector<float>(floats.message_floats)},
      marginals_(floats.costs.size()),
      reinforcement_(floats.costs.size()),
      noise_(floats.costs.size()),
      all_variables_(floats.size()) {
  std::iota(all_variables_.begin(), all_variables_.end(), 0);
  std::vector<int> steps;
  std::vector<double> values;
  for (const Multiplier& multiplier : multipliers) {
    if (floats.times.empty() || multiplier.value <= 0) continue;
    const auto step =
        std::ranges::lower_bound(floats.times, multiplier.step) - floats.times.begin();
    steps.push_back(static_cast<int>(std::min(step, std::ssize(floats.times) - 1)));
    values.push_back(multiplier.value);
  }
  Watch(steps, values);
}

void Relaxation::Watch(const std::vector<int>& steps, const std::vector<double>& multipliers) {
  std::map<int, std::pair<double, double>> all;
  const double total = std::accumulate(multipliers_.begin(), multipliers_.end(), 0.0);
  for (int k = 0; k < profile_.size(); ++k) {
    if (multipliers_[k] > total * kNegligibleMultiplier) {
      all[profile_.steps[k]] = {multipliers_[k], strides_[k]};
    }
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    all[steps[i]] = {all[steps[i]].first + multipliers[i], kFirstStride};
  }
  std::vector<int> chosen;
  multipliers_.clear();
  strides_.clear();
  for (const auto& [step, state] : all) {
    chosen.push_back(step);
    multipliers_.push_back(state.first);
    strides_.push_back(state.second);
  }
  if (chosen == profile_.steps && iterations_ > 0) return;
  profile_ = floats_->profile.Select(std::move(chosen));
  RelaxCosts(all_variables_);
}

void Relaxation::RelaxCosts(const std::vector<int>& variables) {
  std::vector<double> sums(multipliers_.size() + 1);
  std::partial_sum(multipliers_.begin(), multipliers_.end(), sums.begin() + 1);
  for (const int v : variables) {
    const FloatNetwork::Variable& own = floats_->variables[v];
    float* const costs = &messages_.costs[own.offset];
    for (int a = 0; a < own.size; ++a) {
      costs[a] =
          static_cast<float>(floats_->costs[own.offset + a]) + reinforcement_[own.offset + a];
    }
    for (const UsageProfile::Piece& piece : profile_.Of(v)) {
      const double multiplier = sums[piece.end] - sums[piece.begin];
      for (int a = 0; a < own.size; ++a) {
        costs[a] += static_cast<float>(std::min(multiplier * piece.usages[a], kLargestCost));
      }
    }
    work_ += kWorkPerScalar * own.size * static_cast<double>(1 + profile_.Of(v).size());
  }
}

std::vector<double> Relaxation::ExpectedExcess(const UsageProfile& profile, double temperature) {
  Marginals(*floats_, profile.holders, static_cast<float>(temperature), messages_.beliefs,
            marginals_);
  return profile.ExcessOf([&](int v, const UsageProfile::Piece& piece) {
    const FloatNetwork::Variable& own = floats_->variables[v];
    work_ += kWorkPerScalar * own.padded;
    return std::inner_product(piece.usages, piece.usages + own.size, &marginals_[own.offset], 0.0);
  });
}

void Relaxation::ReviewSteps(double temperature) {
  const UsageProfile& all = floats_->profile;
  const std::vector<double> excess = ExpectedExcess(all, temperature);
  const std::vector<int> steps = WorstSteps(excess, profile_.steps);
  const double total = std::accumulate(multipliers_.begin(), multipliers_.end(), 0.0);
  std::vector<double> multipliers;
  multipliers.reserve(steps.size());
  for (const int step : steps) {
    multipliers.push_back(total > 0 ? kNewMultiplier * total
                                    : 0.1 * temperature * floats_->size() /
                                          (excess[step] + all.capacities[step]));
  }
  Watch(steps, multipliers);
}

void Relaxation::MoveMultipliers(double temperature) {
  const std::vector<double> excess = ExpectedExcess(profile_, temperature);
  for (int k = 0; k < profile_.size(); ++k) {
    double& stride = strides_[k];
    stride *= (excess[k] > 0) == (stride > 0) ? kStrideGrowth : -kStrideShrinkage;
    stride = std::copysign(std::clamp(std::abs(stride), kLeastStride, kMostStride), stride);
    // Past this multiplier, the least excess already costs more than any solution.
    multipliers_[k] = std::clamp(multipliers_[k] * std::exp(stride), 1e-60, floats_->ceiling);
  }
  RelaxCosts(profile_.holders);
}

void Relaxation::Iterate(double temperature, bool soft) {
  for (const bool forward : {true, false}) {
    Sweep(*floats_, forward, soft ? static_cast<float>(temperature) : 0, messages_);
    work_ += floats_->sweep_work * (soft ? 1 : 0.75);
  }
  MoveMultipliers(temperature);
  if (iterations_ % kReviewEvery == 1) ReviewSteps(temperature);
  ++iterations_;
}

void Relaxation::Reinforce(double strength, double cap) {
  for (const FloatNetwork::Variable& own : floats_->variables) {
    for (int i = own.offset; i < own.offset + own.size; ++i) {
      reinforcement_[i] =
          noise_[i] + static_cast<float>(strength * std::min<double>(messages_.beliefs[i], cap));
    }
  }
  RelaxCosts(all_variables_);
}

void Relaxation::Perturb(double scale, RandomGenerator& random) {
  for (float& noise : noise_) noise += static_cast<float>(scale * random.Unit());
}

void Relaxation::Ban(int variable, int value) {
  const int at = floats_->variables[variable].offset + value;
  noise_[at] = reinforcement_[at] = static_cast<float>(floats_->ceiling);
  RelaxCosts({variable});
}

Certificate Relaxation::Certify() {
  work_ += 10 * floats_->sweep_work;
  // Soft messages bound better after a few hard sweeps.
  Messages hardened = messages_;
  for (int i = 0; i < kHardeningSweeps; ++i) Sweep(*floats_, i % 2 == 0, 0, hardened);
  return solver::Certify(*floats_, profile_, multipliers_, hardened.sent);
}

std::vector<int> Relaxation::Decode() {
  std::vector<int> values(floats_->size());
  std::vector<float> costs;
  for (int v = 0; v < floats_->size(); ++v) {
    const FloatNetwork::Variable& own = floats_->variables[v];
    costs.assign(&messages_.costs[own.offset], &messages_.costs[own.offset] + own.size);
    for (const FloatNetwork::Arc& arc : floats_->ArcsOf(v)) {
      const float* list = arc.other < v
                              ? arc.columns + static_cast<size_t>(values[arc.other]) * own.padded
                              : &messages_.sent[arc.inbox];
      for (int a = 0; a < own.size; ++a) costs[a] += list[a];
    }
    values[v] = static_cast<int>(std::ranges::min_element(costs) - costs.begin());
  }
  work_ += kWorkPerScalar * static_cast<double>(floats_->message_floats);
  return values;
}

Split Relaxation::ChooseSplit(double temperature, const std::vector<std::vector<int>>& open) const {
  // How the neighbours' stake in a variable weighs against its own weighted usage.
  constexpr double kNeighbourWeight = 0.2;
  std::vector<float> marginals(floats_->costs.size());
  Marginals(*floats_, all_variables_, static_cast<float>(temperature), messages_.beliefs,
            marginals);
  std::vector<double> sums(multipliers_.size() + 1);
  std::partial_sum(multipliers_.begin(), multipliers_.end(), sums.begin() + 1);
  Split best;
  double best_score = -1;
  std::vector<double> usages;
  for (int v = 0; v < floats_->size(); ++v) {
    if (open[v].size() < 2) continue;
    const float* const chances = &marginals[floats_->variables[v].offset];
    usages.assign(floats_->variables[v].size, 0);
    for (const UsageProfile::Piece& piece : profile_.Of(v)) {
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
    for (const FloatNetwork::Arc& arc : floats_->ArcsOf(v)) {
      const float* const sent = &messages_.sent[arc.inbox];
      double mean_sent = 0;
      for (const int a : open[v]) mean_sent += chances[a] * sent[a];
      for (const int a : open[v]) doubt += chances[a] * std::abs(sent[a] - mean_sent);
    }
    doubt = kNeighbourWeight * doubt +
            (1 - chances[likeliest]) * temperature * static_cast<double>(floats_->ArcsOf(v).size());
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

Multipliers Relaxation::multipliers() const {
  Multipliers multipliers;
  for (int k = 0; k < profile_.size(); ++k) {
    multipliers.push_back({floats_->times[profile_.steps[k]], multipliers_[k]});
  }
  return multipliers;
}

}  // namespace shardwright::solver
