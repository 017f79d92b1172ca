// What reducing does to usages and time steps.
#include <algorithm>
#include <numeric>

#include "strategy/solver/reduce/contraction.h"

namespace shardwright::solver {
namespace {

using Piece = Network::Piece;

// An old piece begins or ends.
struct Event {
  int step;
  int sign;
  const std::vector<Exact>* usages;
  const std::vector<int>* map;
};

void Append(std::vector<Piece>& pieces, Piece piece) {
  if (piece.begin == piece.end || std::ranges::max(piece.usages) == 0) return;
  if (!pieces.empty() && pieces.back().end == piece.begin && pieces.back().usages == piece.usages) {
    pieces.back().end = piece.end;
  } else {
    pieces.push_back(std::move(piece));
  }
}

// For each step, at most how much more its load can be than the one before, and how much less.
struct LoadChangeBounds {
  explicit LoadChangeBounds(const Network& network)
      : up(network.capacities.size() + 1), down(network.capacities.size() + 1) {
    for (const Network::Variable& variable : network.variables) {
      const std::vector<Exact> nothing(variable.size());
      const Piece* last = nullptr;
      for (const Piece& piece : variable.pieces) {
        const bool joined = last != nullptr && last->end == piece.begin;
        if (last != nullptr && !joined) Add(last->end, last->usages, nothing);
        Add(piece.begin, joined ? last->usages : nothing, piece.usages);
        last = &piece;
      }
      if (last != nullptr) Add(last->end, last->usages, nothing);
    }
  }

  void Add(int step, const std::vector<Exact>& before, const std::vector<Exact>& after) {
    Exact most = -kNever;
    Exact least = kNever;
    for (size_t a = 0; a < before.size(); ++a) {
      most = std::max(most, after[a] - before[a]);
      least = std::min(least, after[a] - before[a]);
    }
    up[step] += most;
    down[step] -= least;
  }

  std::vector<Exact> up, down;
};

void RoundCapacities(Network& network) {
  Exact divisor = 0;
  for (const Network::Variable& variable : network.variables) {
    for (const Piece& piece : variable.pieces) {
      for (Exact usage : piece.usages) {
        while (usage != 0) divisor = std::exchange(usage, divisor % usage);
      }
    }
  }
  for (Exact& capacity : network.capacities) {
    if (divisor > 1 && capacity > 0) capacity -= capacity % divisor;
  }
}

}  // namespace

void ContractUsages(const Network& old, const Contraction& contraction, Network& contracted) {
  std::vector<Exact> taken(old.capacities.size() + 1);  // Changes, by step.
  std::vector<std::vector<Event>> events(contracted.variables.size());
  for (int v = 0; v < old.variables.size(); ++v) {
    const auto [variable, map_id] = contraction.images[v];
    const std::vector<int>& map = contraction.maps[map_id];
    for (const Piece& piece : old.variables[v].pieces) {
      if (variable == Contraction::kSettled) {
        taken[piece.begin] += piece.usages[map[0]];
        taken[piece.end] -= piece.usages[map[0]];
      } else {
        events[variable].push_back({piece.begin, 1, &piece.usages, &map});
        events[variable].push_back({piece.end, -1, &piece.usages, &map});
      }
    }
  }
  for (int v = 0; v < events.size(); ++v) {
    std::ranges::sort(events[v], {}, &Event::step);
    std::vector<Exact> held(contracted.variables[v].size());
    for (size_t i = 0; i + 1 < events[v].size(); ++i) {
      const Event& event = events[v][i];
      for (size_t a = 0; a < held.size(); ++a) {
        held[a] += event.sign * (*event.usages)[(*event.map)[a]];
      }
      if (event.step == events[v][i + 1].step) continue;
      Piece piece{event.step, events[v][i + 1].step, held};
      const Exact least = std::ranges::min(held);
      for (Exact& usage : piece.usages) usage -= least;
      taken[piece.begin] += least;
      taken[piece.end] -= least;
      Append(contracted.variables[v].pieces, std::move(piece));
    }
  }
  std::partial_sum(taken.begin(), taken.end(), taken.begin());
  contracted.capacities = old.capacities;
  contracted.times = old.times;
  for (size_t s = 0; s < old.capacities.size(); ++s) contracted.capacities[s] -= taken[s];
}

void DropSlackSteps(Network& network) {
  RoundCapacities(network);
  const std::vector<Exact>& capacities = network.capacities;
  std::vector<Exact> most(capacities.size() + 1);
  for (const Network::Variable& variable : network.variables) {
    for (const Piece& piece : variable.pieces) {
      const Exact largest = std::ranges::max(piece.usages);
      most[piece.begin] += largest;
      most[piece.end] -= largest;
    }
  }
  std::partial_sum(most.begin(), most.end(), most.begin());
  LoadChangeBounds changes(network);
  std::partial_sum(changes.up.begin(), changes.up.end(), changes.up.begin());
  std::partial_sum(changes.down.begin(), changes.down.end(), changes.down.begin());

  std::vector<int> kept;
  for (int s = 0; s < capacities.size(); ++s) {
    if (most[s] <= capacities[s]) continue;
    while (!kept.empty() &&
           capacities[s] + changes.down[s] - changes.down[kept.back()] <= capacities[kept.back()]) {
      kept.pop_back();
    }
    if (kept.empty() ||
        capacities[kept.back()] + changes.up[s] - changes.up[kept.back()] > capacities[s]) {
      kept.push_back(s);
    }
  }
  const auto renumber = [&](int step) {
    return static_cast<int>(std::ranges::lower_bound(kept, step) - kept.begin());
  };
  for (Network::Variable& variable : network.variables) {
    for (Piece& piece : std::exchange(variable.pieces, {})) {
      Append(variable.pieces,
             {renumber(piece.begin), renumber(piece.end), std::move(piece.usages)});
    }
  }
  for (size_t i = 0; i < kept.size(); ++i) {
    network.capacities[i] = capacities[kept[i]];
    network.times[i] = network.times[kept[i]];
  }
  network.capacities.resize(kept.size());
  network.times.resize(kept.size());
}

}  // namespace shardwright::solver
