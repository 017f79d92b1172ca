#include "formats/export/schedule_savers.h"

#include <algorithm>

#include "costmodel/step/offload.h"

namespace shardwright {
namespace {

v1::Schedule::Operator::Replay ReplayOf(Rerun rerun) {
  using Operator = v1::Schedule::Operator;
  if (rerun == Rerun::kActivation) return Operator::REPLAY_ACTIVATION;
  if (rerun == Rerun::kKeepsResults) return Operator::REPLAY_KEEPING_RESULTS;
  return rerun == Rerun::kRemakesResults ? Operator::REPLAY_DROPPING_RESULTS
                                         : Operator::REPLAY_UNSPECIFIED;
}

// As PickedBuffers::AddHop has it. A pipeline's stage lacks the source of what arrives gathered.
void MarkFirstRoute(const Model& model, const HeldValue& held, const Hop& hop,
                    v1::Schedule::Route& route) {
  const Value& value = model.values[held.value];
  const bool gathers = hop.path->copies() && hop.bytes > held.bytes;
  if (value.producer == kNone || !gathers || !(held.remade || held.reread)) return;
  const bool one_block =
      model.block_of[value.uses.front().op] == model.block_of[value.uses.back().op];
  route.set_repeated(hop.regathers && held.reread && one_block);
  route.set_regather(true);
}

void AddReplays(const Model& model, const Sharding& sharding, const ReshardingGraph& reshardings,
                v1::Schedule& schedule) {
  for (OpId op = 0, written = 0; op < model.op_count(); ++op) {
    if (model.is_view[op]) continue;
    v1::Schedule::Operator& out = *schedule.mutable_operators(written++);
    const Rerun rerun = reshardings.Picked(op);
    out.set_replay(ReplayOf(rerun));
    out.set_exchanges_once(rerun > Rerun::kActivation && model.rule(op).experts() != nullptr &&
                           sharding.staging.recompute[model.block_of[op]] == Recompute::kPerOp);
    for (int i = 0; i < out.inputs_size(); ++i) {
      const OperandRead& read = reshardings.reads[op][i];
      const HeldValue& held = reshardings.held_values[read.held_value];
      if (rerun > Rerun::kActivation) out.mutable_inputs(i)->set_saved(true);
      if (held.to_held.path == nullptr) {
        MarkFirstRoute(model, held, read.hop, *out.mutable_inputs(i)->mutable_route());
      } else {
        MarkFirstRoute(model, held, held.to_held,
                       *schedule.mutable_values(held.value)->mutable_to_held());
      }
    }
  }
}

// As ListParameterWork has it. But the copies of a tied parameter are all updated in one place, so
// that they round alike.
void AddOffloadedState(const Job& job, const Sharding& sharding, v1::Schedule& schedule) {
  const Model& model = job.model;
  const std::vector<BlockOffload> offload = OffloadInForce(job, sharding.staging);
  for (int v = 0; !offload.empty() && v < model.values.size(); ++v) {
    const Value& value = model.values[v];
    if (value.producer != kNone || model.tensor(value).role != Role::kParameter) continue;
    v1::Schedule::Value& out = *schedule.mutable_values(v);
    out.set_offloaded_weights(job.execution().offload.parameters);
    if (value.uses.empty()) continue;
    const int first = model.block_of[value.uses.front().op];
    if (first == model.block_of[value.uses.back().op] && offload[first].parameters) {
      out.set_offloaded_weights(true);
    }
    const auto moves = [&](const Use& use) { return offload[model.block_of[use.op]].optimizer; };
    const bool tied = sharding.staging.pipeline.ranks > 1 && std::ranges::any_of(value.uses, moves);
    out.set_offloaded_optimizer(value.gradient && (offload[first].optimizer || tied));
  }
}

}  // namespace

void AddSavers(const Job& job, const Sharding& sharding, const ReshardingGraph& reshardings,
               v1::Schedule& schedule) {
  if (!reshardings.picked.empty()) AddReplays(job.model, sharding, reshardings, schedule);
  AddOffloadedState(job, sharding, schedule);
  if (const auto type = job.execution().gradient_type) {
    schedule.set_gradient_dtype(DTypeName(*type));
  }
  schedule.set_moment_dtype(DTypeName(job.execution().moment_type));
}

}  // namespace shardwright
