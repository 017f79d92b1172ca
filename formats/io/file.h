#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/io/byte_stream.h"

namespace shardwright {

// How a file starts when Git LFS has left a pointer in its place, and what to tell the user.
inline constexpr std::string_view kGitLfsPointer = "version https://git-lfs";
absl::Status GitLfsPointerError();

// A whole file. One that is empty, over the limit, or only a Git LFS pointer is an error. Messages
// do not repeat the path.
absl::StatusOr<std::string> ReadFile(const std::string& path);

// Replaces the file in one step, so that a reader never sees half of it.
absl::Status WriteFileAtomically(const std::string& path, std::string_view contents);
absl::Status WriteFileAtomically(const std::string& path, ByteStream contents);

// Whether that could be done now. It changes nothing.
absl::Status CheckWritable(const std::string& path);

absl::Status WriteStandardOutput(std::string_view text);

// Text as UTF-8 without a byte-order mark, given UTF-8 or UTF-16.
std::string DecodeText(std::string_view bytes);

}  // namespace shardwright
