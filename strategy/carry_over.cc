#include "strategy/carry_over.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "costmodel/step/tracer.h"
#include "passes/passes.h"
#include "strategy/completion.h"
#include "strategy/correspondence.h"
#include "strategy/pipeline/recomputation.h"

namespace shardwright {
namespace {

// Where neighbours recompute differently, the evaluator may find a little more than their traces.
constexpr int kRecoveryRounds = 4;

// When a parameter that must lie plainly goes into the layout that the plan has for it.
enum class Relayout : uint8_t {
  kEachUse,
  kWeightsEachStep,  // Its gradient goes back after each micro-batch.
  kEachStep,
};

absl::Status CheckSameParameters(const Model& from, const Model& to, const Correspondence& pairs) {
  constexpr const char* kAnother = "; is it a plan for another model?";
  std::vector<bool> found(from.values.size());
  for (int v = 0; v < to.values.size(); ++v) {
    const Tensor& tensor = to.tensor(to.values[v]);
    if (tensor.role != Role::kParameter) continue;
    const int like = pairs.ValueOf(v);
    if (like == kNone) {
      if (Elements(tensor.type.shape) == 0) continue;  // A config's graph leaves it out.
      return BadInput("it lacks the model's parameter ", Quote(tensor.name), kAnother);
    }
    found[like] = true;
    const Shape& shape = from.tensor(from.values[like]).type.shape;
    if (shape == tensor.type.shape) continue;
    return BadInput("parameter ", Quote(tensor.name), ": its shape is ", FormatShape(shape),
                    " in the plan, but ", FormatShape(tensor.type.shape), " in the model");
  }
  for (int v = 0; v < from.values.size(); ++v) {
    const Tensor& tensor = from.tensor(from.values[v]);
    if (!tensor.weight() || found[v]) continue;
    return BadInput("the model lacks its parameter ", Quote(tensor.name), kAnother);
  }
  return absl::OkStatus();
}

class Carrier {
 public:
  Carrier(const EvaluatedSharding& plan, const Model& to, const Correspondence& pairs)
      : from_(*plan.model), given_(plan.sharding), to_(to), pairs_(pairs) {
    for (int v = 0; v < from_.values.size(); ++v) {
      const auto regathers = [&](const Use& use) {
        return use.op < from_.op_count() && given_.ops[use.op].regather[use.index];
      };
      const Value& value = from_.values[v];
      if ((value.shared() && given_.values[v].regather) ||
          std::ranges::any_of(value.uses, regathers)) {
        regathered_.emplace(pairs.from_origins()[v], value.from_input);
      }
    }
  }

  bool NeedsRelayout() const {
    return to_.graph.plain_parameters &&
           std::ranges::any_of(given_.values, [](const ValueSharding& own) {
             return own.optimizer != Plain(own.optimizer);
           });
  }

  PartialSharding Carry(Relayout relayout) const {
    PartialSharding partial{Sharding(to_, given_.mesh)};
    partial.sharding.staging = given_.staging;
    partial.sharding.direct_routes = given_.direct_routes;
    partial.ops.resize(to_.op_count());
    partial.held.resize(to_.values.size());
    for (OpId op = 0; op < to_.op_count(); ++op) {
      if (!to_.is_view[op]) CarryOp(op, partial);
    }
    for (int v = 0; v < to_.values.size(); ++v) {
      if (to_.values[v].shared()) CarryHeld(v, partial);
      if (to_.tensor(to_.values[v]).role == Role::kParameter && pairs_.ValueOf(v) != kNone) {
        CarryParameter(v, relayout, partial.sharding);
      }
    }
    for (int i = 0; i < to_.graph.outputs.size(); ++i) {
      partial.sharding.outputs[i] =
          FixedEnding(to_, to_.graph.outputs[i], given_.mesh).value_or(Layout{});
    }
    return partial;
  }

 private:
  // A value without a pair does as the plan's values of the same origin do.
  bool Regathers(int v) const {
    return regathered_.contains({pairs_.to_origins()[v], to_.values[v].from_input});
  }

  void CarryOp(OpId op, PartialSharding& partial) const {
    PartialSharding::Op& own = partial.ops[op];
    for (const OpId like : pairs_.LikeOps(op)) {
      const std::optional<Strategy> strategy =
          pairs_.Translate(given_.ops[like].strategy, like, op, given_.mesh);
      if (strategy && std::ranges::count(own.strategies, *strategy) == 0) {
        own.strategies.push_back(*strategy);
      }
    }
    const OpId like = pairs_.Op(op);
    own.fixed = like != kNone && !own.strategies.empty();
    const std::vector<TensorId>& inputs = to_.graph.ops[op].inputs;
    for (int i = 0; i < inputs.size(); ++i) {
      const int v = to_.value_of[inputs[i]];
      const int input = own.fixed ? pairs_.Input(op, i, like) : kNone;
      const bool same =
          input != kNone &&
          from_.value(from_.graph.ops[like].inputs[input]).shared() == to_.values[v].shared();
      partial.sharding.ops[op].regather[i] = same ? given_.ops[like].regather[input] : Regathers(v);
    }
  }

  void CarryHeld(int v, PartialSharding& partial) const {
    const Value& value = to_.values[v];
    const int like = pairs_.ValueOf(v);
    const bool same = like != kNone && from_.values[like].shared();
    partial.sharding.values[v].regather = same ? given_.values[like].regather : Regathers(v);
    if (to_.tensor(value).role == Role::kConstant) partial.held[v] = Layout{};
    if (same && from_.values[like].uses.size() == value.uses.size() &&
        from_.values[like].gradient == value.gradient) {
      partial.held[v] = pairs_.Translate(given_.values[like].held, like, v, given_.mesh);
    }
  }

  void CarryParameter(int v, Relayout relayout, Sharding& sharding) const {
    const Value& value = to_.values[v];
    const ValueSharding& given = given_.values[pairs_.ValueOf(v)];
    ValueSharding& own = sharding.values[v];
    own.optimizer = to_.graph.plain_parameters ? Plain(given.optimizer) : given.optimizer;
    own.stored = value.gradient ? given.stored : own.optimizer;
    own.gradient_with_optimizer = value.gradient && given.gradient_with_optimizer;
    const bool gathered = value.gradient && WithoutGradient(given.stored) != given.optimizer;
    if (own.optimizer == given.optimizer || gathered) return;
    if (value.gradient && relayout != Relayout::kEachUse) {
      own.gradient_with_optimizer = relayout == Relayout::kWeightsEachStep;
      return;
    }
    own.stored = Plain(own.stored);
    own.regather = true;
    for (const Use& use : value.uses) {
      if (use.op < to_.op_count()) sharding.ops[use.op].regather[use.index] = true;
    }
  }

  const Model& from_;
  const Sharding& given_;
  const Model& to_;
  const Correspondence& pairs_;
  std::set<std::pair<int, bool>> regathered_;  // By origin, and whether it depends on an input.
};

// With the quickest recomputation that fits, on the ranks that are too full. The stages stay.
absl::StatusOr<EvaluatedSharding> RecomputingMore(const Workload& workload,
                                                  EvaluatedSharding plan) {
  const double limit = workload.job().memory_limit_bytes;
  Job job = workload.job().With(*plan.model);
  Tracer tracer(job, plan.sharding);
  std::map<Recompute, std::vector<BlockTrace>> traces;
  std::map<Recompute, std::vector<const BlockTrace*>> pointers;
  Sharding sharding = plan.sharding;
  for (const Recompute level : kRecomputeLevels) {
    std::ranges::fill(sharding.staging.recompute, level);
    SW_ASSIGN_OR_RETURN(traces[level], tracer.Play(sharding));
    pointers[level] = Pointers(traces[level]);
  }
  const RecomputeOptions options(job, pointers);
  sharding = plan.sharding;
  const Pipeline& pipeline = sharding.staging.pipeline;
  const std::vector<int> cuts = sharding.staging.Cuts();
  for (int round = 0; round < kRecoveryRounds && !plan.evaluation.fits; ++round) {
    if (round > 0) job.memory_limit_bytes -= plan.evaluation.peak.total() - limit;
    for (int rank = 0; rank < pipeline.ranks; ++rank) {
      if (plan.evaluation.stages[rank].peak_bytes <= limit) continue;
      const RankChoices chosen = ChooseRecomputation(job, options, pipeline, cuts, rank);
      auto choice = chosen.choices.begin();
      for (int chunk = 0; chunk < pipeline.chunks; ++chunk) {
        const int stage = pipeline.StageAt(rank, chunk);
        for (int b = cuts[stage]; b < cuts[stage + 1]; ++b) {
          sharding.staging.recompute[b] = options.choices(b)[*choice++].level;
        }
      }
    }
    SW_ASSIGN_OR_RETURN(plan, workload.EvaluateSharding(plan.model, sharding));
  }
  return plan;
}

// The fastest of the ways to fit that leave the strategies, and the parameters, where they are.
absl::StatusOr<EvaluatedSharding> Recovered(const Workload& workload, EvaluatedSharding plan) {
  if (plan.evaluation.fits || !plan.model->training) return plan;
  Sharding lean = plan.sharding;
  for (OpSharding& op : lean.ops) op.regather.assign(op.regather.size(), true);
  for (ValueSharding& value : lean.values) value.regather = true;
  SW_ASSIGN_OR_RETURN(EvaluatedSharding other, workload.EvaluateSharding(plan.model, lean));
  SW_ASSIGN_OR_RETURN(plan, RecomputingMore(workload, std::move(plan)));
  SW_ASSIGN_OR_RETURN(other, RecomputingMore(workload, std::move(other)));
  return other.Beats(plan) ? std::move(other) : std::move(plan);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> CarryBlocks(const Model& from,
                                                         const Workload& workload) {
  const int64_t batch = from.Batch() * from.batch_parts;
  if (batch != workload.job().model.Batch()) {
    return BadInput("it is for a batch of ", batch, ", but the model was captured at ",
                    workload.job().model.Batch());
  }
  SW_RETURN_IF_ERROR(workload.CheckMicroBatches(from.batch_parts));
  const auto model = std::make_shared<Model>(*workload.MicroModel(from.batch_parts));
  model->micro_batches = from.micro_batches;
  const Correspondence pairs(from, *model);
  SW_RETURN_IF_ERROR(CheckSameParameters(from, *model, pairs));
  SW_ASSIGN_OR_RETURN(std::vector<Block> blocks, pairs.Blocks());
  SetBlocks(*model, std::move(blocks));
  return model;
}

absl::StatusOr<EvaluatedSharding> CarryOver(const EvaluatedSharding& plan, const Workload& workload,
                                            bool recover) {
  SW_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, CarryBlocks(*plan.model, workload));
  const Correspondence pairs(*plan.model, *model);
  const Carrier carrier(plan, *model, pairs);
  std::optional<EvaluatedSharding> best;
  for (const Relayout relayout :
       {Relayout::kEachUse, Relayout::kWeightsEachStep, Relayout::kEachStep}) {
    SW_ASSIGN_OR_RETURN(Sharding sharding,
                        CompleteSharding(workload.job().With(*model), carrier.Carry(relayout)));
    SW_ASSIGN_OR_RETURN(EvaluatedSharding own,
                        workload.EvaluateSharding(model, std::move(sharding)));
    if (recover) {
      SW_ASSIGN_OR_RETURN(own, Recovered(workload, std::move(own)));
    }
    if (!best || own.Beats(*best)) best = std::move(own);
    if (!carrier.NeedsRelayout()) break;
  }
  return *std::move(best);
}

}  // namespace shardwright
