#include "strategy/solver/master_problem.h"

#include <algorithm>

namespace shardwright::solver {
namespace {

// Each step with a multiplier sets the layers before it apart from those after, which defeats
// memoisation.
constexpr size_t kMaxSteps = 32;
constexpr double kEpsilon = 1e-12;
constexpr double kFitTolerance = 1e-10;

using Row = std::vector<double>;

// Maximises variable 0 subject to rows[i] . x <= the row's last entry, which is not negative, and
// x >= 0. Dense simplex with Bland's rule.
class Simplex {
 public:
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

// In dual form: the multipliers that make the cheapest relaxed solution dearest.
MasterSolution SolveOnSteps(const std::vector<const Solution*>& solutions, double limit,
                            double penalty, const std::vector<int>& steps) {
  const double cost_unit = solutions[0]->cost > 0 ? solutions[0]->cost : 1;
  const double usage_unit = std::max(limit, 1.0);
  std::vector<Row> rows;
  for (const Solution* solution : solutions) {
    Row& row = rows.emplace_back(Row{1});
    for (const int step : steps) row.push_back((limit - solution->loads[step]) / usage_unit);
    row.push_back(solution->cost / cost_unit);
  }
  Row& cap = rows.emplace_back(steps.size() + 2, 1);
  cap.front() = 0;
  cap.back() = penalty * usage_unit / cost_unit;
  const Simplex simplex(std::move(rows));

  MasterSolution master{.value = simplex.Primal(0) * cost_unit};
  for (size_t i = 0; i < solutions.size(); ++i) master.weights.push_back(simplex.Dual(i));
  for (size_t k = 0; k < steps.size(); ++k) {
    const double multiplier = simplex.Primal(k + 1) * cost_unit / usage_unit;
    if (multiplier > 0) master.multipliers.push_back({steps[k], multiplier});
  }
  return master;
}

}  // namespace

MasterSolution SolveMasterProblem(const std::vector<const Solution*>& solutions, double limit,
                                  double penalty, std::vector<int>& steps) {
  while (true) {
    MasterSolution master = SolveOnSteps(solutions, limit, penalty, steps);
    std::vector<double> loads(solutions[0]->loads.size());
    for (size_t i = 0; i < solutions.size(); ++i) {
      if (master.weights[i] == 0) continue;
      for (size_t s = 0; s < loads.size(); ++s) {
        loads[s] += master.weights[i] * solutions[i]->loads[s];
      }
    }
    const auto worst = static_cast<int>(std::ranges::max_element(loads) - loads.begin());
    master.fits = loads[worst] <= limit * (1 + kFitTolerance);
    if (master.fits || steps.size() >= kMaxSteps || std::ranges::count(steps, worst) > 0) {
      return master;
    }
    steps.push_back(worst);
  }
}

}  // namespace shardwright::solver
