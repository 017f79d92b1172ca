// Protobuf's JSON mapping, read as people write it: keys and enum values in any letter case,
// numbers in quotes, and errors that give the path to the value at fault.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace boost::json {
class value;
}
namespace google::protobuf {
class Message;
}

namespace shardwright {

// Whether the bytes start as a JSON object or list does, in any encoding that we read.
bool LooksLikeJson(std::string_view bytes);

class JsonDocument {
 public:
  // The top level must be an object.
  static absl::StatusOr<JsonDocument> Parse(std::string_view bytes);

  // Of top-level keys.
  bool Has(std::string_view key) const { return Find(key) != nullptr; }
  std::optional<int64_t> Integer(std::string_view key) const;
  size_t ListSize(std::string_view key) const;

  // A key that the message lacks is an error.
  absl::Status ReadInto(google::protobuf::Message& message) const;

 private:
  explicit JsonDocument(std::shared_ptr<const boost::json::value> root) : root_(std::move(root)) {}
  const boost::json::value* Find(std::string_view key) const;

  std::shared_ptr<const boost::json::value> root_;
};

// With snake_case keys, and with fields at their defaults too.
absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);

}  // namespace shardwright
