// Protobuf's JSON mapping, read as people write it: keys and enum values in any letter case,
// numbers in quotes, and errors that give the path to the value at fault.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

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
  JsonDocument(JsonDocument&&) noexcept;
  JsonDocument& operator=(JsonDocument&&) noexcept;
  ~JsonDocument();

  // Of top-level keys.
  bool Has(std::string_view key) const;
  std::optional<int64_t> Integer(std::string_view key) const;
  size_t ListSize(std::string_view key) const;

  // A key that the message lacks is an error.
  absl::Status ReadInto(google::protobuf::Message& message) const;

 private:
  struct Impl;
  explicit JsonDocument(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

// With snake_case keys, and with fields at their defaults too.
absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);

}  // namespace shardwright
