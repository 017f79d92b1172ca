#include "strategy/baselines/layout_bound.h"

#include <algorithm>
#include <bit>

#include "costmodel/step/buckets.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/optimizer_cost.h"
#include "passes/kernel_choices.h"

namespace shardwright {
namespace {

// A way to free memory.
struct Saving {
  double bytes, seconds;
  bool activations;

  double rate() const { return seconds / bytes; }
};

double Total(const WeightBytes::Kinds& kinds) {
  return kinds.parameters + kinds.gradients + kinds.state;
}

}  // namespace

void WeightBytes::Add(const WeightBytes& other, double times) {
  for (const auto kinds : {&WeightBytes::dense, &WeightBytes::experts}) {
    (this->*kinds).parameters += times * (other.*kinds).parameters;
    (this->*kinds).gradients += times * (other.*kinds).gradients;
    (this->*kinds).state += times * (other.*kinds).state;
    (this->*kinds).bf16 += times * (other.*kinds).bf16;
    (this->*kinds).read_backward += times * (other.*kinds).read_backward;
  }
}

double Traffic::Seconds(const WeightBytes& weights, double WeightBytes::Kinds::* kind) const {
  const NetworkLoad load = dense * weights.dense.*kind + experts * weights.experts.*kind;
  return std::max(load.in_node, load.between_nodes);
}

LoadSums::LoadSums(const Model& whole, const std::vector<int>& representative,
                   const LevelLoads& loads, double scale)
    : levels_(static_cast<int>(loads.size())) {
  rows_.reserve(representative.size() + 1);
  Row row;
  rows_.push_back(row);
  for (size_t b = 0; b < representative.size(); ++b) {
    const BlockCost& first = loads.front()[representative[b]];
    const BlockCost& last = loads.back()[representative[b]];
    row.forward += scale * first.forward;
    row.backward += scale * (first.device - first.forward);
    row.deferrable += scale * first.deferrable;
    row.update += first.update;
    row.resident_bytes += first.resident_bytes;
    for (int level = 0; level < levels_; ++level) {
      const BlockCost& own = loads[level][representative[b]];
      row.busy[level] += scale * own.busy();
      row.kept_bytes[level] += scale * own.kept_bytes;
      double& working = row.working_bytes[level];
      working =
          whole.blocks[b].layer ? scale * own.working_bytes : working - scale * own.kept_bytes;
    }
    row.layers += whole.blocks[b].layer ? 1 : 0;
    rows_.push_back(row);
    if (!whole.blocks[b].layer) continue;
    layer_seconds_ = std::min(layer_seconds_, scale * (last.busy() - first.busy()));
    layer_bytes_ = std::max(layer_bytes_, scale * (first.kept_bytes - last.kept_bytes));
  }
  layer_seconds_ = layer_seconds_ == kInfinity ? 0 : std::max(layer_seconds_, 0.0);
}

LayoutBounds::LayoutBounds(const Job& job, std::vector<Recompute> levels, Offload free_offload)
    : job_(job),
      levels_(std::move(levels)),
      free_offload_(free_offload),
      before_(job.model.blocks.size() + 1) {
  const Model& model = job.model;
  const Execution& execution = job.execution();
  const MeshTopology alone(job.cluster, Mesh::Of({1}));
  const bool sparse = std::ranges::any_of(
      model.rules, [](const Rule& rule) { return rule.traits.kernel == Kernel::kExperts; });
  const int first_kept = FirstKeptBlock(job, {});
  double largest_state = 0;
  for (const Value& value : model.values) {
    const Tensor& tensor = model.tensor(value);
    if (tensor.role != Role::kParameter || value.uses.empty()) continue;
    const OpId op = value.uses[0].op;
    if (op == model.op_count()) continue;
    const bool expert = model.rule(op).traits.kernel == Kernel::kExperts;
    // One that no product of the data reads may be split as the experts are, or not.
    const bool from_data = model.value(model.graph.ops[op].outputs[0]).from_input;
    if (sparse && !expert && !(model.rule(op).contracts() && from_data)) continue;
    WeightBytes& block = before_[model.block_of[op] + 1];
    WeightBytes::Kinds& kinds = expert ? block.experts : block.dense;
    double kept = execution.offload.parameters ? 0 : tensor.type.bytes();
    if (job.cluster.runtime.stores_narrow_weights && IsNarrow(model, value)) {
      const auto elements = static_cast<double>(Elements(tensor.type.shape));
      kept = std::min(kept, elements * FactsOf(execution.recipe).bytes);
    }
    kinds.parameters += kept;
    if (!value.gradient) continue;
    const OptimizerCost cost(job, tensor, {}, alone);
    kinds.gradients += tensor.type.bytes();
    kinds.state += cost.state_bytes;
    if (tensor.type.dtype == DType::kBF16 && Elements(tensor.type.shape) > 1) {
      kinds.bf16 += tensor.type.bytes();
    }
    if (!value.shared() && value.uses[0].saved && model.block_of[op] < first_kept) {
      kinds.read_backward += tensor.type.bytes();
    }
    if (cost.state_bytes <= largest_state) continue;
    largest_state = cost.state_bytes;
    const double offloaded = OptimizerCost(job, tensor, {}, alone, {.optimizer = true}).seconds();
    state_seconds_per_byte_ = std::max(offloaded - cost.seconds(), 0.0) / cost.state_bytes;
  }
  for (size_t b = 1; b < before_.size(); ++b) before_[b].Add(before_[b - 1], 1);
}

RankLoad LayoutBounds::AverageRank(const LoadSums& sums, int64_t pp, int64_t count,
                                   double scale) const {
  const double share = scale / static_cast<double>(pp);
  const auto turns = static_cast<double>(count);
  const LoadSums::Row& total = sums.total();
  RankLoad load{.forward_seconds = share * total.forward,
                .layer_seconds = turns * scale * sums.layer_seconds(),
                .stage_layer_seconds = turns * scale * sums.layer_seconds(),
                .layer_bytes = scale * sums.layer_bytes()};
  const double chain = scale * (total.forward + total.backward - total.deferrable);
  for (int level = 0; level < sums.levels(); ++level) {
    load.seconds[level] = std::max(turns * share * total.busy[level], chain);
    if (!job_.model.training) continue;
    const double working = pp == 1 && total.layers > 0 ? total.working_bytes[level] : 0;
    load.kept_bytes[level] = share * (total.kept_bytes[level] + std::max(working, 0.0));
  }
  load.own_seconds = load.busiest_seconds = turns * share * total.busy[0];
  load.weights.Add(before_.back(), 1 / static_cast<double>(pp));
  return load;
}

RankLoad LayoutBounds::FirstRank(const LoadSums& sums, const RunnableStages& stages, int64_t count,
                                 absl::Span<const double> waits, const Traffic& traffic) const {
  const StageLayout& layout = *stages.layout;
  const Pipeline& pipeline = layout.pipeline;
  const auto turns = static_cast<double>(count);
  const bool training = job_.model.training;
  const bool drains = pipeline.schedule == Schedule::k1F1B;
  const double passes = job_.cluster.runtime.pass_seconds * (training ? 2 : 1);
  const auto wait = [&](int rank, int stage) {
    if (waits.empty() || stage < 0 || stage == pipeline.stages()) return 0.0;
    const int other = pipeline.RankOf(stage);
    if (other == rank) return 0.0;
    return waits[std::abs(other - rank) == 1 ? std::min(rank, other) : pipeline.ranks - 1];
  };
  // A pass waits for its first block's weights, and ends with the reduction of its last one's.
  const auto moving = [&](int block, int zero, double WeightBytes::Kinds::* kind) {
    if (traffic.zero < zero) return 0.0;
    WeightBytes weights = before_[block + 1];
    weights.Add(before_[block], -1);
    return traffic.Seconds(weights, kind);
  };
  RankLoad load{.in_flight = 0,
                .layer_seconds = turns * sums.layer_seconds(),
                .layer_bytes = sums.layer_bytes()};
  std::array<double, RankLoad::kLevels> idle = {};
  // The first rank waits for its first gradient with only so many forward passes to run.
  const LoadSums::Row& total = sums.total();
  const LoadSums::Row& turn =
      sums.before(layout.cuts[pipeline.StageAt(0, pipeline.chunks - 1) + 1]);
  double waiting = total.forward + total.backward - turn.backward -
                   (drains ? 0 : total.deferrable - turn.deferrable);
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    std::array<double, RankLoad::kLevels> busy = {};
    double overhead = 0, update = 0, delay = 0;
    for (int chunk = 0; chunk < pipeline.chunks; ++chunk) {
      const int stage = pipeline.StageAt(rank, chunk);
      const LoadSums::Row& begin = sums.before(layout.cuts[stage]);
      const LoadSums::Row& end = sums.before(layout.cuts[stage + 1]);
      for (size_t i = 0; i < busy.size(); ++i) busy[i] += end.busy[i] - begin.busy[i];
      overhead += passes + wait(rank, stage + 1) + (training ? wait(rank, stage - 1) : 0);
      const double reducing = moving(layout.cuts[stage], 2, &WeightBytes::Kinds::gradients);
      const double gathering = traffic.zero == 3 ? reducing : 0;
      const double exposed =
          gathering + reducing +
          moving(layout.cuts[stage + 1] - 1, 3, &WeightBytes::Kinds::read_backward);
      overhead += exposed;
      if (chunk == 0) delay = drains ? exposed : gathering;
      update += end.update - begin.update;
      if (rank > 0) continue;
      const auto held = static_cast<double>(stages.in_flight[chunk]);
      for (size_t i = 0; i < busy.size(); ++i) {
        load.kept_bytes[i] += held * (end.kept_bytes[i] - begin.kept_bytes[i]);
        if (training && chunk + 1 == pipeline.chunks && end.layers > begin.layers) {
          load.kept_bytes[i] += std::max(end.working_bytes[i], 0.0);
        }
      }
      waiting +=
          (turns - held) * (end.busy[0] - begin.busy[0]) + held * (end.backward - begin.backward);
      load.resident_bytes += end.resident_bytes - begin.resident_bytes;
      load.in_flight += held;
      load.most_in_flight = std::max(load.most_in_flight, held);
      load.forward_seconds += end.forward - begin.forward;
      load.weights.Add(before_[layout.cuts[stage + 1]], 1);
      load.weights.Add(before_[layout.cuts[stage]], -1);
    }
    const LoadSums::Row& begin = sums.before(layout.cuts[rank]);
    const LoadSums::Row& end = sums.before(layout.cuts[rank + 1]);
    for (size_t i = 0; i < busy.size(); ++i) {
      // Under 1F1B, the first rank updates last, and the others may do so meanwhile.
      const double seconds =
          idle[i] + turns * (busy[i] + overhead) + (drains && rank > 0 ? 0 : update);
      if (i == 0 && seconds > load.seconds[0] && layout.most_layers > 0) {
        load.stage_layer_seconds =
            load.layer_seconds * layout.rank_layers[rank] / layout.most_layers;
      }
      load.seconds[i] = std::max(load.seconds[i], seconds);
      idle[i] += delay + (drains ? end.busy[i] - begin.busy[i] : end.forward - begin.forward);
    }
    if (rank == 0) load.own_seconds = load.seconds[0];
  }
  const double chain = drains ? total.busy[0] : total.forward + total.backward - total.deferrable;
  const double least = std::max(chain, training ? waiting : 0);
  load.busiest_seconds = load.seconds[0];
  for (size_t i = 0; i < idle.size(); ++i) {
    load.seconds[i] = std::max({load.seconds[i], least, drains ? total.busy[i] : 0});
  }
  return load;
}

WeightBytes::Kinds LayoutBounds::Local(const WeightBytes& weights, const LayoutSpec& spec,
                                       ZeroChoice choice) const {
  const int zero = choice.zero == 3 && spec.pp > 1 && spec.fsdp2 ? 1 : choice.zero;
  const int64_t sharding_ranks = spec.dp / choice.replicate * spec.cp * spec.tp;
  const auto all = static_cast<double>(sharding_ranks);
  const auto local = [&](double WeightBytes::Kinds::* kind, bool sharded) {
    if (sharded) return (weights.dense.*kind + weights.experts.*kind) / all;
    return weights.dense.*kind / static_cast<double>(spec.tp) +
           weights.experts.*kind / static_cast<double>(spec.ep * spec.expert_tp());
  };
  WeightBytes::Kinds kinds{local(&WeightBytes::Kinds::parameters, zero >= 3),
                           local(&WeightBytes::Kinds::gradients, zero >= 2),
                           local(&WeightBytes::Kinds::state, zero >= 1)};
  // Gradients that are not sharded may be kept wider, beside the module's own shards.
  const auto widen = [&](const WeightBytes::Kinds& own, double ways) {
    const bool sharded = zero > 0 && all > ways;
    double width = spec.fsdp2 ? 1 : job_.cluster.runtime.GradientBytes(sharded) / 2;
    if (sharded && zero == 1 && spec.micro_batches > 1 && job_.cluster.runtime.widens_sums &&
        job_.execution().gradient_type != DType::kBF16) {
      width = std::max(width, 2.0);
    }
    if (zero < 2) kinds.gradients += std::max(width - 1, 0.0) * own.bf16 / ways;
    if (sharded && zero < 3 && RunsAsModule(job_)) kinds.gradients += (3 - zero) * own.bf16 / all;
  };
  widen(weights.dense, static_cast<double>(spec.tp));
  widen(weights.experts, static_cast<double>(spec.ep * spec.expert_tp()));
  // With one micro-batch, FSDP2 has no gradient until the backward pass, and no narrow shard.
  if (spec.fsdp2 && spec.micro_batches == 1) {
    kinds.state = std::max(kinds.state - local(&WeightBytes::Kinds::gradients, zero >= 1), 0.0);
    kinds.gradients = 0;
  }
  return kinds;
}

Traffic LayoutBounds::TrafficOf(const LayoutSpec& spec, int zero, const ConventionalAxes& axes,
                                const MeshTopology& topology) const {
  // So large a buffer has no latency to speak of.
  constexpr double kHuge = 1e16;
  // A few parameters are not reduced along every axis, and narrow weights travel in fewer bytes.
  const double share = job_.execution().recipe == Recipe::kWide ? 0.9 : 0.25;
  if (spec.uneven_batch) return {};
  const auto load = [&](AxisSet group, int64_t ways) -> NetworkLoad {
    if (group == 0) return {};
    // One axis after another, the two networks may share the work.
    const double together = std::has_single_bit(group) || !topology.LeavesNodes(group) ? 1 : 0.5;
    const double seconds = topology.Seconds({CollectiveKind::kReduceScatter, group, kHuge}) /
                           kHuge * together * share / static_cast<double>(ways);
    return topology.LeavesNodes(group) ? NetworkLoad{0, seconds} : NetworkLoad{seconds, 0};
  };
  const AxisSet dense = (axes.dp | axes.cp) & ~axes.replicate;
  const AxisSet experts = (dense | axes.tp) & ~(axes.ep | axes.etp);
  const int64_t expert_ways = spec.ep * spec.expert_tp();
  return {zero == 3 && spec.pp > 1 && spec.fsdp2 ? 1 : zero, load(dense, spec.tp),
          load(experts, expert_ways), load(axes.replicate, spec.tp * axes.mesh.GroupSize(dense)),
          load(axes.replicate, expert_ways * axes.mesh.GroupSize(experts))};
}

double LayoutBounds::LinkSeconds(const LayoutSpec& spec, const Traffic& traffic) const {
  const auto turns = static_cast<double>(spec.micro_batches);
  const std::array passes = {1.0, 2.0, turns + 1, 2 * turns};
  const auto bytes = [&](const WeightBytes::Kinds& own) {
    return passes[traffic.zero] * own.gradients +
           (traffic.zero == 3 ? turns * own.read_backward : 0);
  };
  const WeightBytes& all = before_.back();
  const NetworkLoad load = traffic.dense * bytes(all.dense) + traffic.experts * bytes(all.experts) +
                           traffic.dense_replicas * all.dense.gradients +
                           traffic.expert_replicas * all.experts.gradients;
  return std::max(load.in_node, load.between_nodes) / static_cast<double>(spec.pp);
}

double LayoutBounds::LeastBytes(const LayoutSpec& spec, ZeroChoice choice) const {
  return Total(Local(before_.back(), spec, choice)) / static_cast<double>(spec.pp);
}

Outlook LayoutBounds::OutlookOf(const RankLoad& load, const LayoutSpec& spec,
                                ZeroChoice choice) const {
  const double weights = std::max(Total(Local(load.weights, spec, choice)), load.resident_bytes);
  const double room = job_.memory_limit_bytes - weights;
  Outlook outlook{.weight_bytes = weights};
  for (size_t level = 0; level < levels_.size(); ++level) {
    outlook.bytes = std::min(outlook.bytes, weights + load.kept_bytes[level]);
    if (load.kept_bytes[level] > room) continue;
    outlook.seconds = std::min(outlook.seconds, load.seconds[level]);
  }
  outlook.every_seconds = outlook.seconds;
  const double excess = load.kept_bytes[0] - room;
  if (excess > 0 && mixes_levels() && load.layer_bytes > 0 &&
      load.kept_bytes[levels_.size() - 1] <= room) {
    const double layers = excess / load.layer_bytes;
    const double least = std::max(
        load.seconds[0], load.own_seconds + layers / load.most_in_flight * load.layer_seconds);
    outlook.every_seconds = std::min(outlook.seconds, least);
    outlook.seconds = std::min(
        outlook.seconds,
        std::max(least, load.busiest_seconds + layers / load.in_flight * load.stage_layer_seconds));
  }
  outlook.seed_seconds =
      std::min(outlook.seconds, load.seconds[0] + SecondsToFree(excess, load, spec, choice));
  return outlook;
}

double LayoutBounds::SecondsToFree(double bytes, const RankLoad& load, const LayoutSpec& spec,
                                   ZeroChoice choice) const {
  if (bytes <= 0) return 0;
  const Device& device = job_.cluster.device;
  const WeightBytes::Kinds weights = Local(load.weights, spec, choice);
  const size_t last = levels_.size() - 1;
  // The layer that is running is whole, and so is one on its way to the host.
  double activations = load.kept_bytes[0] - load.kept_bytes[last];
  if (free_offload_.activations) {
    activations = std::max(activations, load.kept_bytes[0] - 3 * load.layer_bytes);
  }
  absl::InlinedVector<Saving, 6> savings;
  const auto add = [&](double saved, double seconds, bool of_activations) {
    if (saved > 0) savings.push_back({saved, std::max(seconds, 0.0), of_activations});
  };
  const auto add_levels = [&](size_t from, size_t to) {
    add(load.kept_bytes[from] - load.kept_bytes[to], load.seconds[to] - load.seconds[from], true);
  };
  if (last == 2) {
    add_levels(0, 1);
    add_levels(1, 2);
  }
  if (savings.size() < 2 || savings[0].rate() > savings[1].rate()) {
    savings.clear();
    add_levels(0, last);
  }
  const auto turns = static_cast<double>(spec.micro_batches);
  const double both_ways = 2 * turns * device.HostLinkSeconds(1);  // For a byte.
  if (free_offload_.activations) {
    const double held = std::max(load.in_flight / static_cast<double>(spec.vpp), 1.0);
    const double hidden = load.forward_seconds / device.HostLinkSeconds(1);
    add(hidden * held, hidden * both_ways * device.overlap_slowdown, true);
    add(load.kept_bytes[0], load.kept_bytes[0] / held * both_ways, true);
  }
  if (free_offload_.optimizer) {
    const double state = std::min(weights.state, device.host_memory_bytes);
    add(state, state * state_seconds_per_byte_, false);
  }
  if (free_offload_.parameters) add(weights.parameters, weights.parameters * both_ways, false);
  std::ranges::sort(savings, {}, &Saving::rate);
  double seconds = 0;
  for (const Saving& saving : savings) {
    const double taken =
        std::min({bytes, saving.bytes, saving.activations ? std::max(activations, 0.0) : bytes});
    seconds += taken * saving.rate();
    activations -= saving.activations ? taken : 0;
    bytes -= taken;
    if (bytes <= 0) return seconds;
  }
  return kInfinity;
}

}  // namespace shardwright
