// torchtitan 0.4: its config/validation.py, config/parallelism.py and distributed/.
#include "absl/base/no_destructor.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {
namespace {

constexpr int64_t kFlexBlockTokens = 128;

class Torchtitan final : public TrainerRules {
 public:
  Objection ToJob(const JobFacts& facts, const Execution& execution) const override {
    if (const Objection own = ToAnyJob(facts)) return own;
    if (facts.optimizer == Optimizer::kSgd) {
      return {"torchtitan has no SGD; plan with --optimizer adamw"};
    }
    if (facts.dtype == DType::kF16) return {"torchtitan has no f16; plan with --dtype bf16"};
    if (execution.recipe == Recipe::kFp8 || execution.recipe == Recipe::kFp8Rowwise) {
      return {"torchtitan 0.4 has no fp8 or fp8-rowwise; plan with --dtype bf16, mxfp8 or nvfp4"};
    }
    if (facts.predicts_ahead) {
      return {"torchtitan's settings cannot state multi-token prediction; plan without --mtp"};
    }
    if (facts.has_scores) return {"torchtitan has no attention=plain; plan without it"};
    if (execution.offload.activations) {
      return {"torchtitan has no offload=activations; plan without it"};
    }
    return {};
  }

  Objection ToSplit(const JobFacts& facts, const LayoutSpec& split) const override {
    if (const Objection own = ToUnevenShards(facts, split)) return own;
    if (facts.extents.query_heads > 1 && facts.extents.heads % split.tp != 0) {
      return {"it shares $0 key heads among $1 ranks", facts.extents.heads, split.tp};
    }
    if (facts.vocabulary % split.tp != 0) {
      return {"torchtitan pads no vocabulary, and tp=$0 does not divide $1", split.tp,
              facts.vocabulary};
    }
    if (facts.has_experts() && (split.expert_tp() > 1 || split.ep < split.tp)) {
      return {"torchtitan splits no expert's matrices, so it needs etp=1 and an ep of at least tp"};
    }
    if (facts.tied && split.pp > 1) {
      return {"torchtitan has no pipeline for a model whose embeddings are tied; use pp=1"};
    }
    if (facts.sinks && split.head_ways() > split.tp) {
      return {"torchtitan has no cp_mode=ulysses for attention with sinks"};
    }
    return {};
  }

  Objection ToZero(const JobFacts&, const LayoutSpec& split, int zero) const override {
    if (zero == 3 || (zero == 0 && split.cp * split.ep == 1)) return {};
    return {"torchtitan has zero=3, and zero=0 only with cp=1 and ep=1"};
  }

  Objection ToPipeline(const Pipeline& pipeline, int64_t micro_batches) const override {
    if (micro_batches < pipeline.ranks) return {"torchtitan needs a micro-batch for each of pp"};
    if (pipeline.schedule == Schedule::kZeroBubble && pipeline.chunks == 1) {
      return {"torchtitan's zero-bubble schedule needs vpp above 1"};
    }
    return {};
  }

  Objection ToSavers(const JobFacts& facts, const LayoutSpec& spec,
                     const Execution& execution) const override {
    if (spec.recompute > Recompute::kPerOp) {
      return {"torchtitan recomputes no named modules; plan with recompute=per-op or full"};
    }
    if (execution.offload != Offload{} && spec.zero != 3 && spec.dp > 1) {
      return {"torchtitan offloads only with zero=3"};
    }
    const int64_t unit = execution.recipe == Recipe::kNvFp4 ? 128 : 32;
    if (execution.recipe != Recipe::kWide &&
        (facts.width % (unit * spec.tp) != 0 || facts.expert_width % unit != 0)) {
      return {"under this --dtype, torchtitan needs widths that are multiples of $0 on each rank",
              unit};
    }
    const int64_t tokens = spec.micro * facts.extents.sequence;
    if (GathersKeys(spec) && tokens % (kFlexBlockTokens * spec.cp) != 0) {
      return {"torchtitan's cp_mode=ring needs a multiple of $0 tokens in a micro-batch, not $1",
              kFlexBlockTokens * spec.cp, tokens};
    }
    return {};
  }

  Objection ToSettings(const JobFacts& facts, const Execution& execution) const override {
    if (execution.gradient_type == DType::kBF16 && facts.dtype != DType::kF32) {
      return {"torchtitan sums gradients in fp32; plan without --grad-dtype bf16"};
    }
    if (execution.transfers.bucket_bytes || execution.transfers.prefetch.value_or(1) != 1) {
      return {"torchtitan moves one layer at a time; plan without bucket and prefetch"};
    }
    if (execution.offload.optimizer != execution.offload.parameters) {
      return {"torchtitan offloads only as offload=optimizer+parameters"};
    }
    if (execution.offload != Offload{} && execution.cuda_graphs) {
      return {"torchtitan offloads nothing under cuda_graphs=1; plan without one of them"};
    }
    return {};
  }

  Objection ToSettingsOfSplit(const LayoutSpec& split, const Execution& execution) const override {
    if (execution.cuda_graphs && split.ep > 1) {
      return {"torchtitan has cuda_graphs=1 only with ep=1"};
    }
    return {};
  }

  Objection ToEstimate(const JobFacts&, const LayoutSpec& spec, const Execution&) const override {
    const bool all_full = spec.recompute == Recompute::kFull && spec.recompute_layers == 0 &&
                          spec.recompute_every == 1;
    if (GathersKeys(spec) && !all_full) {
      return {
          "under cp_mode=ring, torchtitan keeps the keys that it gathers unless every layer has "
          "recompute=full"};
    }
    return {};
  }

  OverlapSupports Overlaps(const JobFacts& facts, const LayoutSpec& spec,
                           const Execution& execution) const override {
    using enum OverlapSupport::Kind;
    OverlapSupports all;
    if (spec.tp > 1) {
      const bool can =
          spec.sp && spec.tp <= facts.nvlink_devices && execution.recipe == Recipe::kWide;
      all.tp = {can ? kOptional : kNever,
                "torchtitan has overlap=tp only with sp=1, in bf16, and within NVLink's reach"};
    }
    const bool fetches = spec.dp * spec.cp > 1 || execution.offload.parameters;
    all.dp = {fetches ? kAlways : kOptional, "torchtitan always has overlap=dp"};
    if (spec.pp > 1) all.pp = {kAlways, "torchtitan always has overlap=pp"};
    if (spec.ep > 1) all.ep = {kNever, "torchtitan 0.4 has no overlap=ep"};
    return all;
  }

  // Its fused projections save other tensors than those that per-op and selective are estimated
  // with, so those are taken only if they are fixed.
  std::vector<Recompute> Levels(const JobFacts&) const override { return {Recompute::kFull}; }

  std::vector<Offload> Offloads() const override {
    return {{.optimizer = true, .parameters = true}};
  }

 private:
  // It has no ring: flex attention reads keys and values that were gathered whole.
  static bool GathersKeys(const LayoutSpec& spec) {
    return spec.cp > 1 && spec.cp_mode == ContextMode::kRing;
  }
};

}  // namespace

const TrainerRules& TorchtitanRules() {
  static const absl::NoDestructor<Torchtitan> kRules;
  return *kRules;
}

}  // namespace shardwright
