// Bytes a block at a time, for inputs that are too large to hold whole.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace shardwright {

// Each call gives the next block, valid until the call after. Only the last one is empty, and the
// first holds the whole of any byte-order mark or magic number.
using ByteStream = absl::AnyInvocable<absl::StatusOr<std::string_view>()>;

// `max_bytes` is a whole number of GiB. Messages do not repeat the path.
absl::StatusOr<ByteStream> OpenFile(const std::string& path, int64_t max_bytes);
ByteStream StreamOf(std::string_view bytes);

absl::Status ForEachBlock(ByteStream& stream,
                          absl::FunctionRef<absl::Status(std::string_view)> use);

// Decompresses the stream if it is gzipped. Only the compressed bytes are held whole.
ByteStream Gunzipped(ByteStream stream);
// UTF-8 without a byte-order mark, given UTF-8 or UTF-16.
ByteStream AsUtf8(ByteStream stream);

// The whole stream gzipped, or as it is if it already was.
absl::StatusOr<std::string> Gzip(ByteStream stream);

}  // namespace shardwright
