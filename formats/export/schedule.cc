#include <algorithm>

#include "base/status.h"
#include "costmodel/step/buckets.h"
#include "costmodel/step/evaluator.h"
#include "costmodel/step/fused_reads.h"
#include "costmodel/step/resharding_graph.h"
#include "costmodel/step/tracer.h"
#include "formats/export/exporters.h"
#include "formats/export/schedule_savers.h"
#include "formats/proto/plan.h"
#include "formats/proto/runnable.h"
#include "formats/proto/version.h"
#include "graph/layout_text.h"
#include "passes/micro_batch.h"

namespace shardwright {
namespace {

class ScheduleWriter {
 public:
  ScheduleWriter(const Job& job, const Sharding& sharding, const ReshardingGraph& reshardings)
      : job_(job),
        model_(job.model),
        sharding_(sharding),
        reshardings_(reshardings),
        view_of_(model_.graph.tensors.size(), kNone) {
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (model_.is_view[op]) view_of_[model_.graph.ops[op].outputs[0]] = op;
    }
  }

  v1::Schedule Run() && {
    v1::Schedule schedule;
    schedule.set_format_version(kFormatVersion);
    *schedule.mutable_mesh() = MeshToProto(sharding_.mesh);
    for (int v = 0; v < model_.values.size(); ++v) *schedule.add_values() = WriteValue(v);
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (model_.is_view[op]) continue;
      v1::Schedule::Operator& out = *schedule.add_operators();
      out.set_name(model_.graph.ops[op].name);
      out.mutable_fused()->Assign(model_.graph.ops[op].fused.begin(),
                                  model_.graph.ops[op].fused.end());
      out.set_block(model_.block_of[op]);
      if (const Recipe recipe = model_.rule(op).traits.recipe; recipe != Recipe::kWide) {
        out.set_recipe(FactsOf(recipe).name);
      }
      if (!reshardings_.reruns[op].empty()) out.set_rerun(reshardings_.reruns[op].begin);
      for (const auto [v, u] : model_.reads[op]) *out.add_inputs() = WriteRead(v, u);
    }
    for (const auto [v, u] : model_.reads.back()) *schedule.add_outputs() = WriteRead(v, u);
    const std::vector<int> cuts = sharding_.staging.Cuts();
    for (int s = 0; s + 1 < cuts.size(); ++s) *schedule.add_stages() = WriteStage(s, cuts[s]);
    schedule.set_micro_batches(model_.micro_batches);
    const Execution& execution = job_.execution();
    schedule.set_compile(execution.compile);
    schedule.set_loss_keeps_scores(execution.compile || execution.linear_loss);
    return schedule;
  }

 private:
  std::string Text(const Layout& layout) const { return FormatLayout(layout, sharding_.mesh); }

  v1::Schedule::Stage WriteStage(int stage, int block) const {
    v1::Schedule::Stage out;
    out.set_rank(sharding_.staging.pipeline.RankOf(stage));
    out.set_first_block(block);
    for (int v = 0; v < model_.values.size(); ++v) {
      const std::optional<BoundaryTensor> boundary = BoundaryTensorAt(model_, sharding_, v, block);
      if (!boundary) continue;
      v1::Schedule::Stage::Arrival& arrival = *out.add_arrivals();
      arrival.set_value(model_.tensor(model_.values[v]).name);
      arrival.set_layout(Text(boundary->layout));
      arrival.set_held(boundary->held);
      arrival.set_gradient(boundary->gradient);
    }
    return out;
  }

  v1::Schedule::Route WritePath(const Hop& hop) const {
    v1::Schedule::Route out;
    out.set_regather(hop.regathers);
    for (const Step& step : hop.path->steps) {
      v1::Schedule::Step& own = *out.add_steps();
      for (int axis = 0; axis < sharding_.mesh.rank(); ++axis) {
        if (Contains(step.axes, axis)) own.add_axes(sharding_.mesh.names[axis]);
      }
      own.set_layout(Text(step.result));
    }
    return out;
  }

  v1::Schedule::Value WriteValue(int v) {
    const Value& value = model_.values[v];
    const ValueSharding& own = sharding_.values[v];
    const Layout source = SourceLayout(model_, sharding_, value);
    v1::Schedule::Value out;
    out.set_name(model_.tensor(value).name);
    out.set_layout(Text(source));
    out.set_chunked(IsChunked(model_, sharding_, value));
    if (own.optimizer != own.stored) {
      out.set_layout(Text(own.optimizer));
      *out.mutable_to_stored() = WritePath({reshardings_.to_stored[v]});
      out.set_gradient_with_optimizer(own.gradient_with_optimizer);
    }
    if (value.shared()) *out.mutable_to_held() = WritePath(reshardings_.held_values[v].to_held);
    return out;
  }

  v1::Schedule::Read WriteRead(int v, int u) {
    const Value& value = model_.values[v];
    const Use& use = value.uses[u];
    const OperandRead& read = reshardings_.reads[use.op][use.index];
    const bool passes = use.op < model_.op_count() && (use.index == 1 || use.index == 2) &&
                        PassesKeysRound(job_, sharding_, reshardings_, use.op);
    const Layout to = passes ? LayoutBeforeGather(model_, sharding_, value, read)
                             : UseLayout(model_, sharding_, use).value_or(Layout{});
    const auto as = [&](TensorId view) {
      return Text(
          model_.TranslateLayout(to, value.tensor, view, sharding_.mesh).value_or(Layout{}));
    };
    v1::Schedule::Read out;
    out.set_value(model_.tensor(value).name);
    *out.mutable_route() = WritePath(read.hop);
    while (passes && out.route().steps_size() > StepsBeforeGather(read)) {
      out.mutable_route()->mutable_steps()->RemoveLast();
    }
    for (TensorId t = use.tensor; t != value.tensor; t = model_.graph.ops[view_of_[t]].inputs[0]) {
      v1::Schedule::View& view = *out.add_views();
      view.set_operator_(model_.graph.ops[view_of_[t]].name);
      view.set_layout(as(t));
    }
    std::ranges::reverse(*out.mutable_views());
    out.set_layout(as(use.tensor));
    out.set_gradient(use.gradient);
    out.set_saved(read.saved);
    out.set_saved_narrow(read.saved && IsSavedNarrow(job_, reshardings_, read.held_value));
    return out;
  }

  const Job job_;
  const Model& model_;
  const Sharding& sharding_;
  const ReshardingGraph& reshardings_;
  std::vector<OpId> view_of_;  // By tensor: the view that makes it.
};

void AddBatches(const Model& whole, const BatchParts& parts, v1::Schedule& schedule) {
  for (TensorId t = 0; t < whole.graph.tensors.size(); ++t) {
    const std::optional<Part>& part = parts.where[t];
    if (!part) continue;
    v1::Schedule::Batch& out = (*schedule.mutable_batches())[whole.graph.tensors[t].name];
    out.set_dim(part->dim);
    out.set_outer(part->outer);
    out.set_inner(part->inner);
  }
  for (TensorId t = 0; t < whole.graph.tensors.size(); ++t) {
    const int v = whole.value_of[t];
    if (v == kNone) continue;
    const std::string& name = whole.graph.tensors[t].name;
    if (parts.summed[v] && whole.values[v].tensor == t) schedule.add_totals(name);
    if (parts.late[v]) schedule.add_late_values(name);
  }
  for (const TensorId t : whole.graph.outputs) {
    const int v = whole.value_of[t];
    if (parts.late[v]) schedule.add_summed_outputs(whole.graph.tensors[t].name);
    if (parts.reads_totals[v]) schedule.add_nonlinear_outputs(whole.graph.tensors[t].name);
  }
}

void AddPasses(const Pipeline& pipeline, int64_t micro_batches, v1::Schedule& schedule) {
  for (int rank = 0; pipeline.ranks > 1 && rank < pipeline.ranks; ++rank) {
    for (const Pass& pass : OrderOfRank(pipeline, rank, micro_batches, micro_batches, true)) {
      v1::Schedule::Pass& out = *schedule.add_passes();
      out.set_stage(pass.stage);
      out.set_micro_batch(pass.micro_batch);
      out.set_kind(static_cast<v1::Schedule::Pass::Kind>(static_cast<int>(pass.kind) + 1));
    }
  }
}

}  // namespace

absl::StatusOr<v1::Schedule> ToSchedule(const v1::Plan& plan, const Job& job, const Model& micro,
                                        const Sharding& sharding) {
  SW_RETURN_IF_ERROR(CheckRunnable(job));
  if (plan.allocation().groups().empty()) {
    SW_RETURN_IF_ERROR(Evaluate(job.With(micro), sharding).status());
  }
  const MeshTopology topology(job.cluster, sharding.mesh);
  ReshardingCache paths(micro, topology, sharding.direct_routes);
  SW_ASSIGN_OR_RETURN(ReshardingGraph reshardings, ReshardingGraph::Of(micro, sharding, paths));
  KeepLastWeights(job.With(micro), sharding.staging, reshardings);
  v1::Schedule schedule = ScheduleWriter(job.With(micro), sharding, reshardings).Run();
  AddSavers(job.With(micro), sharding, reshardings, schedule);
  schedule.set_overlap(job.execution().overlap.dp);
  schedule.set_overlaps_tp(job.execution().overlap.tp);
  AddPasses(sharding.staging.pipeline, micro.micro_batches, schedule);
  SW_ASSIGN_OR_RETURN(const std::vector<BlockTrace> traces,
                      Tracer(job.With(micro), sharding).Play(sharding));
  for (const BlockTrace& trace : traces) {
    const double saved = std::max(trace.held[MemoryKind::kActivations], 1.0);
    schedule.add_offloaded_shares(trace.offloaded_bytes / saved);
  }
  const TransfersInForce transfers(job, sharding.staging);
  for (const int block : BucketStarts(traces, sharding.staging)) schedule.add_bucket_starts(block);
  schedule.set_joins(transfers.bucket_bytes > 0);
  schedule.set_prefetch(transfers.prefetch);
  schedule.set_batch_parts(micro.batch_parts);
  schedule.set_peak_memory_bytes(plan.cost().peak_memory_bytes());
  schedule.set_memory_limit_bytes(plan.cost().memory_limit_bytes());
  if (micro.batch_parts == 1) return schedule;
  SW_ASSIGN_OR_RETURN(const BatchParts parts, SeparateSamples(job.model));
  AddBatches(job.model, parts, schedule);
  return schedule;
}

}  // namespace shardwright
