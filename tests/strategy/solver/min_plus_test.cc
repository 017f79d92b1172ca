#include "strategy/solver/min_plus.h"

#include <hwy/targets.h>

#include "base/limits.h"
#include "tests/support/expect.h"

namespace shardwright::solver {
namespace {

TEST(MinPlus, EveryInstructionSetEqualsTheScalarForm) {
  Random random(1);
  const auto matrix = [&](int rows, int columns) {
    std::vector<double> entries(static_cast<size_t>(rows) * columns);
    for (double& entry : entries) entry = random.OneIn(4) ? kInfinity : random.Between(0, 1000);
    return entries;
  };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int trial = 0; trial < 200; ++trial) {
      const int rows = random.Between(1, 11);
      const int inner = random.Between(1, 9);
      const int columns = kMinPlusColumns * random.Between(1, 5);
      const std::vector<double> a = matrix(rows, inner);
      const std::vector<double> b = matrix(inner, columns);
      std::vector<double> fast = matrix(rows, columns);
      std::vector<double> plain = matrix(rows, columns);
      MinPlus(a.data(), b.data(), fast.data(), rows, inner, columns);
      ScalarMinPlus(a.data(), b.data(), plain.data(), rows, inner, columns);
      ASSERT_EQ(fast, plain) << hwy::TargetName(target);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace shardwright::solver
