#include "strategy/trainers/job_facts.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "passes/picked_reruns.h"

namespace shardwright {
namespace {

void AddWeights(const Model& model, JobFacts& facts) {
  constexpr std::string_view kLayers = "layers.";
  absl::flat_hash_set<std::string_view> named_layers;
  int64_t largest = 0;
  for (const Value& value : model.values) {
    const Tensor& tensor = model.tensor(value);
    if (tensor.role != Role::kParameter || !tensor.weight()) continue;
    facts.frozen |= tensor.frozen;
    const std::string_view name = tensor.name;
    if (const size_t at = name.find(kLayers); at != std::string_view::npos) {
      named_layers.insert(name.substr(0, name.find('.', at + kLayers.size())));
    }
    const Shape& shape = tensor.type.shape;
    if (shape.size() < 2 || value.uses.empty() || value.uses[0].op == model.op_count()) continue;
    if (Elements(shape) > largest) {
      largest = Elements(shape);
      facts.dtype = tensor.type.dtype;
    }
    const OpId op = value.uses[0].op;
    const Kernel kernel = model.rule(op).traits.kernel;
    if (model.graph.ops[op].type == "embedding") {
      facts.vocabulary = std::max(facts.vocabulary, shape[0]);
      facts.tied |= model.block_of[value.uses.back().op] != model.block_of[op];
    } else if (kernel == Kernel::kExperts) {
      facts.expert_width = std::reduce(shape.begin() + 1, shape.end(), facts.expert_width,
                                       std::gcd<int64_t, int64_t>);
    } else if (kernel == Kernel::kMatmul && model.blocks[model.block_of[op]].layer) {
      facts.width = std::gcd(facts.width, std::ranges::max(shape));
    }
  }
  facts.whole_layers = named_layers.empty() || std::cmp_equal(named_layers.size(), facts.layers);
}

void AddRules(const Model& model, JobFacts& facts) {
  for (const Rule& rule : model.rules) {
    facts.sinks |= rule.traits.sinks;
    facts.windows |= rule.traits.window > 0 && rule.traits.window < facts.extents.sequence;
    facts.has_scores |= rule.traits.unfused;
    if (rule.traits.kernel != Kernel::kScan || rule.traits.scan == Scan::kConvolution) continue;
    facts.delta_rule |= rule.traits.scan >= Scan::kDelta;
    int64_t heads = 1;
    for (const Factor& factor : rule.factors) {
      if (factor.role != GemmRole::kBatch || factor.batch) continue;
      if (heads == 1) facts.scan_groups = std::gcd(facts.scan_groups, factor.size);
      heads *= factor.size;
    }
    facts.scan_heads = std::gcd(facts.scan_heads, heads);
  }
}

// They start where hidden states are first joined to the next tokens' embeddings.
int CountPredictingLayers(const Model& model) {
  const auto& ops = model.graph.ops;
  const auto first =
      std::ranges::find_if(ops, [](const Op& op) { return op.name.ends_with(".joined"); });
  if (first == ops.end()) return 0;
  const auto block = model.blocks.begin() + model.block_of[first - ops.begin()];
  return static_cast<int>(
      std::count_if(block, model.blocks.end(), [](const Block& x) { return x.layer; }));
}

bool Reruns(const Model& model, Recompute module) {
  std::vector<Recompute> by_block;
  by_block.reserve(model.blocks.size());
  for (const Block& block : model.blocks) {
    by_block.push_back(block.layer ? module : Recompute::kNone);
  }
  return std::ranges::any_of(PickReruns(model, by_block),
                             [](Rerun rerun) { return rerun != Rerun::kNo; });
}

}  // namespace

JobFacts JobFacts::Of(const Workload& workload) {
  const Job& job = workload.job();
  const Model& model = job.model;
  const Model& folded = workload.FoldedMicroModel(1).model;
  JobFacts facts{.extents = workload.extents(),
                 .layers = model.LayerCount(),
                 .has_mlp = Reruns(folded, Recompute::kMlp),
                 .has_latents = Reruns(folded, Recompute::kMlaUpProjection),
                 .training = model.training,
                 .optimizer = job.optimizer,
                 .nvlink_devices = job.cluster.Tiers().front().size,
                 .stores_narrow_weights = job.cluster.runtime.stores_narrow_weights,
                 .hides_offload = job.cluster.runtime.hides_offload};
  facts.predicts_ahead = std::ranges::any_of(
      model.graph.ops, [](const Op& op) { return op.name.starts_with("labels.mtp"); });
  facts.predicting_layers = CountPredictingLayers(model);
  AddWeights(model, facts);
  AddRules(model, facts);
  return facts;
}

}  // namespace shardwright
