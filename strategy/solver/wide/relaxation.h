// The problem's linear relaxation, solved in the dual: sequential tree-reweighted message passing
// (Kolmogorov, 2006) with soft minima, and a Lagrange price on each time step that is found to
// bind. An iteration takes time linear in the entries of the edges.
#pragma once

#include <vector>

#include "strategy/solver/problem.h"
#include "strategy/solver/wide/certificate.h"
#include "strategy/solver/wide/dice.h"
#include "strategy/solver/wide/sweep.h"

namespace shardwright::solver {

class Relaxation {
 public:
  // The steps of `prices` are the field's `times`.
  Relaxation(const Field& field, const Prices& prices);

  // Passes messages forward and back, and moves the prices. With `soft` false the temperature only
  // smooths the loads that the prices follow.
  void Iterate(double temperature, bool soft);
  // Makes values dearer the less they are believed in, by up to `strength` times `cap`, until the
  // next call. That drives the beliefs to one solution; bounds stay valid, but get weak.
  void Reinforce(double strength, double cap);

  // Adds up to `scale` to each value's cost, at random, from the next Reinforce() on.
  void Perturb(double scale, Dice& dice);

  // Rules a value out at once. Bounds are not affected.
  void Ban(int variable, int value);

  Certificate Certify();
  // Each variable in order takes its best value, given those before it. It may not fit.
  std::vector<int> Decode();
  std::vector<float> Marginals(double temperature) const;

  const Messages& messages() const { return messages_; }
  const Ledger& ledger() const { return ledger_; }
  const std::vector<double>& step_prices() const { return prices_; }  // By step of ledger().
  Prices prices() const;
  double TakeWork() { return std::exchange(work_, 0); }

 private:
  std::vector<double> ExpectedExcess(const Ledger& ledger, double temperature);
  void Watch(const std::vector<int>& steps, const std::vector<double>& prices);
  void ReviewSteps(double temperature);
  void MovePrices(double temperature);
  void PriceCosts(const std::vector<int>& variables);

  const Field* field_;
  Messages messages_;
  std::vector<float> marginals_, reinforcement_, noise_;
  Ledger ledger_;
  std::vector<double> prices_;
  std::vector<double> strides_;  // By step: the logarithm of its price's last change.
  std::vector<int> all_variables_;
  int iterations_ = 0;
  double work_ = 0;
};

}  // namespace shardwright::solver
