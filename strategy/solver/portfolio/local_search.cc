#include "strategy/solver/portfolio/local_search.h"

#include <algorithm>
#include <numeric>

#include "strategy/solver/portfolio/work.h"

namespace shardwright::solver {
namespace {

constexpr int kBeamWidth = 16;
// The lanes are aimed anew up to so many times, until the gain is this share of what the bound
// allows.
constexpr int kMaxAimings = 3;
constexpr double kEnoughGain = 0.8;
// An excess of this share of the capacity changes a multiplier by a full nudge: a share of that
// multiplier, and of a little of all multipliers.
constexpr double kFullExcess = 0.01;
constexpr double kNudge = 0.005;
constexpr double kLeastNudged = 0.02;
// Smaller gains, as a share of the cost, may be rounding.
constexpr double kLeastImprovement = 1e-11;

bool NoneOver(const std::vector<double>& excess) {
  return std::ranges::all_of(excess, [](double over) { return over <= 0; });
}

}  // namespace

LocalSearch::LocalSearch(const FloatNetwork& floats, const Relaxation& relaxation,
                         std::vector<int> values)
    : floats_(&floats),
      profile_(relaxation.profile()),
      multipliers_(relaxation.step_multipliers()),
      places_(floats.size(), -1) {
  JumpTo(std::move(values));
  SetStiffness(0);
}

void LocalSearch::JumpTo(std::vector<int> values) {
  values_ = std::move(values);
  cost_ = floats_->Cost(values_);
  excess_ = profile_.Excess(values_);
  work_ += kWorkPerScalar * static_cast<double>(floats_->arcs.size());
}

void LocalSearch::SetStiffness(double stiffness) {
  stiffness_ = stiffness;
  // Where the relaxation has no multiplier, using all the room is taken to be worth a small share.
  const double room = profile_.size() > 0 ? std::ranges::max(profile_.capacities) : 0;
  penalty_ = Penalty(multipliers_, 0.01 * (cost_ + 1) / (room + 1), stiffness);
}

void LocalSearch::NudgeMultipliers() {
  const double floor =
      kLeastNudged * std::accumulate(multipliers_.begin(), multipliers_.end(), 0.0);
  for (size_t k = 0; k < multipliers_.size(); ++k) {
    const double over =
        std::clamp(excess_[k] / (kFullExcess * profile_.capacities[k] + 1), -1.0, 1.0);
    multipliers_[k] = std::clamp(multipliers_[k] + kNudge * over * (multipliers_[k] + floor), 0.0,
                                 floats_->ceiling);
  }
}

bool LocalSearch::CheckAllSteps() {
  const UsageProfile& all = floats_->profile;
  const std::vector<double> excess = all.Excess(values_);
  work_ += 4 * kWorkPerScalar * static_cast<double>(all.pieces.size() + excess.size());
  const std::vector<int> added = WorstSteps(excess, profile_.steps);
  if (!added.empty()) {
    std::vector<int> steps = profile_.steps;
    for (const int step : added) {
      const auto place = std::ranges::lower_bound(steps, step);
      multipliers_.insert(multipliers_.begin() + (place - steps.begin()), 0.0);
      steps.insert(place, step);
    }
    profile_ = all.Select(std::move(steps));
    excess_ = profile_.Excess(values_);
    SetStiffness(stiffness_);
  }
  return NoneOver(excess);
}

bool LocalSearch::FitsWatchedSteps() const { return NoneOver(excess_); }

// Costs are taken relative to the present solution, which keeps them small enough for floats.
void LocalSearch::LayOutTables(const OrderedRegion& ordered) {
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
      costs[a] = floats_->costs[floats_->variables[v].offset + candidates[a]];
    }
    for (const FloatNetwork::Arc& arc : floats_->ArcsOf(v)) {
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
    entries_read += static_cast<double>(floats_->ArcsOf(v).size() * (candidates.size() + 8));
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
Lanes LocalSearch::ScoreCandidates(const Region& region, const LaneMultipliers& multipliers) {
  LaneMultipliers sums(multipliers.size() + 1);
  std::array<double, kLanes> lines = {};
  for (size_t k = 0; k < multipliers.size(); ++k) {
    for (int l = 0; l < kLanes; ++l) {
      sums[k + 1][l] = sums[k][l] + multipliers[k][l];
      lines[l] += multipliers[k][l] * excess_[k];
    }
  }
  for (size_t c = 0; c < own_costs_.size(); ++c) {
    std::ranges::fill(tables_.lanes[c].lane, own_costs_[c]);
  }
  for (int i = 0; i < region.size(); ++i) {
    const absl::Span<const int> candidates = region.Candidates(i);
    for (const UsageProfile::Piece& piece : profile_.Of(region.variables[i])) {
      Lanes multiplier;
      for (int l = 0; l < kLanes; ++l) {
        multiplier.lane[l] = static_cast<float>(sums[piece.end][l] - sums[piece.begin][l]);
      }
      for (int a = 1; a < candidates.size(); ++a) {
        const auto more =
            static_cast<float>(piece.usages[candidates[a]] - piece.usages[candidates[0]]);
        Lanes& own = tables_.lanes[region.firsts[i] + a];
        for (int l = 0; l < kLanes; ++l) own.lane[l] += more * multiplier.lane[l];
      }
      work_ += 2 * kWorkPerScalar * static_cast<double>(candidates.size() + 2);
    }
  }
  const double penalty = penalty_.Of(excess_);
  Lanes start;
  for (int l = 0; l < kLanes; ++l) start.lane[l] = static_cast<float>(lines[l] - penalty);
  return start;
}

LocalSearch::Outcome LocalSearch::Try(const Region& region, const std::vector<uint8_t>& choices) {
  Outcome outcome{.excess = std::vector<double>(excess_.size() + 1)};
  for (int i = 0; i < region.size(); ++i) {
    if (choices[i] == 0) continue;
    const int v = region.variables[i];
    const int after = region.Candidates(i)[choices[i]];
    const int before = std::exchange(values_[v], after);
    const double* const costs = &floats_->costs[floats_->variables[v].offset];
    outcome.cost += costs[after] - costs[before];
    for (const FloatNetwork::Arc& arc : floats_->ArcsOf(v)) {
      outcome.cost += arc.At(after, values_[arc.other]) - arc.At(before, values_[arc.other]);
    }
    for (const UsageProfile::Piece& piece : profile_.Of(v)) {
      outcome.excess[piece.begin] += piece.usages[after] - piece.usages[before];
      outcome.excess[piece.end] -= piece.usages[after] - piece.usages[before];
    }
    work_ +=
        4 * kWorkPerScalar * static_cast<double>(floats_->ArcsOf(v).size() + profile_.Of(v).size());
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

double LocalSearch::Move(const Region& given, double max_entries, RandomGenerator& random) {
  const OrderedRegion ordered = Order(*floats_, given, max_entries, places_);
  const Region& region = ordered.region;
  work_ += ordered.work;
  if (region.size() == 0) return 0;
  LayOutTables(ordered);
  LaneMultipliers multipliers = penalty_.Spread(excess_, random);
  const double least_gain = kLeastImprovement * cost_;
  Outcome best{.penalised = -least_gain};
  std::vector<uint8_t> best_choices;
  for (int round = 0; round <= kMaxAimings; ++round) {
    const Lanes start = ScoreCandidates(region, multipliers);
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
    for (size_t k = 0; k < multipliers.size(); ++k) {
      for (int l = 0; l < kLanes; ++l) seen[l] += multipliers[k][l] * first.excess[k];
    }
    const auto from = static_cast<int>(std::ranges::max_element(seen) - seen.begin());
    const double unseen = penalty_.Of(first.excess) - seen[from];
    if (unseen <= least_gain || best.penalised <= kEnoughGain * leaves[0].bound) break;
    penalty_.Aim(first.excess, from, round, multipliers);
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
