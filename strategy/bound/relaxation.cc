#include "strategy/bound/relaxation.h"

#include <algorithm>
#include <cmath>

#include "strategy/bound/busiest_rank.h"

namespace shardwright {
namespace {

constexpr double kWorkPerPreparedOp = 2e4, kWorkPerLoneParameter = 2500;

BoundSetting SettingOf(const Job& job, const Choices& fixed, LinkRates& rates,
                       const MeshTopology& alone) {
  const Offload& given = job.execution().offload;
  const Offload free = FreeSavers(job, fixed).offload;
  return {job,
          rates,
          alone,
          {given.activations || free.activations, given.optimizer || free.optimizer,
           given.parameters || free.parameters}};
}

// To three binary digits, so that few blocks differ.
double Rounded(double count, bool up) {
  const int shift = std::max(std::ilogb(count) - 2, 0);
  const double scaled = std::ldexp(count, -shift);
  return std::ldexp(up ? std::ceil(scaled) : std::floor(scaled), shift);
}

}  // namespace

Relaxation::Relaxation(const Workload& workload, const Choices& fixed, int64_t micro_batches,
                       double ceiling, LinkRates& rates, const MeshTopology& alone)
    : folded_(workload.FoldedMicroModel(micro_batches)),
      model_(folded_.model),
      setting_(SettingOf(workload.job().With(model_), fixed, rates, alone)),
      ranks_(setting_.ranks()),
      kernels_(KernelsByRule(model_, workload.job().cluster)),
      blocks_(model_.blocks.size()),
      activations_(setting_, kernels_,
                   fixed.recompute ? std::optional(fixed.OrDefaults().recompute) : std::nullopt),
      work_(kWorkPerPreparedOp * model_.op_count()) {
  for (const int block : folded_.representative) ++blocks_[block].repeats;
  AddBlocks();
  AddOperators();
  AddPlaces(ceiling);
  if (ranks_ > 1) AddSends();
}

// Products, and what else reads a matrix of parameters first, as an embedding does.
bool Relaxation::IsSearched(OpId op) const {
  if (model_.is_view[op]) return false;
  return model_.rule(op).contracts() ||
         std::ranges::any_of(model_.reads[op], [&](const auto& read) {
           const Tensor& tensor = model_.tensor(model_.values[read.first]);
           return read.second == 0 && tensor.role == Role::kParameter &&
                  tensor.type.shape.size() > 1;
         });
}

void Relaxation::AddBlocks() {
  const std::vector<Kernels> whole = KernelsByBlock(model_, setting_.job.cluster, kernels_);
  const double count = setting_.micro_batches();
  const Loads none;
  for (size_t b = 0; b < blocks_.size(); ++b) {
    BlockFacts& block = blocks_[b];
    LoadSum constant{none, &block.constant};
    // The first kernel of a pass is queued while the block before still runs.
    const double queued = setting_.passes() * setting_.alone.host_seconds();
    block.host_bound =
        whole[b].count * setting_.alone.host_seconds() - queued > setting_.Shared(whole[b]);
    if (block.host_bound) constant.Add(Load::kPaced, -count * queued);
    RuleKernels sums{.all = whole[b]};  // Of the gradients of values with several readers.
    for (OpId op = model_.blocks[b].ops.begin; op < model_.blocks[b].ops.end; ++op) {
      if (model_.is_view[op]) continue;
      const RuleKernels& own = kernels_[model_.rule_of[op]];
      const OperatorTimes times(setting_, own, WeightInputs(model_, op));
      if (!IsSearched(op)) times.AddTo(setting_, block.host_bound, constant);
      block.forward += times.kernels[0];
      block.urgent += times.kernels[1] - times.deferrable;
      sums.all.Add(own.all, -1);
    }
    OperatorTimes(setting_, sums, 0).AddTo(setting_, block.host_bound, constant);
  }
}

void Relaxation::AddOperators() {
  std::vector<double> seconds;
  seconds.reserve(kernels_.size());
  for (const RuleKernels& own : kernels_) seconds.push_back(own.all.seconds);
  std::vector<double> repeats(blocks_.size());
  std::ranges::transform(blocks_, repeats.begin(), &BlockFacts::repeats);
  const std::vector<OpTraffic> traffic = FindForcedTraffic(
      model_, seconds, repeats, {setting_.GatherShare(), setting_.runtime().ring_attention});
  using ParameterKey = decltype(parameters_[0].first.Key());
  using Key = std::tuple<int, unsigned, bool, OpTraffic, std::vector<std::pair<int, ParameterKey>>>;
  std::map<Key, size_t> known;
  std::map<ParameterKey, size_t> known_parameters;
  for (OpId op = 0; op < model_.op_count(); ++op) {
    BlockFacts& block = blocks_[model_.block_of[op]];
    const bool searched = IsSearched(op);
    const unsigned weights = WeightInputs(model_, op);
    Key key{model_.rule_of[op], weights, block.host_bound, traffic[op], {}};
    ProductLoads::Parameters parameters;
    for (const auto [v, u] : model_.reads[op]) {
      const Value& value = model_.values[v];
      if (u > 0 || model_.tensor(value).role != Role::kParameter) continue;
      const ParameterLoads own(setting_, value, model_.block_of[op] == 0 && ranks_ == 1,
                               block.host_bound);
      if (searched && value.uses[0].gradient == value.gradient) {
        parameters.emplace_back(value.uses[0].index, own);
        std::get<4>(key).emplace_back(value.uses[0].index, own.Key());
        continue;
      }
      const auto [entry, added] = known_parameters.try_emplace(own.Key(), parameters_.size());
      if (added) parameters_.emplace_back(own, 0);
      parameters_[entry->second].second += block.repeats;
      block.parameters.push_back(entry->second);
    }
    if (!searched) continue;
    const auto [entry, added] = known.try_emplace(std::move(key), products_.size());
    if (added) {
      products_.emplace_back(
          ProductLoads(setting_, model_.rule(op), kernels_[model_.rule_of[op]], weights,
                       traffic[op], std::move(parameters), block.host_bound),
          0);
    }
    products_[entry->second].second += block.repeats;
    block.products.push_back(entry->second);
  }
}

// No stage takes more than its share of the ceiling, so the blocks on either side need many.
void Relaxation::AddPlaces(double ceiling) {
  const std::vector<Kernels> whole = KernelsByBlock(model_, setting_.job.cluster, kernels_);
  const auto stages = [&](double seconds) {
    const double share = setting_.micro_batches() * seconds / setting_.devices() / ceiling;
    return std::clamp(std::ceil(share - 1e-9), 1.0, ranks_);
  };
  double after = 0;
  for (const int block : folded_.representative) after += whole[block].seconds;
  double before = 0;
  for (const int block : folded_.representative) {
    before += whole[block].seconds;
    const double most = Rounded(ranks_ + 1 - stages(before), true);
    ++places_[{block, Rounded(stages(after), false), std::min(most, ranks_)}];
    after -= whole[block].seconds;
  }
}

// Each is at least that of the narrowest place between two blocks.
void Relaxation::AddSends() {
  std::array<std::vector<double>, 2> bytes;  // Forward and backward, by the block after.
  bytes.fill(std::vector<double>(blocks_.size()));
  for (const Value& value : model_.values) {
    if (value.producer == kNone) continue;
    std::array<int, 2> reached = {model_.block_of[value.producer], model_.block_of[value.producer]};
    for (const Use& use : value.uses) {
      for (int way = 0; way < (use.gradient ? 2 : 1); ++way) {
        while (reached[way] < model_.block_of[use.op]) {
          bytes[way][++reached[way]] += model_.tensor(value).type.bytes() / setting_.devices();
        }
      }
    }
  }
  for (int way = 0; way < 2 && blocks_.size() > 1; ++way) {
    const double least = *std::min_element(bytes[way].begin() + 1, bytes[way].end());
    for (int rank = 1; least > 0 && rank < setting_.ranks(); ++rank) {
      sends_[way] += SendSeconds(setting_.job.cluster, setting_.ranks(), rank - 1, rank, least);
    }
  }
}

void Relaxation::AddPassStarts(const ScheduleFacts& facts, LoadSum& sum) const {
  const double seconds = facts.micro_batches * facts.chunks * setting_.runtime().pass_seconds;
  sum.Add(Load::kBlocking, seconds);
  if (model_.training) sum.Add(Going(true, Load::kBlocking), seconds);
  sum.Add(Load::kPaced, setting_.passes() * seconds);
}

double Relaxation::Travelling(const ScheduleFacts& facts) const {
  const double busy = setting_.Unhidden(setting_.job.execution().overlap.pp ? 1 : 0);
  return (1 - busy) * facts.chunks * (sends_[0] + sends_[1]);
}

Loads Relaxation::Overhead(const ScheduleFacts& facts) const {
  Loads loads;
  LoadSum sum{loads, &loads};
  AddPassStarts(facts, sum);
  // The step's gathers have begun while its first pass starts.
  if (setting_.job.execution().overlap.dp && ranks_ == 1) {
    loads[Load::kOnceBlocking] = -setting_.runtime().pass_seconds;
  }
  const double busy = setting_.Unhidden(setting_.job.execution().overlap.pp ? 1 : 0);
  for (const bool backward : {false, true}) {
    const double seconds =
        busy * facts.micro_batches * facts.chunks * sends_[backward ? 1 : 0] / ranks_;
    loads[Going(backward, Load::kBlocking)] += seconds;
    loads[Load::kPaced] += seconds;
  }
  // The average rank has half of the sends before its first pass, and half after its last stage.
  const double share = facts.warm_up_share;
  loads[Load::kIdle] = (1 - busy) * (share * (facts.chunks * sends_[0] + sends_[1] / 2) +
                                     (1 - share) * sends_[0] / 2);
  // A rank starts when the first micro-batch has been through a block at each rank before it.
  for (int b = 0; share == 0 && b + 1 < facts.ranks; ++b) {
    loads[Load::kIdle] += (ranks_ - b - 1) / ranks_ * blocks_[folded_.representative[b]].forward;
  }
  return loads;
}

// Fewer micro-batches in flight take less memory, but leave the ranks idle (schedule_facts.h). The
// cost is concave in their number, so it is least at one end.
void Relaxation::AddSaving(const Place& place, const ScheduleFacts& facts, LoadSum& sum) {
  if (!model_.training) return;
  const BlockFacts& block = blocks_[place.block];
  const auto with = [&](double ranks) {
    return [&, in_flight = std::min(ranks, facts.micro_batches)](LoadSum& own) {
      activations_.AddLeast(place.block, in_flight, block.host_bound, own);
      const double waiting = block.forward + (in_flight < facts.micro_batches ? block.urgent : 0);
      own.Add(Load::kIdle, facts.warm_up_share * (ranks_ - in_flight) * waiting);
    };
  };
  const double most = facts.chunks > 1 ? ranks_ : place.most;
  if (sum.multipliers[Load::kIdle] == 0 || std::min(most, facts.micro_batches) <= place.fewest) {
    with(place.fewest)(sum);
  } else {
    sum.AddCheaper(with(most), with(place.fewest));
  }
}

Loads Relaxation::OfAverageRank(const Loads& multipliers, const ScheduleFacts& facts) {
  Loads all = Overhead(facts);
  for (const BlockFacts& block : blocks_) all.Add(block.constant, block.repeats / ranks_);
  for (auto& [product, count] : products_) {
    LoadSum sum{multipliers, &all, count / ranks_};
    product.AddLeast(false, sum);
  }
  for (const auto& [parameter, count] : parameters_) {
    LoadSum sum{multipliers, &all, count / ranks_};
    parameter.AddLeast(1, 1, sum);
    work_ += kWorkPerLoneParameter;
  }
  for (const auto& [place, count] : places_) {
    LoadSum sum{multipliers, &all, count / ranks_};
    AddSaving(place, facts, sum);
  }
  return all;
}

double Relaxation::CostOfBusiestRank(const Loads& multipliers, const ScheduleFacts& facts) {
  const LoadSum sum{multipliers};
  std::vector<double> products;
  products.reserve(products_.size());
  for (auto& each : products_) {
    products.push_back(sum.CostOf([&](LoadSum& own) { each.first.AddLeast(true, own); }));
  }
  std::vector<double> blocks;
  for (const BlockFacts& block : blocks_) {
    LoadSum own{.multipliers = multipliers, .cost = block.constant.Dot(multipliers)};
    for (const size_t i : block.products) own.cost += products[i];
    for (const size_t i : block.parameters) parameters_[i].first.AddLeast(1, 1, own);
    work_ += kWorkPerLoneParameter * static_cast<double>(block.parameters.size());
    blocks.push_back(own.cost);
  }
  std::vector<double> costs;
  for (const auto& each : places_) {
    const double saving = sum.CostOf([&](LoadSum& own) { AddSaving(each.first, facts, own); });
    costs.insert(costs.end(), each.second, blocks[each.first.block] + saving);
  }
  return BusiestRank(costs, facts.ranks) +
         sum.CostOf([&](LoadSum& own) { AddPassStarts(facts, own); });
}

double Relaxation::work() const {
  double work = work_ + activations_.work();
  for (const auto& [product, count] : products_) work += product.work();
  return work;
}

}  // namespace shardwright
