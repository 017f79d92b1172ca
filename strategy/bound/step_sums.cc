#include "strategy/bound/step_sums.h"

#include <algorithm>

#include "strategy/solver/simplex.h"

namespace shardwright {
namespace {

// A plan that needs 1% more memory than there is may seem this many times 1% slower.
constexpr double kMostMemoryWeight = 100;

}  // namespace

// The step's own transfers and a pipeline's idle time may overlap, so no sum has both.
void StepSums::AddPasses(int part, bool backward, double share, bool once, bool idle,
                         double slowdown) {
  const auto add = [&](double kernels, double blocking) -> Loads& {
    Loads& loads = sums_.emplace_back(1U << part).loads;
    loads[Going(backward, Load::kKernels)] = share * kernels;
    loads[Going(backward, Load::kBlocking)] = share * blocking;
    if (once) loads[Going(backward, Load::kOnceBlocking)] = blocking;
    if (idle) loads[Load::kIdle] = 1;
    return loads;
  };
  plain_[part] = sums_.size();
  add(1, 1);
  for (const Load link : {Load::kNetwork, Load::kBothLinks, Load::kHostLink}) {
    for (const double weight : {1.0, slowdown}) {
      // What a link moves while the device waits slows no kernel.
      Loads& loads = add(weight < 1 ? 1 : 0, 1 - weight);
      loads[Going(backward, link)] = share * weight;
      if (!once || link == Load::kHostLink) continue;
      loads[Going(backward, link == Load::kNetwork ? Load::kOnceNetwork : Load::kOnceBothLinks)] =
          weight;
    }
  }
}

StepSums::StepSums(const ScheduleFacts& facts, const Constants& constants)
    : scale_(constants.scale) {
  const double count = facts.micro_batches;
  const double slowdown = constants.slowdown;
  AddPasses(0, false, facts.first / count, true, false, slowdown);
  const size_t gathering = plain_[0];
  AddPasses(0, false, facts.first / count, false, true, slowdown);
  if (facts.ranks == 1) plain_[0] = gathering;
  AddPasses(1, false, 1 - facts.first / count, false, false, slowdown);
  AddPasses(2, true, 1 - facts.last / count, false, false, slowdown);
  AddPasses(3, true, facts.last / count, true, false, slowdown);
  plain_[4] = sums_.size();
  sums_.emplace_back(1U << 4).loads[Load::kUpdate] = 1;

  constexpr unsigned kWhole = (1U << kParts) - 1;
  Loads& paced = sums_.emplace_back(kWhole).loads;
  paced[Load::kPaced] = paced[Load::kIdle] = paced[Load::kUpdate] = 1;

  round_trips_ = sums_.size();
  Sum& trips = sums_.emplace_back(kWhole);
  const double weight = facts.round_trips * facts.ranks / count;
  for (const bool backward : {false, true}) {
    trips.loads[Going(backward, Load::kKernels)] = weight;
    trips.loads[Going(backward, Load::kBlocking)] = weight;
  }
  if (constants.defers) trips.loads[Load::kDeferrable] = -weight;
  trips.constant = facts.round_trips * constants.travelling;

  for (const auto [load, limit] : {std::pair(Load::kMemory, constants.memory),
                                   std::pair(Load::kHostMemory, constants.host_memory)}) {
    const double unit = scale_ / std::max(limit, 1.0);
    Sum& excess = sums_.emplace_back(0);
    excess.loads[load] = unit;
    excess.constant = unit > 0 ? -unit * limit : 0;
  }
}

StepSums::Combination StepSums::Combine(const Weights& weights, bool any_rank) const {
  Combination all;
  std::array<double, kParts> used = {};
  for (size_t i = 0; i < weights.size(); ++i) {
    for (int part = 0; part < kParts; ++part) {
      used[part] += weights[i] * (sums_[i].parts >> part & 1);
    }
    if (any_rank && i == round_trips_) {
      all.share -= weights[i];
      continue;
    }
    all.multipliers.Add(sums_[i].loads, weights[i]);
    all.constant += weights[i] * sums_[i].constant;
  }
  const double whole = std::max(1.0, std::ranges::max(used));  // Above 1 only by rounding.
  for (int part = 0; part < kParts; ++part) {
    all.multipliers.Add(sums_[plain_[part]].loads, whole - used[part]);
  }
  all.share += whole - 1;
  if (!any_rank) return all;
  all.multipliers[Load::kIdle] = 0;
  if (all.share < 0.5) all.share = 0;  // Too little is left to be worth a search.
  return all;
}

bool StepSums::WeighsMemory(const Weights& weights) const {
  return Combine(weights).multipliers[Load::kMemory] > 0;
}

std::pair<StepSums::Weights, double> StepSums::BestFor(const std::vector<Loads>& columns) const {
  using Row = solver::Simplex::Row;
  std::vector<Row> rows;
  const auto add = [&](double first, auto entry, double last) {
    Row& row = rows.emplace_back(Row{first});
    for (const Sum& sum : sums_) row.push_back(entry(sum));
    row.push_back(last);
  };
  for (const Loads& column : columns) {
    add(1, [&](const Sum& sum) { return -(sum.loads.Dot(column) + sum.constant) / scale_; }, 0);
  }
  for (int part = 0; part < kParts; ++part) {
    add(0, [&](const Sum& sum) { return sum.parts >> part & 1; }, 1);
  }
  add(0, [](const Sum& sum) { return sum.parts == 0 ? 1 : 0; }, kMostMemoryWeight);
  const solver::Simplex simplex(std::move(rows));
  Weights weights(sums_.size());
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = simplex.Primal(i + 1);
  return {std::move(weights), simplex.Primal(0) * scale_};
}

}  // namespace shardwright
