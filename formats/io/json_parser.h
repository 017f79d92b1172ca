// Reads JSON a token at a time, with Boost.JSON, so that the text need never be held whole.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "formats/io/byte_stream.h"

namespace shardwright {

// kEnd closes an object or a list. kNumber is any number but one that goes to OnInteger.
enum class JsonToken : uint8_t { kObject, kList, kEnd, kKey, kString, kNumber, kBool, kNull };

// An error from any of these ends the parse, and is its result.
class JsonVisitor {
 public:
  virtual ~JsonVisitor() = default;

  // `text` is a key or a string unescaped, or a number or a truth value as it is written.
  virtual absl::Status OnToken(JsonToken token, std::string_view text) = 0;
  virtual absl::Status OnInteger(int64_t value) = 0;
  // Returns the error to report. `offset` counts bytes from the start.
  virtual absl::Status OnSyntaxError(int64_t offset, std::string_view cause) = 0;
};

// `text` is UTF-8. Nesting past kMaxNesting is an error, and so is a longer token.
absl::Status ParseJson(ByteStream text, size_t max_token_bytes, JsonVisitor& visitor);

}  // namespace shardwright
