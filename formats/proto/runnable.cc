#include "formats/proto/runnable.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "formats/text/plan_settings.h"

namespace shardwright {
namespace {

// It sums a 16-bit parameter's gradients in fp32, and reduces them in the parameter's own type.
bool KeepsGradientsIn(DType type, const Job& job, const v1::Plan& plan) {
  return std::ranges::all_of(job.model.graph.tensors, [&](const Tensor& tensor) {
    const DType own = tensor.type.dtype;
    return !job.model.training || tensor.role != Role::kParameter || !tensor.trainable ||
           DTypeBytes(own) > 2 || (own == type && plan.micro_batches() <= 1);
  });
}

}  // namespace

absl::Status CheckRunnable(const Job& job, const v1::Plan& plan) {
  const Execution& execution = job.execution();
  std::vector<std::string> settings;
  std::vector<std::string> remedies;
  const auto lacks = [&](std::string setting, std::string remedy) {
    settings.push_back(std::move(setting));
    remedies.push_back(std::move(remedy));
  };
  if (execution.recipe >= Recipe::kMxFp8) {
    lacks(absl::StrCat("--dtype ", FactsOf(execution.recipe).name), "--dtype fp8-rowwise or bf16");
  }
  if (const auto type = execution.gradient_type; type && !KeepsGradientsIn(*type, job, plan)) {
    lacks(*type == DType::kF32 ? "--grad-dtype fp32" : "--grad-dtype bf16", "no --grad-dtype");
  }
  if (const Overlap& overlap = execution.overlap; overlap.tp || overlap.ep) {
    lacks("overlap=" + DescribeOverlap(overlap), "overlap=dp+pp");
  }
  if (execution.offload.optimizer || execution.offload.parameters) {
    lacks(Choices{.offload = GivenSettings(plan).offload}.ToString(),
          "offload=none or activations");
  }
  if (const Offload kinds = OffloadedKinds(plan);
      !execution.FixesOffload() && (kinds.optimizer || kinds.parameters)) {
    lacks(absl::StrCat("the offload of some blocks' ",
                       kinds.optimizer ? "optimizer state" : "parameters"),
          "offload=none");
  }
  if (execution.cuda_graphs) lacks("cuda_graphs=1", "cuda_graphs=0");
  const auto picked = std::ranges::find_if(plan.blocks(), [](const v1::Block& block) {
    return block.recompute() >= v1::Block::RECOMPUTE_PER_OP;
  });
  if (picked != plan.blocks().end()) {
    const std::string modules = absl::StrJoin(picked->recomputed_modules(), "+");
    lacks("recompute=" + (modules.empty() ? "per-op" : modules), "recompute=selective or full");
  }
  if (settings.empty()) return absl::OkStatus();
  return BadInput("Plan.apply cannot run ", absl::StrJoin(settings, ", "),
                  ". To apply it, plan with ", absl::StrJoin(remedies, ", "),
                  "; for another trainer, name its --runtime and export its settings");
}

}  // namespace shardwright
