#include "strategy/solver/integer_problem.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "base/status.h"

namespace shardwright::solver {

std::string ToString(Exact value) { return absl::StrCat(absl::int128(value)); }

absl::Status IntegerProblem::Validate() const {
  if (std::max(nodes.size(), edges.size()) > kMaxNodesOrEdges) {
    return BadInput("there are more nodes or edges than the limit of ", kMaxNodesOrEdges);
  }
  const auto listed = [&](int list) { return list >= 0 && list < std::ssize(lists); };
  for (int n = 0; n < nodes.size(); ++n) {
    const Node& node = nodes[n];
    if (!listed(node.costs) || !listed(node.usages)) return BadInput("node ", n, " has no list");
    const size_t count = lists[node.costs].size();
    if (count == 0) return BadInput("node ", n, " has no strategy; it needs at least one cost");
    if (count > kMaxStrategies) {
      return BadInput("node ", n, " has ", count, " strategies; the limit is ", kMaxStrategies);
    }
    if (lists[node.usages].size() != count) {
      return BadInput("node ", n, " has ", count, " costs but ", lists[node.usages].size(),
                      " usages; give one of each for each strategy");
    }
  }
  for (int e = 0; e < edges.size(); ++e) {
    const Edge& edge = edges[e];
    for (const int node : {edge.row, edge.column}) {
      if (node < 0 || node >= std::ssize(nodes)) {
        return BadInput("edge ", e, " names node ", node, ", but there are ", nodes.size(),
                        " nodes, numbered from 0");
      }
    }
    if (!listed(edge.costs)) return BadInput("edge ", e, " has no list");
    const size_t rows = StrategyCount(edge.row);
    const size_t columns = StrategyCount(edge.column);
    if (rows * columns > kMaxEdgeCosts) {
      return BadInput("edge ", e, " needs ", rows * columns, " costs; the limit is ",
                      kMaxEdgeCosts);
    }
    if (lists[edge.costs].size() != rows * columns) {
      return BadInput("edge ", e, " has ", lists[edge.costs].size(), " costs, but nodes ", edge.row,
                      " and ", edge.column, " need ", rows, " x ", columns, " = ", rows * columns);
    }
  }
  return absl::OkStatus();
}

Exact IntegerProblem::Cost(const std::vector<int>& assignment) const {
  Exact cost = 0;
  ForEachCost(assignment, [&](int64_t own) { cost += own; });
  return cost;
}

bool IntegerProblem::Fits(const std::vector<int>& assignment) const {
  return !limit || Peak(assignment) <= *limit;
}

Exact IntegerProblem::Peak(const std::vector<int>& assignment) const {
  std::vector<std::pair<int64_t, Exact>> changes;
  for (int n = 0; n < nodes.size(); ++n) {
    if (nodes[n].begin >= nodes[n].end) continue;
    const Exact usage = lists[nodes[n].usages][assignment[n]];
    changes.emplace_back(nodes[n].begin, usage);
    changes.emplace_back(nodes[n].end, -usage);
  }
  std::ranges::sort(changes, {}, &std::pair<int64_t, Exact>::first);
  Exact peak = 0;
  Exact load = 0;
  for (size_t i = 0; i + 1 < changes.size(); ++i) {
    load += changes[i].second;
    if (changes[i].first != changes[i + 1].first) peak = std::max(peak, load);
  }
  return peak;
}

}  // namespace shardwright::solver
