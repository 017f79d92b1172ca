// The tasks of each part of a step: the bodies of TaskGraph's templates, and so the policy by which
// a runtime orders its work. A search spends much of its time here, so all of it is inlined, and a
// sink pays only for the fields of a task that it reads.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "costmodel/step/buckets.h"
#include "costmodel/step/task_graph.h"

namespace shardwright {

// A collective on each of the two networks that has any of `load`. Returns how many.
template <typename Sink>
[[gnu::always_inline]] inline int ListCollectives(const NetworkLoad& load, int block, Turn turn,
                                                  Payload payload, Sink& sink) {
  if (load.in_node > 0) {
    sink.Add({TaskKind::kCollective, Resource::kNodeLinks, block, load.in_node, turn, payload});
  }
  if (load.between_nodes > 0) {
    sink.Add({TaskKind::kCollective, Resource::kNetwork, block, load.between_nodes, turn, payload});
  }
  return (load.in_node > 0 ? 1 : 0) + (load.between_nodes > 0 ? 1 : 0);
}

// What a block needs is fetched while the block before it runs, and what it leaves is reduced or
// offloaded while the block after it runs. So two blocks' weights, and two blocks' gradients, are
// whole at a time. A deeper prefetch fetches more blocks ahead, and the blocks of a bucket travel
// as one.
template <typename Sink, PassKind kKind>
class TaskGraph::PassLister {
 public:
  // `issued` counts the pass's tasks of Turn::kAsync so far, and the new count is returned. Unless
  // it `keeps` them, a forward pass ends by freeing all that it has saved.
  static int List(const TaskGraph& graph, const Pass& pass, bool keeps, int issued, Sink& sink) {
    return PassLister(graph, pass, issued, sink).Walk(keeps);
  }

 private:
  static constexpr bool kForward = kKind == PassKind::kForward;
  static constexpr bool kReturns =
      kKind == PassKind::kBackward || kKind == PassKind::kInputGradient;
  static constexpr bool kReduces =
      kKind == PassKind::kBackward || kKind == PassKind::kWeightGradient;
  static constexpr TaskKind kMain =
      kForward ? TaskKind::kForward
               : (kReturns ? TaskKind::kInputGradient : TaskKind::kWeightGradient);
  static constexpr MemoryKind kLeavingKind =
      kForward ? MemoryKind::kActivations : MemoryKind::kGatheredWeights;
  static constexpr int kRing = 8;  // A power of two.
  static_assert(kRing > kMostPrefetch);

  // A bucket's transfers on their way in, and the blocks of the pass up to its end.
  struct Fetched {
    TaskIds ids;
    int end = 0;
  };
  // Its transfers on their way out, and what they hold.
  struct Left {
    TaskIds ids;
    double bytes = 0;
  };

  PassLister(const TaskGraph& graph, const Pass& pass, int issued, Sink& sink)
      : graph_(graph),
        traces_(graph.traces_),
        device_(graph.job_.cluster.device),
        pass_(pass),
        sink_(sink),
        overlaps_(graph.job_.execution().overlap.dp),
        issued_(issued) {}

  [[gnu::always_inline]] int Walk(bool keeps) {
    const Job& job = graph_.job_;
    const int begin = graph_.cuts_[pass_.stage];
    const int end = graph_.cuts_[pass_.stage + 1];
    const BlockTrace& head = *traces_[begin];
    const double input = head.arriving_bytes + (job.model.training ? head.dropped_bytes : 0);
    // What a stage has sent on stays until its backward pass is over.
    const bool sends = kReturns && end < traces_.size();
    const Buffers sent(MemoryKind::kTemporary, sends ? traces_[end]->arriving_bytes : 0);
    Buffers kept(MemoryKind::kActivations, kKind == PassKind::kWeightGradient ? 0 : input);
    sink_.Add({.kind = kMain,
               .resource = Resource::kHost,
               .seconds = job.cluster.runtime.pass_seconds,
               .makes = kForward ? kept : sent});
    const int count = end - begin;
    const auto at = [&](int i) { return kForward ? begin + i : end - 1 - i; };
    BucketCuts buckets(traces_, begin, end);
    const bool packs = kReduces && job.cluster.runtime.packs_shards && head.joined_bytes > 0;
    std::array<Fetched, kRing> ring = {};
    Left left{{issued_, issued_}}, leaving = left;  // By the bucket two before, and the one before.
    for (int done = 0, fetched = 0, turn = 0, ahead = 0; done < count; ++turn) {
      for (; fetched < count && ahead <= turn + head.prefetch; ++ahead) {
        const int before = issued_;
        do {
          Fetch(at(fetched++));
        } while (fetched < count && buckets.Joins(at(kForward ? fetched - 1 : fetched)));
        ring[ahead & (kRing - 1)] = {{before, issued_}, fetched};
      }
      const Fetched own = ring[turn & (kRing - 1)];
      sink_.Add({.kind = kMain, .after = left.ids, .frees = {kLeavingKind, left.bytes}});
      for (int i = done; !overlaps_ && (kForward || kReturns) && i < own.end; ++i) {
        sink_.Add({.kind = kMain,
                   .makes = {MemoryKind::kGatheredWeights, TraceOf(at(i)).gathered_bytes}});
      }
      for (int i = done; i < own.end; ++i) {
        sink_.Add({.kind = kMain, .block = at(i), .after = own.ids, .after_gathers = kForward});
        Run(at(i));
      }
      if (packs) Pack(at(own.end - 1), at(done) + 1, leaving.bytes);
      left = std::exchange(leaving, {{issued_, issued_}});
      for (; done < own.end; ++done) {
        const int b = at(done);
        const double bytes = Leave(b);
        leaving.bytes += bytes;
        if (kForward && !keeps) kept.Add(traces_[b]->held)[kLeavingKind] -= bytes;
        if (kReduces && pass_.reduction == Reduction::kByBlock) {
          graph_.ListReductions(b, b + 1, sink_);
        }
      }
      leaving.ids.end = issued_;
    }
    Buffers frees(kLeavingKind, left.bytes + leaving.bytes);
    if (!kForward || !keeps) frees.Add(kept).Add(sent);
    sink_.Add({.kind = kMain, .after = {left.ids.begin, issued_}, .frees = frees});
    return issued_;
  }

  const PassTrace& TraceOf(int b) const {
    return kForward ? traces_[b]->forward : traces_[b]->backward;
  }

  [[gnu::always_inline]] void Issue(const NetworkLoad& load, int b, Payload payload) {
    issued_ += ListCollectives(load, b, Turn::kAsync, payload, sink_);
  }

  [[gnu::always_inline]] void Copy(int b, double bytes, Payload payload) {
    if (bytes <= 0) return;
    sink_.Add({TaskKind::kCopy, Resource::kHostLink, b, device_.HostLinkSeconds(bytes),
               Turn::kAsync, payload});
    ++issued_;
  }

  [[gnu::always_inline]] void Fetch(int b) {
    if (!kForward && !kReturns) return;
    Buffers filled(MemoryKind::kGatheredWeights, overlaps_ ? TraceOf(b).gathered_bytes : 0);
    if (kReturns) filled[MemoryKind::kActivations] = traces_[b]->offloaded_bytes;
    sink_.Add({.kind = kMain, .makes = filled});
    Copy(b, TraceOf(b).copied_bytes, Payload::kWeights);
    if (kReturns) Copy(b, traces_[b]->offloaded_bytes, Payload::kActivations);
    if (overlaps_) Issue(TraceOf(b).gathers, b, Payload::kWeights);
  }

  // A bucket's gradients are copied into one buffer, once the bucket before has freed its `room`.
  // A reduce-scatter makes another for their shards.
  [[gnu::always_inline]] void Pack(int begin, int end, double room) {
    double bytes = -room;
    for (int b = begin; b < end; ++b) {
      const double whole = traces_[b]->backward.unreduced_bytes;
      const double shards = traces_[b]->per_step.resident[MemoryKind::kGradients];
      bytes += std::max(whole + (shards < whole ? shards : 0), traces_[b]->per_step.reduced_bytes);
    }
    if (bytes <= 0) return;
    const MemoryByKind buffer(MemoryKind::kGatheredWeights, bytes);
    sink_.Add({.kind = kMain, .block = begin, .holds = &buffer});
  }

  // Returns the bytes that stay until its transfers are done.
  [[gnu::always_inline]] double Leave(int b) {
    if (kForward) {
      Copy(b, traces_[b]->offloaded_bytes, Payload::kActivations);
      return traces_[b]->offloaded_bytes;
    }
    if (!kReduces) return 0;
    if (overlaps_) {
      Issue(TraceOf(b).reductions, b, Payload::kGradients);
      return TraceOf(b).unreduced_bytes;
    }
    ListCollectives(TraceOf(b).reductions, b, Turn::kBlocking, Payload::kGradients, sink_);
    sink_.Add({.kind = kMain, .frees = {MemoryKind::kGatheredWeights, TraceOf(b).unreduced_bytes}});
    return 0;
  }

  [[gnu::always_inline]] void Run(int b) {
    const BlockTrace& block = *traces_[b];
    const PassTrace& own = TraceOf(b);
    const Buffers deferred(MemoryKind::kActivations, block.deferred_bytes);
    Buffers gradients(MemoryKind::kGatheredWeights, own.unreduced_bytes);
    gradients[MemoryKind::kGradients] = block.per_step.late_gradient_bytes;
    if (kKind == PassKind::kWeightGradient) {
      const MemoryByKind both = MemoryByKind(deferred).Add(gradients);
      sink_.Add({.kind = kMain,
                 .block = b,
                 .seconds = own.weight_gradient_seconds,
                 .frees = deferred,
                 .holds = &both,
                 .makes = gradients});
      return;
    }
    if (!overlaps_) ListCollectives(own.gathers, b, Turn::kBlocking, Payload::kWeights, sink_);
    const NetworkLoad inside = pass_.alone ? own.inside : own.inside + own.paired;
    const NetworkLoad blocking = pass_.alone ? own.blocking + own.paired : own.blocking;
    ListCollectives(inside, b, Turn::kInside, Payload::kActivations, sink_);
    if (!kForward) sink_.Add({TaskKind::kRecompute, Resource::kCompute, b, own.recompute_seconds});
    const double contention = device_.overlap_slowdown * inside.total();
    const double busy = own.compute_seconds + contention + blocking.total();
    // Weights' gradients that wait give the host no time to get ahead in.
    const double waiting = kKind == PassKind::kInputGradient ? own.weight_gradient_seconds : 0;
    const double stall = std::max(own.host_seconds - (busy - waiting), 0.0);
    Buffers frees(MemoryKind::kGatheredWeights, own.gathered_bytes);
    if (!kForward) frees.Add(block.held);
    sink_.Add({.kind = kMain,
               .block = b,
               .seconds = own.compute_seconds - own.recompute_seconds -
                          own.weight_gradient_seconds + contention + stall,
               .stall_seconds = stall,
               .contention_seconds = contention,
               .frees = frees,
               .holds = &own.peak,
               .makes = kForward ? Buffers(block.held) : (kReduces ? gradients : deferred)});
    ListCollectives(blocking, b, Turn::kBlocking, Payload::kActivations, sink_);
    if (!kReduces) return;
    sink_.Add({TaskKind::kWeightGradient, Resource::kCompute, b, own.weight_gradient_seconds});
  }

  const TaskGraph& graph_;
  const Traces traces_;
  const Device& device_;
  const Pass pass_;
  Sink& sink_;
  const bool overlaps_;
  int issued_;
};

template <typename Sink>
void TaskGraph::ListStart(int rank, const PerStepWork& work, Sink& sink) const {
  Buffers lasting(work.resident);
  lasting[MemoryKind::kActivations] += traces_[0]->common_bytes;
  lasting[MemoryKind::kGradients] -= work.late_gradient_bytes;
  lasting[MemoryKind::kTemporary] += MessageBytes(rank);
  sink.Add({.kind = TaskKind::kForward, .makes = lasting});
  if (job_.execution().overlap.dp) return;
  ListCollectives(work.gathers, -1, Turn::kBlocking, Payload::kWeights, sink);
}

template <typename Sink>
void TaskGraph::ListGathers(int rank, Sink& sink) const {
  for (int chunk = 0; job_.execution().overlap.dp && chunk < pipeline_.chunks; ++chunk) {
    const int stage = pipeline_.StageAt(rank, chunk);
    BucketCuts buckets(traces_, cuts_[stage], cuts_[stage + 1]);
    // The first block of a bucket waits for all of it.
    for (int b = cuts_[stage], first = b; b < cuts_[stage + 1]; ++b) {
      ListCollectives(LoadOf(b, &PerStepWork::gathers), first, Turn::kSpare, Payload::kWeights,
                      sink);
      if (!buckets.Joins(b)) first = b + 1;
    }
  }
}

template <typename Sink>
void TaskGraph::ListReductions(int begin, int end, Sink& sink) const {
  for (int b = end - 1; job_.execution().overlap.dp && b >= begin; --b) {
    ListCollectives(LoadOf(b, &PerStepWork::reductions), b, Turn::kSpare, Payload::kGradients,
                    sink);
  }
}

template <typename Sink>
void TaskGraph::ListPass(const Pass& pass, Sink& sink) const {
  using enum PassKind;
  if (pass.kind == kForward) {
    using Forward = PassLister<Sink, kForward>;
    const int issued = forward_twice_ ? Forward::List(*this, pass, false, 0, sink) : 0;
    Forward::List(*this, pass, job_.model.training, issued, sink);
  } else if (pass.kind == kBackward) {
    PassLister<Sink, kBackward>::List(*this, pass, false, 0, sink);
  } else if (pass.kind == kInputGradient) {
    PassLister<Sink, kInputGradient>::List(*this, pass, false, 0, sink);
  } else {
    PassLister<Sink, kWeightGradient>::List(*this, pass, false, 0, sink);
  }
  if (pass.reduction < Reduction::kAfterwards) return;
  const int stage = pass.stage + (pass.reduction == Reduction::kAfterwards ? 0 : pipeline_.ranks);
  ListReductions(cuts_[stage], cuts_[stage + 1], sink);
}

template <typename Sink>
void TaskGraph::ListFinish(const PerStepWork& work, Sink& sink) const {
  NetworkLoad load = work.update_collectives;
  if (!job_.execution().overlap.dp) load = load + work.reductions;
  ListCollectives(load, -1, Turn::kBlocking, Payload::kGradients, sink);
  if (pipeline_.ranks == 1 || !job_.model.graph.outputs_like_inputs) return;
  sink.Add(
      {TaskKind::kCollective, Resource::kPipelineLink, -1, job_.cluster.device.hand_over_seconds});
}

template <typename Sink>
void TaskGraph::ListUpdate(int rank, const PerStepWork& work, Sink& sink) const {
  const auto copy = [&](double bytes, Payload payload) {
    sink.Add({TaskKind::kCopy, Resource::kHostLink, -1, job_.cluster.device.HostLinkSeconds(bytes),
              Turn::kBlocking, payload});
  };
  const MemoryByKind scratch(MemoryKind::kTemporary, work.update_scratch_bytes);
  copy(work.copied_gradient_bytes, Payload::kGradients);
  sink.Add({TaskKind::kUpdate, Resource::kHost, -1, work.host_update_seconds});
  sink.Add({.kind = TaskKind::kUpdate,
            .seconds = work.update_seconds,
            .frees = {MemoryKind::kTemporary, MessageBytes(rank)},
            .holds = &scratch});
  copy(work.copied_weight_bytes, Payload::kWeights);
}

}  // namespace shardwright
