// Times the min-plus kernel beside its scalar form, at the sizes that meshes of two and three axes
// give. Prints one JSON object a line.
#include "strategy/solver/min_plus.h"

#include <hwy/targets.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Kernel = void (*)(const double*, const double*, double*, int, int, int);

// The best rate of several rounds.
double OperationsPerSecond(Kernel kernel, int size) {
  std::vector<double> a(static_cast<size_t>(size) * size);
  for (size_t i = 0; i < a.size(); ++i) a[i] = static_cast<double>(i * 2654435761 % 1000);
  const std::vector<double> b(a.rbegin(), a.rend());
  std::vector<double> c(a.size());
  const double operations = static_cast<double>(a.size()) * size;
  const int repeats = static_cast<int>(2e8 / operations) + 1;
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < repeats; ++i) kernel(a.data(), b.data(), c.data(), size, size, size);
    best = std::max(
        best, operations * repeats / std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

int main() {
  for (const int size : {48, 216}) {
    std::printf("{\"size\": %d, \"target\": \"%s\", \"vector\": %.4g, \"scalar\": %.4g}\n", size,
                hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()),
                OperationsPerSecond(shardwright::solver::MinPlus, size),
                OperationsPerSecond(shardwright::solver::ScalarMinPlus, size));
  }
}
