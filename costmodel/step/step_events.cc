#include "costmodel/step/step_events.h"

#include "base/status.h"
#include "costmodel/step/peak_memory.h"
#include "costmodel/step/tracer.h"

namespace shardwright {
namespace {

const PassTrace& PassOf(const BlockTrace& block, Span::Kind kind) {
  return kind == Span::kBackward ? block.backward : block.forward;
}

StepEvents::TimeFractions FractionsIn(const Job& job, Traces stage, Span::Kind kind,
                                      double seconds) {
  if (seconds <= 0) return {0, 0};
  double computing = job.cluster.runtime.pass_seconds;
  double network = 0;
  for (const BlockTrace* block : stage) {
    const PassTrace& pass = PassOf(*block, kind);
    computing += pass.compute_seconds + pass.stall_seconds();
    network += (pass.blocking + pass.gathers + pass.reductions).total();
  }
  return {std::max(1 - computing / seconds, 0.0), std::min(network / seconds, 1.0)};
}

// A pass's time is shared among its blocks by how long each keeps the device busy.
std::vector<StepEvents::Sample> PlaceInTime(const std::vector<BlockPeak>& block_peaks,
                                            Traces traces, const std::vector<const Span*>& passes) {
  std::vector<double> totals(passes.size());
  const auto weight = [&](const BlockPeak& block_peak) {
    return PassOf(*traces[block_peak.block], passes[block_peak.action]->kind).busy_seconds();
  };
  for (const BlockPeak& block_peak : block_peaks) totals[block_peak.action] += weight(block_peak);
  std::vector<StepEvents::Sample> samples;
  samples.reserve(block_peaks.size());
  int64_t action = -1;
  double clock = 0;
  for (const BlockPeak& block_peak : block_peaks) {
    const Span& pass = *passes[block_peak.action];
    if (std::exchange(action, block_peak.action) != block_peak.action) clock = pass.start;
    const double start = clock;
    if (totals[action] > 0) clock += (pass.end - pass.start) * weight(block_peak) / totals[action];
    samples.push_back({start, clock, block_peak.bytes});
  }
  return samples;
}

// Each run of neighbours becomes its fullest, so the peak stays.
std::vector<StepEvents::Sample> Thinned(const std::vector<StepEvents::Sample>& samples,
                                        int64_t most) {
  const size_t run = 1 + samples.size() / most;
  std::vector<StepEvents::Sample> kept;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (i % run == 0) kept.push_back(samples[i]);
    kept.back().end = samples[i].end;
    if (samples[i].bytes.total() > kept.back().bytes.total()) kept.back().bytes = samples[i].bytes;
  }
  return kept;
}

}  // namespace

absl::StatusOr<StepEvents> ListStepEvents(const Job& job, const Sharding& sharding, int64_t most) {
  CollectiveCounts calls;
  SW_ASSIGN_OR_RETURN(const std::vector<BlockTrace> blocks,
                      Tracer(job, sharding).Play(sharding, &calls));
  const std::vector<const BlockTrace*> traces = Pointers(blocks);
  const Pipeline& pipeline = sharding.staging.pipeline;
  const std::vector<int> cuts = sharding.staging.Cuts();
  const Timeline timeline(job, traces, pipeline, cuts);

  StepEvents result{};

  // The blocks of a long stage cost memory here too, though far less than passes do.
  const int64_t each = 2 * std::max<int64_t>(pipeline.stages(), std::ssize(blocks) / 16);
  result.micro_batches = pipeline.Shortened(job.model.micro_batches,
                                            std::max(most / each, kRoundsToFill * pipeline.ranks));
  result.spans = timeline.Spans(result.micro_batches);
  for (int stage = 0; stage < pipeline.stages(); ++stage) {
    const Traces own = Traces(traces).subspan(cuts[stage], cuts[stage + 1] - cuts[stage]);
    const Timeline::Stage& times = timeline.stages()[stage];
    const double runs = RunsForwardTwice(job.model, pipeline) ? 2 : 1;
    result.forward.push_back(FractionsIn(job, own, Span::kForward, times.forward / runs));
    result.backward.push_back(FractionsIn(job, own, Span::kBackward, times.backward));
  }
  result.fullest_rank = PeakOf(job, traces, pipeline, cuts).rank;
  std::vector<const Span*> passes;
  for (const Span& span : result.spans) {
    result.seconds = std::max(result.seconds, span.end);
    if (span.rank == result.fullest_rank && span.kind <= Span::kBackward) passes.push_back(&span);
  }
  const std::vector<BlockPeak> block_peaks =
      BlockPeaksOfRank(job, traces, pipeline, cuts, result.fullest_rank, result.micro_batches);
  result.memory = Thinned(PlaceInTime(block_peaks, traces, passes), most);
  return result;
}

}  // namespace shardwright
