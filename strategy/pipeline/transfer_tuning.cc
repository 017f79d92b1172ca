#include "strategy/pipeline/transfer_tuning.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "costmodel/step/module_storage.h"
#include "strategy/space/savers.h"

namespace shardwright {
namespace {

// Of the step. Less is not worth a setting.
constexpr double kWorthTuning = 1e-3;
constexpr double kLeastJoiningBytes = 4 << 10;

bool MovesParameter(const Model& model, const CollectiveCalls& calls) {
  return model.graph.tensors[calls.tensor].role == Role::kParameter && calls.collective.axes != 0;
}

// The most that buckets of that size take off the collectives of all stages.
double BucketSaving(const Job& job, const EvaluatedSharding& plan, double bytes) {
  const MeshTopology topology(job.cluster, plan.sharding.mesh);
  double seconds = 0;
  for (const CollectiveCalls& calls : plan.evaluation.collectives) {
    if (!MovesParameter(*plan.model, calls)) continue;
    seconds +=
        static_cast<double>(calls.count) * (topology.BucketedSeconds(calls.collective) -
                                            topology.BucketedSeconds(calls.collective, bytes));
  }
  return seconds;
}

// Sizes for Plan.apply: that of a few of the plan's own buckets, then four times that, and so on up
// to all of them.
std::vector<int64_t> GrowingBuckets(const EvaluatedSharding& plan, double largest) {
  std::vector<double> calls;
  double all = 0;
  for (const CollectiveCalls& own : plan.evaluation.collectives) {
    if (!own.background || !MovesParameter(*plan.model, own)) continue;
    calls.push_back(own.collective.bytes);
    all += own.collective.bytes;
  }
  std::vector<int64_t> sizes;
  if (calls.empty()) return sizes;
  // The call that the middle byte is in. Most others are of a few norms.
  std::ranges::sort(calls);
  size_t middle = 0;
  for (double before = calls[0]; 2 * before < all && middle + 1 < calls.size();) {
    before += calls[++middle];
  }
  const double least = std::clamp(1.5 * calls[middle], kLeastJoiningBytes, largest);
  for (uint64_t bytes = std::bit_ceil(static_cast<uint64_t>(least));
       static_cast<double>(bytes) <= std::min(largest, 4 * all); bytes *= 4) {
    sizes.push_back(static_cast<int64_t>(bytes));
  }
  return sizes;
}

bool FetchesAnything(const EvaluatedSharding& plan) {
  const auto gathers = [&](const CollectiveCalls& calls) {
    return calls.background && calls.phase == Phase::kForward && MovesParameter(*plan.model, calls);
  };
  return plan.evaluation.host_bytes > 0 ||
         std::ranges::any_of(plan.evaluation.collectives, gathers);
}

}  // namespace

absl::StatusOr<EvaluatedSharding> TuneTransfers(const Workload& workload, const Choices& fixed,
                                                EvaluatedSharding plan,
                                                const StopCheck& should_stop) {
  const Job& job = workload.job();
  if (!plan.evaluation.fits) return plan;
  const double least_gain = kWorthTuning * plan.evaluation.step_seconds();
  const std::string layout = plan.layout;
  Choices tuned;
  // Returns whether they are kept.
  const auto attempt = [&](const Choices& keys) -> absl::StatusOr<bool> {
    const double waiting = plan.evaluation.exposed_seconds + plan.evaluation.host_seconds;
    if (waiting < least_gain || should_stop()) return false;
    Execution execution{.transfers = plan.sharding.staging.transfers};
    tuned.With(keys).Apply(execution);
    Sharding sharding = plan.sharding;
    sharding.staging.transfers = execution.transfers;
    SW_ASSIGN_OR_RETURN(EvaluatedSharding other,
                        workload.EvaluateSharding(plan.model, std::move(sharding)));
    const double gain = plan.evaluation.step_seconds() - other.evaluation.step_seconds();
    if (!other.evaluation.fits || gain <= least_gain) return false;
    tuned = tuned.With(keys);
    plan = std::move(other);
    if (!layout.empty()) plan.layout = absl::StrCat(layout, ",", tuned.ToString());
    return true;
  };
  const Transfers& stated = job.execution().transfers;
  const double own = job.cluster.runtime.bucket_bytes;
  const double largest = stated.bucket_bytes ? 0 : LargestBucketBytes(job, fixed);
  if (!RunsAsModule(job)) {
    for (auto bytes = static_cast<int64_t>(largest); static_cast<double>(bytes) > own; bytes /= 2) {
      if (BucketSaving(job, plan, static_cast<double>(bytes)) <= least_gain) break;
      SW_ASSIGN_OR_RETURN(const bool kept, attempt({.bucket = bytes}));
      if (kept) break;
    }
  } else if (!fixed.bucket && largest >= kLeastJoiningBytes) {
    for (const int64_t bytes : GrowingBuckets(plan, largest)) {
      SW_ASSIGN_OR_RETURN(const bool kept, attempt({.bucket = bytes}));
      if (!kept) break;
    }
  }
  if (stated.prefetch || fixed.prefetch || !FetchesAnything(plan)) return plan;
  for (int depth = 2; depth <= kMostPrefetch; depth *= 2) {
    SW_ASSIGN_OR_RETURN(const bool kept, attempt({.prefetch = depth}));
    if (!kept) break;
  }
  return plan;
}

}  // namespace shardwright
