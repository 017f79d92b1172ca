// What the server and its clients both need to know of tokens and certificates.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

// Errors start with the flag and the path, and never quote the contents.

// One a line, and at least one. A # after white space or at the start begins a comment.
absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path);

absl::StatusOr<std::string> ReadCertificates(std::string_view flag, const std::string& path);

struct KeyCertPair {
  std::string certificates, key;
};
// Of --tls-cert and --tls-key, which must belong together.
absl::StatusOr<KeyCertPair> ReadKeyCertPair(const std::string& certificate_path,
                                            const std::string& key_path);

}  // namespace shardwright
