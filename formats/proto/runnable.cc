#include "formats/proto/runnable.h"

#include <utility>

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
  if (execution.recipe == Recipe::kNvFp4) lacks("--dtype nvfp4", "--dtype mxfp8 or bf16");
  if (Overlap overlap = execution.overlap; std::exchange(overlap.ep, false)) {
    lacks("overlap=" + DescribeOverlap(execution.overlap), "overlap=" + DescribeOverlap(overlap));
  }
  if (execution.cuda_graphs) lacks("cuda_graphs=1", "cuda_graphs=0");
  if (settings.empty()) return absl::OkStatus();
  return BadInput("Plan.apply cannot run ", absl::StrJoin(settings, ", "),
                  ". To apply it, plan with ", absl::StrJoin(remedies, ", "),
                  "; for another trainer, name its --runtime and export its settings");
}

}  // namespace shardwright
