#include "strategy/solver/wide/repair.h"

#include <algorithm>

#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

constexpr int kMaxRounds = 80;
constexpr double kGrowth = 1.5;
// At first, filling all the steps that are over is priced at this share of the cost.
constexpr double kFirstShare = 0.01;

}  // namespace

bool Repair(const Field& field, std::vector<int>& values, double& work) {
  const Ledger& ledger = field.ledger;
  std::vector<double> sums(ledger.size() + 1);  // Of the prices before each step.
  std::vector<double> costs;
  double raise = kFirstShare * (field.Cost(values) + 1);
  for (int round = 0; round < kMaxRounds; ++round, raise *= kGrowth) {
    const std::vector<double> excess = ledger.Excess(values);
    double weight = 0;
    for (int s = 0; s < ledger.size(); ++s) {
      weight += std::max(excess[s], 0.0) * (excess[s] + ledger.capacities[s]);
    }
    if (weight == 0 && round > 0) return true;
    double added = 0;
    for (int s = 0; s < ledger.size(); ++s) {
      if (excess[s] > 0) added += raise * excess[s] / weight;
      sums[s + 1] += added;
    }
    for (int v = 0; v < field.size(); ++v) {
      const Field::Variable& own = field.variables[v];
      costs.assign(&field.costs[own.offset], &field.costs[own.offset] + own.size);
      for (const Field::Arc& arc : field.ArcsOf(v)) {
        const float* row = arc.columns + static_cast<size_t>(values[arc.other]) * own.padded;
        for (int a = 0; a < own.size; ++a) costs[a] += row[a];
      }
      for (const Ledger::Piece& piece : ledger.Of(v)) {
        const double price = sums[piece.end] - sums[piece.begin];
        for (int a = 0; a < own.size; ++a) costs[a] += price * piece.usages[a];
      }
      const auto best = std::ranges::min_element(costs);
      if (*best < costs[values[v]]) values[v] = static_cast<int>(best - costs.begin());
      work += kWorkPerScalar * own.padded *
              static_cast<double>(field.ArcsOf(v).size() + ledger.Of(v).size() + 2);
    }
  }
  return false;
}

}  // namespace shardwright::solver
