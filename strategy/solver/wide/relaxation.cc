#include "strategy/solver/wide/relaxation.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

// A price changes by a ratio whose logarithm, its stride, grows while the step stays on one side of
// its capacity, and shrinks when it crosses.
constexpr double kFirstStride = 0.1;
constexpr double kLeastStride = 1e-4;
constexpr double kMostStride = 0.3;
constexpr double kStrideGrowth = 1.15;
constexpr double kStrideShrinkage = 0.6;

constexpr int kReviewEvery = 10;     // Iterations between looks at all the steps.
constexpr double kNewPrice = 0.003;  // Of the sum of all.
constexpr int kHardeningSweeps = 4;
constexpr double kLargestCost = kPadding * 1e-6;
constexpr double kNegligiblePrice = 1e-7;  // Of the sum of all.

}  // namespace

Relaxation::Relaxation(const Field& field, const Prices& prices)
    : field_(&field),
      messages_{{field.costs.begin(), field.costs.end()},
                std::vector<float>(field.costs.size()),
                std::vector<float>(field.message_floats)},
      marginals_(field.costs.size()),
      reinforcement_(field.costs.size()),
      noise_(field.costs.size()),
      all_variables_(field.size()) {
  std::iota(all_variables_.begin(), all_variables_.end(), 0);
  std::vector<int> steps;
  std::vector<double> values;
  for (const Price& price : prices) {
    if (field.times.empty() || price.value <= 0) continue;
    const auto step = std::ranges::lower_bound(field.times, price.step) - field.times.begin();
    steps.push_back(static_cast<int>(std::min(step, std::ssize(field.times) - 1)));
    values.push_back(price.value);
  }
  Watch(steps, values);
}

void Relaxation::Watch(const std::vector<int>& steps, const std::vector<double>& prices) {
  std::map<int, std::pair<double, double>> all;
  const double total = std::accumulate(prices_.begin(), prices_.end(), 0.0);
  for (int k = 0; k < ledger_.size(); ++k) {
    if (prices_[k] > total * kNegligiblePrice) all[ledger_.steps[k]] = {prices_[k], strides_[k]};
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    all[steps[i]] = {all[steps[i]].first + prices[i], kFirstStride};
  }
  std::vector<int> chosen;
  prices_.clear();
  strides_.clear();
  for (const auto& [step, state] : all) {
    chosen.push_back(step);
    prices_.push_back(state.first);
    strides_.push_back(state.second);
  }
  if (chosen == ledger_.steps && iterations_ > 0) return;
  ledger_ = field_->ledger.Select(std::move(chosen));
  PriceCosts(all_variables_);
}

void Relaxation::PriceCosts(const std::vector<int>& variables) {
  std::vector<double> sums(prices_.size() + 1);
  std::partial_sum(prices_.begin(), prices_.end(), sums.begin() + 1);
  for (const int v : variables) {
    const Field::Variable& own = field_->variables[v];
    float* const costs = &messages_.costs[own.offset];
    for (int a = 0; a < own.size; ++a) {
      costs[a] = static_cast<float>(field_->costs[own.offset + a]) + reinforcement_[own.offset + a];
    }
    for (const Ledger::Piece& piece : ledger_.Of(v)) {
      const double price = sums[piece.end] - sums[piece.begin];
      for (int a = 0; a < own.size; ++a) {
        costs[a] += static_cast<float>(std::min(price * piece.usages[a], kLargestCost));
      }
    }
    work_ += kWorkPerScalar * own.size * static_cast<double>(1 + ledger_.Of(v).size());
  }
}

std::vector<double> Relaxation::ExpectedExcess(const Ledger& ledger, double temperature) {
  solver::Marginals(*field_, ledger.holders, static_cast<float>(temperature), messages_.beliefs,
                    marginals_);
  return ledger.ExcessOf([&](int v, const Ledger::Piece& piece) {
    const Field::Variable& own = field_->variables[v];
    work_ += kWorkPerScalar * own.padded;
    return std::inner_product(piece.usages, piece.usages + own.size, &marginals_[own.offset], 0.0);
  });
}

void Relaxation::ReviewSteps(double temperature) {
  const Ledger& all = field_->ledger;
  const std::vector<double> excess = ExpectedExcess(all, temperature);
  const std::vector<int> steps = WorstSteps(excess, ledger_.steps);
  const double total = std::accumulate(prices_.begin(), prices_.end(), 0.0);
  std::vector<double> prices;
  prices.reserve(steps.size());
  for (const int step : steps) {
    prices.push_back(total > 0 ? kNewPrice * total
                               : 0.1 * temperature * field_->size() /
                                     (excess[step] + all.capacities[step]));
  }
  Watch(steps, prices);
}

void Relaxation::MovePrices(double temperature) {
  const std::vector<double> excess = ExpectedExcess(ledger_, temperature);
  for (int k = 0; k < ledger_.size(); ++k) {
    double& stride = strides_[k];
    stride *= (excess[k] > 0) == (stride > 0) ? kStrideGrowth : -kStrideShrinkage;
    stride = std::copysign(std::clamp(std::abs(stride), kLeastStride, kMostStride), stride);
    // Past this price, the least excess already costs more than any solution.
    prices_[k] = std::clamp(prices_[k] * std::exp(stride), 1e-60, field_->ceiling);
  }
  PriceCosts(ledger_.holders);
}

void Relaxation::Iterate(double temperature, bool soft) {
  for (const bool forward : {true, false}) {
    Sweep(*field_, forward, soft ? static_cast<float>(temperature) : 0, messages_);
    work_ += field_->sweep_work * (soft ? 1 : 0.75);
  }
  MovePrices(temperature);
  if (iterations_ % kReviewEvery == 1) ReviewSteps(temperature);
  ++iterations_;
}

void Relaxation::Reinforce(double strength, double cap) {
  for (const Field::Variable& own : field_->variables) {
    for (int i = own.offset; i < own.offset + own.size; ++i) {
      reinforcement_[i] =
          noise_[i] + static_cast<float>(strength * std::min<double>(messages_.beliefs[i], cap));
    }
  }
  PriceCosts(all_variables_);
}

void Relaxation::Perturb(double scale, Dice& dice) {
  for (float& noise : noise_) noise += static_cast<float>(scale * dice.Unit());
}

void Relaxation::Ban(int variable, int value) {
  const int at = field_->variables[variable].offset + value;
  noise_[at] = reinforcement_[at] = static_cast<float>(field_->ceiling);
  PriceCosts({variable});
}

Certificate Relaxation::Certify() {
  work_ += 10 * field_->sweep_work;
  // Soft messages bound better after a few hard sweeps.
  Messages hardened = messages_;
  for (int i = 0; i < kHardeningSweeps; ++i) Sweep(*field_, i % 2 == 0, 0, hardened);
  return solver::Certify(*field_, ledger_, prices_, hardened.sent);
}

std::vector<int> Relaxation::Decode() {
  std::vector<int> values(field_->size());
  std::vector<float> costs;
  for (int v = 0; v < field_->size(); ++v) {
    const Field::Variable& own = field_->variables[v];
    costs.assign(&messages_.costs[own.offset], &messages_.costs[own.offset] + own.size);
    for (const Field::Arc& arc : field_->ArcsOf(v)) {
      const float* list = arc.other < v
                              ? arc.columns + static_cast<size_t>(values[arc.other]) * own.padded
                              : &messages_.sent[arc.inbox];
      for (int a = 0; a < own.size; ++a) costs[a] += list[a];
    }
    values[v] = static_cast<int>(std::ranges::min_element(costs) - costs.begin());
  }
  work_ += kWorkPerScalar * static_cast<double>(field_->message_floats);
  return values;
}

std::vector<float> Relaxation::Marginals(double temperature) const {
  std::vector<float> marginals(field_->costs.size());
  solver::Marginals(*field_, all_variables_, static_cast<float>(temperature), messages_.beliefs,
                    marginals);
  return marginals;
}

Prices Relaxation::prices() const {
  Prices prices;
  for (int k = 0; k < ledger_.size(); ++k) {
    prices.push_back({field_->times[ledger_.steps[k]], prices_[k]});
  }
  return prices;
}

}  // namespace shardwright::solver
