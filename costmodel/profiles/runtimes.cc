#include "costmodel/profiles/runtimes.h"

#include "absl/base/no_destructor.h"
#include "base/status.h"
#include "base/text.h"
#include "costmodel/profiles/fitted.h"

namespace shardwright {
namespace {

constexpr double kMiB = 1 << 20;

// For Plan.apply: the geometric mean of what the probe finds on a fast host and on a slow one, and
// what bench/launch_cost.py finds for a parameter's collective. docs/accuracy.md has both.
constexpr double kOwnHostSeconds = 50e-6;
constexpr double kOwnCollectiveLaunches = 2;
// So small that each layer has a bucket to itself.
constexpr double kOwnBucketBytes = 1 << 10;
// Where the fit of a framework starts.
constexpr double kTypicalHostSeconds = 20e-6;
constexpr double kTypicalPassSeconds = 5e-4;
// A framework's cost for a launch covers its layers' Python, which runs with or without
// collectives. So one adds only this share of a launch, as vTrain's host-bound runs show.
constexpr double kCollectiveLaunches = 0.2;
constexpr double kTypicalRoutingSeconds = 1e-3;
// Transformer Engine casts and multiplies for one expert after another.
constexpr double kTransformerEngineRoutingSeconds = 4e-3;
constexpr double kTypicalScanFactor = 3;
// Fused experts are counted as two passes over their rows. They also pad them, and sort them twice.
constexpr double kTypicalFusedExpertsFactor = 3;
// Expandable segments leave little fragmentation: a published run leaves under 3% of a GB200 free.
constexpr double kExpandableReserve = 0.01;
// Untuned, Megatron reaches less of a B200 than NeMo does. Older devices are below this anyway.
constexpr double kUntunedMatmulFlops = 1100e12;
constexpr double kTypicalOverlap = 0.5;
constexpr double kFlashAttention2Flops = 340e12;  // On an H100 (Dao 2023).
constexpr double kTypicalEagerFactor = 2;  // Norms and rotary embeddings in fp32, a kernel a step.
// Against the FlashAttention-3 of the kernel timings (Shah et al. 2024).
constexpr double kFlashAttention2Factor = 1.9;

// The facts below are each framework's defaults.
Runtime Framework(std::string name) {
  return {.name = std::move(name),
          .host_seconds = kTypicalHostSeconds,
          .pass_seconds = kTypicalPassSeconds,
          .collective_launches = kCollectiveLaunches,
          .scan_factor = kTypicalScanFactor,
          .sustained = true};
}

Runtime Megatron() {
  Runtime own = Framework("megatron");
  own.matmul_flops = kUntunedMatmulFlops;
  own.backward_overlap = kTypicalOverlap;
  own.bucket_bytes = 160 * kMiB;
  own.gradient_bytes = own.zero_gradient_bytes = own.reduction_bytes = 4;
  own.overlaps = false;
  own.scatters_sends = own.ring_attention = true;
  own.fuses_accumulation = own.fuses_gates = own.caches_narrow_weights = true;
  own.pads_vocabulary = true;
  own.wide_adapters = false;
  return own;
}

Runtime MegatronDeepSpeed() {
  Runtime own = Framework("megatron-deepspeed");
  own.backward_overlap = kTypicalOverlap;
  own.bucket_bytes = 1e9;
  own.zero_buffer_bytes = 4e9;  // Two buckets of 5e8 elements, taken to be in fp32.
  own.zero_gradient_bytes = 6;
  own.overlaps = false;
  own.scatters_sends = own.pads_vocabulary = true;
  return own;
}

// Megatron Core with Transformer Engine, as the performance recipes of NeMo and Megatron-Bridge set
// it: gradients in bf16, fp8 parameters, every fusion, and DeepEP or HybridEP.
Runtime Nemo() {
  Runtime own = Megatron();
  own.name = "nemo";
  own.matmul_flops = 0;
  own.reserve_share = kExpandableReserve;
  own.routing_seconds = kTransformerEngineRoutingSeconds;
  own.gradient_bytes = own.zero_gradient_bytes = own.reduction_bytes = 2;
  own.overlaps = own.overlaps_tp = own.dispatches_once = own.hides_offload = true;
  own.expert_memory_factor = kTypicalFusedExpertsFactor;
  own.fuses_chains = own.fuses_loss = true;
  own.stores_narrow_weights = own.gathers_narrow_weights = true;
  return own;
}

Runtime Fsdp() {
  Runtime own = Framework("fsdp");
  own.attention_flops = kFlashAttention2Flops;
  own.bucket_bytes = 100 * kMiB;
  own.fuses_loss = true;
  return own;
}

// FSDP2, torchao's narrow linear layers, and PyTorch's own attention.
Runtime Torchtitan() {
  Runtime own = Framework("torchtitan");
  own.routing_seconds = kTypicalRoutingSeconds;
  own.memory_factor = kTypicalEagerFactor;
  own.attention_factor = kFlashAttention2Factor;
  own.bucket_bytes = 100 * kMiB;
  own.zero_gradient_bytes = own.reduction_bytes = 4;
  own.fsdp2 = own.ring_attention = own.gathers_narrow_weights = true;
  own.wide_adapters = false;
  return own;
}

// FSDP2 on transformers' models, with Transformer Engine's kernels and DeepEP.
Runtime Automodel() {
  Runtime own = Torchtitan();
  own.name = "automodel";
  own.memory_factor = own.attention_factor = 1;
  own.dispatches_once = own.fuses_chains = own.fuses_loss = true;
  return own;
}

Runtime Nanotron() {
  Runtime own = Framework("nanotron");
  own.attention_flops = kFlashAttention2Flops;
  own.bucket_bytes = 25 * kMiB;
  own.gradient_bytes = own.zero_gradient_bytes = own.reduction_bytes = 4;
  own.overlaps = false;
  return own;
}

}  // namespace

const std::vector<Runtime>& KnownRuntimes() {
  static const absl::NoDestructor<std::vector<Runtime>> kRuntimes([] {
    std::vector<Runtime> runtimes = {{.name = std::string(kDefaultRuntime),
                                      .host_seconds = kOwnHostSeconds,
                                      .collective_launches = kOwnCollectiveLaunches,
                                      .attends_in_blocks = true,
                                      .plain_kernels = true,
                                      .sustained = true,
                                      .bucket_bytes = kOwnBucketBytes,
                                      .ring_attention = true,
                                      .packs_shards = true,
                                      .widens_sums = true}};
    for (Runtime runtime :
         {Nemo(), Megatron(), MegatronDeepSpeed(), Torchtitan(), Automodel(), Fsdp(), Nanotron()}) {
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
  return BadInput("unknown runtime ", Quote(name), "; use one of ", QuoteList(names, 50),
                  Suggestion(name, names));
}

}  // namespace shardwright
