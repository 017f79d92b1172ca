#include "strategy/solver/wide/walker.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

constexpr int kBeamWidth = 16;
// The lanes are aimed anew up to so many times, until the gain is this share of what the bound
// allows.
constexpr int kMaxAimings = 3;
constexpr double kEnoughGain = 0.8;
// An excess of this share of the capacity changes a price by a full nudge: a share of that price,
// and of a little of all prices.
constexpr double kFullExcess = 0.01;
constexpr double kNudge = 0.005;
constexpr double kLeastNudged = 0.02;
// Smaller gains, as a share of the cost, may be rounding.
constexpr double kLeastGain = 1e-11;

bool NoneOver(const std::vector<double>& excess) {
  return std::ranges::all_of(excess, [](double over) { return over <= 0; });
}

}  // namespace

Walker::Walker(const Field& field, const Relaxation& relaxation, std::vector<int> values)
    : field_(&field),
      ledger_(relaxation.ledger()),
      prices_(relaxation.step_prices()),
      places_(field.size(), -1) {
  JumpTo(std::move(values));
  SetStiffness(0);
}

void Walker::JumpTo(std::vector<int> values) {
  values_ = std::move(values);
  cost_ = field_->Cost(values_);
  excess_ = ledger_.Excess(values_);
  work_ += kWorkPerScalar * static_cast<double>(field_->arcs.size());
}

void Walker::SetStiffness(double stiffness) {
  stiffness_ = stiffness;
  // Where the relaxation prices nothing, using all the room is taken to be worth a small share.
  const double room = ledger_.size() > 0 ? std::ranges::max(ledger_.capacities) : 0;
  penalty_ = Penalty(prices_, 0.01 * (cost_ + 1) / (room + 1), stiffness);
}

void Walker::NudgePrices() {
  const double floor = kLeastNudged * std::accumulate(prices_.begin(), prices_.end(), 0.0);
  for (size_t k = 0; k < prices_.size(); ++k) {
    const double over =
        std::clamp(excess_[k] / (kFullExcess * ledger_.capacities[k] + 1), -1.0, 1.0);
    prices_[k] =
        std::clamp(prices_[k] + kNudge * over * (prices_[k] + floor), 0.0, field_->ceiling);
  }
}

bool Walker::CheckAllSteps() {
  const Ledger& all = field_->ledger;
  const std::vector<double> excess = all.Excess(values_);
  work_ += 4 * kWorkPerScalar * static_cast<double>(all.pieces.size() + excess.size());
  const std::vector<int> added = WorstSteps(excess, ledger_.steps);
  if (!added.empty()) {
    std::map<int, double> prices;
    for (const int step : added) prices[step] = 0;
    for (int k = 0; k < ledger_.size(); ++k) prices[ledger_.steps[k]] = prices_[k];
    std::vector<int> steps;
    prices_.clear();
    for (const auto [step, price] : prices) {
      steps.push_back(step);
      prices_.push_back(price);
    }
    ledger_ = all.Select(std::move(steps));
    excess_ = ledger_.Excess(values_);
    SetStiffness(stiffness_);
  }
  return NoneOver(excess);
}

bool Walker::FitsWatchedSteps() const { return NoneOver(excess_); }

// Costs are taken relative to the present solution, which keeps them small enough for floats.
void Walker::LayOutTables(const OrderedRegion& ordered) {
  const Region& region = ordered.region;
  std::vector<int> child_counts(region.size());
  for (int i = 0; i < region.size(); ++i) {
    places_[region.variables[i]] = i;
    if (!ordered.Scope(i).empty()) ++child_counts[ordered.Scope(i)[0]];
  }
  tables_.buckets.clear();
  tables_.inputs.clear();
  tables_.edges.clear();
  own_costs_.clear();
  int used = static_cast<int>(region.values.size());
  std::array<double, kMaxCandidates> costs;
  double entries_read = 0;
  for (int i = 0; i < region.size(); ++i) {
    const int v = region.variables[i];
    const absl::Span<const int> candidates = region.Candidates(i);
    const int first_child = static_cast<int>(tables_.inputs.size());
    const int first_edge = first_child + child_counts[i];
    tables_.inputs.resize(first_edge);
    for (int a = 0; a < candidates.size(); ++a) {
      costs[a] = field_->costs[field_->variables[v].offset + candidates[a]];
    }
    for (const Field::Arc& arc : field_->ArcsOf(v)) {
      const int j = places_[arc.other];
      if (j < 0) {
        for (int a = 0; a < candidates.size(); ++a) {
          costs[a] += arc.At(candidates[a], values_[arc.other]);
        }
      } else if (j < i) {
        tables_.inputs.push_back({static_cast<int>(tables_.edges.size()), j});
        const double now = arc.At(values_[v], values_[arc.other]);
        for (const int b : region.Candidates(j)) {
          for (const int a : candidates) {
            tables_.edges.push_back(static_cast<float>(arc.At(a, b) - now));
          }
        }
      }
    }
    entries_read += static_cast<double>(field_->ArcsOf(v).size() * (candidates.size() + 8));
    for (int a = 0; a < candidates.size(); ++a) {
      own_costs_.push_back(static_cast<float>(costs[a] - costs[0]));
    }
    tables_.buckets.push_back({region.firsts[i], used, first_child, first_child, first_edge,
                               static_cast<int>(tables_.inputs.size())});
    int entries = 1;
    for (const int j : ordered.Scope(i)) entries *= static_cast<int>(region.Candidates(j).size());
    if (!ordered.Scope(i).empty()) {
      tables_.inputs[tables_.buckets[ordered.Scope(i)[0]].end_child++] = {used, i};
    }
    used += entries;
  }
  if (tables_.lanes.size() < used) tables_.lanes.resize(used);
  for (const int v : region.variables) places_[v] = -1;
  work_ += 2 * kWorkPerScalar * (entries_read + static_cast<double>(tables_.edges.size()));
}

// Returns how far each lane's line lies below the penalty, at the present solution.
Lanes Walker::PriceCandidates(const Region& region, const LanePrices& prices) {
  LanePrices sums(prices.size() + 1);
  std::array<double, kLanes> lines = {};
  for (size_t k = 0; k < prices.size(); ++k) {
    for (int l = 0; l < kLanes; ++l) {
      sums[k + 1][l] = sums[k][l] + prices[k][l];
      lines[l] += prices[k][l] * excess_[k];
    }
  }
  for (size_t c = 0; c < own_costs_.size(); ++c) {
    std::ranges::fill(tables_.lanes[c].lane, own_costs_[c]);
  }
  for (int i = 0; i < region.size(); ++i) {
    const absl::Span<const int> candidates = region.Candidates(i);
    for (const Ledger::Piece& piece : ledger_.Of(region.variables[i])) {
      Lanes price;
      for (int l = 0; l < kLanes; ++l) {
        price.lane[l] = static_cast<float>(sums[piece.end][l] - sums[piece.begin][l]);
      }
      for (int a = 1; a < candidates.size(); ++a) {
        const auto more =
            static_cast<float>(piece.usages[candidates[a]] - piece.usages[candidates[0]]);
        Lanes& own = tables_.lanes[region.firsts[i] + a];
        for (int l = 0; l < kLanes; ++l) own.lane[l] += more * price.lane[l];
      }
      work_ += 2 * kWorkPerScalar * static_cast<double>(candidates.size() + 2);
    }
  }
  const double penalty = penalty_.Of(excess_);
  Lanes start;
  for (int l = 0; l < kLanes; ++l) start.lane[l] = static_cast<float>(lines[l] - penalty);
  return start;
}

Walker::Outcome Walker::Try(const Region& region, const std::vector<uint8_t>& choices) {
  Outcome outcome{.excess = std::vector<double>(excess_.size() + 1)};
  for (int i = 0; i < region.size(); ++i) {
    if (choices[i] == 0) continue;
    const int v = region.variables[i];
    const int after = region.Candidates(i)[choices[i]];
    const int before = std::exchange(values_[v], after);
    const double* const costs = &field_->costs[field_->variables[v].offset];
    outcome.cost += costs[after] - costs[before];
    for (const Field::Arc& arc : field_->ArcsOf(v)) {
      outcome.cost += arc.At(after, values_[arc.other]) - arc.At(before, values_[arc.other]);
    }
    for (const Ledger::Piece& piece : ledger_.Of(v)) {
      outcome.excess[piece.begin] += piece.usages[after] - piece.usages[before];
      outcome.excess[piece.end] -= piece.usages[after] - piece.usages[before];
    }
    work_ +=
        4 * kWorkPerScalar * static_cast<double>(field_->ArcsOf(v).size() + ledger_.Of(v).size());
  }
  for (int i = 0; i < region.size(); ++i) values_[region.variables[i]] = region.Candidates(i)[0];
  outcome.excess.pop_back();
  double more = 0;
  for (size_t k = 0; k < excess_.size(); ++k) {
    more += outcome.excess[k];
    outcome.excess[k] = excess_[k] + more;
  }
  outcome.penalised = outcome.cost + (penalty_.Of(outcome.excess) - penalty_.Of(excess_));
  work_ += 2 * kWorkPerScalar * static_cast<double>(region.size() + 2 * excess_.size());
  return outcome;
}

double Walker::Move(const Region& given, double max_entries, Dice& dice) {
  const OrderedRegion ordered = Order(*field_, given, max_entries, places_);
  const Region& region = ordered.region;
  work_ += ordered.work;
  if (region.size() == 0) return 0;
  LayOutTables(ordered);
  LanePrices prices = penalty_.Spread(excess_, dice);
  const double least_gain = kLeastGain * cost_;
  Outcome best{.penalised = -least_gain};
  std::vector<uint8_t> best_choices;
  for (int round = 0; round <= kMaxAimings; ++round) {
    const Lanes start = PriceCandidates(region, prices);
    work_ += FillTables(ordered, tables_);
    std::vector<Leaf> leaves =
        SearchBeam(ordered, tables_, start, kBeamWidth, static_cast<float>(best.penalised), work_);
    if (leaves.empty()) break;
    const Outcome first = Try(region, leaves[0].choices);
    for (Leaf& leaf : leaves) {
      if (leaf.bound >= best.penalised) break;
      Outcome outcome = &leaf == leaves.data() ? first : Try(region, leaf.choices);
      if (outcome.penalised >= best.penalised) continue;
      best = std::move(outcome);
      best_choices = std::move(leaf.choices);
    }
    // The lanes that bound the first leaf best are the ones to start from.
    std::array<double, kLanes> seen = {};
    for (size_t k = 0; k < prices.size(); ++k) {
      for (int l = 0; l < kLanes; ++l) seen[l] += prices[k][l] * first.excess[k];
    }
    const auto from = static_cast<int>(std::ranges::max_element(seen) - seen.begin());
    const double unseen = penalty_.Of(first.excess) - seen[from];
    if (unseen <= least_gain || best.penalised <= kEnoughGain * leaves[0].bound) break;
    penalty_.Aim(first.excess, from, round, prices);
  }
  if (best_choices.empty()) return 0;
  for (int i = 0; i < region.size(); ++i) {
    values_[region.variables[i]] = region.Candidates(i)[best_choices[i]];
  }
  cost_ += best.cost;
  excess_ = std::move(best.excess);
  return -best.penalised;
}

}  // namespace shardwright::solver
