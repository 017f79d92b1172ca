// The problem in whole numbers, as the IOPDDL contest states it: give each node a strategy, so that
// node and edge costs add up to the least, while the live nodes' usages stay within a limit.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace shardwright::solver {

// Holds any total of a problem's numbers.
using Exact = __int128;

std::string ToString(Exact value);

// By convention this cost forbids a choice. It is added like any other.
inline constexpr int64_t kForbiddenCost = 1'000'000'000'000'000'000;

inline constexpr int kMaxStrategies = 1 << 16;  // Of one node.
inline constexpr int kMaxEdgeCosts = 1 << 28;   // Of one edge.
inline constexpr int kMaxNodesOrEdges = 1 << 25;

struct IntegerProblem {
  struct Node {
    int costs, usages;           // Lists, by strategy.
    int64_t begin = 0, end = 0;  // When it is live, `end` excluded.
  };
  struct Edge {
    int row, column;  // Nodes.
    int costs;        // A list, row-major.
  };

  // Names the first node or edge that is at fault. All else here needs a valid problem.
  absl::Status Validate() const;

  int StrategyCount(int node) const { return static_cast<int>(lists[nodes[node].costs].size()); }
  template <typename Visit>
  void ForEachCost(const std::vector<int>& assignment, Visit visit) const {
    for (size_t n = 0; n < nodes.size(); ++n) visit(lists[nodes[n].costs][assignment[n]]);
    for (const Edge& edge : edges) {
      visit(lists[edge.costs]
                 [assignment[edge.row] * StrategyCount(edge.column) + assignment[edge.column]]);
    }
  }
  Exact Cost(const std::vector<int>& assignment) const;
  // At least 0, the usage when no node is live.
  Exact Peak(const std::vector<int>& assignment) const;
  bool Fits(const std::vector<int>& assignment) const;

  std::string name;
  std::vector<std::vector<int64_t>> lists;  // Sharing equal ones saves time and memory.
  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::optional<int64_t> limit;
};

}  // namespace shardwright::solver
