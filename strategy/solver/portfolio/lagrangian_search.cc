#include <algorithm>
#include <cmath>

#include "strategy/solver/portfolio/search.h"

namespace shardwright::solver {
namespace {

// Lowering a cost keeps bounds valid, and sums of these cannot reach kNever.
constexpr double kMaxGrains = 0x1p90;

Exact InGrains(double cost, double grain) {
  return cost < kInfinity ? static_cast<Exact>(std::min(cost / grain, kMaxGrains)) : kNever;
}

Network ToNetwork(const LagrangianProblem& relaxed) {
  const Problem& problem = relaxed.problem;
  Network network;
  const auto add_costs = [&](int variable, const std::vector<double>& added) {
    std::vector<Exact>& costs = network.variables[variable].costs;
    for (size_t a = 0; a < costs.size(); ++a) {
      costs[a] = CappedSum(costs[a], InGrains(added[a], relaxed.grain));
    }
  };
  for (int v = 0; v < problem.domains.size(); ++v) {
    network.variables.push_back({std::vector<Exact>(problem.domains[v])});
    if (const std::vector<double>* mask = relaxed.Mask(v)) add_costs(v, *mask);
  }
  std::vector<int> matrix_of(relaxed.tables.size(), -1);
  for (int t = 0; t < problem.terms.size(); ++t) {
    const std::vector<double>& table = relaxed.tables[relaxed.table_of[t]];
    const auto [row, column] = std::minmax(problem.terms[t].row, problem.terms[t].column);
    if (row == kNoVariable) {
      add_costs(column, table);
      continue;
    }
    int& matrix = matrix_of[relaxed.table_of[t]];
    if (matrix < 0) {
      matrix = static_cast<int>(network.matrices.size());
      std::vector<Exact>& entries =
          network.matrices.emplace_back(problem.domains[row], problem.domains[column]).entries;
      entries.reserve(table.size());
      for (const double cost : table) entries.push_back(InGrains(cost, relaxed.grain));
    }
    network.edges.push_back({row, column, matrix});
  }
  return network;
}

}  // namespace

LagrangianResult SearchLagrangian(const LagrangianProblem& relaxed, double offset, double cutoff,
                                  const SearchOptions& options, ThreadPool& pool) {
  Network network = ToNetwork(relaxed);
  const Exact shift = InGrains(offset, relaxed.grain);
  network.constant = -shift;
  // A little above the cutoff, so that the bound still reaches it after rounding.
  const Exact above = InGrains(cutoff / (1 - options.gap) + offset * 1e-12, relaxed.grain);
  SearchState state = SearchNetwork(std::move(network), CappedSum(above, 2), options, pool,
                                    /*patient=*/true, [](const SearchState&) {});
  LagrangianResult result{.least = kInfinity, .work = state.work};
  if (state.bound < kNever) {
    result.least = std::nextafter(static_cast<double>(state.bound + shift), 0.0) * relaxed.grain;
  }
  if (state.best) relaxed.ChooseOptions(result.assignment.emplace(*std::move(state.best)));
  return result;
}

}  // namespace shardwright::solver
