#include "costmodel/step/fused_reads.h"

#include <algorithm>

#include "ops_info/fused_kernels.h"
#include "ops_info/work.h"

namespace shardwright {
namespace {

bool GathersOrScatters(const Step& step) {
  return (step.from == State::kSplit) != (step.to == State::kSplit);
}

// The part of the sequence that the ring's ranks have, if this input can pass round it.
std::optional<Part> RingPart(const Model& model, const Sharding& sharding,
                             const ReshardingGraph& reshardings, OpId op, int input) {
  const OperandRead& read = reshardings.reads[op][input];
  const AxisSet axes = QueryAxes(model.rule(op), sharding.ops[op].strategy);
  const std::vector<Step>& steps = read.hop.path->steps;
  const auto within = [axes](const Step& step) {
    return (step.axes & ~axes) == 0 && GathersOrScatters(step);
  };
  if ((read.saved && !read.hop.regathers) || (!reshardings.reruns[op].empty() && !read.inner) ||
      std::ranges::count_if(steps, within) != 1) {
    return std::nullopt;
  }
  const Step& gather = steps[StepsBeforeGather(read)];
  if (!within(gather) || sharding.mesh.GroupSize(gather.axes) != sharding.mesh.GroupSize(axes)) {
    return std::nullopt;
  }
  const TensorId keys = model.graph.ops[op].inputs[input];
  const Value& value = model.value(keys);
  const std::optional<Layout> before = model.TranslateLayout(
      LayoutBeforeGather(model, sharding, value, read), value.tensor, keys, sharding.mesh);
  if (!before || model.graph.tensors[keys].type.shape.size() != 4) return std::nullopt;
  const std::vector<int> splitting = before->AxesOfDim(2);
  if (splitting.empty() || !std::ranges::is_sorted(splitting)) return std::nullopt;
  const Part part = (*before)[splitting[0]].part;
  if (part.outer != 1 || before->AxesSplitting(part) != gather.axes) return std::nullopt;
  return part;
}

bool HasChunkedRule(const Model& model, const Value& value) {
  return value.producer != kNone && model.rule(value.producer).output(value.result).chunked;
}

}  // namespace

int StepsBeforeGather(const OperandRead& read) {
  const std::vector<Step>& steps = read.hop.path->steps;
  const int last = static_cast<int>(steps.size()) - 1;
  const bool renames = last > 0 && steps[last].from == State::kInvariant &&
                       steps[last].to == State::kReplicated &&
                       steps[last].axes == steps[last - 1].axes;
  return renames ? last - 1 : last;
}

Layout LayoutBeforeGather(const Model& model, const Sharding& sharding, const Value& value,
                          const OperandRead& read) {
  if (const int steps = StepsBeforeGather(read); steps > 0) {
    return read.hop.path->steps[steps - 1].result;
  }
  return value.shared() ? sharding.values[model.value_of[value.tensor]].held
                        : SourceLayout(model, sharding, value);
}

bool PassesKeysRound(const Job& job, const Sharding& sharding, const ReshardingGraph& reshardings,
                     OpId op) {
  const Rule& rule = job.model.rule(op);
  if (!job.cluster.runtime.ring_attention || rule.traits.kernel != Kernel::kAttention ||
      rule.traits.unfused || MaskOf(rule) == Mask::kDense || job.execution().overlap == Overlap{}) {
    return false;
  }
  const std::optional<Part> keys = RingPart(job.model, sharding, reshardings, op, 1);
  return keys && keys == RingPart(job.model, sharding, reshardings, op, 2);
}

bool IsChunked(const Model& model, const Sharding& sharding, const Value& value) {
  if (!HasChunkedRule(model, value)) return false;
  const Value* scores = &value;
  while (model.rule(scores->producer).traits.kernel != Kernel::kMatmul) {
    scores = &model.value(model.graph.ops[scores->producer].inputs[0]);
  }
  while (HasChunkedRule(model, *scores)) {
    const Use& use = scores->uses[0];
    if (UseLayout(model, sharding, use) != SourceLayout(model, sharding, *scores)) return false;
    scores = &model.value(model.graph.ops[use.op].outputs[0]);
  }
  return true;
}

bool IsSavedNarrow(const Job& job, const ReshardingGraph& reshardings, int held_value) {
  const HeldValue& held = reshardings.held_values[held_value];
  if (!held.saved_narrow || !job.cluster.runtime.plain_kernels) return held.saved_narrow;
  return !held.to_held.regathers &&
         std::ranges::none_of(job.model.values[held.value].uses, [&](const Use& use) {
           return reshardings.reads[use.op][use.index].hop.regathers;
         });
}

}  // namespace shardwright
