// The types and literals of a MindIR file.
#pragma once

#include <optional>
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

}  // namespace shardwright
