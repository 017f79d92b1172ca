// A runtime: what a framework fuses, overlaps and stores, and what its host costs.
#pragma once

#include <string>
#include <string_view>

namespace shardwright {

inline constexpr std::string_view kDefaultRuntime = "shardwright";

// The defaults are those of `ideal`: kernels and collectives as they are timed alone, and no host.
// cluster.proto says what each constant means.
struct Runtime {
  std::string name = "ideal";
  double host_seconds = 0, pass_seconds = 0, collective_launches = 1;
  double memory_factor = 1, attention_factor = 1, communication_factor = 1, update_factor = 1;
  double matmul_factor = 1, attention_flops = 0, backward_overlap = 0;
  double bucket_bytes = 0, zero_buffer_bytes = 0;
  double gradient_bytes = 2, zero_gradient_bytes = 2, reduction_bytes = 2;
  bool overlaps = true, scatters_sends = false;
  bool fuses_accumulation = false, fuses_gates = false, fuses_loss = false;
  bool widens_sums = false, attends_in_blocks = false;
  // It has no kernels written for scans, or for attention with sinks or a soft cap.
  bool plain_kernels = false;
  bool sustained = false;  // The device's `sustained_factor` applies.

  // Without all that was fitted to training steps, but for the host's launches and the ceiling on
  // attention.
  Runtime ForInference() const;
};

}  // namespace shardwright
