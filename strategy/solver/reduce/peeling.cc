#include "strategy/solver/reduce/peeling.h"

#include <algorithm>
#include <array>
#include <boost/graph/adjacency_list.hpp>
#include <numeric>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "strategy/solver/interner.h"

namespace shardwright::solver {
namespace {

// Edges hold their matrices, whose rows are the lower variable's values.
using Graph =
    boost::adjacency_list<boost::setS, boost::vecS, boost::undirectedS, boost::no_property, int>;

constexpr double kMaxOperations = 1 << 26;  // For one variable.
constexpr double kMaxGrowth = 2;            // Of the new matrix over the two that it replaces.

// Costs that are small enough are added in 64 bits, where this stands for kNever.
constexpr int64_t kNarrowNever = int64_t{1} << 61;

bool IsNarrow(const std::vector<Exact>& costs) {
  return std::ranges::all_of(costs,
                             [](Exact cost) { return cost < kNarrowNever / 4 || cost >= kNever; });
}

std::vector<int64_t> Narrowed(const std::vector<Exact>& costs) {
  std::vector<int64_t> narrow(costs.size());
  std::ranges::transform(costs, narrow.begin(), [](Exact cost) {
    return cost < kNever ? static_cast<int64_t>(cost) : kNarrowNever;
  });
  return narrow;
}

// For each row of `left` and each of `right`: the least sum with `own`, and the place that has it.
template <typename Cost>
void MinimizeSums(const std::vector<Cost>& own, const std::vector<Cost>& left,
                  const std::vector<Cost>& right, Cost never, std::vector<Exact>& sums,
                  std::vector<uint16_t>& choices) {
  const size_t size = own.size();
  std::vector<std::pair<Cost, int>> firsts;
  for (size_t r = 0; r < left.size(); r += size) {
    firsts.clear();
    for (int a = 0; a < size; ++a) {
      if (own[a] + left[r + a] < never) firsts.emplace_back(own[a] + left[r + a], a);
    }
    std::ranges::sort(firsts);
    for (size_t c = 0; c < right.size(); c += size) {
      Cost least = never;
      int choice = 0;
      for (const auto& [first, a] : firsts) {
        if (first >= least) break;
        const Cost sum = first + right[c + a];
        choice = sum < least ? a : choice;
        least = std::min(least, sum);
      }
      choices.push_back(choice);
      sums.push_back(least < never ? least : kNever);
    }
  }
}

class Peeler {
 public:
  explicit Peeler(Network& network) : network_(network), graph_(network.variables.size()) {
    for (const Network::Edge& edge : network.edges) {
      add_edge(edge.row, edge.column, edge.matrix, graph_);
    }
  }

  Peeling Run(const std::function<bool()>& should_stop) && {
    std::vector<int> open(network_.variables.size());
    std::iota(open.begin(), open.end(), 0);
    for (size_t i = 0; i < open.size(); ++i) {
      const int v = open[i];
      if (!network_.variables[v].pieces.empty() || Size(v) == 1 || out_degree(v, graph_) > 2) {
        continue;
      }
      if (should_stop()) break;
      std::array<Side, 2> sides;
      for (int count = 0; const auto edge : boost::make_iterator_range(out_edges(v, graph_))) {
        sides[count++] = {static_cast<int>(target(edge, graph_)), graph_[edge]};
      }
      if (!Eliminate(v, sides)) continue;
      for (const Side& side : sides) {
        if (side.variable >= 0) open.push_back(side.variable);
      }
    }
    network_.edges.clear();
    for (const auto edge : boost::make_iterator_range(edges(graph_))) {
      const int a = static_cast<int>(source(edge, graph_));
      const int b = static_cast<int>(target(edge, graph_));
      network_.edges.push_back({std::min(a, b), std::max(a, b), graph_[edge]});
    }
    return std::move(peeling_);
  }

 private:
  struct Side {
    int variable = -1, matrix = -1;
  };

  int Size(int v) const { return v < 0 ? 1 : network_.variables[v].size(); }

  // By the neighbour's value, and then by `v`'s.
  std::vector<Exact> Facing(int v, const Side& side) const {
    std::vector<Exact> entries(static_cast<size_t>(Size(side.variable)) * Size(v));
    if (side.variable < 0) return entries;
    const Network::Matrix& matrix = network_.matrices[side.matrix];
    if (side.variable < v) return matrix.entries;
    auto entry = entries.begin();
    for (int c = 0; c < matrix.columns; ++c) {
      for (int r = 0; r < matrix.rows; ++r) *entry++ = matrix.At(r, c);
    }
    return entries;
  }

  // Adds a matrix and a table of choices. `beside` is a matrix to add in, or -1.
  void Minimize(int v, const std::array<Side, 2>& sides, int beside) {
    Network::Matrix result{Size(sides[0].variable), Size(sides[1].variable)};
    std::vector<uint16_t>& choices = peeling_.choices.emplace_back();
    const std::vector<Exact> left = Facing(v, sides[0]);
    const std::vector<Exact> right = Facing(v, sides[1]);
    const std::vector<Exact>& own = network_.variables[v].costs;
    choices.reserve(static_cast<size_t>(result.rows) * result.columns);
    result.entries.reserve(choices.capacity());
    if (IsNarrow(own) && IsNarrow(left) && IsNarrow(right)) {
      MinimizeSums(Narrowed(own), Narrowed(left), Narrowed(right), kNarrowNever, result.entries,
                   choices);
    } else {
      MinimizeSums(own, left, right, kNever, result.entries, choices);
    }
    if (beside >= 0) {
      std::ranges::transform(result.entries, network_.matrices[beside].entries,
                             result.entries.begin(), CappedSum);
    }
    network_.matrices.push_back(std::move(result));
  }

  bool Eliminate(int v, const std::array<Side, 2>& sides) {
    const int first = sides[0].variable;
    const int second = sides[1].variable;
    int beside = -1;
    if (second >= 0) {
      if (const auto [found, exists] = edge(first, second, graph_); exists) beside = graph_[found];
      const double entries = static_cast<double>(Size(first)) * Size(second);
      if (entries * Size(v) > kMaxOperations ||
          (beside < 0 && entries > kMaxGrowth * Size(v) * (Size(first) + Size(second)))) {
        return false;
      }
    }
    const std::array<int, 6> key = {costs_.Add(network_.variables[v].costs),
                                    sides[0].matrix,
                                    sides[1].matrix,
                                    first < v ? 1 : 0,
                                    second < v ? 1 : 0,
                                    beside};
    const auto [known, added] = known_.try_emplace(key, peeling_.choices.size());
    if (added) Minimize(v, sides, beside);
    const int matrix = first_new_matrix_ + known->second;
    peeling_.order.push_back({v, first, second, Size(second), known->second});
    clear_vertex(v, graph_);
    std::vector<Exact>& own = network_.variables[v].costs = {0};
    if (second >= 0) {
      graph_[add_edge(first, second, graph_).first] = matrix;
      return true;
    }
    std::vector<Exact>& costs = first >= 0 ? network_.variables[first].costs : own;
    std::ranges::transform(costs, network_.matrices[matrix].entries, costs.begin(), CappedSum);
    return true;
  }

  Network& network_;
  Graph graph_;
  int first_new_matrix_ = static_cast<int>(network_.matrices.size());
  Interner<Exact> costs_;
  absl::flat_hash_map<std::array<int, 6>, int> known_;
  Peeling peeling_;
};

}  // namespace

void Peeling::Lift(std::vector<int>& values) const {
  const auto value = [&](int v) { return v < 0 ? 0 : values[v]; };
  for (const Peeled& peeled : std::views::reverse(order)) {
    values[peeled.variable] =
        choices[peeled.choices][value(peeled.first) * peeled.columns + value(peeled.second)];
  }
}

Peeling Peel(Network& network, const std::function<bool()>& should_stop) {
  return Peeler(network).Run(should_stop);
}

}  // namespace shardwright::solver
