#include "formats/proto/plan.h"

#include <limits>

#include "formats/proto/cluster.h"
#include "formats/proto/sharding.h"
#include "formats/proto/units.h"
#include "formats/proto/version.h"
#include "graph/layout_text.h"
#include "passes/passes.h"
#include "passes/picked_reruns.h"

namespace shardwright {
namespace {

constexpr const char* kPipelineAxis = "pp";

// The enums are in the same order, after the protos' UNSPECIFIED.
template <typename Proto, typename Own>
Proto ToEnum(Own value) {
  return static_cast<Proto>(static_cast<int>(value) + 1);
}
static_assert(v1::PHASE_UPDATE == static_cast<int>(Phase::kUpdate) + 1);
static_assert(v1::Collective::KIND_SEND_RECV == static_cast<int>(CollectiveKind::kSendRecv) + 1);
static_assert(v1::Block::RECOMPUTE_FULL == static_cast<int>(Recompute::kFull) + 1);
static_assert(v1::Pipeline::SCHEDULE_DUALPIPEV == static_cast<int>(Schedule::kDualPipeV) + 1);
static_assert(v1::Plan::STATUS_UNKNOWN == static_cast<int>(PlanStatus::kUnknown) + 1);

template <typename Message>
void SetLayout(const Shape& shape, const Layout& layout, const Mesh& mesh, Message& out) {
  out.set_layout(FormatLayout(layout, mesh));
  for (std::string& axes : TensorMap(layout, shape, mesh)) out.add_tensor_map(std::move(axes));
  for (const int64_t size : LocalShape(layout, shape, mesh)) out.add_local_shape(size);
}

void AddValues(const Model& model, const Sharding& sharding, v1::Plan& plan) {
  const Mesh& mesh = sharding.mesh;
  for (TensorId t = 0; t < model.graph.tensors.size(); ++t) {
    const Tensor& tensor = model.graph.tensors[t];
    if (model.value_of[t] == kNone || model.value(t).tensor != t) continue;
    const ValueSharding& own = sharding.values[model.value_of[t]];
    if (model.value(t).shared()) {
      (*plan.add_shared_tensors() = LayoutToProto(tensor, own.held, mesh))
          .set_regather(own.regather);
    }
    if (tensor.role != Role::kParameter) continue;
    v1::Parameter& out = tensor.trainable ? *plan.add_parameters() : *plan.add_buffers();
    out.set_name(tensor.name);
    out.mutable_shape()->Assign(tensor.type.shape.begin(), tensor.type.shape.end());
    out.set_dtype(DTypeName(tensor.type.dtype));
    SetLayout(tensor.type.shape, own.stored, mesh, out);
    if (own.optimizer != own.stored) out.set_optimizer_layout(FormatLayout(own.optimizer, mesh));
    out.set_gradient_with_optimizer(own.gradient_with_optimizer);
    if (sharding.staging.pipeline.ranks == 1) continue;
    for (const Use& use : model.value(t).uses) {
      const int stage = sharding.staging.stage_of[model.block_of[use.op]];
      if (out.stages().empty() || *out.stages().rbegin() != stage) out.add_stages(stage);
    }
    if (out.stages().empty()) out.add_stages(0);
  }
  for (int i = 0; i < model.graph.outputs.size(); ++i) {
    *plan.add_outputs() =
        LayoutToProto(model.graph.tensors[model.graph.outputs[i]], sharding.outputs[i], mesh);
  }
}

// By tensor: the first use of it, or of a view of it.
std::vector<const Use*> FirstUses(const Model& model) {
  std::vector<const Use*> first(model.graph.tensors.size());
  const auto offer = [&](TensorId t, const Use* use) {
    if (first[t] == nullptr || use < first[t]) first[t] = use;
  };
  for (const Value& value : model.values) {
    for (const Use& use : value.uses) offer(use.tensor, &use);
  }
  for (OpId op = model.op_count() - 1; op >= 0; --op) {
    if (model.is_view[op]) {
      offer(model.graph.ops[op].inputs[0], first[model.graph.ops[op].outputs[0]]);
    }
  }
  return first;
}

void AddOperators(const Job& job, const Sharding& sharding, v1::Plan& plan) {
  const Model& model = job.model;
  const Mesh& mesh = sharding.mesh;
  const MeshTopology topology(job.cluster, mesh);
  const std::vector<const Use*> first_uses = FirstUses(model);
  const std::vector<OpRange> reruns = RerunsByOp(model, sharding.staging.recompute);
  const std::vector<Rerun> picked = PickReruns(model, sharding.staging.recompute);
  std::vector<std::optional<std::pair<Strategy, CompOpCost>>> last_costs(model.rules.size());
  for (OpId id = 0; id < model.op_count(); ++id) {
    const Op& op = model.graph.ops[id];
    const Rule& rule = model.rule(id);
    const OpSharding& own = sharding.ops[id];
    v1::Operator& out = *plan.add_operators();
    out.set_name(op.name);
    out.set_type(op.type);
    out.mutable_fused()->Assign(op.fused.begin(), op.fused.end());
    out.set_view(model.is_view[id]);
    out.set_stage(sharding.staging.stage_of[model.block_of[id]]);
    const Rerun rerun = picked.empty() ? Rerun::kNo : picked[id];
    out.set_recomputed(!reruns[id].empty() || rerun != Rerun::kNo);
    for (int i = 0; i < rule.operands.size(); ++i) {
      const TensorId t = OperandTensor(op, i);
      Layout layout = OperandLayout(rule, own.strategy, i, mesh);
      if (model.is_view[id]) {
        const Layout needed =
            UseLayout(model, sharding, *first_uses[op.outputs[0]]).value_or(Layout{});
        layout = model.TranslateLayout(needed, model.value(t).tensor, t, mesh).value_or(Layout{});
      }
      v1::TensorLayout& operand = i < rule.input_count ? *out.add_inputs() : *out.add_outputs();
      operand = LayoutToProto(model.graph.tensors[t], layout, mesh);
      operand.set_regather(i < rule.input_count && own.regather[i]);
    }
    if (model.is_view[id]) continue;
    auto& last = last_costs[model.rule_of[id]];
    if (!last || last->first != own.strategy) {
      last.emplace(own.strategy, CompOpCost(rule, own.strategy, topology));
    }
    const CompOpCost& cost = last->second;
    out.set_compute_seconds(cost.forward.compute_seconds + cost.backward.compute_seconds);
    if (!out.recomputed()) continue;
    out.set_recompute_seconds(rerun == Rerun::kActivation ? cost.activation_seconds
                                                          : cost.forward.compute_seconds);
  }
}

void SetRecompute(Recompute level, v1::Block& block) {
  if (level <= Recompute::kPerOp) {
    block.set_recompute(PicksOperators(level) ? v1::Block::RECOMPUTE_PER_OP
                                              : ToEnum<v1::Block::Recompute>(level));
    return;
  }
  block.set_recompute(v1::Block::RECOMPUTE_MODULES);
  for (size_t bit = 0; bit < kRecomputeNames.size(); ++bit) {
    if (Includes(level, static_cast<Recompute>(1U << bit))) {
      block.add_recomputed_modules(kRecomputeNames[bit]);
    }
  }
}

void AddStages(const EvaluatedSharding& evaluated, v1::Plan& plan) {
  const Model& model = *evaluated.model;
  const Staging& staging = evaluated.sharding.staging;
  for (int s = 0; staging.pipeline.ranks > 1 && s < staging.pipeline.stages(); ++s) {
    const StageCost& cost = evaluated.evaluation.stages[s];
    plan.mutable_pipeline()->set_axis(kPipelineAxis);
    plan.mutable_pipeline()->set_schedule(
        ToEnum<v1::Pipeline::Schedule>(staging.pipeline.schedule));
    v1::Pipeline::Stage& out = *plan.mutable_pipeline()->add_stages();
    out.set_rank(staging.pipeline.RankOf(s));
    out.set_forward_seconds(cost.forward_seconds);
    out.set_backward_seconds(cost.backward_seconds);
    out.set_in_flight(cost.in_flight);
    out.set_peak_memory_bytes(SaturatingCast(cost.peak_bytes));
  }
  for (size_t b = 0; b < model.blocks.size() && model.op_count() > 0; ++b) {
    v1::Block& out = *plan.add_blocks();
    out.set_first_operator(model.graph.ops[model.blocks[b].ops.begin].name);
    out.set_layer(model.blocks[b].layer);
    out.set_stage(staging.stage_of[b]);
    SetRecompute(staging.recompute[b], out);
    if (!plan.has_pipeline() || !out.layer()) continue;
    v1::Pipeline::Stage& stage = *plan.mutable_pipeline()->mutable_stages(out.stage());
    stage.set_layers(stage.layers() + 1);
  }
}

void AddCollectives(const Model& model, const EvaluatedSharding& evaluated, v1::Plan& plan) {
  const Mesh& mesh = evaluated.sharding.mesh;
  for (const CollectiveCalls& calls : evaluated.evaluation.collectives) {
    v1::Collective& out = *plan.add_collectives();
    out.set_kind(KindToProto(calls.collective.kind));
    out.set_phase(ToEnum<v1::Phase>(calls.phase));
    for (int axis = 0; axis < mesh.rank(); ++axis) {
      if (Contains(calls.collective.axes, axis)) out.add_axes(mesh.names[axis]);
    }
    if (calls.collective.axes == 0) out.add_axes(kPipelineAxis);
    out.set_stage(calls.stage);
    out.set_background(calls.background);
    out.set_tensor(model.graph.tensors[calls.tensor].name);
    out.set_bytes(SaturatingCast(calls.collective.bytes));
    out.set_count(
        static_cast<int32_t>(std::min<int64_t>(calls.count, std::numeric_limits<int32_t>::max())));
    out.set_seconds(calls.seconds);
    out.set_statistics(calls.statistics);
  }
}

}  // namespace

v1::Collective::Kind KindToProto(CollectiveKind kind) { return ToEnum<v1::Collective::Kind>(kind); }

v1::PassCost PassToProto(const CompOpCost::Pass& pass) {
  v1::PassCost proto;
  proto.set_flops(pass.flops);
  proto.set_memory_traffic_bytes(pass.memory_traffic_bytes);
  proto.set_compute_seconds(pass.compute_seconds);
  proto.set_communication_seconds(pass.communication_seconds);
  return proto;
}

v1::Mesh MeshToProto(const Mesh& mesh) {
  v1::Mesh proto;
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    v1::Mesh::Axis& out = *proto.add_axes();
    out.set_name(mesh.names[axis]);
    out.set_size(mesh.sizes[axis]);
  }
  return proto;
}

v1::Mesh WholeMeshToProto(const Sharding& sharding) {
  Mesh mesh = sharding.mesh;
  if (const int ranks = sharding.staging.pipeline.ranks; ranks > 1) {
    mesh.sizes.insert(mesh.sizes.begin(), ranks);
    mesh.names.insert(mesh.names.begin(), kPipelineAxis);
  }
  return MeshToProto(mesh);
}

v1::Cost CostToProto(const Job& job, const EvaluatedSharding& evaluated) {
  const Evaluation& evaluation = evaluated.evaluation;
  using enum MemoryKind;
  v1::Cost cost;
  cost.set_step_seconds(evaluation.step_seconds());
  cost.set_compute_seconds(evaluation.compute_seconds);
  cost.set_communication_seconds(evaluation.communication_seconds);
  cost.set_exposed_communication_seconds(evaluation.exposed_seconds);
  cost.set_bubble_seconds(evaluation.bubble_seconds);
  cost.set_host_seconds(evaluation.host_seconds);
  cost.set_peak_memory_bytes(SaturatingCast(evaluation.reserved_bytes()));
  cost.set_host_memory_bytes(SaturatingCast(evaluation.host_bytes));
  if (evaluation.host_bytes > 0) {
    cost.set_host_memory_limit_bytes(SaturatingCast(job.cluster.device.host_memory_bytes));
  }
  cost.set_memory_limit_bytes(SaturatingCast(job.memory_limit_bytes));
  v1::Memory& memory = *cost.mutable_memory();
  memory.set_parameter_bytes(SaturatingCast(evaluation.peak[kParameters]));
  memory.set_gradient_bytes(SaturatingCast(evaluation.peak[kGradients]));
  memory.set_optimizer_state_bytes(SaturatingCast(evaluation.peak[kOptimizerState]));
  memory.set_activation_bytes(SaturatingCast(evaluation.peak[kActivations]));
  memory.set_gathered_weight_bytes(SaturatingCast(evaluation.peak[kGatheredWeights]));
  memory.set_temporary_bytes(SaturatingCast(evaluation.peak[kTemporary]));
  memory.set_allocator_bytes(SaturatingCast(evaluation.allocator_bytes));
  if (evaluation.peak_op < job.model.op_count()) {
    cost.set_peak_operator(job.model.graph.ops[evaluation.peak_op].name);
  }
  cost.set_peak_phase(ToEnum<v1::Phase>(evaluation.peak_phase));
  return cost;
}

v1::TensorLayout LayoutToProto(const Tensor& tensor, const Layout& layout, const Mesh& mesh) {
  v1::TensorLayout proto;
  proto.set_tensor(tensor.name);
  proto.mutable_shape()->Assign(tensor.type.shape.begin(), tensor.type.shape.end());
  SetLayout(tensor.type.shape, layout, mesh, proto);
  return proto;
}

v1::Plan PlanToProto(const Job& job, const EvaluatedSharding& evaluated,
                     const std::vector<Baseline>& baselines) {
  v1::Plan plan;
  plan.set_format_version(kFormatVersion);
  plan.set_status(evaluated.evaluation.fits ? v1::Plan::STATUS_FEASIBLE
                                            : v1::Plan::STATUS_INFEASIBLE);
  plan.set_model_name(job.model.graph.name);
  *plan.mutable_cluster() = ClusterToProto(job.cluster);
  *plan.mutable_runtime() = RuntimeToProto(job.cluster.runtime);
  *plan.mutable_mesh() = WholeMeshToProto(evaluated.sharding);
  *plan.mutable_cost() = CostToProto(job, evaluated);
  const Model& model = *evaluated.model;
  plan.set_batch(job.model.Batch());
  plan.set_micro_batches(model.micro_batches);
  plan.set_layout(evaluated.layout);
  *plan.mutable_parallelism() = ParallelismOf(evaluated);
  plan.set_direct_routes(evaluated.sharding.direct_routes);
  plan.set_plain_attention(
      std::ranges::any_of(model.rules, [](const Rule& rule) { return rule.traits.unfused; }));
  for (const Baseline& baseline : baselines) {
    v1::Baseline& out = *plan.add_baselines();
    out.set_name(baseline.name);
    out.set_layout(baseline.spec.ToString());
    out.set_fits(baseline.evaluated->evaluation.fits);
    out.set_step_seconds(baseline.evaluated->evaluation.step_seconds());
    out.set_peak_memory_bytes(SaturatingCast(baseline.evaluated->evaluation.reserved_bytes()));
  }
  AddStages(evaluated, plan);
  AddOffloadAndTransfers(job.With(model), evaluated.sharding.staging, plan);
  AddValues(model, evaluated.sharding, plan);
  AddOperators(job.With(model), evaluated.sharding, plan);
  AddCollectives(model, evaluated, plan);
  return plan;
}

void AddSearch(const PlannerResult& result, v1::Plan& plan) {
  plan.set_status(ToEnum<v1::Plan::Status>(result.status));
  v1::Search& search = *plan.mutable_search();
  if (result.plan.evaluation.fits) {
    const double step = result.plan.evaluation.step_seconds();
    search.set_objective_seconds(step);
    search.set_proved_gap(step > 0 ? 1 - result.lower_bound_seconds / step : 0);
  }
  if (result.lower_bound_seconds < kInfinity) {
    search.set_lower_bound_seconds(result.lower_bound_seconds);
  }
  search.set_floor_seconds(result.floor_seconds);
  search.set_layouts_priced(result.layouts_evaluated);
  search.set_layouts_pruned(result.layouts_pruned);
  for (const MeshOutcome& outcome : result.meshes) {
    v1::Search::MeshResult& out = *search.add_meshes();
    out.set_pp(outcome.pipeline.ranks);
    out.set_vpp(outcome.pipeline.chunks);
    out.set_micro_batches(outcome.micro_batches);
    out.set_recomputed_blocks(outcome.recomputed_blocks);
    out.mutable_sizes()->Assign(outcome.mesh.sizes.begin(), outcome.mesh.sizes.end());
    if (outcome.best_seconds < kInfinity) out.set_objective_seconds(outcome.best_seconds);
    if (outcome.lower_bound_seconds < kInfinity) {
      out.set_lower_bound_seconds(outcome.lower_bound_seconds);
    }
  }
}

}  // namespace shardwright
