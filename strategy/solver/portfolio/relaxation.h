// The problem's linear relaxation, solved in the dual: sequential tree-reweighted message passing
// (Kolmogorov, 2006) with soft minima, and a Lagrange multiplier on each time step that is found to
// bind. An iteration takes time linear in the entries of the edges.
#pragma once

#include <array>
#include <vector>

#include "strategy/solver/portfolio/message_passing.h"
#include "strategy/solver/portfolio/random.h"
#include "strategy/solver/problem.h"

namespace shardwright::solver {

struct Certificate {
  double bound = 0;  // On the network's cost of the solutions that fit.
  // Over all values: solutions with that value cost at least `bound` plus this.
  std::vector<float> surcharges;
};

// Turns any messages and multipliers into a lower bound that rounding cannot make false.
// `multipliers` are by step of `profile`, and not negative. `sent` is as in Messages.
Certificate Certify(const FloatNetwork& floats, const UsageProfile& profile,
                    const std::vector<double>& multipliers, const std::vector<float>& sent);

struct Split {
  int variable = 0;
  // Its values in two parts: by weighted usage, or else the likeliest against the rest. Both are
  // empty if no variable has a choice.
  std::array<std::vector<int>, 2> sides;
};

class Relaxation {
 public:
  // The steps of `multipliers` are the network's `times`.
  Relaxation(const FloatNetwork& floats, const Multipliers& multipliers);

  // Passes messages forward and back, and moves the multipliers. With `soft` false the temperature
  // only smooths the loads that the multipliers follow.
  void Iterate(double temperature, bool soft);
  // Makes values dearer the less they are believed in, by up to `strength` times `cap`, until the
  // next call. That drives the beliefs to one solution; bounds stay valid, but get weak.
  void Reinforce(double strength, double cap);

  // Adds up to `scale` to each value's cost, at random, from the next Reinforce() on.
  void Perturb(double scale, RandomGenerator& random);

  // Rules a value out at once. Bounds are not affected.
  void Ban(int variable, int value);

  Certificate Certify();
  // Each variable in order takes its best value, given those before it. It may not fit.
  std::vector<int> Decode();
  // The decision that the relaxation is least sure of, and that matters most. `open` is, by
  // variable, the values that are left.
  Split ChooseSplit(double temperature, const std::vector<std::vector<int>>& open) const;

  const Messages& messages() const { return messages_; }
  const UsageProfile& profile() const { return profile_; }
  // By step of profile().
  const std::vector<double>& step_multipliers() const { return multipliers_; }
  Multipliers multipliers() const;
  double TakeWork() { return std::exchange(work_, 0); }

 private:
  std::vector<double> ExpectedExcess(const UsageProfile& profile, double temperature);
  void Watch(const std::vector<int>& steps, const std::vector<double>& multipliers);
  void ReviewSteps(double temperature);
  void MoveMultipliers(double temperature);
  void RelaxCosts(const std::vector<int>& variables);

  const FloatNetwork* floats_;
  Messages messages_;
  std::vector<float> marginals_, reinforcement_, noise_;
  UsageProfile profile_;
  std::vector<double> multipliers_;
  std::vector<double> strides_;  // By step: the logarithm of its multiplier's last change.
  std::vector<int> all_variables_;
  int iterations_ = 0;
  double work_ = 0;
};

}  // namespace shardwright::solver
