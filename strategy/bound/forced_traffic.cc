#include "strategy/bound/forced_traffic.h"

#include <algorithm>

#include "ops_info/strategy.h"

namespace shardwright {
namespace {

class PathFinder {
 public:
  PathFinder(const Model& model, const std::vector<double>& seconds,
             const std::vector<double>& repeats, const TrafficOptions& options)
      : model_(model),
        seconds_(seconds),
        repeats_(repeats),
        options_(options),
        traffic_(model.op_count()) {
    for (const Rule& rule : model.rules) {
      passes_sums_.push_back(
          std::ranges::count(LegalChoices(rule), Choice::kPartial, &Choice::kind) > 0);
    }
  }

  std::vector<OpTraffic> Run() && {
    taken_.assign(model_.values.size(), false);
    for (size_t v = 0; v < taken_.size(); ++v) {
      if (IsProduct(model_.values[v].producer)) FollowResult(v);
    }
    std::vector<size_t> shared;
    for (size_t v = 0; v < taken_.size(); ++v) {
      const Value& value = model_.values[v];
      taken_[v] = value.producer != kNone && ReadersSeconds(value) > 0;
      if (taken_[v]) shared.push_back(v);
    }
    for (const size_t v : shared) FollowGradient(model_.values[v]);
    return std::move(traffic_);
  }

 private:
  bool IsProduct(OpId op) const {
    return op != kNone && op < model_.op_count() && model_.rule(op).contracts();
  }
  bool InOneBlock(OpId a, OpId b) const { return model_.block_of[a] == model_.block_of[b]; }
  double Seconds(OpId op) const { return seconds_[model_.rule_of[op]]; }
  double Bytes(const Value& value) const { return model_.tensor(value).type.bytes(); }
  // A ring hides all that it moves, in either direction.
  bool GoesRound(const Use& use) const {
    return options_.ring_attention && model_.rule(use.op).traits.kernel == Kernel::kAttention &&
           use.index > 0;
  }
  bool ForcesReduction(const Use& use) const {
    return use.gradient && IsProduct(use.op) && !GoesRound(use);
  }
  // A value that goes further than the next block exists once, however often its readers repeat.
  double ReadersSeconds(const Value& value) const {
    double seconds = 0;
    for (const Use& use : value.uses) {
      if (!ForcesReduction(use)) continue;
      const bool once = model_.block_of[value.uses.back().op] > model_.block_of[value.producer] + 1;
      seconds += (once ? repeats_[model_.block_of[use.op]] : 1) * Seconds(use.op);
    }
    return seconds;
  }

  void FollowResult(size_t v) {
    const OpId start = model_.values[v].producer;
    ForcedTraffic path{model_.rule(start).input_count + model_.values[v].result, kInfinity};
    bool returns = true;
    while (!taken_[v]) {
      taken_[v] = true;
      const Value& value = model_.values[v];
      path.bytes = std::min(path.bytes, Bytes(value));
      const auto use = std::ranges::min_element(value.uses, {}, [&](const Use& each) {
        return each.op == model_.op_count() ? 2 : (passes_sums_[model_.rule_of[each.op]] ? 1 : 0);
      });
      if (use == value.uses.end() || use->op == model_.op_count() || GoesRound(*use)) return;
      const Rule& reader = model_.rule(use->op);
      returns &= use->gradient;
      const bool passes = passes_sums_[model_.rule_of[use->op]];
      if (passes && !reader.contracts()) {
        v = model_.value_of[model_.graph.ops[use->op].outputs[0]];
        continue;
      }
      if (returns) path.bytes *= 1 + options_.gather_share;
      path.crosses = !InOneBlock(start, use->op);
      if (passes) {
        path.cap = Seconds(use->op);
        traffic_[use->op].refunds.push_back({use->index, path.bytes, path.cap, 1, path.crosses});
      }
      traffic_[start].forced.push_back(path);
      return;
    }
  }

  // The latest made of the operator's inputs whose gradient is as large, if no path has it.
  const Value* Upstream(OpId op, double bytes) {
    int best = kNone;
    for (const auto [v, u] : model_.reads[op]) {
      const Value& value = model_.values[v];
      if (taken_[v] || !value.uses[u].gradient || value.producer == kNone || Bytes(value) < bytes) {
        continue;
      }
      if (best == kNone || value.producer > model_.values[best].producer) best = v;
    }
    if (best == kNone) return nullptr;
    taken_[best] = true;
    return &model_.values[best];
  }

  void FollowGradient(const Value& shared) {
    const Value* end = &shared;
    while (!IsProduct(end->producer)) {
      const Value* before = Upstream(end->producer, Bytes(shared));
      if (before == nullptr) break;
      end = before;
    }
    const Rule& last = model_.rule(end->producer);
    const double bytes = Bytes(shared) * (1 + options_.gather_share);
    const double cap = Seconds(end->producer) / last.output_count();
    const bool crosses = !InOneBlock(end->producer, shared.uses.back().op);
    traffic_[end->producer].refunds.push_back(
        {last.input_count + end->result, bytes, cap, 1, crosses});
    const double all = ReadersSeconds(shared);
    for (const Use& use : shared.uses) {
      if (!ForcesReduction(use)) continue;
      traffic_[use.op].forced.push_back({use.index, bytes, cap, Seconds(use.op) / all, crosses});
    }
  }

  const Model& model_;
  const std::vector<double>&seconds_, &repeats_;
  const TrafficOptions& options_;
  std::vector<bool> passes_sums_;  // By rule.
  std::vector<bool> taken_;        // By value: whether a path of the current kind has it.
  std::vector<OpTraffic> traffic_;
};

}  // namespace

std::vector<OpTraffic> FindForcedTraffic(const Model& model, const std::vector<double>& seconds,
                                         const std::vector<double>& repeats,
                                         const TrafficOptions& options) {
  return PathFinder(model, seconds, repeats, options).Run();
}

}  // namespace shardwright
