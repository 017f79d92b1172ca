#include "passes/prepare.h"

#include "base/limits.h"
#include "base/status.h"
#include "passes/fine_tuning.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

absl::Status CheckUpdates(const Model& model) {
  const Graph& graph = model.graph;
  std::vector<bool> taken(graph.tensors.size());
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.updated_by == kNone) continue;
    const Tensor& next = graph.tensors[tensor.updated_by];
    if (!graph.holds_backward) {
      return BadInput("parameter ", Quote(tensor.name), ": updated_by needs holds_backward");
    }
    if (model.value(tensor.updated_by).producer == kNone || taken[tensor.updated_by]) {
      return BadInput("parameter ", Quote(tensor.name), ": updated_by must name a computed result ",
                      "that updates no other parameter, but names ", Quote(next.name));
    }
    taken[tensor.updated_by] = true;
    if (next.type.shape != tensor.type.shape) {
      return BadInput("mismatched shapes: parameter ", Quote(tensor.name), " is ",
                      FormatShape(tensor.type.shape), ", but its update ", Quote(next.name), " is ",
                      FormatShape(next.type.shape));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> Prepare(const GraphSource& source, const ModelOptions& options) {
  if (options.mtp != 0 && options.mtp != source.mtp) {
    return BadInput("--mtp is ", options.mtp, ", but it holds ", source.mtp,
                    " layers of multi-token prediction; only a config.json can be given more");
  }
  Model model{.training = !options.inference && !source.holds_backward,
              .gathers_results = options.gathers_results,
              .warnings = source.warnings};
  SW_ASSIGN_OR_RETURN(const Dimensions dims,
                      Dimensions::Bind(source, options.dimensions, model.caveats));
  SW_ASSIGN_OR_RETURN(model.graph, LinkGraph(source, dims, options.inference, model.caveats));

  const InferOptions infer{.training = model.training || source.holds_backward,
                           .float_type = options.float_type};
  const int64_t batch = options.dimensions.batch;
  SW_ASSIGN_OR_RETURN(Inferred inferred, batch > 0 && dims.batch_name().empty()
                                             ? InferRebatched(model.graph, batch, infer)
                                             : InferShapes(model.graph, infer));
  model.unknown_types = std::move(inferred.unknown_types);
  model.caveats.insert(model.caveats.end(), inferred.caveats.begin(), inferred.caveats.end());
  SW_RETURN_IF_ERROR(FineTune(model.graph, inferred.rules, options.fine_tuning));

  if (options.fusion) {
    FuseActivations(model.graph, inferred.rules,
                    source.eager ? Epilogue::kOwnKernel : Epilogue::kSameKernel);
  }
  model.parts = Factorize(model.graph, inferred.rules);
  TraceDataflow(model, std::move(inferred.rules));
  SW_RETURN_IF_ERROR(CheckUpdates(model));
  if (model.training && options.fine_tuning.freezes() &&
      std::ranges::none_of(model.values, &Value::gradient)) {
    return BadInput("nothing is left to train: every weight that the outputs depend on is frozen. ",
                    "Freeze less, or plan with --inference");
  }
  SetBlocks(model, FindBlocks(model));
  const auto has_experts = [](const Rule& rule) { return rule.experts() != nullptr; };
  if (!options.stated_routing && std::ranges::any_of(model.rules, has_experts)) {
    model.caveats.push_back({Caveat::kEvenRouting});
  }
  if (model.ParameterCount() == kSaturated) {
    return BadInput("the count of parameter elements overflows the limit of 2^60");
  }
  return model;
}

}  // namespace shardwright
