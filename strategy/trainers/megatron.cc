// Megatron Core 0.21: its training/arguments.py, transformer_config.py and optimizer_config.py.
#include "absl/base/no_destructor.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {
namespace {

class Megatron final : public TrainerRules {
 public:
  Objection ToJob(const JobFacts& facts, const Execution& execution) const override {
    if (const Objection own = ToAnyJob(facts)) return own;
    if (execution.recipe == Recipe::kFp8Rowwise) {
      return {"Megatron has no fp8-rowwise; plan with --dtype fp8 or mxfp8"};
    }
    if (execution.linear_loss) {
      return {"Megatron has no setting for fused linear cross-entropy; plan with fused_loss=0"};
    }
    if (execution.offload.parameters) {
      return {"Megatron has no offload=parameters; plan without it"};
    }
    if (execution.offload.optimizer && facts.optimizer == Optimizer::kSgd) {
      return {"Megatron offloads only Adam's state; plan without offload=optimizer"};
    }
    return {};
  }

  Objection ToSplit(const JobFacts& facts, const LayoutSpec& split) const override {
    if (const Objection own = ToUnevenShards(facts, split)) return own;
    // With fewer key heads than ranks, several ranks gather each.
    if (const int64_t heads = facts.extents.heads; heads % split.tp != 0 && split.tp % heads != 0) {
      return {"it shares $0 key heads among $1 ranks", heads, split.tp};
    }
    if (facts.has_experts() && split.tp > 1 && !split.sp) {
      return {"Megatron's tensor parallelism needs sp=1 for a model with experts"};
    }
    if (facts.delta_rule && facts.scan_groups % (split.tp * split.cp) != 0) {
      return {"it shares $0 key heads of linear attention among $1 ranks", facts.scan_groups,
              split.tp * split.cp};
    }
    // Sinks come with gpt-oss, whose experts have biases.
    if (facts.sinks && facts.has_experts() && split.expert_tp() > 1) {
      return {"Megatron cannot split experts that have biases; use etp=1"};
    }
    if (facts.sinks && split.cp > 1 && split.cp_mode == ContextMode::kRing) {
      return {"Megatron has attention sinks under cp only with cp_mode=ulysses"};
    }
    return {};
  }

  // Stage 1 is its distributed optimizer, and the later ones are Megatron-FSDP.
  Objection ToZero(const JobFacts& facts, const LayoutSpec& split, int zero) const override {
    if (zero > 0 && facts.optimizer == Optimizer::kSgd) {
      return {"Megatron's distributed optimizer has no SGD; use zero=0, or --optimizer adamw"};
    }
    if (zero > 1 && split.pp > 1) {
      return {"Megatron's FSDP does not run under a pipeline; use zero=1 or pp=1"};
    }
    return {};
  }

  Objection ToPipeline(const Pipeline& pipeline, int64_t micro_batches) const override {
    if (pipeline.schedule != Schedule::k1F1B) {
      return {"Megatron has only schedule=1f1b; torchtitan has the others"};
    }
    if (pipeline.chunks > 1 && micro_batches % pipeline.ranks != 0) {
      return {"Megatron's interleaved pipeline needs a multiple of pp micro-batches"};
    }
    return {};
  }

  Objection ToSavers(const JobFacts& facts, const LayoutSpec& spec,
                     const Execution& execution) const override {
    const int last = spec.stage_layers.empty() ? facts.layers / spec.pipeline().stages()
                                               : spec.stage_layers.back();
    if (spec.pp > 1 && last < facts.predicting_layers) {
      return {
          "Megatron keeps the $0 layers of multi-token prediction in the last stage, which has $1",
          facts.predicting_layers, last};
    }
    if (spec.cp > 1 && (spec.plain_attention || facts.dtype == DType::kF32)) {
      return {"Megatron has cp only for fused attention in 16 bits; use cp=1"};
    }
    if (spec.recompute == Recompute::kPerOp) {
      return {"Megatron has no recompute=per-op; name its modules, as in mlp+moe_act"};
    }
    if (spec.recompute_every > 1 ||
        (spec.recompute_layers > 0 && spec.recompute != Recompute::kFull)) {
      return {"Megatron recomputes some layers only as recompute=full with recompute_layers"};
    }
    if (execution.offload.activations && spec.recompute == Recompute::kFull) {
      return {"Megatron has no offload=activations with recompute=full; plan without one"};
    }
    return {};
  }

  Objection ToSettings(const JobFacts& facts, const Execution& execution) const override {
    if (execution.compile) return {"Megatron has no torch.compile; plan without compile=1"};
    if (execution.transfers.prefetch.value_or(1) != 1) {
      return {"Megatron has no setting for prefetch; plan without it"};
    }
    if (execution.offload.optimizer && GathersNarrowWeights(facts, execution)) {
      return {
          "Megatron offloads no optimizer beside narrow parameters; plan without "
          "offload=optimizer, or with --runtime megatron"};
    }
    if (facts.optimizer == Optimizer::kSgd && GathersNarrowWeights(facts, execution)) {
      return {
          "Megatron has narrow parameters only with Adam; plan with --optimizer adamw, or with "
          "--runtime megatron"};
    }
    if (execution.offload.activations && facts.scan_heads > 0 && !facts.delta_rule) {
      return {
          "Megatron offloads no whole layers of a model with Mamba layers; plan without "
          "offload=activations"};
    }
    if (execution.offload.activations && execution.cuda_graphs) {
      return {"Megatron offloads no whole layers under cuda_graphs=1; plan without one of them"};
    }
    if (execution.offload.activations && facts.hides_offload) {
      return {
          "Megatron offloads whole layers, and this runtime only what its host link carries in "
          "time; plan without offload=activations, or with --runtime megatron"};
    }
    return {};
  }

  Objection ToSettingsOfSplit(const LayoutSpec& split, const Execution& execution) const override {
    if (execution.offload.activations && split.pp > 1) {
      return {"Megatron offloads whole layers' activations only with pp=1"};
    }
    return {};
  }

  Objection ToEstimate(const JobFacts& facts, const LayoutSpec& spec,
                       const Execution& execution) const override {
    // It skips the norms that Transformer Engine fuses with a product: that of any attention but
    // latent attention, and that of a dense perceptron, which recompute=mlp takes in.
    if (Includes(spec.recompute, Recompute::kLayerNorm) &&
        (!facts.has_latents || (facts.has_mlp && !Includes(spec.recompute, Recompute::kMlp)))) {
      return {
          "Megatron's recompute=layernorm skips norms that are fused with a product, so it frees "
          "them all only with latent attention, and with mlp if there are dense layers"};
    }
    const bool has_replicas = spec.dp * spec.cp > 1 || spec.ep * spec.expert_tp() < spec.tp;
    if (spec.zero == 0 && has_replicas &&
        (execution.moment_type != DType::kF32 || execution.offload.optimizer ||
         GathersNarrowWeights(facts, execution))) {
      return {"Megatron narrows parameters or moments, and offloads them, only with zero above 0"};
    }
    if (facts.windows && spec.cp > 1 && spec.cp_mode == ContextMode::kRing) {
      return {"Megatron has no ring for a sliding window; use cp_mode=ulysses"};
    }
    if (spec.zero == 0 && spec.replicate > 1) {
      return {"Megatron has replicate only with zero above 0"};
    }
    if (spec.zero > 1 && execution.offload != Offload{}) {
      return {"Megatron's FSDP is searched without offload; use zero=1"};
    }
    if (execution.offload.activations && spec.recompute != Recompute::kNone) {
      return {"Megatron offloads whole layers' activations only with recompute=none"};
    }
    if (spec.recompute == Recompute::kSelective) {
      return {"Megatron has no recompute=selective; name its modules, as in core_attn+mlp"};
    }
    if (Includes(spec.recompute, Recompute::kMlaUpProjection) && !facts.has_latents) {
      return {"recompute=mla_up_proj needs a model with latent attention"};
    }
    if (Includes(spec.recompute, Recompute::kMoeActivation) && !facts.has_experts()) {
      return {"recompute=moe_act needs a model with experts"};
    }
    if (execution.cuda_graphs && spec.recompute == Recompute::kFull) {
      return {"Megatron has no cuda_graphs=1 for layers that recompute in full"};
    }
    if (execution.transfers.bucket_bytes && !execution.overlap.dp) {
      return {"without overlap=dp, Megatron has one bucket whatever its size"};
    }
    return {};
  }

  OverlapSupports Overlaps(const JobFacts& facts, const LayoutSpec& spec,
                           const Execution& execution) const override {
    using enum OverlapSupport::Kind;
    OverlapSupports all{.dp = {kOptional}};
    if (spec.tp * spec.expert_tp() > 1) {
      all.tp = {spec.sp && spec.tp > 1 && spec.tp <= facts.nvlink_devices ? kOptional : kNever,
                "Megatron has overlap=tp only with sp=1, and tp above 1 within NVLink's reach"};
    }
    if (spec.zero > 1) all.dp = {kAlways, "Megatron's FSDP always has overlap=dp"};
    if (spec.pp > 1 && spec.vpp == 1) {
      all.pp = {kNever, "Megatron has overlap=pp only with vpp above 1"};
    } else if (spec.pp > 1) {
      all.pp = {spec.pp == 2 ? kAlways : kOptional,
                "with two interleaved ranks, Megatron always has overlap=pp"};
    }
    if (spec.ep == 1) return all;
    all.ep = {kOptional};
    if (spec.pp > 1 && spec.vpp == 1) {
      all.ep = {kNever, "in a pipeline, Megatron has overlap=ep only with vpp above 1"};
    } else if (spec.recompute == Recompute::kFull || Includes(spec.recompute, Recompute::kMoe)) {
      all.ep = {kNever, "Megatron has no overlap=ep where the experts are recomputed"};
    } else if (facts.dtype == DType::kF32) {
      all.ep = {kNever, "Megatron has overlap=ep only in 16 bits; plan with --dtype bf16"};
    } else if (spec.zero > 1 || execution.offload.activations || facts.predicts_ahead ||
               facts.scan_heads > 0) {
      all.ep = {kNever,
                "Megatron's overlap=ep is searched without its FSDP, offloaded activations, "
                "multi-token prediction and recurrent layers"};
    }
    return all;
  }

  // Every set of the modules that the model has. `moe` takes in `moe_act`, and `core_attn` frees
  // nothing where attention is fused.
  std::vector<Recompute> Levels(const JobFacts& facts) const override {
    using enum Recompute;
    std::vector<Recompute> sets = {kNone};
    const auto add = [&](bool present, std::initializer_list<Recompute> modules) {
      const std::vector<Recompute> without = present ? sets : std::vector<Recompute>();
      for (const Recompute module : modules) {
        for (const Recompute set : without) {
          sets.push_back(
              static_cast<Recompute>(static_cast<unsigned>(set) | static_cast<unsigned>(module)));
        }
      }
    };
    add(facts.has_latents, {kLayerNorm});
    add(facts.has_scores, {kCoreAttention});
    add(facts.has_latents, {kMlaUpProjection});
    add(facts.has_mlp, {kMlp});
    add(facts.has_experts(), {kMoeActivation, kMoe});
    sets.erase(sets.begin());
    sets.push_back(kFull);
    return sets;
  }

  std::vector<Offload> Offloads() const override {
    return {{.optimizer = true}, {.activations = true}, {.activations = true, .optimizer = true}};
  }

 private:
  static bool GathersNarrowWeights(const JobFacts& facts, const Execution& execution) {
    return facts.stores_narrow_weights && execution.recipe != Recipe::kWide;
  }
};

}  // namespace

const TrainerRules& MegatronRules() {
  static const absl::NoDestructor<Megatron> kRules;
  return *kRules;
}

}  // namespace shardwright
