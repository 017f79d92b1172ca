// What a layer is composed of: blocks, the modules that name them, and patterns of layers.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/import/huggingface/config.h"
#include "formats/import/huggingface/net.h"

namespace shardwright::huggingface {

// Adds what a module does to its input, and returns the result.
using Block = std::function<Value(const Scope& scope, const Value& x)>;

struct Module {
  std::string name;  // Within its parent; if empty, it shares its parent's.
  Block block;
};
using Modules = std::vector<Module>;

// Each reads the result of the one before.
Value Call(const Scope& scope, const Modules& modules, Value x);
// The list `name` of so many layers.
Module Stack(std::string name, int64_t layers, Modules layer);
// The input, plus the modules' result. The sum is named `name`.
Module Residual(std::string name, Modules modules, Attributes attributes = {});

// Says which layers are of some kind.
using Pattern = std::function<bool(int64_t layer)>;
Pattern From(int64_t first);
Pattern LastOfEach(int64_t period);
Pattern Among(std::vector<double> layers);
Pattern Not(Pattern pattern);
Pattern Both(Pattern a, Pattern b);
Module ByLayer(Pattern pattern, Module chosen, Module other);

// The layers that a list such as `layer_types` calls `kind` and not `other`; without it, `usual`.
Pattern ReadPattern(Config& config, std::string_view key, int64_t layers, std::string_view kind,
                    std::string_view other, Pattern usual);

struct Norm {
  enum Kind : uint8_t { kRms, kLayer };
  Value operator()(const Scope& scope, const Value& x) const;

  int64_t size = 0;
  Kind kind = kRms;
  Attributes attributes;
};

struct Dropout {
  Value operator()(const Scope& scope, const Value& x) const { return scope.Dropout("", x, ratio); }

  double ratio = 0;
};

struct Linear {
  Value operator()(const Scope& scope, const Value& x) const {
    return scope.Linear("", x, in, out, bias);
  }

  int64_t in = 0, out = 0;
  bool bias = true;
};

// By one of transformers' names.
struct Activation {
  Value operator()(const Scope& scope, const Value& x) const;

  std::string name;
};
Activation ReadActivation(Config& config, std::string_view key, std::string_view usual);

struct Scale {
  Value operator()(const Scope& scope, const Value& x) const {
    return scope.Op("", "scale", {x}, {{"scale", factor}});
  }

  double factor = 1;
};

}  // namespace shardwright::huggingface
