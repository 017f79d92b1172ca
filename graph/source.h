// A graph as its author wrote it: tensors referred to by name, sizes that may be symbolic, and
// nothing checked yet. It mirrors the Graph message, which documents the fields.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/tensor_type.h"

namespace shardwright {

// A number, a truth value or a list of them; or text.
using Attribute = std::variant<std::vector<double>, std::string>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

// An attribute that lists names, joined by spaces. So many of the operator's last inputs must be
// constants or follow from shapes, and become the attributes of those names.
inline constexpr const char* kAttributeInputs = "attribute_inputs";
// With a result's number after it: the shape of that result, where no rule gives one.
inline constexpr const char* kResultShape = "result_shape_";

struct TensorSource {
  std::string name;
  std::vector<std::string> shape;  // Each a number, a name, or an expression of them.
  std::optional<DType> dtype;
  std::optional<std::vector<double>> values;
  bool trainable = true;
  std::string updated_by;
  bool frozen = false;
};

struct OpSource {
  std::string name;
  std::string type;
  std::vector<std::string> inputs;  // An empty name is an optional input left out.
  std::vector<std::string> outputs;
  Attributes attrs;
};

struct DimSource {
  std::string name;
  int64_t example = 0;
  int64_t max = 0;
  int64_t advised_max = 0;
  int64_t assumed = 0;
};

struct GraphSource {
  std::string name;
  std::vector<TensorSource> inputs, parameters, constants, results;
  std::vector<OpSource> ops;
  std::vector<std::string> outputs, inference_outputs;
  std::vector<DimSource> dims;
  bool holds_backward = false;
  bool plain_parameters = false;
  bool outputs_like_inputs = false;
  bool eager = false;  // It was captured from PyTorch, and runs there one kernel at a time.
  std::vector<std::string> warnings;
  int mtp = 0;
};

}  // namespace shardwright
