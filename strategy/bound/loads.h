// What a step asks of a device. Each load is a sum over the choices of a plan.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

namespace shardwright {

// Seconds, but for the last two.
enum class Load : uint8_t {
  // Of all the forward passes.
  kKernels,
  kBlocking,  // What the kernels wait for.
  // Transfers that may run beside kernels: between nodes; a weighted mean of those and the ones
  // inside a node; and to and from the host.
  kNetwork,
  kBothLinks,
  kHostLink,
  // The gathers that happen once a step.
  kOnceBlocking,
  kOnceNetwork,
  kOnceBothLinks,

  kBackward,  // From here, the same of the backward passes, and of the step's reductions.

  kDeferrable = 2 * kBackward,  // Of the backward passes: what no other stage has to wait for.
  kUpdate,
  kIdle,        // While a pipeline fills, until the rank's first backward pass.
  kPaced,       // The launches of the blocks that wait for their host, and the others' kernels.
  kMemory,      // Bytes, at that first backward pass.
  kHostMemory,  // Likewise.
};
inline constexpr int kLoads = static_cast<int>(Load::kHostMemory) + 1;

// One of the forward passes' loads, or its counterpart.
constexpr Load Going(bool backward, Load load) {
  return static_cast<Load>(static_cast<int>(load) +
                           (backward ? static_cast<int>(Load::kBackward) : 0));
}

// An amount of each load, or a multiplier for each.
struct Loads {
  double& operator[](Load load) { return values[static_cast<int>(load)]; }
  double operator[](Load load) const { return values[static_cast<int>(load)]; }

  Loads& Add(const Loads& other, double times = 1) {
    for (int i = 0; i < kLoads; ++i) values[i] += times * other.values[i];
    return *this;
  }
  double Dot(const Loads& other) const {
    return std::inner_product(values.begin(), values.end(), other.values.begin(), 0.0);
  }

  std::array<double, kLoads> values = {};
};

// Adds up what loads cost under multipliers. Choices are compared by that alone, and the chosen one
// is gone through again with somewhere to put its loads.
struct LoadSum {
  void Add(Load load, double amount) {
    cost += multipliers[load] * amount;
    if (into != nullptr) (*into)[load] += times * amount;
  }
  // What `add` would add to the cost.
  template <typename Adder>
  double CostOf(Adder add) const {
    LoadSum trial{multipliers};
    add(trial);
    return trial.cost;
  }
  // The first on a tie.
  template <typename First, typename Second>
  void AddCheaper(First first, Second second) {
    CostOf(second) < CostOf(first) ? second(*this) : first(*this);
  }

  const Loads& multipliers;
  Loads* into = nullptr;
  double times = 1;
  double cost = 0;
};

}  // namespace shardwright
