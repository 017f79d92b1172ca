#include "strategy/prepared_job.h"

#include <cmath>

#include "base/status.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

absl::StatusOr<double> MemoryLimit(const Device& device, const JobOptions& options) {
  if (options.memory_limit_bytes) {
    if (options.reserve_bytes) return BadInput("give --memory or --reserve, not both");
    return static_cast<double>(*options.memory_limit_bytes);
  }
  if (!options.reserve_bytes) return std::floor(device.UsableBytes());
  const double left = std::floor(device.memory_bytes - static_cast<double>(*options.reserve_bytes));
  if (*options.reserve_bytes >= 0 && left >= 1) return left;
  return BadInput("--reserve is ", *options.reserve_bytes, " bytes; give from 0 to less than ",
                  "the device's ", FormatBytes(device.memory_bytes));
}

}  // namespace

absl::StatusOr<PreparedJob> PreparedJob::From(const GraphSource& graph, Cluster cluster,
                                              const JobOptions& options) {
  SW_ASSIGN_OR_RETURN(Model model, At("graph", Prepare(graph, options.model)));
  if (cluster.runtime.fuses_gates) FuseGates(model);
  if (cluster.runtime.fuses_loss) FuseLoss(model);
  return From(std::move(model), std::move(cluster), options);
}

absl::StatusOr<PreparedJob> PreparedJob::From(Model model, Cluster cluster,
                                              const JobOptions& options) {
  SW_ASSIGN_OR_RETURN(const double limit, MemoryLimit(cluster.device, options));
  const bool overlap = cluster.runtime.overlaps && options.overlap;
  return PreparedJob{std::move(model), std::move(cluster), options.optimizer, limit, overlap};
}

}  // namespace shardwright
