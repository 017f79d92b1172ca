// What a trainer's constraints read of a job.
#pragma once

#include "strategy/space/workload.h"

namespace shardwright {

struct JobFacts {
  static JobFacts Of(const Workload& workload);

  bool has_experts() const { return extents.experts > 1; }

  Extents extents;
  // Sizes that a degree should divide. Each is 0 if the model has nothing of the kind.
  int64_t vocabulary = 0;
  int64_t width = 0, expert_width = 0;  // Of the layers' matrices.
  int64_t scan_heads = 0, scan_groups = 0;

  int layers = 0;
  bool whole_layers = true;  // Each layer that its parameters' names number is one block.
  bool tied = false;         // The head reads the embedding's table.
  bool predicts_ahead = false, sinks = false, windows = false, delta_rule = false;
  int predicting_layers = 0;  // Of `layers`, those of multi-token prediction.
  // Megatron's modules that it has, beside attention, norms and experts.
  bool has_mlp = false, has_latents = false, has_scores = false;

  bool training = true, frozen = false;
  DType dtype = DType::kBF16;  // Of the weights.
  Optimizer optimizer = Optimizer::kAdamW;
  int64_t nvlink_devices = kMaxDevices;                       // That the fastest links join.
  bool stores_narrow_weights = false, hides_offload = false;  // As in Runtime.
};

}  // namespace shardwright
