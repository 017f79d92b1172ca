#include "strategy/bound/busiest_rank.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/limits.h"

namespace shardwright {
namespace {

constexpr size_t kMostUnits = 16;
// With more pieces than this on a rank, one more makes no difference.
constexpr double kMostPieces = 1000;

// The sum of the smallest so many; infinite if there are fewer. `counts` is by size.
double SmallestSum(const std::map<double, double>& counts, double wanted) {
  double sum = 0;
  for (const auto [size, count] : counts) {
    sum += size * std::min(count, wanted);
    wanted -= count;
    if (wanted <= 0) return sum;
  }
  return kInfinity;
}

}  // namespace

// For a unit, the items that are smaller are left out, and the others are cut into equal pieces of
// at least that size. Some ranks then have one piece more than the rest, or one has two more.
double BusiestRank(const std::vector<double>& sizes, int ranks) {
  std::map<double, double> counts;
  double owed = 0;
  for (const double size : sizes) {
    if (size > 0) ++counts[size];
    owed += std::min(size, 0.0);
  }
  double most = std::reduce(sizes.begin(), sizes.end()) / ranks;
  const size_t stride = counts.size() / kMostUnits + 1;
  size_t index = 0;
  for (auto unit = counts.begin(); unit != counts.end(); ++unit) {
    if (index++ % stride != 0) continue;
    std::map<double, double> pieces;
    double all = 0;
    for (auto item = unit; item != counts.end(); ++item) {
      const double parts = std::min(std::floor(item->first / unit->first), kMostPieces);
      pieces[item->first / parts] += parts * item->second;
      all += parts * item->second;
    }
    const double each = std::ceil(all / ranks);
    const double fuller = all - (each - 1) * ranks;
    most = std::max(most, owed + std::min(SmallestSum(pieces, fuller * each) / fuller,
                                          SmallestSum(pieces, each + 1)));
  }
  return most;
}

}  // namespace shardwright
