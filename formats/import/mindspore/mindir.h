// What the parts of a MindIR file mean: its types, its literals, and its primitives' operands.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "foreign/mindir.pb.h"
#include "graph/source.h"

namespace shardwright {

namespace mindir = foreign::mindir;

// Nothing for text, complex numbers and the like. A size of -1 is open, and -2 leaves the rank so.
std::optional<TensorType> TypeOf(const mindir::Tensor& tensor);

// Only of a small one, of an integer type or of f32 or f64.
std::optional<std::vector<double>> ElementsOf(const mindir::Tensor& tensor);

// A number, text, or a tuple of numbers. Nothing for None, an effect or a tensor.
std::optional<Attribute> LiteralOf(const mindir::Attribute& attribute);

// Null if the attribute holds none.
const mindir::Tensor* TensorIn(const mindir::Attribute& attribute);

// The tensors that a node gives, in order.
std::vector<TensorType> ResultTypes(const mindir::Node& node);

struct Primitive {
  std::string_view names;  // Between spaces.
  // Our type for them, if that is not the one with this name in MindSpore.
  std::string_view type;
  // A word for each operand: "_" for tensors, "-" for one that is not needed, or else the attribute
  // that it gives. Early files have those as attributes of the primitive. Empty if all are tensors.
  std::string_view operands;
};

Primitive PrimitiveNamed(std::string_view name);

// Whether a primitive's own attribute says something that our operators read.
bool MattersHere(std::string_view attribute);

// Restates the attributes that our operator has in another form. False if it has no such form.
bool RestateAttributes(std::string_view primitive, Attributes& attrs);

}  // namespace shardwright
