#include "strategy/solver/reduce/pruning.h"

#include <algorithm>
#include <deque>
#include <numeric>

namespace shardwright::solver {
namespace {

// A value is compared with at most so many of the cheapest others.
constexpr size_t kMaxRivals = 256;

// The least entry of any range, from the least of each aligned power-of-two block.
class RangeMinimum {
 public:
  explicit RangeMinimum(const std::vector<Exact>& entries) : tree_(2 * entries.size()) {
    std::ranges::copy(entries, tree_.begin() + std::ssize(entries));
    for (size_t i = entries.size(); i-- > 1;) tree_[i] = std::min(tree_[2 * i], tree_[2 * i + 1]);
  }

  Exact Of(size_t begin, size_t end) const {
    Exact least = kNever;
    for (begin += tree_.size() / 2, end += tree_.size() / 2; begin < end; begin /= 2, end /= 2) {
      if (begin % 2 == 1) least = std::min(least, tree_[begin++]);
      if (end % 2 == 1) least = std::min(least, tree_[--end]);
    }
    return least;
  }

 private:
  std::vector<Exact> tree_;
};

int OtherEnd(const Network::Edge& edge, int variable) { return edge.row + edge.column - variable; }

}  // namespace

Domains::Domains(const Network& network, Exact ceiling)
    : network_(network), ceiling_(ceiling), incidence_(network.Incidence()) {
  for (const Network::Variable& variable : network.variables) {
    Values& own = values_.emplace_back(variable.size());
    for (int a = 0; a < variable.size(); ++a) own[a] = variable.costs[a] < ceiling;
  }
  for (const Network::Matrix& matrix : network.matrices) {
    auto& [by_row, by_column] = allowed_.emplace_back();
    if (std::ranges::max(matrix.entries) < ceiling) continue;
    by_row.assign(matrix.rows, Values(matrix.columns));
    by_column.assign(matrix.columns, Values(matrix.rows));
    for (int r = 0; r < matrix.rows; ++r) {
      for (int c = 0; c < matrix.columns; ++c) {
        if (matrix.At(r, c) < ceiling) by_row[r][c] = by_column[c][r] = true;
      }
    }
  }
}

bool Domains::AnyEmpty() const { return std::ranges::any_of(values_, &Values::none); }

const std::vector<Values>& Domains::Allowed(int variable, int edge) const {
  const Network::Edge& own = network_.edges[edge];
  return allowed_[own.matrix][own.row == variable ? 0 : 1];
}

void Domains::DropOversized() {
  const RangeMinimum capacity(network_.capacities);
  for (int v = 0; v < values_.size(); ++v) {
    for (const Network::Piece& piece : network_.variables[v].pieces) {
      const Exact room = capacity.Of(piece.begin, piece.end);
      for (size_t a = 0; a < piece.usages.size(); ++a) {
        if (piece.usages[a] > room) values_[v].reset(a);
      }
    }
  }
}

void Domains::DropUnsupported() {
  std::deque<int> changed(values_.size());
  std::iota(changed.begin(), changed.end(), 0);
  std::vector<bool> queued(values_.size(), true);
  for (; !changed.empty(); changed.pop_front()) {
    const int v = changed.front();
    queued[v] = false;
    if (values_[v].none()) return;
    for (const int e : incidence_[v]) {
      const int other = OtherEnd(network_.edges[e], v);
      const std::vector<Values>& allowed = Allowed(other, e);
      for (size_t a = 0; a < allowed.size(); ++a) {
        if (!values_[other][a] || allowed[a].intersects(values_[v])) continue;
        values_[other].reset(a);
        if (!queued[other]) changed.push_back(other);
        queued[other] = true;
      }
    }
  }
}

bool Domains::Dominates(int variable, int better, int worse) const {
  const Network::Variable& own = network_.variables[variable];
  Exact margin = own.costs[worse] - own.costs[better];
  for (const int e : incidence_[variable]) {
    const Network::Edge& edge = network_.edges[e];
    const Network::Matrix& matrix = network_.matrices[edge.matrix];
    const Values& others = values_[OtherEnd(edge, variable)];
    const auto at = [&](int a, int b) {
      return edge.row == variable ? matrix.At(a, b) : matrix.At(b, a);
    };
    Exact loss = 0;
    for (int b = 0; b < others.size(); ++b) {
      if (!others[b] || at(worse, b) >= ceiling_) continue;
      loss = std::max(loss, at(better, b) - at(worse, b));
      if (loss > margin) return false;
    }
    margin -= loss;
  }
  return std::ranges::all_of(own.pieces, [&](const Network::Piece& piece) {
    return piece.usages[better] <= piece.usages[worse];
  });
}

void Domains::DropDominated() {
  std::vector<int> order;
  for (int v = 0; v < values_.size(); ++v) {
    const std::vector<Exact>& costs = network_.variables[v].costs;
    order.clear();
    for (int a = 0; a < costs.size(); ++a) {
      if (values_[v][a]) order.push_back(a);
    }
    std::ranges::stable_sort(order, {}, [&](int a) { return costs[a]; });
    for (size_t i = order.size(); i-- > 0;) {
      const int worse = order[i];
      for (size_t j = 0; j < std::min(order.size(), kMaxRivals); ++j) {
        const int better = order[j];
        if (costs[better] > costs[worse]) break;
        if (better == worse || !values_[v][better] || !Dominates(v, better, worse)) continue;
        values_[v].reset(worse);
        break;
      }
    }
  }
}

std::optional<std::vector<int>> Domains::Tie(int variable, int edge) const {
  const std::vector<Values>& allowed = Allowed(variable, edge);
  if (allowed.empty()) return std::nullopt;
  const Values& others = values_[OtherEnd(network_.edges[edge], variable)];
  std::vector<int> tie(allowed.size());
  Values both;
  for (size_t a = 0; a < allowed.size(); ++a) {
    if (!values_[variable][a]) continue;
    both = allowed[a];
    both &= others;
    const size_t first = both.find_first();
    if (first == Values::npos || both.find_next(first) != Values::npos) return std::nullopt;
    tie[a] = static_cast<int>(first);
  }
  return tie;
}

}  // namespace shardwright::solver
