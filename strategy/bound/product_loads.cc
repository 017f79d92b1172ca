#include "strategy/bound/product_loads.h"

#include <algorithm>
#include <numeric>

#include "costmodel/kernels/kernels.h"
#include "strategy/space/workload.h"

namespace shardwright {
namespace {

constexpr double kWorkPerBranch = 400, kWorkPerParameter = 8000, kWorkPerEstimate = 2e4;

bool IsReduced(State state) { return state == State::kPartial || state == State::kReplicated; }

}  // namespace

ProductLoads::ProductLoads(const BoundSetting& setting, const Rule& rule, const RuleKernels& whole,
                           unsigned weights, OpTraffic traffic, Parameters parameters,
                           bool host_bound)
    : setting_(setting),
      rule_(rule),
      whole_(whole),
      weights_(weights),
      traffic_(std::move(traffic)),
      parameters_(std::move(parameters)),
      host_bound_(host_bound),
      divisors_(Divisors(setting.rates.devices())) {
  for (const Choice& choice : LegalChoices(rule)) {
    if (!choice.splits()) continue;
    Group own;
    for (int i = 0; i < rule.operands.size(); ++i) {
      own.states.push_back(FactorLayout(rule, {choice}, i)[0].state);
    }
    for (const ForcedTraffic& path : traffic_.forced) {
      own.forced += IsReduced(own.states[path.operand]) ? 1 : 0;
    }
    const auto like = std::ranges::find(groups_, own.states, &Group::states);
    (like != groups_.end() ? *like : groups_.emplace_back(std::move(own)))
        .choices.push_back(choice);
  }
  std::ranges::stable_sort(groups_, std::greater(), &Group::forced);
  apart_ = std::ranges::none_of(groups_, [&](const Group& group) {
    return group.forced > 0 && std::ranges::any_of(parameters_, [&](const auto& parameter) {
             return group.states[parameter.first] != State::kSplit;
           });
  });
}

// Over the groups that have their degree so far.
template <typename Predicate>
int64_t ProductLoads::Ways(int operand, Predicate counts) const {
  int64_t ways = 1;
  for (size_t i = 1; i < degrees_.size(); ++i) {
    if (counts(groups_[i - 1].states[operand])) ways *= degrees_[i];
  }
  return ways;
}

// How many devices need the same part of a parameter.
int64_t ProductLoads::SharingWays(int operand) const {
  const bool trained = rule_.operands[operand].gradient;
  return Ways(operand, [&](State state) {
    return trained ? state == State::kReplicated : state != State::kSplit;
  });
}

// For each further device that takes part.
double ProductLoads::Rate(const ForcedTraffic& path, double seconds_per_byte) const {
  const double moving = setting_.UnhiddenOfActivations() * path.bytes * seconds_per_byte;
  return setting_.micro_batches() * path.share * std::min(moving, path.cap) / setting_.devices();
}

// With `in_node` as in Best. A plan chooses in which direction a reduction's gather runs.
void ProductLoads::AddForced(int64_t in_node, LoadSum& sum) const {
  const ByteSeconds& rate = setting_.rates.summing();
  const int64_t together = setting_.rates.node() / (apart_ ? in_node : 1);
  const Load blocking = Going(
      multipliers_[Going(true, Load::kBlocking)] < multipliers_[Load::kBlocking], Load::kBlocking);
  for (const ForcedTraffic& path : traffic_.forced) {
    const int64_t ways = Ways(path.operand, IsReduced);
    if (ways == 1 || (own_block_ && path.crosses)) continue;
    const int64_t nodes = ways / std::gcd(ways, together);
    sum.Add(blocking, std::max(static_cast<double>(ways - 1) * Rate(path, rate.any),
                               static_cast<double>(nodes - 1) * Rate(path, rate.network)));
    if (host_bound_ && path.cap == kInfinity) {
      sum.Add(Load::kPaced, setting_.micro_batches() * setting_.alone.host_seconds() *
                                setting_.runtime().collective_launches);
    }
  }
  if (degrees_[0] == 1) return;
  // A device repeats the work for one of the paths, not for all.
  double refund = 0;
  for (const ForcedTraffic& path : traffic_.refunds) {
    if (own_block_ && path.crosses) continue;
    refund = std::max(refund, Rate(path, std::max(rate.any, rate.network)));
  }
  sum.Add(blocking, -static_cast<double>(degrees_[0] - 1) * refund * rule_.output_count());
}

double ProductLoads::ParameterCost(size_t index, int64_t ways, int64_t in_node) {
  const auto [entry, added] = parameter_costs_.try_emplace({index, ways, in_node});
  if (added) {
    LoadSum sum{multipliers_};
    parameters_[index].second.AddLeast(ways, in_node, sum);
    entry->second = sum.cost;
    work_ += kWorkPerParameter;
  }
  return entry->second;
}

// Tries each way to share what is left of a group's degree among its choices.
void ProductLoads::EstimateSplits(size_t group, size_t choice, int64_t rest, Mesh& mesh,
                                  Strategy& strategy, std::vector<OperatorTimes>& estimates) {
  if (group < groups_.size() && rest == 1) {
    const int64_t next = group + 2 < degrees_.size() ? degrees_[group + 2] : 1;
    EstimateSplits(group + 1, 0, next, mesh, strategy, estimates);
    return;
  }
  if (group < groups_.size()) {
    const std::vector<Choice>& choices = groups_[group].choices;
    if (choice + 1 < choices.size()) {
      EstimateSplits(group, choice + 1, rest, mesh, strategy, estimates);
    }
    if (mesh.rank() == kMaxMeshAxes) return;  // No plan has more.
    for (const int64_t ways : divisors_) {
      if (ways == 1 || rest % ways != 0 || (choice + 1 == choices.size() && ways < rest)) continue;
      strategy[mesh.rank()] = choices[choice];
      mesh.sizes.push_back(ways);
      EstimateSplits(group, choice + 1, rest / ways, mesh, strategy, estimates);
      mesh.sizes.pop_back();
      strategy[mesh.rank()] = {};
    }
    return;
  }
  work_ += kWorkPerEstimate;
  const Work work =
      LocalWork(rule_, NestInMeshOrder(strategy), mesh, KernelOptionsOf(setting_.runtime()));
  OperatorTimes& times = estimates.emplace_back(setting_, rule_, weights_, work);
  for (const Exchange& exchange : work.exchanges) {
    times.AddExchange(setting_, exchange, mesh.GroupSize(exchange.axes), setting_.rates.node());
  }
}

// `shared` is what its kernels cost at least.
void ProductLoads::Try(double shared) {
  const int64_t node = setting_.rates.node();
  int64_t most = 1;
  absl::InlinedVector<int64_t, 2> ways;
  for (const auto& [operand, parameter] : parameters_) {
    most = std::lcm(most, ways.emplace_back(SharingWays(operand)));
  }
  std::pair<double, int64_t> least = {kInfinity, 1};
  for (const int64_t in_node : divisors_) {
    if (in_node > node) break;
    if (most % in_node != 0 || node % in_node != 0) continue;
    LoadSum sum{multipliers_};
    AddForced(in_node, sum);
    for (size_t i = 0; i < parameters_.size(); ++i) {
      sum.cost += ParameterCost(i, ways[i], std::gcd(ways[i], in_node));
    }
    least = std::min(least, std::pair(sum.cost, in_node));
    work_ += kWorkPerBranch;
  }
  if (least.first + shared >= best_.cost) return;
  const auto [entry, added] = estimates_.try_emplace(degrees_);
  if (added) {
    Mesh mesh;
    Strategy strategy;
    EstimateSplits(0, 0, degrees_.size() > 1 ? degrees_[1] : 1, mesh, strategy, entry->second);
  }
  for (size_t i = 0; i < entry->second.size(); ++i) {
    LoadSum sum{.multipliers = multipliers_, .cost = least.first};
    entry->second[i].AddTo(setting_, host_bound_, sum);
    if (sum.cost < best_.cost) best_ = {sum.cost, degrees_, least.second, i};
  }
}

void ProductLoads::Descend(int64_t rest, double shared) {
  if (degrees_.size() > groups_.size()) {
    Try(shared);
    return;
  }
  for (const int64_t ways : divisors_) {
    if (rest % ways != 0 || (degrees_.size() == groups_.size() && ways < rest)) continue;
    work_ += kWorkPerBranch;
    LoadSum floor{multipliers_};
    if (degrees_.empty()) {
      OperatorTimes(setting_, whole_, weights_, static_cast<double>(ways))
          .AddTo(setting_, host_bound_, floor);
      shared = std::exchange(floor.cost, 0);
    }
    degrees_.push_back(ways);
    AddForced(1, floor);
    if (shared + floor.cost + unavoidable_ < best_.cost) Descend(rest / ways, shared);
    degrees_.pop_back();
  }
}

void ProductLoads::AddLeast(bool own_block, LoadSum& sum) {
  multipliers_ = sum.multipliers;
  own_block_ = own_block;
  parameter_costs_.clear();
  unavoidable_ = 0;
  for (size_t i = 0; i < parameters_.size(); ++i) unavoidable_ += ParameterCost(i, 1, 1);
  // What was best under other multipliers rules out most branches.
  degrees_ = best_.degrees;
  best_.cost = kInfinity;
  if (!degrees_.empty()) Try(0);
  degrees_.clear();
  Descend(setting_.rates.devices(), 0);
  degrees_ = best_.degrees;
  estimates_[degrees_][best_.estimate].AddTo(setting_, host_bound_, sum);
  AddForced(best_.in_node, sum);
  for (const auto& [operand, parameter] : parameters_) {
    const int64_t ways = SharingWays(operand);
    parameter.AddLeast(ways, std::gcd(ways, best_.in_node), sum);
  }
}

}  // namespace shardwright
