// What the operands of MindSpore's primitives are.
#pragma once

#include <string_view>

#include "graph/source.h"

namespace shardwright {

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
