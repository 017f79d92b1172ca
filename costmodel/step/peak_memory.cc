#include "costmodel/step/peak_memory.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "costmodel/step/module_storage.h"

namespace shardwright {
namespace {

using enum MemoryKind;

constexpr int kMessagesUnderWay = 4;  // For each stage: two that leave, and one from either side.

struct Top {
  MemoryByKind bytes;
  double total = -kInfinity;
  int block = 0;
};

// What one micro-batch takes on one stage.
struct StageMemory {
  MemoryByKind held;
  double held_total = 0;
  Top forward, backward;
};

// `visit` is given each block's fullest moments, forward and backward.
template <typename Visit>
StageMemory MemoryOf(const Job& job, Traces traces, int begin, int end, const Visit& visit) {
  StageMemory stage;
  MemoryByKind& held = stage.held;
  held[kTemporary] = traces[begin]->arriving_bytes;
  if (job.model.training) held[kTemporary] += traces[begin]->dropped_bytes;
  // What a stage has sent on stays until its backward pass is over.
  const double sent = end < traces.size() ? traces[end]->arriving_bytes : 0;
  for (int b = begin; b < end; ++b) {
    const BlockTrace& own = *traces[b];
    MemoryByKind forward = MemoryByKind(held).Add(own.forward.peak);
    MemoryByKind backward = MemoryByKind(held).Add(own.backward.peak);
    backward[kTemporary] += sent;
    if (b > begin) backward[kGatheredWeights] += traces[b - 1]->backward.gathered_bytes;
    if (b + 1 < end) {
      forward[kGatheredWeights] += traces[b + 1]->forward.gathered_bytes;
      backward[kGatheredWeights] += traces[b + 1]->backward.unreduced_bytes;
    }
    if (forward.total() > stage.forward.total) stage.forward = {forward, forward.total(), b};
    if (backward.total() >= stage.backward.total) stage.backward = {backward, backward.total(), b};
    visit(forward, backward);
    held.Add(own.held);
  }
  held[kActivations] += std::exchange(held[kTemporary], 0);
  stage.held_total = held.total();
  return stage;
}

PerStepWork PerStepOf(Traces traces, const Pipeline& pipeline, const std::vector<int>& cuts,
                      int rank) {
  PerStepWork all;
  all.resident[kActivations] = traces[0]->common_bytes;
  absl::flat_hash_set<TensorId> copied;
  for (int stage = rank; stage < pipeline.stages(); stage += pipeline.ranks) {
    for (int b = cuts[stage]; b < cuts[stage + 1]; ++b) {
      all.Add(traces[b]->per_step);
      for (const TiedParameter& tied : traces[b]->tied) {
        if (copied.insert(tied.tensor).second) all.Add(tied.per_step);
      }
    }
  }
  return all;
}

// What our runtime has on its way in and out, where a rank has several stages.
double MessageBytes(const Job& job, Traces traces, const Pipeline& pipeline,
                    const std::vector<int>& cuts, int rank) {
  if (pipeline.chunks == 1 || !(job.model.graph.outputs_like_inputs || RunsAsModule(job))) return 0;
  double bytes = 0;
  for (int stage = rank; stage < pipeline.stages(); stage += pipeline.ranks) {
    bytes += kMessagesUnderWay * traces[cuts[std::max(stage, 1)]]->arriving_bytes;
  }
  return bytes;
}

// Visits a rank's passes, as a chunk and whether it runs backward. It stops a round after the first
// backward pass: no later pass has more in flight than its like in that round.
template <typename Visit>
void ForEachEarlyPass(const Job& job, const Pipeline& pipeline, int rank, const Visit& visit) {
  const int64_t all = job.model.micro_batches;
  const RankOrder order(pipeline, rank, all,
                        pipeline.Shortened(all, kRoundsToFill * pipeline.ranks),
                        job.model.training);
  const int64_t round = pipeline.chunks == 1 ? 1 : pipeline.Shortened(all, 1);
  for (int64_t i = 0, end = order.size(); i < end; ++i) {
    const Action action = order[i];
    if (action.backward) end = std::min(end, i + 2 * round * pipeline.chunks);
    visit(action.stage / pipeline.ranks, action.backward);
  }
}

}  // namespace

PeakTracker::PeakTracker(const Job& job, Traces traces, const Pipeline& pipeline,
                         const std::vector<int>& cuts, int rank)
    : training_(job.model.training), blocks_(traces.size()), chunks_(pipeline.chunks) {
  for (int stage = rank; stage < pipeline.stages(); stage += pipeline.ranks) {
    Chunk& chunk = chunks_[stage / pipeline.ranks];
    chunk.begin = cuts[stage];
    chunk.end = cuts[stage + 1];
    chunk.sent = chunk.end < traces.size() ? traces[chunk.end]->arriving_bytes : 0;
    for (int b = chunk.begin; b < chunk.end; ++b) {
      blocks_[b].chunk = stage / pipeline.ranks;
      Set(b, *traces[b]);
    }
  }
  ForEachEarlyPass(job, pipeline, rank,
                   [&](int chunk, bool backward) { passes_.emplace_back(chunk, backward); });
  const PerStepWork per_step = PerStepOf(traces, pipeline, cuts, rank);
  resident_bytes_ = per_step.resident.total() + MessageBytes(job, traces, pipeline, cuts, rank);
  updating_bytes_ = per_step.resident.total() + per_step.update_scratch_bytes;
}

void PeakTracker::Set(int block, const BlockTrace& trace) {
  Block& own = blocks_[block];
  own = {{trace.held.total(), trace.forward.peak.total(), trace.backward.peak.total()},
         trace.forward.gathered_bytes,
         trace.backward.gathered_bytes,
         trace.backward.unreduced_bytes,
         trace.arriving_bytes + (training_ ? trace.dropped_bytes : 0),
         own.chunk};
  chunks_[own.chunk].stale = true;
}

// As MemoryOf.
void PeakTracker::Refresh(Chunk& chunk) const {
  double held = blocks_[chunk.begin].arriving;
  double forward = -kInfinity;
  double backward = -kInfinity;
  for (int b = chunk.begin; b < chunk.end; ++b) {
    const bool last = b + 1 == chunk.end;
    const double beside =
        (b > chunk.begin ? blocks_[b - 1].regathered : 0) + (last ? 0 : blocks_[b + 1].unreduced);
    forward = std::max(forward, held + (blocks_[b].forward + (last ? 0 : blocks_[b + 1].gathered)));
    backward = std::max(backward, held + (blocks_[b].backward + beside));
    held += blocks_[b].held;
  }
  chunk = {{held, forward, backward + chunk.sent}, chunk.begin, chunk.end, chunk.sent, false};
}

double PeakTracker::Bytes() {
  for (Chunk& chunk : chunks_) {
    if (chunk.stale) Refresh(chunk);
  }
  double live = 0;
  double highest = -kInfinity;
  for (const auto& [index, backward] : passes_) {
    const Chunk& chunk = chunks_[index];
    if (backward) live -= chunk.held;
    highest = std::max(highest, live + (backward ? chunk.backward : chunk.forward));
    if (!backward && training_) live += chunk.held;
  }
  return std::max(resident_bytes_ + highest, updating_bytes_);
}

Peak PeakOfRank(const Job& job, Traces traces, const Pipeline& pipeline,
                const std::vector<int>& cuts, int rank) {
  std::vector<StageMemory> chunks;
  chunks.reserve(pipeline.chunks);
  for (int stage = rank; stage < pipeline.stages(); stage += pipeline.ranks) {
    chunks.push_back(MemoryOf(job, traces, cuts[stage], cuts[stage + 1], [](const auto&...) {}));
  }
  Peak peak{.rank = rank, .most_in_flight = std::vector<int>(pipeline.chunks)};
  std::vector<int> in_flight(pipeline.chunks);
  double live = 0;
  double highest = -kInfinity;
  int fullest = 0;
  ForEachEarlyPass(job, pipeline, rank, [&](int chunk, bool backward) {
    const StageMemory& own = chunks[chunk];
    if (!backward) {
      peak.most_in_flight[chunk] = std::max(peak.most_in_flight[chunk], ++in_flight[chunk]);
      live += own.held_total;
    }
    const double total = live - own.held_total + (backward ? own.backward : own.forward).total;
    if (total > highest) {
      highest = total;
      fullest = chunk;
      peak.phase = backward ? Phase::kBackward : Phase::kForward;
      peak.in_flight = in_flight;
    }
    if (backward || !job.model.training) {
      --in_flight[chunk];
      live -= own.held_total;
    }
  });
  const Top& top =
      peak.phase == Phase::kForward ? chunks[fullest].forward : chunks[fullest].backward;
  peak.block = top.block;
  const PerStepWork per_step = PerStepOf(traces, pipeline, cuts, rank);
  peak.bytes = MemoryByKind(per_step.resident).Add(top.bytes);
  peak.bytes[kTemporary] += MessageBytes(job, traces, pipeline, cuts, rank);
  for (int chunk = 0; chunk < pipeline.chunks; ++chunk) {
    peak.bytes.Add(chunks[chunk].held, peak.in_flight[chunk] - (chunk == fullest ? 1 : 0));
  }
  MemoryByKind updating = per_step.resident;
  updating[kTemporary] += per_step.update_scratch_bytes;
  if (updating.total() > peak.bytes.total()) {
    peak.bytes = updating;
    peak.phase = Phase::kUpdate;
  }
  return peak;
}

std::vector<BlockPeak> BlockPeaksOfRank(const Job& job, Traces traces, const Pipeline& pipeline,
                                        const std::vector<int>& cuts, int rank, int64_t played) {
  struct Chunk {
    MemoryByKind held;
    std::vector<MemoryByKind> forward, backward;
    int in_flight = 0;
  };
  std::vector<Chunk> chunks(pipeline.chunks);
  for (int stage = rank; stage < pipeline.stages(); stage += pipeline.ranks) {
    Chunk& own = chunks[stage / pipeline.ranks];
    const auto keep = [&](const MemoryByKind& forward, const MemoryByKind& backward) {
      own.forward.push_back(forward);
      own.backward.push_back(backward);
    };
    own.held = MemoryOf(job, traces, cuts[stage], cuts[stage + 1], keep).held;
  }
  MemoryByKind resident = PerStepOf(traces, pipeline, cuts, rank).resident;
  resident[kTemporary] += MessageBytes(job, traces, pipeline, cuts, rank);
  const RankOrder order(pipeline, rank, job.model.micro_batches, played, job.model.training);
  std::vector<BlockPeak> block_peaks;
  for (int64_t i = 0; i < order.size(); ++i) {
    const Action action = order[i];
    Chunk& own = chunks[action.stage / pipeline.ranks];
    if (action.backward) --own.in_flight;
    MemoryByKind others = resident;
    for (const Chunk& chunk : chunks) others.Add(chunk.held, chunk.in_flight);
    const auto count = static_cast<int>(own.forward.size());
    for (int step = 0; step < count; ++step) {
      const int b = action.backward ? count - 1 - step : step;
      block_peaks.push_back(
          {i, cuts[action.stage] + b,
           MemoryByKind(others).Add((action.backward ? own.backward : own.forward)[b])});
    }
    if (!action.backward && job.model.training) ++own.in_flight;
  }
  return block_peaks;
}

Peak PeakOf(const Job& job, Traces traces, const Pipeline& pipeline, const std::vector<int>& cuts) {
  Peak fullest = PeakOfRank(job, traces, pipeline, cuts, 0);
  for (int rank = 1; rank < pipeline.ranks; ++rank) {
    Peak own = PeakOfRank(job, traces, pipeline, cuts, rank);
    if (own.bytes.total() > fullest.bytes.total()) fullest = std::move(own);
  }
  return fullest;
}

}  // namespace shardwright
