// One request for a model's config.json.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "formats/import/hub/name.h"
#include "formats/import/hub/settings.h"

namespace shardwright::hub {

enum class Method : uint8_t { kHead, kGet };

// As the server gave it, so none of it can be trusted.
struct Reply {
  int64_t status = 0;
  std::string commit, etag;
  std::string error_code, error_message;
  std::string body;
};

// Follows redirects, but sends the token only to the endpoint's own scheme, host and port. Any
// status of HTTP is a reply. CANCELLED if it is interrupted.
absl::StatusOr<Reply> Request(Method method, const Name& name, const Settings& settings,
                              const std::string& token);

}  // namespace shardwright::hub
