#include "strategy/solver/reduce/pruning.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"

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

// One variable's costs beside the values that its neighbours have left.
class Domains::Comparison {
 public:
  Comparison(const Domains& domains, int variable)
      : own_(domains.network_.variables[variable]), ceiling_(domains.ceiling_) {
    for (const int e : domains.incidence_[variable]) {
      const Network::Edge& edge = domains.network_.edges[e];
      const Network::Matrix& matrix = domains.network_.matrices[edge.matrix];
      const size_t columns = matrix.columns;
      Side& side = sides_.emplace_back(matrix.entries.data(), edge.row == variable ? columns : 1);
      const Values& others = domains.values_[OtherEnd(edge, variable)];
      for (size_t b = others.find_first(); b != Values::npos; b = others.find_next(b)) {
        side.offsets.push_back(edge.row == variable ? b : b * columns);
      }
    }
  }

  // Whether any of `rivals` that is still in `left` dominates `worse`. They are cheapest first.
  bool Dominated(int worse, absl::Span<const int> rivals, const Values& left) {
    // Most rivals already lose where the neighbours suit `worse` best.
    for (Side& side : sides_) {
      const Exact* const line = side.Line(worse);
      side.witness = *std::ranges::min_element(side.offsets, {}, [&](size_t b) { return line[b]; });
    }
    for (const int better : rivals) {
      if (own_.costs[better] > own_.costs[worse]) break;
      if (better == worse || !left[better]) continue;
      const auto no_larger = [&](const Network::Piece& piece) {
        return piece.usages[better] <= piece.usages[worse];
      };
      if (NeverDearer(better, worse, true) && std::ranges::all_of(own_.pieces, no_larger) &&
          NeverDearer(better, worse, false)) {
        return true;
      }
    }
    return false;
  }

 private:
  struct Side {
    const Exact* Line(int value) const { return entries + value * stride; }

    const Exact* entries;
    size_t stride;
    std::vector<size_t> offsets;  // In a line, of the neighbour's values.
    size_t witness = 0;
  };

  bool NeverDearer(int better, int worse, bool witnesses_only) const {
    Exact margin = own_.costs[worse] - own_.costs[better];
    for (const Side& side : sides_) {
      const Exact* const gained = side.Line(better);
      const Exact* const given = side.Line(worse);
      Exact loss = 0;
      for (const size_t b : witnesses_only ? absl::MakeConstSpan(&side.witness, 1) : side.offsets) {
        if (given[b] >= ceiling_) continue;
        loss = std::max(loss, gained[b] - given[b]);
        if (loss > margin) return false;
      }
      margin -= loss;
    }
    return true;
  }

  const Network::Variable& own_;
  Exact ceiling_;
  std::vector<Side> sides_;
};

void Domains::DropDominated(const std::function<bool()>& should_stop) {
  // Variables that hold nothing and are alike in all else, as in repeated layers, lose alike.
  absl::flat_hash_map<std::vector<Exact>, Values> known;
  std::vector<Exact> key;
  std::vector<int> order;
  for (int v = 0; v < values_.size(); ++v) {
    const Network::Variable& own = network_.variables[v];
    if (own.size() == 1) continue;
    Values* remembered = nullptr;
    if (own.pieces.empty()) {
      key = own.costs;
      key.push_back(-1);
      boost::to_block_range(values_[v], std::back_inserter(key));
      for (const int e : incidence_[v]) {
        key.push_back(2 * network_.edges[e].matrix + (network_.edges[e].row == v ? 1 : 0));
        boost::to_block_range(values_[OtherEnd(network_.edges[e], v)], std::back_inserter(key));
      }
      remembered = &known[key];
      if (!remembered->empty()) {
        values_[v] = *remembered;
        continue;
      }
    }
    if (should_stop()) return;
    order.clear();
    for (int a = 0; a < own.size(); ++a) {
      if (values_[v][a]) order.push_back(a);
    }
    std::ranges::stable_sort(order, {}, [&](int a) { return own.costs[a]; });
    Comparison comparison(*this, v);
    for (const int worse : std::views::reverse(order)) {
      if (comparison.Dominated(worse, absl::MakeConstSpan(order).subspan(0, kMaxRivals),
                               values_[v])) {
        values_[v].reset(worse);
      }
    }
    if (remembered != nullptr) *remembered = values_[v];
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
