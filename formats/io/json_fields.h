// Reads JSON that another program wrote, where any key may be missing or hold something else.
#pragma once

#include <google/protobuf/struct.pb.h>

#include <optional>
#include <string_view>

#include "absl/strings/numbers.h"
#include "base/text.h"

namespace shardwright {

// In any letter case. An empty value if there is no such key.
inline const google::protobuf::Value& FieldOf(const google::protobuf::Struct& object,
                                              std::string_view key) {
  if (const auto found = object.fields().find(key); found != object.fields().end()) {
    return found->second;
  }
  for (const auto& [name, value] : object.fields()) {
    if (Keyword(name) == Keyword(key)) return value;
  }
  return google::protobuf::Value::default_instance();
}

inline const google::protobuf::Value& FieldOf(const google::protobuf::Value& object,
                                              std::string_view key) {
  return FieldOf(object.struct_value(), key);
}

// None unless it is a list.
inline const auto& ItemsOf(const google::protobuf::Value& list) {
  return list.list_value().values();
}

// It may be in quotes, or a truth value.
inline std::optional<double> NumberOf(const google::protobuf::Value& value) {
  if (value.has_bool_value()) return value.bool_value() ? 1 : 0;
  double number = value.number_value();
  if (value.has_number_value() || absl::SimpleAtod(value.string_value(), &number)) return number;
  return std::nullopt;
}

}  // namespace shardwright
