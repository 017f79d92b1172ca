#include "strategy/baselines/families.h"

#include "strategy/trainers/constraints.h"

namespace shardwright {
namespace {

Families Members(const std::array<bool, kFamilies.size()>& members) {
  Families families;
  for (size_t i = 0; i < members.size(); ++i) families[i] = members[i];
  return families;
}

bool IsFlat(const LayoutSpec& spec) {
  return spec.pp * spec.cp * spec.ep == 1 && spec.expert_tp() == spec.tp;
}

}  // namespace

Families FamiliesOfSplit(const LayoutSpec& spec, const Workload& workload) {
  const JobFacts facts{workload.extents()};
  const bool flat = IsFlat(spec);
  return Members({flat && spec.tp == 1, flat && spec.tp == 1, !MegatronRules().ToSplit(facts, spec),
                  flat && spec.tp > 1 && spec.dp > 1, !TorchtitanRules().ToSplit(facts, spec),
                  true});
}

Families FamiliesOfBatch(const LayoutSpec& spec) {
  const bool even = !spec.uneven_batch;
  return Members({true, true, even, true, even && spec.micro_batches >= spec.pp, even});
}

Families FamiliesOfZero(const LayoutSpec& spec, int zero) {
  const bool ddp = zero == 0 && IsFlat(spec) && spec.tp == 1 && !spec.offloads_optimizer;
  return Members({zero == 0, zero == 3, zero <= 1, zero == 3, zero == 3 || ddp, true});
}

Families FamiliesOfPipeline(const Pipeline& pipeline, int64_t micro_batches) {
  return Members({true, true, !MegatronRules().ToPipeline(pipeline, micro_batches), true,
                  !TorchtitanRules().ToPipeline(pipeline, micro_batches), true});
}

}  // namespace shardwright
