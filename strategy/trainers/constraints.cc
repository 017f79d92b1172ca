#include "strategy/trainers/constraints.h"

#include "absl/strings/substitute.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

std::optional<Trainer> ParseTrainer(std::string_view name) {
  const auto* found = std::ranges::find(kTrainerNames, Keyword(name));
  if (found == kTrainerNames.end()) return std::nullopt;
  return static_cast<Trainer>(found - kTrainerNames.begin());
}

absl::Status Objection::ToStatus() const {
  return text.empty() ? absl::OkStatus() : BadInput(absl::Substitute(text, first, second));
}

Objection OverlapSupports::To(const Overlap& overlap) const {
  for (const auto& [support, wanted] : {std::pair(&tp, overlap.tp), std::pair(&dp, overlap.dp),
                                        std::pair(&ep, overlap.ep), std::pair(&pp, overlap.pp)}) {
    if (support->kind == (wanted ? OverlapSupport::kNever : OverlapSupport::kAlways)) {
      return {support->reason};
    }
  }
  return {};
}

const TrainerRules& TrainerRules::Of(Trainer trainer) {
  return trainer == Trainer::kMegatron ? MegatronRules() : TorchtitanRules();
}

Objection TrainerRules::ToAnyJob(const JobFacts& facts) {
  if (!facts.training) return {"the job is inference, and this trainer only trains"};
  if (facts.frozen) {
    return {
        "the job has frozen weights, which this trainer's settings cannot state; train it with "
        "plan.apply, DeepSpeed or Accelerate"};
  }
  if (facts.optimizer > Optimizer::kSgd) {
    return {"this trainer's settings cannot state that optimizer; plan with --optimizer adamw"};
  }
  return {};
}

Objection TrainerRules::ToUnevenShards(const JobFacts& facts, const LayoutSpec& split) {
  const Extents& extents = facts.extents;
  if (extents.query_heads > 1 && extents.query_heads % split.tp != 0) {
    return {"it shares $0 heads among $1 ranks", extents.query_heads, split.tp};
  }
  if (extents.query_heads > 1 && split.head_ways() > split.tp &&
      extents.heads % split.head_ways() != 0) {
    return {"it shares $0 key heads among $1 ranks", extents.heads, split.head_ways()};
  }
  if (facts.scan_groups % split.tp != 0) {
    return {"it shares $0 groups of recurrent heads among $1 ranks", facts.scan_groups, split.tp};
  }
  if (facts.scan_heads % (split.tp * split.cp) != 0) {
    return {"it shares $0 recurrent heads among $1 ranks", facts.scan_heads, split.tp * split.cp};
  }
  if (facts.width % split.tp != 0) {
    return {"tp=$0 does not divide the widths of the layers' matrices", split.tp};
  }
  if (facts.expert_width % split.expert_tp() != 0) {
    return {"etp=$0 does not divide the widths of the experts' matrices", split.expert_tp()};
  }
  // Each context-parallel rank has two pieces, to even out causal attention.
  for (const int64_t parts :
       {split.cp > 1 ? 2 * split.cp : 1, split.cp * (split.sp ? split.tp : 1)}) {
    if (extents.sequence > 1 && extents.sequence % parts != 0) {
      return {"it cuts a sequence of $0 into $1 parts", extents.sequence, parts};
    }
  }
  if (split.pp > 1 && !facts.whole_layers) {
    return {"its stages would be others, since the model's layers are not $0 blocks; use pp=1",
            facts.layers};
  }
  return {};
}

Objection TrainerRules::ToRunning(const JobFacts& facts, const LayoutSpec& spec,
                                  const Execution& execution) const {
  if (spec.uneven_batch) return {"the batch must divide evenly among dp=$0 ranks", spec.dp};
  if (const Objection own = ToSplit(facts, spec)) return own;
  if (const Objection own = ToZero(facts, spec, spec.zero)) return own;
  if (const Objection own = ToPipeline(spec.pipeline(), spec.micro_batches)) return own;
  return ToSavers(facts, spec, execution);
}

Objection TrainerRules::ToLayout(const JobFacts& facts, const LayoutSpec& spec,
                                 const Execution& execution) const {
  if (const Objection own = ToRunning(facts, spec, execution)) return own;
  if (const Objection own = ToSettingsOfSplit(spec, execution)) return own;
  if (const Objection own = ToEstimate(facts, spec, execution)) return own;
  return Overlaps(facts, spec, execution).To(execution.overlap);
}

absl::Status CheckJob(Trainer trainer, const JobFacts& facts, const Execution& execution) {
  const TrainerRules& rules = TrainerRules::Of(trainer);
  SW_RETURN_IF_ERROR(rules.ToJob(facts, execution).ToStatus());
  return rules.ToSettings(facts, execution).ToStatus();
}

absl::Status CheckRuns(Trainer trainer, const JobFacts& facts, const LayoutSpec& spec,
                       const Execution& execution) {
  const TrainerRules& rules = TrainerRules::Of(trainer);
  SW_RETURN_IF_ERROR(rules.ToJob(facts, execution).ToStatus());
  return rules.ToRunning(facts, spec, execution).ToStatus();
}

absl::Status CheckLayout(Trainer trainer, const JobFacts& facts, const LayoutSpec& spec,
                         const Execution& execution) {
  SW_RETURN_IF_ERROR(CheckJob(trainer, facts, execution));
  return TrainerRules::Of(trainer).ToLayout(facts, spec, execution).ToStatus();
}

}  // namespace shardwright
