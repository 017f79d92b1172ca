// A plan as text for people.
#pragma once

#include <string>

#include "shardwright/v1/plan.pb.h"

namespace shardwright {

std::string SummarizePlan(const v1::Plan& plan);

// For a search that found nothing that fits: the least memory, what fills it, and what would help.
std::string ExplainNoFit(const v1::Plan& plan);

std::string FormatMesh(const v1::Mesh& mesh);  // "x=8, y=8"

// "S(0),R  R,S(0) -> S(0),S(1)". A star marks an input that is gathered again for backward.
template <typename Message>
std::string FormatOperands(const Message& op) {
  std::string text;
  for (const v1::TensorLayout& input : op.inputs()) {
    text += input.layout() + (input.regather() ? "*  " : "  ");
  }
  text += "->";
  for (const v1::TensorLayout& output : op.outputs()) text += "  " + output.layout();
  return text;
}

}  // namespace shardwright
