#include "costmodel/job.h"

#include <algorithm>

namespace shardwright {

OptimizerCost::OptimizerCost(const Job& job, DType dtype, double elements) {
  const int own = DTypeBytes(dtype);
  const int precise = std::max(own, DTypeBytes(DType::kF32));
  const int copies = (own < precise ? 1 : 0) + (job.optimizer == Optimizer::kAdamW ? 2 : 0);
  state_bytes = elements * precise * copies;
  // One fused kernel serves all parameters. It reads the gradient, reads and writes the state, and
  // writes the weight, which it also reads unless there is a master copy.
  const double traffic = 2 * state_bytes + elements * own * (own < precise ? 2 : 3);
  seconds = job.cluster.runtime.update_factor * job.cluster.device.MemorySeconds(traffic);
}

double SumWidening(const Job& job, DType dtype) {
  if (!job.cluster.runtime.widens_sums || job.model.micro_batches == 1) return 1;
  return std::max(1.0 * DTypeBytes(DType::kF32) / DTypeBytes(dtype), 1.0);
}

}  // namespace shardwright
