#include "formats/import/huggingface/feed_forward.h"

#include "base/limits.h"
#include "base/status.h"

namespace shardwright::huggingface {
namespace {

struct Routing {
  Value choice, weights;
};

Routing Route(const Scope& scope, const Experts& experts, const Value& x) {
  const Experts::Router& router = experts.router;
  const Scope own = scope / router.name;
  Value scores = own.Linear("", x, experts.each.hidden, experts.count, experts.each.bias);
  if (!router.chooses_first) scores = own.Op("scores", router.scoring, {scores});
  Routing routing{own.Name("choice"), own.Name("top_k.out")};
  own.net().Op(own.Name("top_k"), "top_k", {scores}, {routing.weights, routing.choice},
               {{"k", experts.chosen}});
  if (router.chooses_first) {
    routing.weights = own.Op("scores", router.scoring, {routing.weights});
  } else if (router.normalized) {
    const Value total =
        own.Op("total", "reduce_sum", {routing.weights}, {{"axis", -1}, {"keepdims", 1}});
    routing.weights = own.Op("shares", "div", {routing.weights, total});
  }
  return routing;
}

Value RunExperts(const Scope& scope, const Experts& experts, const Value& x,
                 const Routing& routing) {
  const Mlp& each = experts.each;
  const int64_t size = experts.latent ? experts.latent->out : each.hidden;
  const bool gated = !each.names.gate.empty();
  const std::string first = gated ? "gate_up_proj" : "up_proj";
  const int64_t width = gated ? 2 * each.inner : each.inner;
  const auto weight = [&](std::string_view name, int64_t in, int64_t out) {
    return scope.Parameter(
        name, each.transposed ? Sizes{experts.count, in, out} : Sizes{experts.count, out, in});
  };
  std::vector inputs = {x, weight(first, size, width), weight("down_proj", each.inner, size),
                        routing.choice, routing.weights};
  if (each.bias) {
    inputs.push_back(scope.Parameter(first + "_bias", {experts.count, width}));
    inputs.push_back(scope.Parameter("down_proj_bias", {experts.count, size}));
  }
  Attributes attributes = experts.attributes;
  attributes.emplace_back("activation", each.activation.name);
  if (each.transposed) attributes.emplace_back("transposed", 1);
  return scope.Op("", "experts", inputs, attributes);
}

}  // namespace

Value Mlp::operator()(const Scope& scope, const Value& x) const {
  const auto widen = [&](const std::string& name, int64_t size) {
    return scope.Linear(name, x, hidden, size, bias, transposed);
  };
  const Scope act = scope / names.activation;
  Value y;
  if (names.gate.empty()) {
    y = activation(act, widen(names.up, inner));
  } else if (names.up.empty()) {
    const std::vector<Value> both =
        scope.Split("split", widen(names.gate, 2 * inner), {inner, inner});
    y = scope.Op("product", "mul", {activation(act, both[0]), both[1]});
  } else {
    y = scope.Op("product", "mul",
                 {activation(act, widen(names.gate, inner)), widen(names.up, inner)});
  }
  return scope.Linear(names.down, scope.Dropout("dropout", y, dropout), inner, hidden, bias,
                      transposed);
}

Mlp ReadMlp(Config& config, int64_t hidden, int64_t usual_inner,
            std::string_view usual_activation) {
  return {hidden, config.Size("intermediate_size", usual_inner),
          ReadActivation(config, "hidden_act", usual_activation)};
}

Mlp Ungated(Mlp mlp, std::string up, std::string down) {
  mlp.names = {.gate = "", .up = std::move(up), .down = std::move(down)};
  mlp.bias = true;
  return mlp;
}

Mlp Resized(Mlp mlp, int64_t inner) {
  mlp.inner = inner;
  return mlp;
}

Value Experts::operator()(const Scope& scope, const Value& x) const {
  // Like dropout, jitter is a pass in training that keeps its noise for backward.
  Value y = scope.Dropout("jitter", x, router.jitter);
  const Routing routing = Route(scope, *this, y);
  if (latent) y = (*latent)(scope / "fc1_latent_proj", y);
  y = RunExperts(scope / "experts", *this, y, routing);
  if (latent) y = scope.Linear("fc2_latent_proj", y, latent->out, latent->in, latent->bias);
  if (!shared) return y;
  Value always = shared->block(scope / shared->name, x);
  if (shared_gate) {
    const Value gate = scope.Linear("shared_expert_gate", x, each.hidden, 1, false);
    always = scope.Op("shared_gated", "mul", {always, scope.Op("shared_share", "sigmoid", {gate})});
  }
  return scope.Op("sum", "add", {y, always});
}

Experts ReadExperts(Config& config, Mlp each, const ExpertDefaults& usual) {
  Experts experts{.each = std::move(each),
                  .count = config.Size(config.Either(usual.key, "num_local_experts"), usual.count),
                  .chosen = config.Size("num_experts_per_tok", usual.chosen)};
  if (experts.chosen > experts.count) {
    config.Fail(BadInput("num_experts_per_tok is ", experts.chosen, ", but must be at most ",
                         usual.key, ", which is ", experts.count));
  }
  if (config.Flag("output_router_logits", false)) {
    config.Warn("output_router_logits is ignored: the balancing loss is not modelled");
  }
  return experts;
}

Module SparseLayers(Config& config, int64_t layers, const Pattern& sparse, const Experts& experts,
                    const Mlp& dense, const std::string& name) {
  const Pattern listed = ReadPattern(config, "mlp_layer_types", layers, "sparse", "dense", sparse);
  for (int64_t i = 0; i < std::min(layers, kMaxOperators) && config.ok(); ++i) {
    if (listed(i) == sparse(i)) continue;
    config.Fail(
        BadInput("mlp_layer_types[", i, "] is ", listed(i) ? "sparse" : "dense",
                 ", but this model type goes by its other keys, which disagree; remove it"));
  }
  return ByLayer(sparse, {name, experts}, {name, dense});
}

}  // namespace shardwright::huggingface
