#include "strategy/bound/degree_states.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "strategy/space/workload.h"

namespace shardwright {
namespace {

constexpr std::array kStateOfKind = {State::kSplit, State::kSplit, State::kInvariant,
                                     State::kReplicated, State::kPartial};

std::vector<Ways> DivisorsOf(const Ways& whole) {
  std::vector<Ways> divisors;
  for (const int64_t outer : Divisors(whole.outer)) {
    for (const int64_t inner : Divisors(whole.inner)) divisors.push_back({outer, inner});
  }
  return divisors;
}

bool Divides(const Ways& part, const Ways& whole) {
  return whole.outer % part.outer == 0 && whole.inner % part.inner == 0;
}

// What `a` has beyond `b`.
Ways Beyond(const Ways& a, const Ways& b) {
  return {a.outer / std::gcd(a.outer, b.outer), a.inner / std::gcd(a.inner, b.inner)};
}

void Share(const std::vector<Ways>& divisors, const Ways& rest, size_t factors,
           std::vector<Ways>& chosen, std::vector<std::vector<Ways>>& all) {
  if (factors == 1) {
    all.emplace_back(chosen).push_back(rest);
    return;
  }
  for (const Ways& ways : divisors) {
    if (!Divides(ways, rest)) continue;
    chosen.push_back(ways);
    Share(divisors, {rest.outer / ways.outer, rest.inner / ways.inner}, factors - 1, chosen, all);
    chosen.pop_back();
  }
}

}  // namespace

std::vector<std::vector<Ways>> Sharings(const Ways& whole, size_t factors) {
  std::vector<Ways> chosen;
  std::vector<std::vector<Ways>> all;
  Share(DivisorsOf(whole), whole, factors, chosen, all);
  return all;
}

double CountSharings(const Ways& whole, size_t factors) {
  double count = 1;
  for (int64_t rest : {whole.outer, whole.inner}) {
    for (const int64_t prime : Divisors(rest)) {
      for (size_t power = 1; prime > 1 && rest % prime == 0; rest /= prime, ++power) {
        count *= static_cast<double>(factors + power - 1) / static_cast<double>(power);
      }
    }
  }
  return count;
}

DegreeStates::DegreeStates(const Ways& whole) : whole_(whole) {
  for (const std::vector<Ways>& sharing : Sharings(whole, kKinds)) {
    std::ranges::copy(sharing, states_.emplace_back().begin());
    ids_.emplace(states_.back(), size() - 1);
  }
  arcs_.resize(states_.size());
  std::map<Step, int> known;
  for (int from = 0; from < size(); ++from) {
    for (int to = 0; to < size(); ++to) {
      const std::optional<Step> step = StepBetween(from, to);
      if (!step) continue;
      const auto [entry, added] = known.try_emplace(*step, steps_.size());
      if (added) steps_.push_back(*step);
      arcs_[from][0].push_back({to, entry->second});
      arcs_[to][1].push_back({from, entry->second});
      ++arc_count_;
    }
  }
}

int64_t DegreeStates::Shards(int state) const {
  return states_[state][kBatch].all() * states_[state][kOtherSplit].all();
}

std::optional<DegreeStates::Step> DegreeStates::StepBetween(int from, int to) const {
  std::optional<State> left, entered;
  Ways moved;
  for (int kind = 0; kind < kKinds; ++kind) {
    const Ways &before = states_[from][kind], &after = states_[to][kind];
    if (before == after) continue;
    const State state = kStateOfKind[kind];
    const Ways lost = Beyond(before, after);
    if (lost.all() > 1 && std::exchange(left, state).value_or(state) != state) return {};
    if (!Divides(after, before) && std::exchange(entered, state).value_or(state) != state) {
      return {};
    }
    moved *= lost;
  }
  if (!left || !entered || entered == State::kPartial ||
      (left == State::kPartial && entered == State::kReplicated)) {
    return {};
  }
  return Step{*left, *entered, moved, std::max(Shards(from), Shards(to))};
}

// The steps are those of costmodel/collectives/resharding.cc.
std::vector<DeviceAndHost> DegreeStates::StepTimes(const BoundSetting& setting, double bytes,
                                                   bool gradient) const {
  using enum CollectiveKind;
  using enum State;
  const double launch = setting.alone.host_seconds();
  const std::vector<Ways> groups = DivisorsOf(whole_);
  std::vector<DeviceAndHost> times;
  times.reserve(steps_.size());
  for (const Step& step : steps_) {
    const double shard = bytes / static_cast<double>(step.shards);
    const double gathered = shard * static_cast<double>(step.ways.all());
    const auto collective = [&](CollectiveKind kind, double size) {
      double seconds = kInfinity;
      for (const Ways& group : groups) {
        // Axes may swap what they split, and so take part unseen.
        if (kind == kAllToAll ? !Divides(step.ways, group) : step.ways != group) continue;
        seconds =
            std::min(seconds, setting.rates.Seconds({kind, 0, size}, group.all(), group.inner));
      }
      return DeviceAndHost{setting.UnhiddenOfActivations() * seconds,
                           setting.runtime().collective_launches * launch};
    };
    const auto gather = [&] { return collective(kAllGather, gathered * setting.GatherShare()); };
    const auto copy = [&](double size) {
      const double seconds = CopySeconds(setting.alone.device(), size);
      return DeviceAndHost{seconds, seconds > 0 ? launch : 0};
    };
    DeviceAndHost forward, backward;
    if (step.from == kSplit && step.to == kSplit) {
      forward = backward = collective(kAllToAll, shard);
    } else if (step.from == kSplit) {
      forward = gather();
      backward = step.to == kReplicated ? collective(kReduceScatter, gathered) : copy(2 * shard);
    } else if (step.to == kSplit) {
      forward = step.from == kPartial ? collective(kReduceScatter, gathered) : copy(2 * shard);
      backward = step.from == kReplicated ? copy(gathered + shard) : gather();
    } else if (step.from != kReplicated) {
      (step.from == kPartial ? forward : backward) = collective(kAllReduce, shard);
    }
    times.push_back(gradient ? forward += backward : forward);
  }
  return times;
}

}  // namespace shardwright
