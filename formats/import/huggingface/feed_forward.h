// The kinds of feed-forward block: a perceptron, and a sparse mixture of them.
#pragma once

#include <optional>
#include <string>

#include "formats/import/huggingface/layer.h"

namespace shardwright::huggingface {

struct Mlp {
  struct Names {
    // Without `gate` it has none. Without `up`, the gate's weight holds both.
    std::string gate = "gate_proj", up = "up_proj", down = "down_proj", activation = "act_fn";
  };
  Value operator()(const Scope& scope, const Value& x) const;

  int64_t hidden = 0, inner = 0;
  Activation activation;
  Names names;
  bool bias = false, transposed = false;
  double dropout = 0;  // Before the last product.
};

// A gated one, of `intermediate_size` and `hidden_act`.
Mlp ReadMlp(Config& config, int64_t hidden, int64_t usual_inner,
            std::string_view usual_activation = "silu");
// The same with biases, and no gate.
Mlp Ungated(Mlp mlp, std::string up, std::string down);
Mlp Resized(Mlp mlp, int64_t inner);

// Each token goes through the experts that a router chooses, and perhaps through a shared one.
struct Experts {
  struct Router {
    std::string name = "gate";
    std::string scoring = "softmax";  // The operator that turns its logits into scores.
    bool chooses_first = false;       // Only the chosen logits are scored.
    bool normalized = true;           // A token's chosen scores are scaled to add up to 1.
    double jitter = 0;                // In training, the input is first scaled by such noise.
  };
  Value operator()(const Scope& scope, const Value& x) const;

  Mlp each;  // With `bias`, the router has one too.
  int64_t count = 0, chosen = 0;
  Router router;
  Attributes attributes;         // More of the operator's.
  std::optional<Linear> latent;  // The experts work between this projection and its reverse.
  std::optional<Module> shared;
  bool shared_gate = false;
};

struct ExpertDefaults {
  std::string_view key;  // Of their count. `num_local_experts` is read too.
  int64_t count = 0, chosen = 0;
};
Experts ReadExperts(Config& config, Mlp each, const ExpertDefaults& usual);

// Experts in the `sparse` layers, and `dense` in the others. No model type reads `mlp_layer_types`,
// so that may only agree.
Module SparseLayers(Config& config, int64_t layers, const Pattern& sparse, const Experts& experts,
                    const Mlp& dense, const std::string& name = "mlp");

}  // namespace shardwright::huggingface
