#include "strategy/solver/wide/prover.h"

#include <algorithm>
#include <numeric>
#include <cstdio>

#include "strategy/solver/wide/knob.h"
#include "strategy/solver/wide/repair.h"
#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

// Past this, the search goes depth first; past twice this, it ends.
constexpr double kMaxBytes = 150e6;

struct Split {
  int variable = 0;
  std::array<std::vector<int>, 2> sides;
};

// `open` is, by variable, the values that are left. Some variable must have two.
Split ChooseSplit(const Field& field, const Relaxation& relaxation, double temperature,
                  const std::vector<std::vector<int>>& open) {
  const std::vector<float> marginals = relaxation.Marginals(temperature);
  std::vector<double> sums = {0};
  for (const double price : relaxation.step_prices()) sums.push_back(sums.back() + price);
  Split best;
  double best_score = -1;
  std::vector<double> usages;
  for (int v = 0; v < field.size(); ++v) {
    if (open[v].size() < 2) continue;
    const float* const chances = &marginals[field.variables[v].offset];
    usages.assign(field.variables[v].size, 0);
    for (const Ledger::Piece& piece : relaxation.ledger().Of(v)) {
      for (const int a : open[v]) usages[a] += (sums[piece.end] - sums[piece.begin]) * piece.usages[a];
    }
    double mean = 0;
    for (const int a : open[v]) mean += chances[a] * usages[a];
    double spread = 0;
    for (const int a : open[v]) spread += chances[a] * std::abs(usages[a] - mean);
    // What the neighbours would pay if the likeliest value were taken for the runner-up.
    const int likeliest = *std::ranges::max_element(open[v], {}, [&](int a) { return chances[a]; });
    double doubt = 0;
    for (const Field::Arc& arc : field.ArcsOf(v)) {
      const float* const sent = &relaxation.messages().sent[arc.inbox];
      double mean_sent = 0;
      for (const int a : open[v]) mean_sent += chances[a] * sent[a];
      for (const int a : open[v]) doubt += chances[a] * std::abs(sent[a] - mean_sent);
    }
    doubt = KNOB(doubt, 0.2) * doubt + (1 - chances[likeliest]) * temperature * field.ArcsOf(v).size() * KNOB(ent, 1);
    if (std::abs(spread + doubt) <= best_score) continue;
    best_score = std::abs(spread + doubt);
    best = {v};
    for (const int a : open[v]) best.sides[usages[a] > mean ? 1 : 0].push_back(a);
    if (spread > KNOB(byuse, 0.5) * doubt && !best.sides[0].empty() && !best.sides[1].empty()) continue;
    best.sides = {};
    for (const int a : open[v]) best.sides[a == likeliest ? 1 : 0].push_back(a);
  }
  return best;
}

}  // namespace

Prover::Prover(const Network& network, const Reductions& reductions, Prices prices,
               std::function<bool()> should_stop)
    : network_(network), reductions_(reductions), should_stop_(std::move(should_stop)) {
  Open(network.constant, {.network = {std::shared_ptr<void>(), &network}, .prices = std::move(prices),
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
  std::optional<Reduced> reduced = Reduce(std::move(copy), standing.cost, reductions_, should_stop_);
  if (!reduced) return;
  Part part{.network = std::make_shared<const Network>(std::move(reduced->network)),
            .lineage = std::make_shared<const Lineage>(given.lineage, *std::move(reduced))};
  const Network& network = *part.network;
  if (network.variables.empty()) return Offer(part, {}, standing);

  const Field field(network, std::min(standing.cost, CostCeiling(network)));
  Relaxation relaxation(field, given.prices);
  const double gap = field.ceiling - static_cast<double>(std::max<Exact>(bound - network.constant, 0));
  const int count = KNOB(piters, 120);
  const int checks = KNOB(pchecks, 3);
  double temperature = std::max(gap, 1e-7 * field.ceiling) / field.size() * KNOB(pt0, 3);
  Certificate best{.bound = -kInfinity};
  for (int i = 1; i <= count && bound < standing.cost && (i == 1 || !should_stop_()); ++i) {
    temperature *= std::pow(KNOB(pt1, 0.01), 1.0 / count);
    relaxation.Iterate(temperature, KNOB(psoft, 1));
    if (i % (count / checks) != 0) continue;
    Certificate certificate = relaxation.Certify();
    if (certificate.bound > best.bound) best = std::move(certificate);
    bound = std::max(bound, network.constant + RoundUp(best.bound));
    std::vector<int> values = relaxation.Decode();
    Offer(part, std::move(values), standing);
  }
  work_ += relaxation.TakeWork();
  if (bound >= standing.cost) return;

  std::vector<std::vector<int>> open(field.size());
  size_t values = 0;
  for (int v = 0; v < field.size(); ++v) {
    values += field.variables[v].size;
    for (int a = 0; a < field.variables[v].size; ++a) {
      if (!best.surcharges.empty() && network.constant + RoundUp(best.bound + best.surcharges[field.variables[v].offset + a]) >= standing.cost) {
        part.banned.emplace_back(v, a);
      } else {
        open[v].push_back(a);
      }
    }
  }
  if (KNOB(ptrace, 0)) fprintf(stderr, "part %ld open %zu vars %d values %zu banned %zu K %d gap %.5f%% own %.5f%%\n", opened_, open_.size(), field.size(), values, part.banned.size(), relaxation.ledger().size(), 100 * double(standing.cost - bound) / double(standing.cost), 100 * (double(standing.cost - network.constant) - best.bound) / double(standing.cost));
  part.prices = relaxation.prices();
  part.bytes = sizeof(Exact) * network.EntryCount();
  if (part.banned.size() > KNOB(refix, 0.4) * values) return Open(bound, std::move(part));
  const Split split = ChooseSplit(field, relaxation, temperature * KNOB(tsplit, 1), open);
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
