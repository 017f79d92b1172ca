#include "service/prepared_job.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "costmodel/sharding.h"
#include "formats/convert/accuracy.h"
#include "formats/convert/cluster.h"
#include "formats/convert/graph.h"
#include "formats/packed_graph.h"
#include "passes/fused_kernels.h"
#include "strategy/layout_spec.h"

namespace shardwright {

absl::StatusOr<Model> PrepareModel(const v1::Graph& graph, const v1::JobOptions& options,
                                   bool use_examples) {
  SW_ASSIGN_OR_RETURN(ModelOptions own, ModelOptionsFromProto(options));
  own.dimensions.use_examples = use_examples;
  SW_ASSIGN_OR_RETURN(const GraphSource source, At("graph", GraphFromProto(graph)));
  return At("graph", Prepare(source, own));
}

absl::StatusOr<v1::JobOptions> WithRuntimeOf(std::string_view list, const std::string& place,
                                             v1::JobOptions options) {
  SW_ASSIGN_OR_RETURN(const Choices choices, Choices::Parse(list, place));
  if (!choices.runtime) return options;
  const std::string& name = KnownRuntimes()[*choices.runtime].name;
  if (!options.runtime().empty() && Keyword(options.runtime()) != Keyword(name)) {
    return BadInput(place, " names one runtime, and --runtime names ", Quote(options.runtime()));
  }
  options.set_runtime(name);
  return options;
}

v1::JobOptions WithDefaultsOf(const v1::Plan& plan, const v1::JobOptions& given) {
  v1::JobOptions options = plan.options();
  options.clear_memory_limit_bytes();
  options.clear_reserve_bytes();
  options.clear_nic_gbps();
  options.MergeFrom(given);
  return options;
}

absl::StatusOr<PreparedJob> PreparedJob::From(const v1::Graph& graph, const v1::Cluster& cluster,
                                              const v1::JobOptions& options,
                                              const PreparedJob* like) {
  if (options.memory_limit_bytes() < 0) return BadInput("memory_limit_bytes must be positive");
  if (!v1::Optimizer_IsValid(options.optimizer())) {
    return BadInput("the optimizer must be AdamW or SGD");
  }
  if (!options.runtime().empty()) SW_RETURN_IF_ERROR(FindRuntime(options.runtime()).status());
  PreparedJob job;
  SW_ASSIGN_OR_RETURN(
      job.cluster, At("cluster", ClusterFromProto(cluster, options.nic_gbps(), options.runtime())));
  Runtime& runtime = job.cluster.runtime;
  if (options.inference()) runtime = runtime.ForInference();
  if (like != nullptr) {
    job.model = like->model;
  } else {
    SW_ASSIGN_OR_RETURN(job.model, PrepareModel(graph, options, false));
    if (runtime.fuses_gates) FuseGates(job.model);
    if (runtime.fuses_loss) FuseLoss(job.model);
  }
  job.calibration = cluster.calibration();
  const Device& device = job.cluster.device;
  job.optimizer = options.optimizer() == v1::OPTIMIZER_SGD ? Optimizer::kSgd : Optimizer::kAdamW;
  job.memory_limit_bytes = options.memory_limit_bytes() > 0
                               ? static_cast<double>(options.memory_limit_bytes())
                               : std::floor(device.UsableBytes());
  job.overlap = runtime.overlaps && !options.no_overlap();
  if (options.has_reserve_bytes()) {
    if (options.memory_limit_bytes() > 0) return BadInput("give --memory or --reserve, not both");
    job.memory_limit_bytes =
        std::floor(device.memory_bytes - static_cast<double>(options.reserve_bytes()));
    if (options.reserve_bytes() < 0 || job.memory_limit_bytes < 1) {
      return BadInput("--reserve is ", options.reserve_bytes(), " bytes; give from 0 to less than ",
                      "the device's ", FormatBytes(device.memory_bytes));
    }
  }
  job.warnings = job.model.warnings;
  job.warnings.insert(job.warnings.end(), job.cluster.warnings.begin(), job.cluster.warnings.end());
  if (job.memory_limit_bytes > device.memory_bytes) {
    job.warnings.push_back(absl::StrCat("the memory limit of ", FormatBytes(job.memory_limit_bytes),
                                        " is more than the ", FormatBytes(device.memory_bytes),
                                        " that the device has"));
  }
  const auto is_bf16 = [](const Tensor& tensor) { return tensor.type.dtype == DType::kBF16; };
  if (!job.cluster.has_bf16 && std::ranges::any_of(job.model.graph.tensors, is_bf16)) {
    job.warnings.push_back(device.name +
                           " has no bf16, which is priced as f16; train with --dtype f16");
  }
  return job;
}

void PreparedJob::Describe(const v1::Graph& graph, const v1::JobOptions& options,
                           v1::Plan& plan) const {
  *plan.mutable_options() = options;
  if (absl::StatusOr<std::string> packed = PackGraph(graph); packed.ok()) {
    plan.set_graph_gzip(*std::move(packed));
  } else {
    plan.add_warnings(At("the plan cannot hold its graph", packed.status()).message());
  }
  *plan.mutable_accuracy() = AccuracyOf(model, cluster, calibration, plan.cost().step_seconds());
  plan.mutable_warnings()->Add(warnings.begin(), warnings.end());
  if (!graph.has_capture()) return;
  *plan.mutable_capture() = graph.capture();
  const bool staged = plan.micro_batches() > 1 || plan.has_pipeline();
  if (staged && RunsForwardTwice(model, {.ranks = 2})) {
    plan.add_warnings(
        "the module returns no loss, so its micro-batches run forward a second time once the loss "
        "is known; computing the loss in the module would save that");
  }
}

}  // namespace shardwright
