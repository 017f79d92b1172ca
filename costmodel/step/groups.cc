#include "costmodel/step/groups.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "base/status.h"
#include "costmodel/step/legality.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/tracer.h"

namespace shardwright {
namespace {

// One group, traced on its own devices.
struct TracedGroup {
  TracedGroup(const ClusterPart& part, Optimizer optimizer, const DeviceGroup& group)
      : cluster(SubCluster(part.cluster, group.devices.first, group.devices.count)),
        job{*group.model, cluster, optimizer, part.memory_limit_bytes},
        pipeline(group.sharding.staging.pipeline),
        cuts(group.sharding.staging.Cuts()) {}

  TaskGraph Graph() const { return {job, traces, pipeline, cuts}; }

  Cluster cluster;
  Job job;
  Pipeline pipeline;
  std::vector<int> cuts;
  int first_rank = 0;
  CollectiveCounts calls;
  std::vector<BlockTrace> blocks;
  std::vector<const BlockTrace*> traces;
};

// What the fullest rank has of the gradients, as they are sent, times the group's devices.
double GroupGradientBytes(const Job& job, const DeviceGroup& group) {
  const Sharding& sharding = group.sharding;
  std::vector<double> by_rank(group.ranks);
  for (size_t v = 0; job.model.training && v < job.model.values.size(); ++v) {
    const Value& value = job.model.values[v];
    const Tensor& tensor = job.model.tensor(value);
    if (tensor.role != Role::kParameter || !value.gradient || value.uses.empty()) continue;
    const Collective sum{CollectiveKind::kAllReduce, 0,
                         LocalBytes(sharding.values[v].optimizer, tensor.type, sharding.mesh)};
    const int stage = sharding.staging.stage_of[job.model.block_of[value.uses[0].op]];
    by_rank[sharding.staging.pipeline.RankOf(stage)] +=
        AsSent(sum, tensor.type.dtype, false, job.cluster.runtime).bytes;
  }
  return std::ranges::max(by_rank) * static_cast<double>(group.devices.count);
}

// Of those of a module's inputs that have the batch.
double WholeInputBytes(const Model& model) {
  double bytes = 0;
  for (const Tensor& tensor : model.graph.tensors) {
    if (model.graph.outputs_like_inputs && tensor.batched()) bytes += tensor.type.bytes();
  }
  return bytes * static_cast<double>(model.batch_parts);
}

bool OffloadsState(const DeviceGroup& group, int block) {
  const std::vector<BlockOffload>& offload = group.sharding.staging.offload;
  return block < std::ssize(offload) && (offload[block].optimizer || offload[block].parameters);
}

// The longest that a rank takes once its gradients are whole.
double SecondsAfterGradients(const TracedGroup& group) {
  double longest = 0;
  for (int rank = 0; rank < group.pipeline.ranks; ++rank) {
    const PerStepWork work = group.Graph().PerStepOf(rank);
    const double copied = work.copied_gradient_bytes + work.copied_weight_bytes;
    longest = std::max(longest, work.update_seconds + work.host_update_seconds +
                                    group.cluster.device.HostLinkSeconds(copied));
  }
  return longest;
}

class GroupedStep {
 public:
  GroupedStep(ClusterParts parts, Grouping grouping, absl::Span<const DeviceGroup> groups)
      : parts_(parts), chained_(grouping == Grouping::kStages), groups_(groups) {}

  absl::Status Trace(Optimizer optimizer) {
    std::vector<DeviceRange> ranks;
    double devices = 0;
    for (const DeviceGroup& group : groups_) devices += static_cast<double>(group.devices.count);
    for (const DeviceGroup& group : groups_) {
      SW_RETURN_IF_ERROR(CheckMesh(group.sharding.mesh.sizes, group.devices.count / group.ranks));
      SW_RETURN_IF_ERROR(CheckLegal(*group.model, group.sharding));
      TracedGroup& own = traced_.emplace_back(parts_[group.devices.part], optimizer, group);
      SW_ASSIGN_OR_RETURN(own.blocks,
                          Tracer(own.job, group.sharding).Play(group.sharding, &own.calls));
      // Each rank of a module is fed rows of its own, and keeps those beside its group's.
      const double fed =
          WholeInputBytes(*group.model) / (group.model->gathers_results ? 1 : devices);
      for (BlockTrace& block : own.blocks) block.common_bytes += std::ceil(fed);
      own.traces = Pointers(own.blocks);
      if (!chained_) continue;
      own.first_rank = static_cast<int>(ranks.size());
      AddRanks(group.devices, group.ranks, ranks);
      for (int i = 0; i < group.ranks; ++i) ranks_.graphs.push_back(own.Graph());
    }
    for (size_t g = 0; g < groups_.size(); ++g) {
      const int wanted = chained_ ? static_cast<int>(ranks.size()) : groups_[g].ranks;
      if (traced_[g].pipeline.ranks != wanted) {
        return BadInput("the pipeline has ", traced_[g].pipeline.ranks,
                        " ranks, but its groups' layouts have ", wanted);
      }
    }
    AddInputTransfers(devices);
    AddWaitingGradients();
    if (chained_) {
      ranks_.send = SendsAmong(parts_, std::move(ranks), traced_[0].pipeline);
    } else {
      AddGradientExchange();
    }
    return absl::OkStatus();
  }

  std::vector<Evaluation> Evaluations() && {
    std::vector<Evaluation> all;
    double step = 0;
    for (size_t g = 0; g < groups_.size(); ++g) {
      TracedGroup& own = traced_[g];
      const Timeline timeline = TimelineOf(g);
      Evaluation& result =
          all.emplace_back(EvaluateRanks(own.Graph(), timeline, own.first_rank, groups_[g].ranks));
      result.collectives = std::move(own.calls).Take();
      if (chained_) KeepOwnCollectives(g, timeline, result.collectives);
      step = std::max(step, result.step_seconds());
    }
    for (Evaluation& each : all) each.exposed_seconds += step - each.step_seconds();
    return all;
  }

  StepEvents Events(size_t g, int64_t most) const {
    return ListEventsOf(traced_[g].Graph(), TimelineOf(g), traced_[g].first_rank, groups_[g].ranks,
                        most);
  }

 private:
  Timeline TimelineOf(size_t g) const {
    return chained_ ? Timeline(ranks_) : Timeline(traced_[g].Graph());
  }

  // Each call of a module brings a group the rows that the other groups' ranks were fed.
  void AddInputTransfers(double devices) {
    for (size_t g = 0; g < groups_.size(); ++g) {
      TracedGroup& own = traced_[g];
      const Model& model = own.job.model;
      const double bytes = WholeInputBytes(model) * static_cast<double>(model.micro_batches) /
                           static_cast<double>(model.batch_parts);
      double seconds = 0;
      for (size_t other = 0; bytes > 0 && other < groups_.size(); ++other) {
        if (other == g) continue;
        const DeviceRange& from = groups_[other].devices;
        const double part = bytes * static_cast<double>(from.count) / devices;
        seconds += TransferBetween(parts_, from, groups_[g].devices, part).seconds;
      }
      for (int rank = own.first_rank; rank < own.first_rank + groups_[g].ranks; ++rank) {
        own.blocks[own.cuts[rank]].per_step.update_collectives.between_nodes += seconds;
      }
    }
  }

  // While a loop accumulates, Plan.apply has a gradient wait on the host if any group offloads its
  // parameter. A group that does so itself has counted that.
  void AddWaitingGradients() {
    for (size_t g = 0; g < groups_.size(); ++g) {
      TracedGroup& own = traced_[g];
      const Model& model = own.job.model;
      if (!model.training || !RunsAsModule(own.job)) continue;
      const Sharding& sharding = groups_[g].sharding;
      for (size_t v = 0; v < model.values.size(); ++v) {
        const Value& value = model.values[v];
        const Tensor& tensor = model.tensor(value);
        if (tensor.role != Role::kParameter || !value.gradient || value.uses.empty()) continue;
        const int block = model.block_of[value.uses[0].op];
        const auto offloads = [&](const DeviceGroup& group) { return OffloadsState(group, block); };
        if (offloads(groups_[g]) || std::ranges::none_of(groups_, offloads)) continue;
        const double bytes = LocalBytes(sharding.values[v].optimizer, tensor.type, sharding.mesh);
        const double widening = 1.0 * DTypeBytes(DType::kF32) / DTypeBytes(tensor.type.dtype);
        own.blocks[block].per_step.host_bytes += bytes * std::max(widening, 1.0);
      }
    }
  }

  // A ring all-reduce among the groups, which starts when the last is ready. Nothing hides it.
  void AddGradientExchange() {
    double bytes = 0;
    std::vector<double> ready;
    for (size_t g = 0; g < groups_.size(); ++g) {
      bytes = std::max(bytes, GroupGradientBytes(traced_[g].job, groups_[g]));
      ready.push_back(TimelineOf(g).Seconds() - SecondsAfterGradients(traced_[g]));
    }
    if (bytes == 0) return;
    const auto count = static_cast<double>(groups_.size());
    double turn = 0;
    for (size_t g = 0; g < groups_.size(); ++g) {
      const DeviceRange& next = groups_[(g + 1) % groups_.size()].devices;
      turn =
          std::max(turn, TransferBetween(parts_, groups_[g].devices, next, bytes / count).seconds);
    }
    const double end = std::ranges::max(ready) + 2 * (count - 1) * turn;
    for (size_t g = 0; g < groups_.size(); ++g) {
      TracedGroup& own = traced_[g];
      for (int rank = 0; rank < own.pipeline.ranks; ++rank) {
        own.blocks[own.cuts[rank]].per_step.update_collectives.between_nodes += end - ready[g];
      }
      own.traces = Pointers(own.blocks);
    }
  }

  // The tracer has listed those of every stage, and timed the sends on the group's own links.
  void KeepOwnCollectives(size_t g, const Timeline& timeline,
                          std::vector<CollectiveCalls>& calls) const {
    const TracedGroup& own = traced_[g];
    std::erase_if(calls, [&](const CollectiveCalls& each) {
      const int rank = own.pipeline.RankOf(each.stage) - own.first_rank;
      return rank < 0 || rank >= groups_[g].ranks;
    });
    for (CollectiveCalls& each : calls) {
      if (each.collective.axes != 0) continue;
      const bool backward = each.phase == Phase::kBackward;
      if (each.collective.kind != CollectiveKind::kSendRecv) {
        each.seconds = timeline.TiedSecondsOf(own.pipeline.RankOf(each.stage));
        continue;
      }
      const BlockTrace& head = own.blocks[own.cuts[each.stage + (backward ? 0 : 1)]];
      const double all =
          (backward ? head.returning_bytes : head.arriving_bytes) * head.sent_share();
      each.seconds = timeline.SendSecondsOf(each.stage, backward) *
                     static_cast<double>(each.count) * each.collective.bytes / all;
    }
  }

  ClusterParts parts_;
  bool chained_;
  absl::Span<const DeviceGroup> groups_;
  std::deque<TracedGroup> traced_;
  UnlikeRanks ranks_;
};

}  // namespace

SendTime TransferBetween(ClusterParts parts, const DeviceRange& from, const DeviceRange& to,
                         double bytes, int senders) {
  if (from.part == to.part) {
    const Cluster& cluster = parts[from.part].cluster;
    const int64_t last = std::max(from.first + from.count, to.first + to.count) - 1;
    return {SendSeconds(cluster, static_cast<int>(cluster.devices()),
                        static_cast<int>(std::min(from.first, to.first)), static_cast<int>(last),
                        bytes / static_cast<double>(std::min(from.count, to.count)))};
  }
  SendTime transfer;
  for (const DeviceRange* end : {&from, &to}) {
    const ClusterPart& part = parts[end->part];
    const auto count = static_cast<double>(end->count);
    Link link = part.uplink;
    link.bytes_per_second =
        std::min(link.bytes_per_second, part.shared_bytes_per_second / (senders * count));
    Cluster pair{part.cluster.device, {{"node", 1, link}, {"uplink", 2, link}}};
    pair.device.nvlink_domain = 0;
    pair.runtime = part.cluster.runtime;
    const double seconds = SendSeconds(pair, 2, 0, 1, bytes / count);
    transfer.seconds = std::max(transfer.seconds, seconds);
    transfer.queued_seconds =
        std::max(transfer.queued_seconds, seconds - SendSeconds(pair, 2, 0, 1, 0));
  }
  return transfer;
}

UnlikeRanks::Send SendsAmong(ClusterParts parts, std::vector<DeviceRange> ranks,
                             const Pipeline& pipeline) {
  // A part has two ends to send from if the pipeline wraps round, or runs through more parts.
  const int senders = (pipeline.chunks > 1 && !IsV(pipeline.schedule)) || parts.size() > 2 ? 2 : 1;
  return [parts, senders, ranks = std::move(ranks)](int from, int to, double sent,
                                                    double received) {
    const double bytes = std::max(sent * static_cast<double>(ranks[from].count),
                                  received * static_cast<double>(ranks[to].count));
    return bytes > 0 ? TransferBetween(parts, ranks[from], ranks[to], bytes, senders) : SendTime{};
  };
}

void AddRanks(const DeviceRange& devices, int count, std::vector<DeviceRange>& ranks) {
  const int64_t each = devices.count / count;
  for (int i = 0; i < count; ++i) ranks.push_back({devices.part, devices.first + i * each, each});
}

absl::StatusOr<std::vector<Evaluation>> EvaluateGroups(ClusterParts parts, Optimizer optimizer,
                                                       Grouping grouping,
                                                       absl::Span<const DeviceGroup> groups) {
  GroupedStep step(parts, grouping, groups);
  SW_RETURN_IF_ERROR(step.Trace(optimizer));
  return std::move(step).Evaluations();
}

absl::StatusOr<StepEvents> ListGroupEvents(ClusterParts parts, Optimizer optimizer,
                                           Grouping grouping, absl::Span<const DeviceGroup> groups,
                                           size_t shown, int64_t most) {
  GroupedStep step(parts, grouping, groups);
  SW_RETURN_IF_ERROR(step.Trace(optimizer));
  return step.Events(shown, most);
}

}  // namespace shardwright
