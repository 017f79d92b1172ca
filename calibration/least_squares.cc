#include "calibration/least_squares.h"

#include <algorithm>
#include <cmath>
#include <eigen3/Eigen/Cholesky>
#include <eigen3/unsupported/Eigen/LevenbergMarquardt>
#include <map>
#include <tuple>

namespace shardwright {
namespace {

using Eigen::MatrixXd;
using Eigen::VectorXd;

constexpr double kNoise = 0.04;  // Of a timing. Beyond it, errors count by their size.
// Slopes are taken downward, since a rate that has reached its ceiling has none upward.
constexpr double kDifference = -0.01;
constexpr double kFirstStep = 1;
constexpr double kEnoughGain = 1e-4;
constexpr double kLeastRest = 0.1;
constexpr int kMostEvaluations = 100;
constexpr int kChunks = 64;

// The problem as Eigen's solver takes it, which fixes the names operator() and df. Its variables
// are log(value / start). It has a residual for each observation, and then a prior for each
// unknown.
class Residuals : public Eigen::DenseFunctor<double> {
 public:
  Residuals(const std::vector<Unknown>& unknowns, const std::vector<Observation>& observations,
            const Predictor& predict, ThreadPool& pool)
      : DenseFunctor(static_cast<int>(unknowns.size()),
                     static_cast<int>(observations.size() + unknowns.size())),
        unknowns_(unknowns),
        observations_(observations),
        predict_(predict),
        pool_(pool) {}

  // Moves to `x`, or to the nearest point within the bounds.
  void MoveTo(const VectorXd& x) {
    std::vector<double> values(inputs());
    for (int u = 0; u < inputs(); ++u) {
      const Unknown& unknown = unknowns_[u];
      values[u] = std::clamp(unknown.start * std::exp(x[u]), unknown.least, unknown.most);
    }
    if (values == point_ && predicted_.size() == count()) return;
    point_ = std::move(values);
    predicted_.resize(count());
    ForEach([&](int i) { predicted_[i] = predict_(i, point_); });
  }
  const std::vector<double>& point() const { return point_; }
  const std::vector<double>& predicted() const { return predicted_; }

  int operator()(const VectorXd& x, VectorXd& residuals) {
    MoveTo(x);
    for (int i = 0; i < count(); ++i) residuals[i] = Error(i) * Scale(i);
    for (int u = 0; u < inputs(); ++u) residuals[count() + u] = Moved(u) / unknowns_[u].spread;
    return 0;
  }

  // The solver knows no bounds. So `x` is put back within them, and an unknown that presses against
  // one is held there.
  int df(VectorXd& x, MatrixXd& jacobian) {
    VectorXd residuals(values());
    (*this)(x, residuals);
    jacobian = Slopes();
    for (int i = 0; i < count(); ++i) jacobian.row(i) *= Weight(i) / Scale(i);
    for (int u = 0; u < inputs(); ++u) {
      const double bound =
          jacobian.col(u).dot(residuals) > 0 ? unknowns_[u].least : unknowns_[u].most;
      if (point_[u] == bound) {
        jacobian.col(u).setZero();
      } else {
        x[u] = Moved(u);
      }
    }
    return 0;
  }

  // To first order, from each observation's leverage in the weighted linear fit at this point.
  void LeaveOut(Estimate& estimate) const {
    const MatrixXd slopes = Slopes();
    MatrixXd weighted = slopes;
    std::map<std::tuple<std::vector<int>, double, double>, std::vector<int>> alike;
    for (int i = 0; i < count(); ++i) {
      weighted.row(i) *= Weight(i);
      alike[{observations_[i].unknowns, estimate.before[i], predicted_[i]}].push_back(i);
    }
    const Eigen::LDLT<MatrixXd> curvature(slopes.transpose().lazyProduct(weighted));
    estimate.left_out.resize(count());
    estimate.repeats.resize(count());
    for (const auto& [key, members] : alike) {
      const VectorXd own = slopes.row(members[0]);
      double weight = 0;
      double error = 0;
      for (const int i : members) {
        weight += Weight(i);
        error += Weight(i) * Error(i);
      }
      // The share of their prediction that the other observations and the priors account for.
      const double rest = std::max(1 - weight * own.dot(curvature.solve(own)),
                                   kLeastRest / static_cast<double>(members.size()));
      for (const int i : members) {
        estimate.left_out[i] = predicted_[i] * std::exp(error / weight * (1 / rest - 1));
        estimate.repeats[i] = static_cast<int>(members.size());
      }
    }
  }

 private:
  int count() const { return static_cast<int>(observations_.size()); }

  void ForEach(absl::FunctionRef<void(int)> body) const {
    pool_.ParallelFor(kChunks, [&](int first) {
      for (int i = first; i < count(); i += kChunks) body(i);
    });
  }

  double Moved(int u) const { return std::log(point_[u] / unknowns_[u].start); }
  double Error(int i) const { return std::log(predicted_[i] / observations_[i].measured); }

  // Half the square of Error * Scale is the pseudo-Huber loss, whose derivative is Error * Weight.
  double Scale(int i) const {
    return std::sqrt(2 * observations_[i].weight /
                     (kNoise * (kNoise + std::hypot(kNoise, Error(i)))));
  }
  double Weight(int i) const {
    return observations_[i].weight / (kNoise * std::hypot(kNoise, Error(i)));
  }

  // Of the errors, and then of the priors.
  MatrixXd Slopes() const {
    MatrixXd slopes = MatrixXd::Zero(values(), inputs());
    ForEach([&](int i) {
      std::vector<double> nearby = point_;
      for (const int u : observations_[i].unknowns) {
        nearby[u] *= std::exp(kDifference);
        slopes(i, u) = std::log(predict_(i, nearby) / predicted_[i]) / kDifference;
        nearby[u] = point_[u];
      }
    });
    for (int u = 0; u < inputs(); ++u) slopes(count() + u, u) = 1 / unknowns_[u].spread;
    return slopes;
  }

  const std::vector<Unknown>& unknowns_;
  const std::vector<Observation>& observations_;
  const Predictor& predict_;
  ThreadPool& pool_;
  std::vector<double> point_, predicted_;
};

}  // namespace

Estimate FitLogarithms(const std::vector<Unknown>& unknowns,
                       const std::vector<Observation>& observations, const Predictor& predict,
                       ThreadPool& pool, const std::function<bool()>& should_stop) {
  Residuals residuals(unknowns, observations, predict, pool);
  VectorXd x = VectorXd::Zero(residuals.inputs());
  residuals.MoveTo(x);
  Estimate estimate{.before = residuals.predicted()};
  Eigen::LevenbergMarquardt<Residuals> solver(residuals);
  solver.setExternalScaling(true);
  solver.diag().setOnes(x.size());
  solver.setFactor(kFirstStep);
  solver.setFtol(kEnoughGain);
  solver.setMaxfev(kMostEvaluations);
  bool running = solver.minimizeInit(x) == Eigen::LevenbergMarquardtSpace::NotStarted;
  while (running && !should_stop()) {
    running = solver.minimizeOneStep(x) == Eigen::LevenbergMarquardtSpace::Running;
  }
  residuals.MoveTo(x);
  residuals.LeaveOut(estimate);
  estimate.values = residuals.point();
  estimate.after = residuals.predicted();
  return estimate;
}

}  // namespace shardwright
