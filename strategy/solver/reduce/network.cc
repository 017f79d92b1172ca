#include "strategy/solver/reduce/network.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"

namespace shardwright::solver {
namespace {

// Returns the list less its least entry, and that entry.
std::pair<std::vector<Exact>, Exact> AboveLeast(const std::vector<int64_t>& list) {
  const Exact least = std::ranges::min(list);
  std::vector<Exact> rest(list.begin(), list.end());
  for (Exact& entry : rest) entry -= least;
  return {std::move(rest), least};
}

void AddUsages(const IntegerProblem& problem, Network& network) {
  std::vector<int64_t> times;
  for (const IntegerProblem::Node& node : problem.nodes) {
    if (node.begin < node.end) times.insert(times.end(), {node.begin, node.end});
  }
  if (times.empty()) return;
  std::ranges::sort(times);
  times.erase(std::ranges::unique(times).begin(), times.end());
  const auto step = [&](int64_t time) {
    return static_cast<int>(std::ranges::lower_bound(times, time) - times.begin());
  };
  std::vector<Exact> changes(times.size());
  for (int n = 0; n < problem.nodes.size(); ++n) {
    const IntegerProblem::Node& node = problem.nodes[n];
    if (node.begin >= node.end) continue;
    auto [usages, least] = AboveLeast(problem.lists[node.usages]);
    const Network::Piece& piece = network.variables[n].pieces.emplace_back(
        step(node.begin), step(node.end), std::move(usages));
    changes[piece.begin] += least;
    changes[piece.end] -= least;
  }
  Exact capacity = *problem.limit;
  for (size_t s = 0; s + 1 < times.size(); ++s) {
    capacity -= changes[s];
    network.capacities.push_back(capacity);
    network.times.push_back(static_cast<int>(s));
  }
}

}  // namespace

Exact Network::Cost(const std::vector<int>& values) const {
  Exact cost = 0;
  std::vector<Exact> changes(capacities.size() + 1);
  for (int v = 0; v < variables.size(); ++v) {
    cost = CappedSum(cost, variables[v].costs[values[v]]);
    for (const Piece& piece : variables[v].pieces) {
      changes[piece.begin] += piece.usages[values[v]];
      changes[piece.end] -= piece.usages[values[v]];
    }
  }
  for (const Edge& edge : edges) {
    cost = CappedSum(cost, matrices[edge.matrix].At(values[edge.row], values[edge.column]));
  }
  Exact load = 0;
  for (size_t s = 0; s < capacities.size(); ++s) {
    load += changes[s];
    if (load > capacities[s]) return kNever;
  }
  return cost < kNever ? constant + cost : kNever;
}

double Network::EntryCount() const {
  size_t count = 16 * (edges.size() + variables.size()) + times.size();
  for (const Matrix& matrix : matrices) count += matrix.entries.size();
  for (const Variable& variable : variables) {
    count += (variable.costs.size() + 4) * (1 + variable.pieces.size());
  }
  return static_cast<double>(count);
}

std::vector<std::vector<int>> Network::Incidence() const {
  std::vector<std::vector<int>> incidence(variables.size());
  for (int e = 0; e < edges.size(); ++e) {
    incidence[edges[e].row].push_back(e);
    incidence[edges[e].column].push_back(e);
  }
  return incidence;
}

Network ToNetwork(const IntegerProblem& problem) {
  Network network;
  for (const IntegerProblem::Node& node : problem.nodes) {
    auto [costs, least] = AboveLeast(problem.lists[node.costs]);
    network.constant += least;
    network.variables.push_back({std::move(costs)});
  }
  absl::flat_hash_map<std::pair<int, int>, int> matrix_of;  // By list and rows.
  std::vector<Exact> least_of;
  for (const IntegerProblem::Edge& edge : problem.edges) {
    const int rows = problem.StrategyCount(edge.row);
    const auto [known, added] = matrix_of.try_emplace({edge.costs, rows}, least_of.size());
    if (added) {
      auto [entries, least] = AboveLeast(problem.lists[edge.costs]);
      network.matrices.push_back({rows, problem.StrategyCount(edge.column), std::move(entries)});
      least_of.push_back(least);
    }
    network.constant += least_of[known->second];
    if (edge.row != edge.column) {
      network.edges.push_back({edge.row, edge.column, known->second});
      continue;
    }
    for (int s = 0; s < rows; ++s) {
      network.variables[edge.row].costs[s] += network.matrices[known->second].At(s, s);
    }
  }
  if (problem.limit) AddUsages(problem, network);
  return network;
}

}  // namespace shardwright::solver
