#include "costmodel/step/job.h"

#include <algorithm>

#include "ops_info/work.h"

namespace shardwright {
namespace {

// The products of an operator's backward pass, for each of its forward pass. One with weights has
// one for the gradient of its activations, and one for that of its weights.
int BackwardProducts(const Model& model, OpId op) {
  const Rule& rule = model.rule(op);
  int activations = 0;
  int weights = 0;
  for (int i = 0; i < rule.input_count; ++i) {
    if (!rule.operands[i].gradient || i == rule.traits.addend) continue;
    ++(model.value(model.graph.ops[op].inputs[i]).from_input ? activations : weights);
  }
  if (rule.experts() != nullptr) return std::min(activations, 1) + std::min(weights, 1);
  return std::min(activations + weights, 2);
}

// Full training counts three times the forward pass, as published figures do. With frozen weights,
// only the gradients that are needed count. Recomputation never does.
double ModelFlops(const Model& model) {
  double flops = model.ForwardMatmulFlops();
  if (!model.training) return flops;
  if (model.TrainedParameterCount() == model.ParameterCount()) return 3 * flops;
  for (OpId op = 0; op < model.op_count(); ++op) {
    if (model.rule(op).contracts()) {
      flops += MatmulFlops(model.rule(op)) * BackwardProducts(model, op);
    }
  }
  return flops;
}

}  // namespace

double SumWidening(const Job& job, DType dtype) {
  if (!job.cluster.runtime.widens_sums || job.model.micro_batches == 1 ||
      job.execution().gradient_type == dtype) {
    return 1;
  }
  return std::max(1.0 * DTypeBytes(DType::kF32) / DTypeBytes(dtype), 1.0);
}

double FlopsUtilisation(const Job& job, double step_seconds) {
  const Cluster& cluster = job.cluster;
  const double possible =
      cluster.device.f16_flops * static_cast<double>(cluster.devices()) * step_seconds;
  return possible > 0 ? ModelFlops(job.model) / possible : 0;
}

}  // namespace shardwright
