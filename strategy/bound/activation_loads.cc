#include "strategy/bound/activation_loads.h"

#include <algorithm>

#include "passes/picked_reruns.h"

namespace shardwright {
namespace {

constexpr double kWorkPerSavingOp = 250;
constexpr auto kEveryModule = static_cast<Recompute>(
    (1U << kRecomputeNames.size()) - static_cast<unsigned>(Recompute::kCoreAttention));

}  // namespace

ActivationLoads::Saving& ActivationLoads::Saving::Add(const Saving& other, double times) {
  bytes += times * other.bytes;
  rerun.Add(other.rerun, times);
  return *this;
}

double ActivationLoads::Prices::Of(const Saving& saving) const {
  return byte * saving.bytes + second * saving.rerun.seconds + launch * saving.rerun.count;
}

ActivationLoads::ActivationLoads(const BoundSetting& setting,
                                 const std::vector<RuleKernels>& kernels,
                                 std::optional<Recompute> level)
    : setting_(setting),
      model_(setting.job.model),
      kernels_(kernels),
      arriving_(model_.blocks.size()),
      needs_(model_.values.size()) {
  if (level) AddLevel(*level, Repeat::kAlways, true);
  if (level != Recompute::kNone) {
    AddLevel(kEveryModule, Repeat::kIfCheaper, !level);
    for (const Recompute whole : {Recompute::kSelective, Recompute::kPerOp, Recompute::kFull}) {
      AddLevel(whole, Repeat::kAlways, !level);
    }
  }
  const double narrow = FactsOf(setting.job.execution().recipe).bytes;
  for (const Value& value : model_.values) {
    const TensorType& type = model_.tensor(value).type;
    const Operand* result =
        value.producer == kNone ? nullptr : &model_.rule(value.producer).output(value.result);
    double bytes = result == nullptr || result->chunked ? 0 : type.bytes();
    OpId saver = result != nullptr && result->saved ? value.producer : kNone;
    for (const Use& use : value.uses) {
      if (use.saved) saver = use.op;
      if (use.op == model_.op_count() || !model_.rule(use.op).operands[use.index].narrow) continue;
      bytes = std::min(bytes, narrow * static_cast<double>(Elements(type.shape)));
    }
    bytes_.push_back(bytes);
    saved_.push_back(saver != kNone);
    leaves_.push_back(saver != kNone && result != nullptr &&
                      model_.block_of[saver] != model_.block_of[value.producer]);
    if (leaves_.back()) arriving_[model_.block_of[saver]] += bytes;
  }
}

void ActivationLoads::AddLevel(Recompute level, Repeat repeat, bool for_layers) {
  std::vector<Repeat> ops(model_.op_count(), Repeat::kNever);
  const std::vector<Rerun> picked = PickReruns(model_, std::vector(model_.blocks.size(), level));
  for (size_t op = 0; op + 1 < picked.size(); ++op) {
    if (picked[op] == Rerun::kActivation) ops[op] = Repeat::kActivation;
    if (picked[op] > Rerun::kActivation) ops[op] = repeat;
  }
  for (const Block& block : model_.blocks) {
    for (const OpRange& range : block.RerunsAt(level)) {
      std::fill(ops.begin() + range.begin, ops.begin() + range.end, repeat);
    }
  }
  levels_.push_back({std::move(ops), for_layers});
}

ActivationLoads::Saving ActivationLoads::Least(int block, const Level& level,
                                               const Prices& prices) {
  const auto cheaper = [&](const Saving& kept, const Saving& remade) {
    return prices.Of(remade) < prices.Of(kept) ? remade : kept;
  };
  const OpRange range = model_.blocks[block].ops;
  work_ += kWorkPerSavingOp * (range.end - range.begin);
  Saving all{arriving_[block]};
  for (OpId op = range.begin; op < range.end; ++op) {
    if (model_.is_view[op]) continue;
    const RuleKernels& own = kernels_[model_.rule_of[op]];
    const Repeat repeat = level.ops[op];
    Saving again;
    (repeat == Repeat::kAlways ? all : again).rerun.Add(own.forward);
    for (const auto [v, u] : model_.reads[op]) {
      if (!saved_[v] && range.contains(model_.values[v].producer)) again.Add(needs_[v]);
    }
    // Each thing that it makes bears an equal share of that.
    const std::vector<TensorId>& outputs = model_.graph.ops[op].outputs;
    const size_t made = outputs.size() + (own.extra_saved_bytes > 0 ? 1 : 0);
    const Saving share = Saving().Add(again, 1 / static_cast<double>(made));
    const auto least = [&](const Saving& kept) {
      return repeat > Repeat::kActivation ? cheaper(kept, share) : kept;
    };
    Saving extra{own.activation_bytes};
    if (repeat > Repeat::kNever) extra = cheaper(extra, {0, {own.activation_seconds, 0}});
    all.Add(least(extra.Add({own.extra_saved_bytes - own.activation_bytes})));
    for (const TensorId output : outputs) {
      const int v = model_.value_of[output];
      const Saving need = least({bytes_[v]});
      if (saved_[v] && !leaves_[v]) all.Add(need);
      const size_t readers = std::max<size_t>(model_.values[v].uses.size(), 1);
      needs_[v] = Saving().Add(need, 1 / static_cast<double>(readers));
    }
  }
  return all;
}

void ActivationLoads::AddLeast(int block, double in_flight, bool host_bound, LoadSum& sum) {
  const double count = setting_.micro_batches();
  const auto add = [&](const Saving& saving, LoadSum& to) {
    const double bytes = saving.bytes / setting_.devices();
    const auto stays = [&](LoadSum& own) { own.Add(Load::kMemory, in_flight * bytes); };
    const auto offloaded = [&](LoadSum& own) {
      const double seconds = count * setting_.alone.device().HostLinkSeconds(bytes);
      own.Add(Load::kHostLink, seconds);
      own.Add(Going(true, Load::kHostLink), seconds);
      own.Add(Load::kHostMemory, in_flight * bytes);
    };
    setting_.offload.activations ? to.AddCheaper(stays, offloaded) : stays(to);
    const double seconds = count * setting_.Shared(saving.rerun);
    to.Add(Going(true, Load::kKernels), seconds);
    to.Add(Load::kPaced,
           host_bound ? count * saving.rerun.count * setting_.alone.host_seconds() : seconds);
  };
  const auto price = [&](const Saving& unit) {
    return sum.CostOf([&](LoadSum& own) { add(unit, own); });
  };
  const Prices prices{price({1}), price({0, {1, 0}}), price({0, {0, 1}})};
  std::optional<Saving> best;
  for (const Level& level : levels_) {
    if (model_.blocks[block].layer && !level.for_layers) continue;
    const Saving own = Least(block, level, prices);
    if (!best || prices.Of(own) < prices.Of(*best)) best = own;
    if (prices.Of(own) == 0) break;
  }
  add(best.value_or(Saving{}), sum);
}

}  // namespace shardwright
