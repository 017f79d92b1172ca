#include "formats/proto/runnable.h"

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "formats/text/plan_settings.h"

namespace shardwright {

absl::Status CheckRunnable(const Job& job) {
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
  if (const Overlap& overlap = execution.overlap; overlap.tp || overlap.ep) {
    lacks("overlap=" + DescribeOverlap(overlap), "overlap=dp+pp");
  }
  if (execution.cuda_graphs) lacks("cuda_graphs=1", "cuda_graphs=0");
  if (settings.empty()) return absl::OkStatus();
  return BadInput("Plan.apply cannot run ", absl::StrJoin(settings, ", "),
                  ". To apply it, plan with ", absl::StrJoin(remedies, ", "),
                  "; for another trainer, name its --runtime and export its settings");
}

}  // namespace shardwright
