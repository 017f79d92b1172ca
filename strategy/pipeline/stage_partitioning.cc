#include "strategy/pipeline/stage_partitioning.h"

#include <algorithm>
#include <list>

#include "base/status.h"
#include "costmodel/step/module_storage.h"
#include "costmodel/step/tracer.h"
#include "strategy/baselines/conventional.h"
#include "strategy/space/savers.h"
#include "strategy/space/workload.h"

namespace shardwright {
namespace {

constexpr double kWorkPerTracedOp = 2e4;
// With less offload, cuts that come this near to the best plan are searched on.
constexpr double kWorthSearching = 0.01;
constexpr double kRounding = 1e-9;

// The traces of a sharding's blocks, as far as they have been asked for.
class BlockTraces {
 public:
  BlockTraces(const Job& job, const Model& whole, const FoldedModel* folded, Sharding sharding)
      : job_(job),
        whole_(whole),
        folded_(folded),
        sharding_(std::move(sharding)),
        tracer_(job, sharding_) {
    sharding_.staging.offload.clear();
  }

  double work() const { return work_; }
  // By block of the whole model.
  const std::vector<const BlockTrace*>& At(Recompute level) const { return pointers_.at(level); }

  // Of every block that has anything to run again, or with `layers_only` of every layer.
  absl::Status Trace(Recompute level, bool layers_only) {
    const Model& model = job_.model;
    std::vector<Recompute>& levels = sharding_.staging.recompute;
    levels = layers_only ? RecomputeLayers(model, level) : std::vector(model.blocks.size(), level);
    const bool first = traces_.empty();
    SW_ASSIGN_OR_RETURN(traces_.emplace_back(),
                        tracer_.Play(sharding_, first ? ShardingChange::kAnything
                                                      : ShardingChange::kRecomputation));
    work_ += kWorkPerTracedOp * model.op_count();
    std::vector<const BlockTrace*> own = Pointers(traces_.back());
    for (size_t b = 0; !first && b < own.size(); ++b) {
      if (levels[b] != level) own[b] = nullptr;
    }
    std::vector<const BlockTrace*>& pointers = pointers_[level] = own;
    if (folded_ == nullptr) return absl::OkStatus();
    pointers.clear();
    for (const int block : folded_->representative) pointers.push_back(own[block]);
    return absl::OkStatus();
  }

  // The optimizer's state alone, and with the parameters. They are worked out once for like blocks.
  void TraceState(const Offload& kinds) {
    const std::vector<const BlockTrace*>& pointers = pointers_.begin()->second;
    const auto index = [&](const BlockTrace* trace) { return trace - traces_.front().data(); };
    std::vector<bool> wanted(traces_.front().size());
    for (const BlockTrace* trace : pointers) wanted[index(trace)] = true;
    for (const bool parameters : {false, true}) {
      if (!(parameters ? kinds.parameters : kinds.optimizer)) continue;
      const BlockOffload state{0, kinds.optimizer, parameters};
      const std::vector<ParameterWork>& work =
          states_.emplace_back(tracer_.WorkWith(sharding_, state, wanted));
      std::vector<const ParameterWork*> by_block;
      by_block.reserve(pointers.size());
      for (const BlockTrace* trace : pointers) by_block.push_back(&work[index(trace)]);
      offload_.states.emplace_back(state, std::move(by_block));
    }
  }

  RecomputeOptions Options(const Offload& kinds) const {
    OffloadOptions offload;
    if (kinds.optimizer || kinds.parameters) offload = offload_;
    for (size_t b = 0; kinds.activations && b < whole_.blocks.size(); ++b) {
      offload.activations.push_back(whole_.blocks[b].layer);
    }
    return {job_, pointers_, offload};
  }

 private:
  const Job& job_;
  const Model& whole_;
  const FoldedModel* folded_;
  Sharding sharding_;
  Tracer tracer_;
  std::list<std::vector<BlockTrace>> traces_;
  std::map<Recompute, std::vector<const BlockTrace*>> pointers_;
  std::list<std::vector<ParameterWork>> states_;
  OffloadOptions offload_;
  double work_ = 0;
};

bool FitsAsItIs(const Job& job, Traces traces, const Staging& staging) {
  const std::vector<int> cuts = staging.Cuts();
  const TaskGraph graph(job, traces, staging.pipeline, cuts);
  for (int rank = 0; rank < staging.pipeline.ranks; ++rank) {
    if (PeakTracker(graph, rank).Bytes() > job.memory_limit_bytes) return false;
  }
  return true;
}

// With the given cuts, if they are those of this model and pipeline.
Staging StartOf(const Model& whole, const Staging& given) {
  const bool suits = given.stage_of.size() == whole.blocks.size() &&
                     given.stage_of.back() + 1 == given.pipeline.stages();
  return suits ? given : EvenStaging(whole, given.pipeline);
}

bool HasMore(const Staging& staging, const Offload& kinds) {
  return std::ranges::any_of(staging.offload, [&](const BlockOffload& own) {
    return own.optimizer || own.parameters || (own.activations > 0 && !kinds.activations);
  });
}

class Partitioner {
 public:
  Partitioner(const Job& job, const Model& whole, const FoldedModel* folded, Sharding sharding,
              const Choices& fixed, const StopCheck& should_stop)
      : job_(job),
        savers_(FreeSavers(job, fixed)),
        start_(StartOf(whole, sharding.staging)),
        should_stop_(should_stop),
        traces_(job, whole, folded, std::move(sharding)) {}

  absl::StatusOr<StagePartition> Run(double gap) && {
    SW_RETURN_IF_ERROR(traces_.Trace(savers_.levels[0], /*layers_only=*/true));
    std::optional<StagePartition> best = WithRoomToSpare();
    if (!best) {
      SW_RETURN_IF_ERROR(TraceLevels());
      best = WithSavers(gap);
    }
    best->work = work_ + traces_.work();
    return *std::move(best);
  }

  absl::StatusOr<StagePartition> RunRoughly(const Staging& start) && {
    start_ = start;
    SW_RETURN_IF_ERROR(traces_.Trace(savers_.levels[0], /*layers_only=*/true));
    if (FitsAsItIs(job_, traces_.At(savers_.levels[0]), start_)) {
      return ChooseGreedily(job_, traces_.Options({}), start_);
    }
    SW_RETURN_IF_ERROR(TraceLevels());
    traces_.TraceState(savers_.offload);
    return ChooseGreedily(job_, traces_.Options(savers_.offload), start_);
  }

 private:
  StagePartition Partition(const Job& job, const Offload& kinds, const Staging& start,
                           double cutoff = kInfinity) {
    StagePartition result =
        PartitionStages(job, traces_.Options(kinds), start, should_stop_, cutoff);
    work_ += result.work;
    return result;
  }

  std::optional<StagePartition> WithRoomToSpare() {
    const Traces traces = traces_.At(savers_.levels[0]);
    // Where all activations must be offloaded, recomputing some may be quicker. The host may be
    // full.
    if (job_.execution().offload != Offload{} || !FitsAsItIs(job_, traces, start_)) {
      return std::nullopt;
    }
    Job unlimited = job_;
    unlimited.memory_limit_bytes = kInfinity;
    StagePartition result = Partition(unlimited, {}, start_);
    if (result.staging.stage_of == start_.stage_of || FitsAsItIs(job_, traces, result.staging)) {
      return result;
    }
    return std::nullopt;
  }

  absl::Status TraceLevels() {
    for (const Recompute level : absl::MakeConstSpan(savers_.levels).subspan(1)) {
      const auto reruns = [&](const Block& block) {
        return PicksOperators(level) ? block.layer : !block.RerunsAt(level).empty();
      };
      if (std::ranges::none_of(job_.model.blocks, reruns)) continue;
      SW_RETURN_IF_ERROR(traces_.Trace(level, /*layers_only=*/PicksOperators(level)));
      // Norms and activation functions cost a fraction of what any product does for each byte. But
      // other cuts may need more than these.
      if (!Includes(level, Recompute::kLayerNorm) || Includes(level, Recompute::kMlp) ||
          start_.pipeline.ranks > 1) {
        continue;
      }
      std::vector<const BlockTrace*> all = traces_.At(level);
      for (size_t b = 0; b < all.size(); ++b) {
        if (all[b] == nullptr) all[b] = traces_.At(Recompute::kNone)[b];
      }
      if (job_.execution().offload == Offload{} && FitsAsItIs(job_, all, start_)) break;
    }
    return absl::OkStatus();
  }

  StagePartition WithSavers(double gap) {
    traces_.TraceState(savers_.offload);
    StagePartition best = Partition(job_, savers_.offload, start_);
    for (const Offload& kinds : {Offload{.activations = savers_.offload.activations}, Offload{}}) {
      if (best.excess_bytes > 0 || !HasMore(best.staging, kinds)) continue;
      const bool runs = !RunsAsModule(job_) || !HasMore(best.staging, {.activations = true});
      const double most = best.seconds * (runs ? 1 + kRounding : 1 + gap);
      StagePartition other = Partition(job_, kinds, best.staging, most * (1 + kWorthSearching));
      if (other.excess_bytes == 0 && other.seconds <= most) best = std::move(other);
    }
    return best;
  }

  const Job& job_;
  Savers savers_;
  Staging start_;
  const StopCheck& should_stop_;
  BlockTraces traces_;
  double work_ = 0;
};

}  // namespace

absl::StatusOr<StagePartition> PartitionSharding(const Job& job, const Model& whole,
                                                 const FoldedModel* folded, Sharding sharding,
                                                 const Choices& fixed, const StopCheck& should_stop,
                                                 double gap) {
  const Transfers transfers = sharding.staging.transfers;
  SW_ASSIGN_OR_RETURN(
      StagePartition result,
      Partitioner(job, whole, folded, std::move(sharding), fixed, should_stop).Run(gap));
  result.staging.transfers = transfers;
  if (fixed.recompute) {
    result.staging.recompute = RecomputeLayers(whole, fixed.OrDefaults().recompute);
  }
  return result;
}

absl::StatusOr<StagePartition> RoughPartition(const Job& job, const Model& whole,
                                              const FoldedModel& folded, Sharding sharding,
                                              const Staging& start, const Choices& fixed) {
  const StopCheck never = NeverStop;
  return Partitioner(job, whole, &folded, std::move(sharding), fixed, never).RunRoughly(start);
}

Staging EvenStaging(const Model& model, const Pipeline& pipeline) {
  Staging staging{pipeline, {}, std::vector<Recompute>(model.blocks.size())};
  const int stages = pipeline.stages();
  if (stages <= MostEvenStages(model)) {
    staging.SetCuts(EvenCuts(model, stages));
    return staging;
  }
  for (int64_t b = 0; b < std::ssize(model.blocks); ++b) {
    staging.stage_of.push_back(static_cast<int>(b * stages / std::ssize(model.blocks)));
  }
  return staging;
}

}  // namespace shardwright
