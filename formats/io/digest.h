// SHA-256 digests, in hexadecimal.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/io/byte_stream.h"

namespace shardwright {

// This path stays the running program, even if an upgrade replaces its file.
inline constexpr char kThisProgram[] = "/proc/self/exe";
// The response header in which a server gives its ProgramDigest().
inline constexpr char kProgramHeader[] = "x-shardwright-program";

std::string Digest(std::string_view bytes);
absl::StatusOr<std::string> DigestOf(ByteStream stream);

// Of the running binary, which is read once. Thread-safe.
absl::StatusOr<std::string> ProgramDigest();

}  // namespace shardwright
