#include "formats/import/huggingface/layer.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace shardwright::huggingface {
namespace {

// An activation's name as a keyword, and its operator. Every kind of GELU costs the same.
constexpr std::pair<std::string_view, std::string_view> kActivations[] = {
    {"hardswish", "hard_swish"},
    {"laplace", "erf"},
    {"leakyrelu", "leaky_relu"},
    {"linear", "identity"},
    {"mish", "mish"},
    {"relu", "relu"},
    {"relu2", "relu"},
    {"relu6", "relu6"},
    {"sigmoid", "sigmoid"},
    {"silu", "silu"},
    {"sqrtsoftplus", "softplus"},
    {"swish", "silu"},
    {"tanh", "tanh"},
};

// Empty if there is none.
std::string_view ActivationOperator(std::string_view name) {
  const std::string key = Keyword(name);
  for (const auto& [known, type] : kActivations) {
    if (key == known) return type;
  }
  return key.find("gelu") == std::string::npos ? "" : "gelu";
}

}  // namespace

Value Call(const Scope& scope, const Modules& modules, Value x) {
  for (const Module& module : modules) x = module.block(scope / module.name, x);
  return x;
}

Module Stack(std::string name, int64_t layers, Modules layer) {
  return {std::move(name), [layers, layer = std::move(layer)](const Scope& list, const Value& x) {
            Value y;
            list.net().Repeat(layers,
                              [&](int64_t i) { y = Call(list.Item(i, i), layer, i == 0 ? x : y); });
            return layers == 0 ? x : y;
          }};
}

Module Residual(std::string name, Modules modules, Attributes attributes) {
  return {"", [name = std::move(name), modules = std::move(modules),
               attributes = std::move(attributes)](const Scope& scope, const Value& x) {
            return scope.Op(name, "add", {x, Call(scope, modules, x)}, attributes);
          }};
}

Pattern From(int64_t first) {
  return [first](int64_t layer) { return layer >= first; };
}

Pattern LastOfEach(int64_t period) {
  return [period](int64_t layer) { return (layer + 1) % period == 0; };
}

Pattern Among(std::vector<double> layers) {
  std::ranges::sort(layers);
  return [layers = std::move(layers)](int64_t layer) {
    return std::ranges::binary_search(layers, static_cast<double>(layer));
  };
}

Pattern Not(Pattern pattern) { return std::not_fn(std::move(pattern)); }

Pattern Both(Pattern a, Pattern b) {
  return [a = std::move(a), b = std::move(b)](int64_t layer) { return a(layer) && b(layer); };
}

Module ByLayer(Pattern pattern, Module chosen, Module other) {
  return {"", [pattern = std::move(pattern), chosen = std::move(chosen), other = std::move(other)](
                  const Scope& scope, const Value& x) {
            const Module& own = pattern(scope.layer()) ? chosen : other;
            return own.block(scope / own.name, x);
          }};
}

Pattern ReadPattern(Config& config, std::string_view key, int64_t layers, std::string_view kind,
                    std::string_view other, Pattern usual) {
  const std::vector<std::string> names = config.Texts(key);
  if (names.empty()) return usual;
  if (std::ssize(names) != layers) {
    config.Fail(BadInput(key, " lists ", names.size(), " layers, but the model has ", layers));
  }
  std::vector<double> listed;
  for (size_t i = 0; i < names.size(); ++i) {
    if (Keyword(names[i]) == Keyword(kind)) {
      listed.push_back(static_cast<double>(i));
    } else if (Keyword(names[i]) != Keyword(other)) {
      config.Fail(BadInput(key, "[", i, "] is ", Quote(names[i]), ", but only ", other, " and ",
                           kind, " can be built"));
    }
  }
  return Among(std::move(listed));
}

Value Norm::operator()(const Scope& scope, const Value& x) const {
  std::vector inputs = {x, scope.Parameter("weight", {size})};
  if (kind == kLayer) inputs.push_back(scope.Parameter("bias", {size}));
  return scope.Op("", kind == kLayer ? "layer_norm" : "rms_norm", inputs, attributes);
}

Value Activation::operator()(const Scope& scope, const Value& x) const {
  const Value y = scope.Op("", ActivationOperator(name), {x});
  return Keyword(name) == "relu2" ? scope.Op("square", "square", {y}) : y;
}

Activation ReadActivation(Config& config, std::string_view key, std::string_view usual) {
  std::string name = config.Text(key, usual);
  if (!ActivationOperator(name).empty()) return {std::move(name)};
  if (Keyword(name).ends_with("glu")) {
    config.Fail(BadInput(key, " is ", Quote(name), ", but an activation has no gate: the model ",
                         "type says whether there is one. Name the function alone, such as silu"));
  }
  config.Fail(NotBuiltIn(key, " is ", Quote(name), ", an activation that is not built in"));
  return {std::string(usual)};
}

}  // namespace shardwright::huggingface
