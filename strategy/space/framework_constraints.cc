#include "strategy/space/framework_constraints.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"

namespace shardwright {
namespace {

constexpr std::string_view kNames[] = {"", "Paddle", "MindSpore", "ONNX"};

// Splits whole dimensions as far as they divide, keeping the order in which the axes nest.
Layout WholeDimensions(const Layout& layout, const Shape& shape, const Mesh& mesh, bool nested) {
  std::vector<int> axes(mesh.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {},
                    [&](int axis) { return std::pair(layout[axis].part, layout[axis].order); });
  Layout whole = layout;
  Shape left = shape;
  std::array<int8_t, kMaxRank> taken = {};
  for (const int axis : axes) {
    if (!layout[axis].split()) continue;
    const int dim = layout[axis].part.dim;
    whole[axis] = {};
    if (left[dim] % mesh.sizes[axis] != 0 || (taken[dim] > 0 && !nested)) continue;
    left[dim] /= mesh.sizes[axis];
    whole[axis] = {.state = State::kSplit, .order = taken[dim]++, .part = {dim}};
  }
  return whole;
}

// Two axes that split adjacent parts evenly deal out the same elements as if they were nested.
bool SplitsFromOutside(const Layout& layout, const Mesh& mesh) {
  return std::ranges::all_of(layout.axes, [&](const Placement& p) {
    int64_t outside = 1;
    for (int axis = 0; axis < mesh.rank(); ++axis) {
      const Placement& other = layout[axis];
      if (other.split() && other.part.dim == p.part.dim && other.part.outer < p.part.outer) {
        outside *= mesh.sizes[axis];
      }
    }
    return !p.split() || outside == p.part.outer;
  });
}

bool CanExpressOperands(TargetFramework framework, const Model& model, OpId op,
                        const Strategy& strategy, const MeshChoice& mesh) {
  const Rule& rule = model.rule(op);
  for (int i = 0; i < rule.operands.size(); ++i) {
    const TensorId tensor = OperandTensor(model.graph.ops[op], i);
    const Layout own = FactorLayout(rule, strategy, i);
    // A view is an operator of the framework's, so what it views must be expressible too.
    for (const TensorId as : {tensor, model.value(tensor).tensor}) {
      const Shape& shape = model.graph.tensors[as].type.shape;
      const std::optional<Layout> layout = model.TranslateLayout(own, tensor, as, mesh.searched);
      if (!layout ||
          NearestExpressible(framework, Normalize(mesh.Lift(*layout), shape, mesh.target), shape,
                             mesh.target, i >= rule.input_count)
              .lost) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<TargetFramework> ParseFramework(std::string_view text) {
  const auto* found = std::ranges::find(kNames, Keyword(text), Keyword);
  if (found != std::end(kNames)) return static_cast<TargetFramework>(found - kNames);
  return BadInput("--framework is ", Quote(text),
                  "; use megatron, torchtitan, paddle, mindspore or onnx",
                  Suggestion(text, {"megatron", "torchtitan", "paddle", "mindspore", "onnx"}));
}

std::string_view FrameworkName(TargetFramework framework) {
  return kNames[static_cast<int>(framework)];
}

ExpressibleLayout NearestExpressible(TargetFramework framework, const Layout& layout,
                                     const Shape& shape, const Mesh& mesh, bool result) {
  ExpressibleLayout nearest{WithoutGradient(layout)};
  if (framework == TargetFramework::kAny) return nearest;
  const bool nests = framework != TargetFramework::kPaddle;
  if (framework != TargetFramework::kOnnx) {
    nearest.layout = WholeDimensions(nearest.layout, shape, mesh, nests);
    if (!SplitsFromOutside(layout, mesh)) nearest.lost = Inexpressible::kInnerFactor;
  }
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    const Placement& p = layout[axis];
    if (p.state == State::kPartial && framework != TargetFramework::kPaddle) {
      nearest.layout[axis] = {};
      if (!result) nearest.lost = Inexpressible::kPartialInput;
    }
    if (!p.split()) continue;
    if (p.part.Size(shape) % mesh.GroupSize(layout.AxesSplitting(p.part)) != 0) {
      if (framework == TargetFramework::kOnnx) nearest.layout[axis] = {};
      nearest.lost = Inexpressible::kUnevenSplit;
    } else if (!nearest.layout[axis].split() && !nearest.lost) {
      nearest.lost = Inexpressible::kNestedAxes;
    }
  }
  return nearest;
}

bool MindSporeSplitsStatistics(std::string_view type) {
  return type == "reduce_max" || type == "reduce_min" || type.starts_with("batch_norm");
}

bool CanExpress(TargetFramework framework, const Model& model, OpId op, const Strategy& strategy,
                const MeshChoice& mesh) {
  if (framework == TargetFramework::kAny) return true;
  const auto lacks = [&](const Choice& choice) {
    return choice.kind == Choice::kRouted ||
           (framework == TargetFramework::kMindSpore && choice.splits() &&
            model.rule(op).factors[choice.index].kind == FactorKind::kStatistics &&
            !MindSporeSplitsStatistics(model.graph.ops[op].type));
  };
  return std::ranges::none_of(strategy, lacks) &&
         CanExpressOperands(framework, model, op, strategy, mesh);
}

bool CanStore(TargetFramework framework, const Shape& shape, const Layout& layout,
              const MeshChoice& mesh) {
  return framework == TargetFramework::kAny ||
         !NearestExpressible(framework, Normalize(mesh.Lift(layout), shape, mesh.target), shape,
                             mesh.target, false)
              .lost;
}

bool CanExpress(TargetFramework framework, const Model& model, const Sharding& sharding) {
  if (framework == TargetFramework::kAny) return true;
  const std::optional<MeshChoice> mesh = MeshChoice::Of(sharding.mesh, sharding.mesh);
  if (!mesh) return false;
  for (OpId op = 0; op < model.op_count(); ++op) {
    if (!model.is_view[op] && !CanExpress(framework, model, op, sharding.ops[op].strategy, *mesh)) {
      return false;
    }
  }
  for (size_t v = 0; v < model.values.size(); ++v) {
    const Tensor& tensor = model.tensor(model.values[v]);
    const ValueSharding& own = sharding.values[v];
    if (tensor.role == Role::kParameter &&
        (WithoutGradient(own.stored) != WithoutGradient(own.optimizer) ||
         !CanStore(framework, tensor.type.shape, own.stored, *mesh))) {
      return false;
    }
  }
  return true;
}

absl::StatusOr<Choices> ChoicesWithin(TargetFramework framework, Choices fixed) {
  if (framework == TargetFramework::kAny) return fixed;
  const auto hold = [&](std::optional<int64_t>& choice, int64_t off, std::string_view what) {
    if (choice.value_or(off) != off) {
      return BadInput("--fix asks for ", what, ", which ", FrameworkName(framework),
                      "'s annotations cannot express");
    }
    choice = off;
    return absl::OkStatus();
  };
  if (framework != TargetFramework::kPaddle || fixed.zero.value_or(3) % 3 != 0) {
    SW_RETURN_IF_ERROR(hold(fixed.zero, 0, "a stage of ZeRO"));
  }
  SW_RETURN_IF_ERROR(hold(fixed.schedule, 0, "a schedule other than 1F1B"));
  if (!fixed.offload) fixed.offload = 0;
  if (fixed.ep) SW_RETURN_IF_ERROR(hold(fixed.ep, 1, "expert parallelism"));
  if (framework == TargetFramework::kOnnx) {
    SW_RETURN_IF_ERROR(hold(fixed.recompute, 0, "recomputation"));
    if (!fixed.micro) SW_RETURN_IF_ERROR(hold(fixed.micro_batches, 1, "micro-batches"));
    if (fixed.micro) SW_RETURN_IF_ERROR(hold(fixed.micro, 0, "micro-batches"));
  }
  return fixed;
}

}  // namespace shardwright
