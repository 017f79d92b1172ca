// Bytes a block at a time, for inputs that are too large to hold whole.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

namespace shardwright {

// Each call gives the next block, valid until the call after. Only the last one is empty.
using ByteStream = absl::AnyInvocable<absl::StatusOr<std::string_view>()>;

// `max_bytes` is a whole number of GiB. Messages do not repeat the path.
absl::StatusOr<ByteStream> OpenFile(const std::string& path, int64_t max_bytes);
ByteStream StreamOf(std::string_view bytes);

// Decompresses the stream if it is gzipped.
ByteStream Gunzipped(ByteStream stream);
// UTF-8 without a byte-order mark, given UTF-8 or UTF-16.
ByteStream AsUtf8(ByteStream stream);

// The whole stream gzipped, or as it is if it already was.
absl::StatusOr<std::string> Gzip(ByteStream stream);

}  // namespace shardwright
