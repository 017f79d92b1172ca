#include "strategy/solver/wide/guide.h"

#include <algorithm>
#include <numeric>

#include "base/limits.h"
#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

// Where regions start, if not where the tension is.
constexpr double kHeavyUserChance = 0.25;
constexpr double kAnywhereChance = 0.2;
constexpr double kMaxSeeds = 5;
// A variable with very many neighbours would otherwise fill the frontier with them.
constexpr double kMaxFanOut = 16;
// A belief is multiplied by up to one plus a factor that is drawn from this range.
constexpr double kLeastNoise = 0.1;
constexpr double kMostNoise = 3;

}  // namespace

Guide::Guide(const Field& field, const Messages& messages)
    : field_(&field),
      messages_(messages),
      least_tensions_(field.arcs.size()),
      running_tensions_(field.size()),
      visits_(field.size()) {
  for (int v = 0; v < field.size(); ++v) {
    const Field::Variable& own = field.variables[v];
    for (int k = own.later_arc; k < own.end_arc; ++k) {
      double least = kInfinity;
      for (int a = 0; a < own.size; ++a) {
        for (int b = 0; b < field.variables[field.arcs[k].other].size; ++b) {
          least = std::min(least, Tension(v, field.arcs[k], a, b));
        }
      }
      least_tensions_[k] = static_cast<float>(least);
    }
  }
  work_ += 8 * field.sweep_work;
}

// The edge's belief in a pair of values.
double Guide::Tension(int v, const Field::Arc& arc, int own, int others) const {
  const auto belief = [&](int variable, int value) {
    const Field::Variable& at = field_->variables[variable];
    return at.share * messages_.beliefs[at.offset + value];
  };
  return arc.At(own, others) + belief(v, own) - messages_.sent[arc.inbox + own] +
         belief(arc.other, others) - messages_.sent[arc.outbox + others];
}

void Guide::Survey(const Walker& walker) {
  const std::vector<int>& values = walker.values();
  std::ranges::fill(running_tensions_, 0);
  for (int v = 0; v < field_->size(); ++v) {
    for (int k = field_->variables[v].later_arc; k < field_->variables[v].end_arc; ++k) {
      const Field::Arc& arc = field_->arcs[k];
      const double tension =
          std::max(Tension(v, arc, values[v], values[arc.other]) - least_tensions_[k], 0.0);
      running_tensions_[v] += tension;
      running_tensions_[arc.other] += tension;
    }
  }
  std::partial_sum(running_tensions_.begin(), running_tensions_.end(), running_tensions_.begin());
  work_ += 8 * kWorkPerScalar * static_cast<double>(field_->arcs.size());
}

int Guide::Seed(const Walker& walker, Dice& dice) {
  const Ledger& ledger = walker.ledger();
  if (!ledger.holders.empty() && dice.Chance(kHeavyUserChance)) {
    // The heaviest of a few users of a step that is full.
    int step = dice.Below(ledger.size());
    for (int tries = 0; tries < 16; ++tries) {
      const int other = dice.Below(ledger.size());
      if (walker.excess()[other] > walker.excess()[step] && walker.excess()[step] <= 0) {
        step = other;
      }
    }
    std::pair<double, int> heaviest = {-1, 0};
    for (int tries = static_cast<int>(dice.LogUniform(2, 64)); tries > 0; --tries) {
      const int v = ledger.holders[dice.Below(ledger.holders.size())];
      for (const Ledger::Piece& piece : ledger.Of(v)) {
        const bool live = piece.begin <= step && step < piece.end;
        heaviest = std::max(heaviest, {live ? piece.usages[walker.values()[v]] : 0, v});
      }
    }
    return heaviest.second;
  }
  if (dice.Chance(kAnywhereChance) || !(running_tensions_.back() > 0)) {
    return dice.Below(field_->size());
  }
  const double drawn = dice.Unit() * running_tensions_.back();
  return static_cast<int>(
      std::lower_bound(running_tensions_.begin(), running_tensions_.end() - 1, drawn) -
      running_tensions_.begin());
}

// Offers `admit` the variables around `seed`, in random order, until it has taken `size`.
template <typename Admit>
void Guide::Grow(int seed, int size, Dice& dice, Admit admit) {
  std::vector<int> frontier = {seed};
  const double depth_first = dice.Chance(0.5) ? dice.Unit() : 0;
  size_t newest = 0;
  while (size > 0 && !frontier.empty()) {
    const size_t from = newest < frontier.size() && dice.Chance(depth_first) ? newest : 0;
    std::swap(frontier[from + dice.Below(frontier.size() - from)], frontier.back());
    const int v = frontier.back();
    frontier.pop_back();
    if (std::exchange(visits_[v], visit_) == visit_ || !admit(v)) continue;
    --size;
    newest = frontier.size();
    const absl::Span<const Field::Arc> arcs = field_->ArcsOf(v);
    const double share = kMaxFanOut / static_cast<double>(arcs.size());
    for (const Field::Arc& arc : arcs) {
      if (visits_[arc.other] != visit_ && (share >= 1 || dice.Chance(share))) {
        frontier.push_back(arc.other);
      }
    }
    work_ += 4 * kWorkPerScalar * static_cast<double>(arcs.size() + 8);
  }
}

Region Guide::ByBelief(const Walker& walker, int size, int candidates, Dice& dice) {
  ++visit_;
  Region region;
  std::vector<std::pair<float, int>> ranked;
  std::vector<int> values;
  const double noise = dice.LogUniform(kLeastNoise, kMostNoise);
  const auto admit = [&](int v) {
    const Field::Variable& own = field_->variables[v];
    values = {walker.values()[v]};
    ranked.clear();
    for (int a = 0; a < own.size; ++a) {
      if (a == values[0]) continue;
      const double draw = dice.Unit();
      ranked.emplace_back((messages_.beliefs[own.offset + a] + 1) * (1 + noise * draw * draw), a);
    }
    const int count = std::min(candidates, own.size) - 1;
    std::ranges::nth_element(ranked, ranked.begin() + count);
    for (int i = 0; i < count; ++i) values.push_back(ranked[i].second);
    region.Add(v, values);
    work_ += 10 * kWorkPerScalar * own.size;
    return true;
  };
  const int seeds = static_cast<int>(dice.LogUniform(1, kMaxSeeds));
  for (int i = 0; i < seeds; ++i) Grow(Seed(walker, dice), size / seeds + 1, dice, admit);
  return region;
}

Region Guide::ByExample(const Walker& walker, const std::vector<const std::vector<int>*>& others,
                        int size, Dice& dice) {
  ++visit_;
  Region region;
  std::vector<int> values;
  const auto admit = [&](int v) {
    values = {walker.values()[v]};
    for (const std::vector<int>* other : others) {
      if (std::ranges::count(values, (*other)[v]) == 0) values.push_back((*other)[v]);
    }
    if (values.size() > 1) region.Add(v, values);
    work_ += 2 * kWorkPerScalar * static_cast<double>(others.size());
    return values.size() > 1;
  };
  const bool all = size >= field_->size();
  for (int i = 0; region.size() < size && i < (all ? field_->size() : size); ++i) {
    Grow(all ? i : Seed(walker, dice), size - region.size(), dice, admit);
  }
  return region;
}

}  // namespace shardwright::solver
