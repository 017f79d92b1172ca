#include "strategy/solver/wide/prover.h"

#include <algorithm>
#include <cmath>

#include "strategy/solver/wide/split.h"
#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

// Past this, the search goes depth first; past twice this, it ends.
constexpr double kMaxBytes = 150e6;

// A part's relaxation is cooled for so many iterations, and looked at a few times on the way.
// Temperatures are in units of a variable's share of the gap.
constexpr int kIterations = 120;
constexpr int kCertifyEvery = 40;
constexpr double kFirstTemperature = 3;
constexpr double kLastTemperature = 0.03;
// With this share of its values ruled out, a part is bounded again before it is split. Below a
// half, some variable still has a choice.
constexpr double kRebounding = 0.4;

}  // namespace

Prover::Prover(const Network& network, const Reductions& reductions, Prices prices,
               std::function<bool()> should_stop)
    : network_(network), reductions_(reductions), should_stop_(std::move(should_stop)) {
  Open(network.constant, {.network = {std::shared_ptr<void>(), &network},
                          .prices = std::move(prices),
                          .bytes = 3 * sizeof(Exact) * network.EntryCount()});
}

bool Prover::able() const { return !open_.empty() && bytes_ < 2 * kMaxBytes; }

void Prover::Open(Exact bound, Part part) {
  bytes_ += part.bytes;
  const auto key = std::pair(bound, -++opened_);
  if (bytes_ > kMaxBytes || !dive_.empty()) dive_.push_back(key);
  open_.emplace(key, std::move(part));
}

void Prover::Offer(const Part& part, std::vector<int> values, Standing& standing) {
  if (part.network->Cost(values) >= standing.cost) return;
  for (const Lineage* step = part.lineage.get(); step != nullptr; step = step->parent.get()) {
    values = step->reduced.Lift(std::move(values));
  }
  standing.Offer(network_, values);
}

void Prover::Explore(const Part& given, Exact bound, Standing& standing) {
  Network copy = *given.network;
  for (const auto [v, a] : given.banned) copy.variables[v].costs[a] = kNever;
  work_ += kWorkPerReducedEntry * copy.EntryCount();
  std::optional<Reduced> reduced =
      Reduce(std::move(copy), standing.cost, reductions_, should_stop_);
  if (!reduced) return;
  Part part{.network = std::make_shared<const Network>(std::move(reduced->network)),
            .lineage = std::make_shared<const Lineage>(given.lineage, *std::move(reduced))};
  const Network& network = *part.network;
  if (network.variables.empty()) return Offer(part, {}, standing);

  const Field field(network, std::min(standing.cost, CostCeiling(network)));
  Relaxation relaxation(field, given.prices);
  const double gap =
      field.ceiling - static_cast<double>(std::max<Exact>(bound - network.constant, 0));
  double temperature = std::max(gap, 1e-7 * field.ceiling) / field.size() * kFirstTemperature;
  Certificate best{.bound = -kInfinity};
  for (int i = 1; i <= kIterations && bound < standing.cost && (i == 1 || !should_stop_()); ++i) {
    temperature *= std::pow(kLastTemperature / kFirstTemperature, 1.0 / kIterations);
    relaxation.Iterate(temperature, /*soft=*/true);
    if (i % kCertifyEvery != 0) continue;
    Certificate certificate = relaxation.Certify();
    if (certificate.bound > best.bound) best = std::move(certificate);
    bound = std::max(bound, network.constant + RoundUp(best.bound));
    Offer(part, relaxation.Decode(), standing);
  }
  work_ += relaxation.TakeWork();
  if (bound >= standing.cost) return;

  std::vector<std::vector<int>> open(field.size());
  size_t values = 0;
  for (int v = 0; v < field.size(); ++v) {
    values += field.variables[v].size;
    for (int a = 0; a < field.variables[v].size; ++a) {
      if (!best.surcharges.empty() &&
          network.constant + RoundUp(best.bound + best.surcharges[field.variables[v].offset + a]) >=
              standing.cost) {
        part.banned.emplace_back(v, a);
      } else {
        open[v].push_back(a);
      }
    }
  }
  part.prices = relaxation.prices();
  part.bytes = sizeof(Exact) * network.EntryCount();
  if (static_cast<double>(part.banned.size()) > kRebounding * static_cast<double>(values)) {
    return Open(bound, std::move(part));
  }
  const Split split = ChooseSplit(field, relaxation, temperature, open);
  for (const std::vector<int>& side : split.sides) {
    Part child = part;
    for (const int a : side) child.banned.emplace_back(split.variable, a);
    Open(bound, std::move(child));
  }
}

double Prover::Step(Standing& standing) {
  work_ = kWorkPerScalar;
  auto next = open_.begin();
  if (!dive_.empty()) {
    next = open_.find(dive_.back());
    dive_.pop_back();
  }
  const auto taken = open_.extract(next);
  bytes_ -= taken.mapped().bytes;
  const Exact bound = std::max(taken.key().first, standing.bound);
  if (bound < standing.cost) Explore(taken.mapped(), bound, standing);
  standing.Raise(open_.empty() ? kNever : open_.begin()->first.first);
  return work_;
}

}  // namespace shardwright::solver
