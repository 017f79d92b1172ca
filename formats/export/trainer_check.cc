#include "formats/export/trainer_check.h"

#include "base/status.h"
#include "formats/proto/graph.h"
#include "formats/proto/job.h"

namespace shardwright {

absl::StatusOr<JobFacts> FactsOf(const TrainerJob& job) {
  const v1::Plan& plan = job.plan;
  JobFacts facts{.layers = job.layers,
                 .dtype = ParseDType(job.dtype).value_or(DType::kBF16),
                 .optimizer = job.sgd ? Optimizer::kSgd : Optimizer::kAdamW};
  if (!plan.graph_gzip().empty()) {
    SW_ASSIGN_OR_RETURN(const v1::Graph graph, UnpackGraph(plan.graph_gzip()));
    SW_ASSIGN_OR_RETURN(const PreparedJob prepared,
                        JobFromProto(graph, plan.cluster(), plan.options()));
    facts = JobFacts::Of(Workload(prepared.job(), job.spec.plain_attention));
  }
  facts.stores_narrow_weights = job.runtime.stores_narrow_weights();
  facts.hides_offload = job.runtime.hides_offload();
  return facts;
}

absl::Status CheckRuns(Trainer trainer, const TrainerJob& job) {
  SW_ASSIGN_OR_RETURN(const JobFacts facts, FactsOf(job));
  return At(absl::StrCat(NameOf(trainer), " cannot run layout ", Quote(job.settings.layout())),
            CheckRuns(trainer, facts, job.spec, job.execution));
}

}  // namespace shardwright
