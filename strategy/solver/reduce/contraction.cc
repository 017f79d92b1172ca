#include "strategy/solver/reduce/contraction.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "strategy/solver/interner.h"

namespace shardwright::solver {
namespace {

using Image = Contraction::Image;
constexpr int kSettled = Contraction::kSettled;

constexpr double kAffordableEntries = 1 << 23;
constexpr double kAffordableUsages = 1 << 24;

class Contractor {
 public:
  Contractor(const Network& old, const Contraction& plan, Exact ceiling, bool fold_edges)
      : old_(old), plan_(plan), ceiling_(ceiling), fold_edges_(fold_edges) {}

  Network Run() && {
    for (const int size : plan_.sizes) network_.variables.push_back({std::vector<Exact>(size)});
    for (int v = 0; v < old_.variables.size(); ++v) {
      const std::vector<int>& map = plan_.maps[plan_.images[v].map];
      AddCosts(plan_.images[v].variable, [&](int a) { return old_.variables[v].costs[map[a]]; });
    }
    AddEdges();
    for (Network::Variable& variable : network_.variables) {
      const Exact least = std::ranges::min(variable.costs);
      constant_ = CappedSum(constant_, least);
      for (Exact& cost : variable.costs) cost = cost < ceiling_ ? cost - least : kNever;
    }
    network_.constant = constant_ < ceiling_ ? old_.constant + constant_ : kNever;
    for (std::vector<Exact>& entries : std::move(matrices_).Release()) {
      const int columns = static_cast<int>(entries.back());
      entries.pop_back();
      network_.matrices.push_back(
          {static_cast<int>(entries.size()) / columns, columns, std::move(entries)});
    }
    ContractUsages(old_, plan_, network_);
    return std::move(network_);
  }

 private:
  // An old edge between two new variables: its matrix, whether the ends are swapped, and the maps
  // of the lower and the higher new variable.
  using Part = std::array<int, 4>;

  struct Sum {
    int matrix = -1;  // None if nothing is left after folding.
    std::vector<Exact> by_row, by_column;
  };

  template <typename Function>
  void AddCosts(int variable, Function cost_of) {
    if (variable == kSettled) {
      constant_ = CappedSum(constant_, cost_of(0));
      return;
    }
    std::vector<Exact>& costs = network_.variables[variable].costs;
    for (int a = 0; a < costs.size(); ++a) costs[a] = CappedSum(costs[a], cost_of(a));
  }

  void AddEdges() {
    std::vector<std::pair<std::pair<int, int>, Part>> parts;
    for (const Network::Edge& edge : old_.edges) {
      const Image row = plan_.images[edge.row];
      const Image column = plan_.images[edge.column];
      if (row.variable == kSettled || column.variable == kSettled ||
          row.variable == column.variable) {
        AddCosts(std::max(row.variable, column.variable), [&](int a) {
          return old_.matrices[edge.matrix].At(
              plan_.maps[row.map][row.variable == kSettled ? 0 : a],
              plan_.maps[column.map][column.variable == kSettled ? 0 : a]);
        });
      } else if (row.variable < column.variable) {
        parts.push_back({{row.variable, column.variable}, {edge.matrix, 0, row.map, column.map}});
      } else {
        parts.push_back({{column.variable, row.variable}, {edge.matrix, 1, column.map, row.map}});
      }
    }
    std::ranges::sort(parts);
    absl::flat_hash_map<std::vector<Part>, Sum> sums;
    std::vector<Part> key;
    for (size_t i = 0; i < parts.size(); ++i) {
      key.push_back(parts[i].second);
      if (i + 1 < parts.size() && parts[i + 1].first == parts[i].first) continue;
      const auto [row, column] = parts[i].first;
      const auto [known, added] = sums.try_emplace(key);
      if (added) known->second = Add(key, plan_.sizes[row], plan_.sizes[column]);
      const Sum& sum = known->second;
      AddCosts(row, [&](int a) { return sum.by_row[a]; });
      AddCosts(column, [&](int a) { return sum.by_column[a]; });
      if (sum.matrix >= 0) network_.edges.push_back({row, column, sum.matrix});
      key.clear();
    }
  }

  Sum Add(const std::vector<Part>& parts, size_t rows, size_t columns) {
    std::vector<Exact> entries(rows * columns);
    for (auto part = parts.begin(); part != parts.end();) {
      const auto [id, swapped, row_map, column_map] = *part;
      const auto next = std::upper_bound(part, parts.end(), *part);
      const Exact copies = next - std::exchange(part, next);
      const Network::Matrix& matrix = old_.matrices[id];
      for (size_t r = 0; r < rows; ++r) {
        const int a = plan_.maps[row_map][r];
        for (size_t c = 0; c < columns; ++c) {
          const int b = plan_.maps[column_map][c];
          const Exact entry = swapped != 0 ? matrix.At(b, a) : matrix.At(a, b);
          Exact& total = entries[r * columns + c];
          total = entry < ceiling_ && total < ceiling_ ? total + copies * entry : kNever;
        }
      }
    }
    Sum sum{.by_row = std::vector<Exact>(rows), .by_column = std::vector<Exact>(columns)};
    if (fold_edges_) {
      for (size_t r = 0; r < rows; ++r) sum.by_row[r] = Fold(&entries[r * columns], columns, 1);
      for (size_t c = 0; c < columns; ++c) sum.by_column[c] = Fold(&entries[c], rows, columns);
      if (std::ranges::max(entries) == 0) return sum;
    }
    entries.push_back(columns);  // Tells shapes apart.
    sum.matrix = matrices_.Add(entries);
    return sum;
  }

  static Exact Fold(Exact* line, size_t count, size_t stride) {
    Exact least = kNever;
    for (size_t i = 0; i < count; ++i) least = std::min(least, line[i * stride]);
    for (size_t i = 0; i < count; ++i) {
      if (line[i * stride] < kNever) line[i * stride] -= least;
    }
    return least;
  }

  const Network& old_;
  const Contraction& plan_;
  Exact ceiling_;
  bool fold_edges_;
  Network network_;
  Exact constant_ = 0;
  Interner<Exact> matrices_;
};

// A variable follows only one with at most `ratio` times its values.
Contraction PlanWithin(const Network& network, const Domains& domains, size_t ratio) {
  const int count = static_cast<int>(network.variables.size());
  // A variable can follow only one with as many values, so the largest go first.
  std::vector<std::pair<int, int>> order;
  order.reserve(count);
  for (int v = 0; v < count; ++v) order.emplace_back(-static_cast<int>(domains[v].count()), v);
  std::ranges::sort(order);

  Interner<int> maps;
  std::vector<Image> images(count, {.map = -1});  // At first, to the leading old variable.
  std::vector<int> map;
  std::vector<int> reached;
  for (const auto [rank, leader] : order) {
    if (images[leader].map >= 0) continue;
    map.clear();
    for (int a = 0; a < domains[leader].size(); ++a) {
      if (domains[leader][a]) map.push_back(a);
    }
    images[leader] = {map.size() > 1 ? leader : kSettled, maps.Add(map)};
    if (map.size() > 1) reached = {leader};
    while (!reached.empty()) {
      const int v = reached.back();
      reached.pop_back();
      for (const int e : domains.edges(v)) {
        const int other = network.edges[e].row + network.edges[e].column - v;
        const size_t left = images[other].map < 0 ? domains[other].count() : 0;
        if (left <= 1 || -rank > ratio * left) continue;
        const std::optional<std::vector<int>> tie = domains.Tie(v, e);
        if (!tie) continue;
        map = maps[images[v].map];
        for (int& value : map) value = (*tie)[value];
        images[other] = {leader, maps.Add(map)};
        reached.push_back(other);
      }
    }
  }

  Contraction plan{.maps = std::move(maps).Release()};
  std::vector<int> numbers(count, -1);
  for (Image& image : images) {
    if (image.variable == kSettled) continue;
    int& number = numbers[image.variable];
    if (number < 0) {
      number = static_cast<int>(plan.sizes.size());
      plan.sizes.push_back(static_cast<int>(plan.maps[image.map].size()));
    }
    image.variable = number;
  }
  plan.images = std::move(images);
  return plan;
}

// Of the usages that the contraction would add, at most: a follower's are listed by its leader's
// values.
double AddedUsages(const Network& network, const Contraction& plan) {
  double count = 0;
  for (size_t v = 0; v < network.variables.size(); ++v) {
    if (plan.images[v].variable == kSettled) continue;
    const int more = std::max(plan.sizes[plan.images[v].variable] - network.variables[v].size(), 0);
    for (const Network::Piece& piece : network.variables[v].pieces) {
      if (more > 0 && std::ranges::max(piece.usages) > 0) count += more;
    }
  }
  return count;
}

// Of the distinct matrices that the contraction would make, about.
double EntryCount(const Network& network, const Contraction& plan) {
  absl::flat_hash_map<std::pair<int, int>, uint64_t> signatures;
  for (const Network::Edge& edge : network.edges) {
    const Image row = plan.images[edge.row];
    const Image column = plan.images[edge.column];
    if (row.variable == kSettled || column.variable == kSettled ||
        row.variable == column.variable) {
      continue;
    }
    signatures[std::minmax(row.variable, column.variable)] +=
        absl::HashOf(edge.matrix, row.map, column.map);
  }
  absl::flat_hash_set<uint64_t> seen;
  double count = 0;
  for (const auto& [ends, signature] : signatures) {
    if (seen.insert(signature).second) {
      count += static_cast<double>(plan.sizes[ends.first]) * plan.sizes[ends.second];
    }
  }
  return count;
}

}  // namespace

std::vector<int> Contraction::Lift(const std::vector<int>& values) const {
  std::vector<int> lifted;
  lifted.reserve(images.size());
  for (const Image& image : images) {
    lifted.push_back(maps[image.map][image.variable == kSettled ? 0 : values[image.variable]]);
  }
  return lifted;
}

Contraction PlanContraction(const Network& network, const Domains& domains, bool merge_ties) {
  if (!merge_ties) return PlanWithin(network, domains, 0);
  double before = 0;
  for (const Network::Matrix& matrix : network.matrices) {
    before += static_cast<double>(matrix.entries.size());
  }
  for (size_t ratio = kMaxStrategies; ratio > 1; ratio = std::min<size_t>(ratio / 4, 16)) {
    Contraction plan = PlanWithin(network, domains, ratio);
    if (EntryCount(network, plan) <= std::max(before, kAffordableEntries) &&
        AddedUsages(network, plan) <= kAffordableUsages) {
      return plan;
    }
  }
  return PlanWithin(network, domains, 1);
}

Network Contract(const Network& network, const Contraction& contraction, Exact ceiling,
                 bool fold_edges) {
  return Contractor(network, contraction, ceiling, fold_edges).Run();
}

}  // namespace shardwright::solver
