// Small helpers for importers that fill in a Graph message.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

// For a size that has no name: one that can stand in an expression, and in --dim.
inline std::string SizeName(std::string tensor, size_t dim) {
  std::ranges::replace_if(tensor, std::not_fn(absl::ascii_isalnum), '_');
  return absl::StrCat(tensor.empty() || absl::ascii_isdigit(tensor[0]) ? "input_" : "", tensor, "_",
                      dim);
}

inline void SetText(v1::Op& op, std::string_view name, std::string_view text) {
  (*op.mutable_attrs())[name].set_string_value(text);
}

template <typename Numbers = std::initializer_list<int64_t>>
void SetNumbers(v1::Op& op, std::string_view name, const Numbers& numbers) {
  google::protobuf::ListValue& list = *(*op.mutable_attrs())[name].mutable_list_value();
  list.clear_values();
  for (const auto number : numbers) {
    list.add_values()->set_number_value(static_cast<double>(number));
  }
}

template <typename Sizes>
void SetShape(v1::Tensor& tensor, const Sizes& sizes) {
  for (const auto size : sizes) tensor.add_shape()->set_number_value(static_cast<double>(size));
}

}  // namespace shardwright
