// Small linear programmes.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

namespace shardwright::solver {

// Maximises variable 0 subject to rows[i] . x <= the row's last entry, which is not negative, and
// x >= 0. Dense simplex with Bland's rule.
class Simplex {
 public:
  using Row = std::vector<double>;

  explicit Simplex(std::vector<Row> rows) : rows_(std::move(rows)), count_(rows_[0].size() - 1) {
    for (size_t j = 0; j < count_; ++j) outside_.push_back(j);
    for (size_t i = 0; i < rows_.size(); ++i) inside_.push_back(count_ + i);
    rows_.emplace_back(count_ + 1).front() = -1;
    for (size_t limit = 50 * rows_.size(); limit > 0 && Improve();) --limit;
  }

  double Primal(size_t variable) const {
    const size_t i = std::ranges::find(inside_, variable) - inside_.begin();
    return i < inside_.size() ? std::max(rows_[i].back(), 0.0) : 0;
  }

  double Dual(size_t row) const {
    const size_t j = std::ranges::find(outside_, count_ + row) - outside_.begin();
    return j < count_ ? std::max(rows_.back()[j], 0.0) : 0;
  }

 private:
  static constexpr double kEpsilon = 1e-12;

  bool Improve() {
    size_t column = count_;
    for (size_t j = 0; j < count_; ++j) {
      if (rows_.back()[j] < -kEpsilon && (column == count_ || outside_[j] < outside_[column])) {
        column = j;
      }
    }
    if (column == count_) return false;
    const auto ratio = [&](size_t i) {
      return std::pair(rows_[i].back() / rows_[i][column], inside_[i]);
    };
    size_t row = inside_.size();
    for (size_t i = 0; i < inside_.size(); ++i) {
      if (rows_[i][column] > kEpsilon && (row == inside_.size() || ratio(i) < ratio(row))) row = i;
    }
    if (row == inside_.size()) return false;
    const double pivot = std::exchange(rows_[row][column], 1);
    for (double& entry : rows_[row]) entry /= pivot;
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (i == row) continue;
      const double factor = std::exchange(rows_[i][column], 0);
      for (size_t j = 0; j <= count_; ++j) rows_[i][j] -= factor * rows_[row][j];
    }
    std::swap(inside_[row], outside_[column]);
    return true;
  }

  std::vector<Row> rows_;  // The objective is last.
  size_t count_;
  std::vector<size_t> inside_, outside_;
};

}  // namespace shardwright::solver
