#include "strategy/solver/reduce/reduce.h"

#include <algorithm>
#include <ranges>

namespace shardwright::solver {
namespace {

// A round that removes a smaller share of the values and edges is the last.
constexpr double kLeastGain = 0.005;

double Size(const Network& network) {
  double size = static_cast<double>(network.edges.size());
  for (const Network::Variable& variable : network.variables) size += variable.size();
  return size;
}

bool Hopeless(const Network& network, Exact cutoff) {
  return network.constant >= cutoff ||
         std::ranges::any_of(network.capacities, [](Exact capacity) { return capacity < 0; });
}

}  // namespace

std::vector<int> Reduced::Lift(std::vector<int> values) const {
  for (const auto& [peeling, contraction] : std::views::reverse(rounds)) {
    values = contraction.Lift(values);
    peeling.Lift(values);
  }
  return values;
}

std::optional<Reduced> Reduce(Network network, Exact cutoff, const Reductions& reductions,
                              const std::function<bool()>& should_stop) {
  std::vector<std::pair<Peeling, Contraction>> rounds;
  for (bool last = false; !Hopeless(network, cutoff);) {
    if (last) return Reduced{std::move(network), std::move(rounds)};
    // Peeling and dominance are cheaper, and find more, once ties are merged.
    const bool merged = !rounds.empty();
    const double before = Size(network);
    auto& [peeling, contraction] = rounds.emplace_back();
    if (reductions.peeling && merged) peeling = Peel(network, should_stop);
    const Exact ceiling = cutoff < kNever ? cutoff - network.constant : kNever;
    Domains domains(network, ceiling);
    if (reductions.oversized) domains.DropOversized();
    if (reductions.unsupported) domains.DropUnsupported();
    if (reductions.dominated && merged && !domains.AnyEmpty()) domains.DropDominated(should_stop);
    if (domains.AnyEmpty()) break;
    contraction = PlanContraction(network, domains, reductions.ties);
    network = Contract(network, contraction, ceiling, reductions.separable_edges);
    if (reductions.slack_steps) DropSlackSteps(network);
    last = should_stop() || (merged && Size(network) >= before * (1 - kLeastGain));
  }
  return std::nullopt;
}

}  // namespace shardwright::solver
