#include "strategy/solver/portfolio/branch_and_bound.h"

#include <algorithm>
#include <cmath>

#include "strategy/solver/portfolio/work.h"

namespace shardwright::solver {
namespace {

// Past this, the search goes depth first; past twice this, it ends.
constexpr double kMaxBytes = 150e6;

// A part's relaxation is cooled for so many iterations, and looked at a few times on the way.
// Temperatures are in units of a variable's share of the gap.
constexpr int kIterations = 120;
constexpr int kPassesPerCertificate = 40;
constexpr double kFirstTemperature = 3;
constexpr double kLastTemperature = 0.03;
// With this share of its values ruled out, a part is bounded again before it is split. Below a
// half, some variable still has a choice.
constexpr double kRebounding = 0.4;

}  // namespace

BranchAndBound::BranchAndBound(const Network& network, const Reductions& reductions,
                               Multipliers multipliers, std::function<bool()> should_stop)
    : network_(network), reductions_(reductions), should_stop_(std::move(should_stop)) {
  Open(network.constant, {.network = {std::shared_ptr<void>(), &network},
                          .multipliers = std::move(multipliers),
                          .bytes = 3 * sizeof(Exact) * network.EntryCount()});
}

bool BranchAndBound::able() const { return !open_.empty() && bytes_ < 2 * kMaxBytes; }

void BranchAndBound::Open(Exact bound, Part part) {
  bytes_ += part.bytes;
  const auto key = std::pair(bound, -++opened_);
  if (bytes_ > kMaxBytes || !dive_.empty()) dive_.push_back(key);
  open_.emplace(key, std::move(part));
}

void BranchAndBound::Offer(const Part& part, std::vector<int> values, Incumbent& incumbent) {
  if (part.network->Cost(values) >= incumbent.cost) return;
  for (const Lineage* step = part.lineage.get(); step != nullptr; step = step->parent.get()) {
    values = step->reduced.Lift(std::move(values));
  }
  incumbent.Offer(network_, values);
}

void BranchAndBound::Explore(const Part& given, Exact bound, Incumbent& incumbent) {
  Network copy = *given.network;
  for (const auto [v, a] : given.banned) copy.variables[v].costs[a] = kNever;
  work_ += kWorkPerReducedEntry * copy.EntryCount();
  std::optional<Reduced> reduced =
      Reduce(std::move(copy), incumbent.cost, reductions_, should_stop_);
  if (!reduced) return;
  Part part{.network = std::make_shared<const Network>(std::move(reduced->network)),
            .lineage = std::make_shared<const Lineage>(given.lineage, *std::move(reduced))};
  const Network& network = *part.network;
  if (network.variables.empty()) return Offer(part, {}, incumbent);

  const FloatNetwork floats(network, std::min(incumbent.cost, CostCeiling(network)));
  Relaxation relaxation(floats, given.multipliers);
  const double gap =
      floats.ceiling - static_cast<double>(std::max<Exact>(bound - network.constant, 0));
  double temperature = std::max(gap, 1e-7 * floats.ceiling) / floats.size() * kFirstTemperature;
  Certificate best{.bound = -kInfinity};
  for (int i = 1; i <= kIterations && bound < incumbent.cost && (i == 1 || !should_stop_()); ++i) {
    temperature *= std::pow(kLastTemperature / kFirstTemperature, 1.0 / kIterations);
    relaxation.Iterate(temperature, /*soft=*/true);
    if (i % kPassesPerCertificate != 0) continue;
    Certificate certificate = relaxation.Certify();
    if (certificate.bound > best.bound) best = std::move(certificate);
    bound = std::max(bound, network.constant + RoundUp(best.bound));
    Offer(part, relaxation.Decode(), incumbent);
  }
  work_ += relaxation.TakeWork();
  if (bound >= incumbent.cost) return;

  std::vector<std::vector<int>> open(floats.size());
  size_t values = 0;
  for (int v = 0; v < floats.size(); ++v) {
    values += floats.variables[v].size;
    for (int a = 0; a < floats.variables[v].size; ++a) {
      if (!best.surcharges.empty() &&
          network.constant +
                  RoundUp(best.bound + best.surcharges[floats.variables[v].offset + a]) >=
              incumbent.cost) {
        part.banned.emplace_back(v, a);
      } else {
        open[v].push_back(a);
      }
    }
  }
  part.multipliers = relaxation.multipliers();
  part.bytes = sizeof(Exact) * network.EntryCount();
  if (static_cast<double>(part.banned.size()) > kRebounding * static_cast<double>(values)) {
    return Open(bound, std::move(part));
  }
  const Split split = relaxation.ChooseSplit(temperature, open);
  for (const std::vector<int>& side : split.sides) {
    Part child = part;
    for (const int a : side) child.banned.emplace_back(split.variable, a);
    Open(bound, std::move(child));
  }
}

double BranchAndBound::Step(Incumbent& incumbent) {
  work_ = kWorkPerScalar;
  auto next = open_.begin();
  if (!dive_.empty()) {
    next = open_.find(dive_.back());
    dive_.pop_back();
  }
  const auto taken = open_.extract(next);
  bytes_ -= taken.mapped().bytes;
  const Exact bound = std::max(taken.key().first, incumbent.bound);
  if (bound < incumbent.cost) Explore(taken.mapped(), bound, incumbent);
  incumbent.Raise(open_.empty() ? kNever : open_.begin()->first.first);
  return work_;
}

}  // namespace shardwright::solver
