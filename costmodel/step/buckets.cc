#include "costmodel/step/buckets.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "costmodel/step/block_timer.h"

namespace shardwright {

// A part of a parameter's way, or of its gradient's. The last two happen once a step.
enum class Leg : uint8_t { kGather, kRegather, kReduce, kReduceStored, kStepGather, kStepReduce };
constexpr int kLegs = 6;

static bool GoesBack(Leg leg) {
  return leg == Leg::kReduce || leg == Leg::kReduceStored || leg == Leg::kStepReduce;
}

struct BucketCollectives::Call {
  // Adds the collectives that a parameter has along `path`. Each joins those that are as far along
  // their own paths.
  static void AddPath(const Job& job, const Value& value, const ReshardingPath& path, Leg leg,
                      bool alone, std::vector<Call>& calls) {
    const DType dtype = job.model.tensor(value).type.dtype;
    const bool back = GoesBack(leg);
    int round = 0;
    for (size_t i = 0; i < path.steps.size(); ++i) {
      const std::optional<Collective>& own =
          back ? path.steps[path.steps.size() - 1 - i].backward : path.steps[i].forward;
      if (!own) continue;
      const Collective sent = AsSent(*own, dtype, false, job.cluster.runtime);
      Join({.leg = leg,
            .round = round++,
            .collective = sent,
            // Weights of several types are gathered as bytes.
            .dtype = sent.kind == CollectiveKind::kAllGather ? DType::kF32 : dtype,
            .alone = alone || sent.kind == CollectiveKind::kAllToAll,
            .tensor = value.tensor,
            .largest_bytes = sent.bytes},
           calls);
    }
  }

  static void Join(const Call& call, std::vector<Call>& calls) {
    const auto key = [](const Call& own) {
      return std::tuple(own.leg, own.round, own.collective.kind, own.collective.axes, own.dtype,
                        own.alone);
    };
    const auto like = call.alone ? calls.end() : std::ranges::find(calls, key(call), key);
    if (like == calls.end()) {
      calls.push_back(call);
      return;
    }
    like->collective.bytes += call.collective.bytes;
    like->members += call.members;
    like->seconds += call.seconds;
    if (call.largest_bytes <= like->largest_bytes) return;
    like->tensor = call.tensor;
    like->largest_bytes = call.largest_bytes;
  }

  Leg leg;
  int round;
  Collective collective;
  DType dtype;
  bool alone;
  TensorId tensor;  // The largest.
  double largest_bytes;
  int members = 1;
  double seconds = 0, host_seconds = 0;
};

bool BucketCuts::Fills(int b) {
  for (int at = begin_ + static_cast<int>(joins_.size()); at <= b; ++at) {
    const BlockTrace& own = *traces_[at];
    bytes_ += own.bucketed_bytes();
    joins_.push_back(own.joined_bytes == kInfinity
                         ? Rides(at)
                         : own.bucketed_bytes() > 0 && bytes_ < own.joined_bytes);
    if (!joins_.back()) bytes_ = 0;
  }
  return joins_[b - begin_];
}

void SizeBuckets(const Model& model, const TransfersInForce& transfers,
                 std::vector<BlockTrace>& traces) {
  const bool travels = transfers.by_block && std::ranges::any_of(traces, [](const auto& trace) {
                         return trace.bucketed_bytes() > 0;
                       });
  bool after_layer = false;
  for (size_t b = 0; b < traces.size(); ++b) {
    after_layer |= model.blocks[b].layer;
    const bool rides = !after_layer || (b + 1 < traces.size() && !model.blocks[b + 1].layer);
    traces[b].joined_bytes = travels && rides ? kInfinity : transfers.JoinedBytes();
  }
}

std::vector<int> BucketStarts(const std::vector<BlockTrace>& traces, const Staging& staging) {
  const std::vector<const BlockTrace*> pointers = Pointers(traces);
  const std::vector<int> cuts = staging.Cuts();
  std::vector<int> starts;
  for (size_t stage = 0; stage + 1 < cuts.size(); ++stage) {
    BucketCuts buckets(pointers, cuts[stage], cuts[stage + 1]);
    for (int b = cuts[stage]; b < cuts[stage + 1]; ++b) {
      if (b == cuts[stage] || !buckets.Joins(b - 1)) starts.push_back(b);
    }
  }
  return starts;
}

int FirstKeptBlock(const Job& job, const Staging& staging) {
  const std::vector<Block>& blocks = job.model.blocks;
  int first = static_cast<int>(blocks.size());
  if (staging.pipeline.ranks > 1 || !TransfersInForce(job, staging).by_block) return first;
  do {
    --first;
  } while (first > 0 && !blocks[first].layer);
  return first;
}

void KeepLastWeights(const Job& job, const Staging& staging, ReshardingGraph& reshardings) {
  const Model& model = job.model;
  const int first = FirstKeptBlock(job, staging);
  if (first == std::ssize(model.blocks)) return;
  for (OpId op = model.blocks[first].ops.begin; op < model.op_count(); ++op) {
    for (OperandRead& read : reshardings.reads[op]) {
      HeldValue& held = reshardings.held_values[read.held_value];
      if (!read.saved || model.tensor(model.values[held.value]).role != Role::kParameter) continue;
      if (held.to_held.path == nullptr) {
        read.hop.regathers = false;
      } else if (model.block_of[held.first_reader] >= first) {
        held.to_held.regathers = false;
      }
    }
  }
}

bool IsTiedInPipeline(const Model& model, const Staging& staging, const Value& parameter) {
  return staging.pipeline.ranks > 1 && !parameter.uses.empty() &&
         model.block_of[parameter.uses.front().op] != model.block_of[parameter.uses.back().op];
}

BucketCollectives::Calls BucketCollectives::OfPasses() const {
  const Model& model = job_.model;
  Calls calls(model.blocks.size());
  for (const HeldValue& held : reshardings_.held_values) {
    if (held.readers == 0) continue;
    const Value& value = model.values[held.value];
    if (model.tensor(value).role != Role::kParameter) continue;
    const Use& use = value.uses[0];
    const Hop& hop = value.shared() ? held.to_held : reshardings_.reads[use.op][use.index].hop;
    std::vector<Call>& own = calls[model.block_of[held.first_reader]];
    Call::AddPath(job_, value, *hop.path, Leg::kGather, false, own);
    if (!model.training) continue;
    if (hop.regathers && held.savers > 0) {
      Call::AddPath(job_, value, *hop.path, Leg::kRegather, false,
                    calls[model.block_of[held.last_saver]]);
    }
    if (held.gradients == 0) continue;
    Call::AddPath(job_, value, *hop.path, Leg::kReduce, false, own);
    if (!sharding_.values[held.value].gradient_with_optimizer) continue;
    Call::AddPath(job_, value, *reshardings_.to_stored[held.value], Leg::kReduceStored,
                  IsTiedInPipeline(model, sharding_.staging, value), own);
  }
  Estimate(calls);
  return calls;
}

BucketCollectives::Calls BucketCollectives::OfStep() const {
  const Model& model = job_.model;
  Calls calls(model.blocks.size());
  for (size_t v = 0; v < model.values.size(); ++v) {
    const ReshardingPath* path = reshardings_.to_stored[v];
    const Value& value = model.values[v];
    if (path == nullptr || model.tensor(value).role != Role::kParameter ||
        IsTiedInPipeline(model, sharding_.staging, value)) {
      continue;
    }
    std::vector<Call>& own = calls[value.uses.empty() ? 0 : model.block_of[value.uses[0].op]];
    Call::AddPath(job_, value, *path, Leg::kStepGather, false, own);
    if (sharding_.values[v].gradient_with_optimizer) continue;
    Call::AddPath(job_, value, *path, Leg::kStepReduce, false, own);
  }
  Estimate(calls);
  return calls;
}

// A block that fills only a part of its bucket takes that part of each call.
void BucketCollectives::Estimate(Calls& calls) const {
  const double bucket_bytes = TransfersInForce(job_, sharding_.staging).bucket_bytes;
  const double launch = topology_.host_seconds() * topology_.runtime().collective_launches;
  for (std::vector<Call>& block : calls) {
    std::array<double, kLegs> bytes = {};
    for (const Call& call : block) {
      if (call.round == 0) bytes[static_cast<int>(call.leg)] += call.collective.bytes;
    }
    for (Call& call : block) {
      const double filled = bytes[static_cast<int>(call.leg)] / bucket_bytes;
      const double share = call.alone || filled == 0 ? 1 : std::min(filled, 1.0);
      const Collective& own = call.collective;
      call.seconds = share * topology_.Seconds({own.kind, own.axes, own.bytes / share});
      call.host_seconds =
          launch * ((1 - kBucketMemberShare) * share + kBucketMemberShare * call.members);
    }
  }
}

void BucketCollectives::AddToPasses(std::vector<BlockTrace>& traces) const {
  const Calls calls = OfPasses();
  for (size_t b = 0; b < calls.size(); ++b) {
    for (const Call& call : calls[b]) {
      PassTrace& pass = call.leg == Leg::kGather ? traces[b].forward : traces[b].backward;
      NetworkLoad& load = GoesBack(call.leg) ? pass.reductions : pass.gathers;
      LoadOn(topology_, call.collective.axes, load) += call.seconds;
      pass.AddLaunches(call.host_seconds, true);
    }
  }
}

void BucketCollectives::AddToStep(std::vector<ParameterWork>& work) const {
  const Calls calls = OfStep();
  for (size_t b = 0; b < calls.size(); ++b) {
    for (const Call& call : calls[b]) {
      const bool back = GoesBack(call.leg);
      NetworkLoad& load = back ? work[b].per_step.reductions : work[b].per_step.gathers;
      LoadOn(topology_, call.collective.axes, load) += call.seconds;
      (back ? work[b].backward_host_seconds : work[b].forward_host_seconds) +=
          call.host_seconds / static_cast<double>(job_.model.micro_batches);
    }
  }
}

void BucketCollectives::Count(const std::vector<BlockTrace>& traces,
                              CollectiveCounts& calls) const {
  const Staging& staging = sharding_.staging;
  const std::array both = {OfPasses(), OfStep()};
  std::vector<int> starts = BucketStarts(traces, staging);
  starts.push_back(static_cast<int>(traces.size()));
  for (size_t bucket = 0; bucket + 1 < starts.size(); ++bucket) {
    std::vector<Call> joined;
    for (int b = starts[bucket]; b < starts[bucket + 1]; ++b) {
      for (const Calls& own : both) {
        for (const Call& call : own[b]) Call::Join(call, joined);
      }
    }
    for (const Call& call : joined) {
      int64_t count = call.leg >= Leg::kStepGather ? 1 : job_.model.micro_batches;
      Phase phase = call.leg == Leg::kStepGather ? Phase::kUpdate : Phase::kBackward;
      if (call.leg == Leg::kGather) {
        phase = Phase::kForward;
        count *= RunsForwardTwice(job_.model, staging.pipeline) ? 2 : 1;
      }
      calls.Add({call.collective, phase, call.tensor, staging.stage_of[starts[bucket]], count,
                 call.seconds * static_cast<double>(count), false, job_.execution().overlap.dp});
    }
  }
}

}  // namespace shardwright
