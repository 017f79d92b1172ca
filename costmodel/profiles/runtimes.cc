#include "costmodel/profiles/runtimes.h"

#include "absl/base/no_destructor.h"
#include "base/status.h"
#include "base/text.h"
#include "costmodel/profiles/fitted.h"

namespace shardwright {
namespace {

constexpr double kMiB = 1 << 20;

// What the probe finds for Plan.apply, rounded; docs/accuracy.md has the method.
constexpr double kOwnHostSeconds = 100e-6;
// Where the fit of a framework starts.
constexpr double kTypicalHostSeconds = 20e-6;
constexpr double kTypicalPassSeconds = 5e-4;
// A framework's cost for a launch covers its layers' Python, which runs with or without
// collectives. So one adds only this share of a launch, as vTrain's host-bound runs show.
constexpr double kCollectiveLaunches = 0.2;
constexpr double kTypicalOverlap = 0.5;
constexpr double kFlashAttention2Flops = 340e12;  // On an H100 (Dao 2023).

// The facts are each framework's defaults.
std::vector<Runtime> Frameworks() {
  return {{.name = "megatron",
           .backward_overlap = kTypicalOverlap,
           .bucket_bytes = 160 * kMiB,
           .gradient_bytes = 4,
           .zero_gradient_bytes = 4,
           .reduction_bytes = 4,
           .overlaps = false,
           .scatters_sends = true,
           .fuses_accumulation = true,
           .fuses_gates = true},
          {.name = "megatron-deepspeed",
           .backward_overlap = kTypicalOverlap,
           .bucket_bytes = 1e9,
           .zero_buffer_bytes = 4e9,  // Two buckets of 5e8 elements, taken to be in fp32.
           .zero_gradient_bytes = 6,
           .overlaps = false,
           .scatters_sends = true},
          {.name = "fsdp",
           .attention_flops = kFlashAttention2Flops,
           .bucket_bytes = 100 * kMiB,
           .fuses_loss = true},
          {.name = "torchtitan",
           .attention_flops = kFlashAttention2Flops,
           .bucket_bytes = 100 * kMiB,
           .reduction_bytes = 4},
          {.name = "nanotron",
           .attention_flops = kFlashAttention2Flops,
           .bucket_bytes = 25 * kMiB,
           .gradient_bytes = 4,
           .zero_gradient_bytes = 4,
           .reduction_bytes = 4,
           .overlaps = false}};
}

}  // namespace

const std::vector<Runtime>& KnownRuntimes() {
  static const absl::NoDestructor<std::vector<Runtime>> kRuntimes([] {
    std::vector<Runtime> runtimes = {{.name = std::string(kDefaultRuntime),
                                      .host_seconds = kOwnHostSeconds,
                                      .widens_sums = true,
                                      .attends_in_blocks = true,
                                      .plain_kernels = true,
                                      .sustained = true}};
    for (Runtime& runtime : Frameworks()) {
      runtime.host_seconds = kTypicalHostSeconds;
      runtime.pass_seconds = kTypicalPassSeconds;
      runtime.collective_launches = kCollectiveLaunches;
      runtime.sustained = true;
      ApplyFitted(runtime.name, runtime);
      runtimes.push_back(std::move(runtime));
    }
    runtimes.emplace_back();
    return runtimes;
  }());
  return *kRuntimes;
}

absl::StatusOr<Runtime> FindRuntime(std::string_view name) {
  std::vector<std::string> names;
  for (const Runtime& runtime : KnownRuntimes()) {
    if (Keyword(runtime.name) == Keyword(name)) return runtime;
    names.push_back(runtime.name);
  }
  return BadInput("unknown runtime ", Quote(name), "; use one of ", QuoteList(names));
}

}  // namespace shardwright
