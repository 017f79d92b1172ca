// A plan in the units of those who train: degrees of parallelism, tokens a second, days and
// dollars.
#pragma once

#include "shardwright/v1/plan.pb.h"
#include "strategy/prepared_job.h"
#include "strategy/space/workload.h"

namespace shardwright {

// `batch`, or the samples that `batch_tokens` come to. 0 if neither is given.
absl::StatusOr<int64_t> BatchOf(const v1::JobOptions& options);

// 0 stands for none. An error names `what`, or the flag.
absl::Status CheckPrice(std::string_view what, double price);
absl::Status CheckBudget(const v1::JobOptions& options);

// That the model has the sequence which `tokens` and `batch_tokens` need.
absl::Status CheckHasSequence(const Model& model, const v1::JobOptions& options);

// Fills in the rates, the days and the dollars that follow from the cost's step time. They count
// every device of the job's cluster, in use or not.
void AddUnits(const PreparedJob& job, const v1::JobOptions& options, v1::Cost& cost);

// Exact if it has a layout, and otherwise read from its operators and parameters.
v1::Parallelism ParallelismOf(const EvaluatedSharding& evaluated);

// A plan whose `layout` or groups were set after its parallelism takes that from them.
void RestateParallelism(v1::Plan& plan);

// For a plan that was evaluated with the decisions of `saved`: a layout that was exact stays so.
void KeepExactParallelism(const v1::Plan& saved, v1::Plan& plan);

// Gives `options` what they lack of the saved plan's budget: its tokens if the job's model has a
// sequence, and its price if the job has the same kind of device.
absl::Status InheritBudget(const v1::Plan& saved, const PreparedJob& job, v1::JobOptions& options);

}  // namespace shardwright
