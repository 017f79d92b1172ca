#include "costmodel/legality.h"

#include <algorithm>

#include "base/status.h"
#include "graph/layout_text.h"

namespace shardwright {
namespace {

absl::Status CheckParameter(const Model& model, const Value& value, const Sharding& sharding) {
  const Tensor& tensor = model.tensor(value);
  const ValueSharding& own = sharding.values[model.value_of[value.tensor]];
  SW_RETURN_IF_ERROR(CheckLayout(own.stored, tensor.type.shape, sharding.mesh));
  SW_RETURN_IF_ERROR(CheckLayout(own.optimizer, tensor.type.shape, sharding.mesh));
  if (own.stored.AxesIn(State::kPartial) != 0 || own.optimizer.AxesIn(State::kPartial) != 0) {
    return BadInput("a parameter cannot be stored as a partial sum (P)");
  }
  if (own.optimizer.AxesIn(State::kReplicated) != 0) {
    return BadInput("its optimizer would see only a share of the gradient (R); use I or S");
  }
  if (model.graph.plain_parameters && own.optimizer != Plain(own.optimizer)) {
    return BadInput("it lies as ", FormatLayout(own.optimizer, sharding.mesh),
                    ", but the graph's parameters split by whole dimensions in the mesh's order");
  }
  if (!value.gradient && own.optimizer != own.stored) {
    return BadInput("it is not trained, so it has no optimizer layout of its own");
  }
  if (tensor.updated_by == kNone) return absl::OkStatus();
  const std::vector<TensorId>& outputs = model.graph.outputs;
  const Layout& next =
      sharding.outputs[std::ranges::find(outputs, tensor.updated_by) - outputs.begin()];
  if (next == own.stored) return absl::OkStatus();
  return BadInput("it lies as ", FormatLayout(own.stored, sharding.mesh), ", but its update as ",
                  FormatLayout(next, sharding.mesh));
}

}  // namespace

absl::Status CheckLegal(const Model& model, const Sharding& sharding) {
  const Mesh& mesh = sharding.mesh;
  const auto in = [](std::string_view kind, const std::string& name, const absl::Status& status) {
    return status.ok() ? status : At(absl::StrCat(kind, " ", Quote(name)), status);
  };
  for (OpId op = 0; op < model.op_count(); ++op) {
    if (model.is_view[op]) continue;
    SW_RETURN_IF_ERROR(in("operator", model.graph.ops[op].name,
                          CheckStrategy(model.rule(op), sharding.ops[op].strategy, mesh)));
  }
  for (int i = 0; i < model.graph.outputs.size(); ++i) {
    const Tensor& tensor = model.graph.tensors[model.graph.outputs[i]];
    SW_RETURN_IF_ERROR(
        in("output", tensor.name, CheckLayout(sharding.outputs[i], tensor.type.shape, mesh)));
    if (!IsLegalEnding(model, model.graph.outputs[i], sharding.outputs[i], mesh)) {
      const std::optional<Layout> fixed = FixedEnding(model, model.graph.outputs[i], mesh);
      return BadInput("output ", Quote(tensor.name), " ends as ",
                      FormatLayout(sharding.outputs[i], mesh),
                      fixed ? "; the graph needs it as " + FormatLayout(*fixed, mesh)
                            : "; an output ends as S or I, and only a loss as P");
    }
  }
  for (int v = 0; v < model.values.size(); ++v) {
    const Tensor& tensor = model.tensor(model.values[v]);
    SW_RETURN_IF_ERROR(
        in("tensor", tensor.name, CheckLayout(sharding.values[v].held, tensor.type.shape, mesh)));
    if (tensor.role != Role::kParameter) continue;
    SW_RETURN_IF_ERROR(
        in("parameter", tensor.name, CheckParameter(model, model.values[v], sharding)));
  }
  return absl::OkStatus();
}

}  // namespace shardwright
