#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "formats/import/hub/name.h"

namespace shardwright::hub {

struct Config {
  std::string text;
  std::string commit;
};

// From the hub, through the cache. A cached copy also serves when the hub cannot be reached or
// refuses. Errors say why there is none, and do not repeat the name. Thread-safe.
absl::StatusOr<Config> FetchConfig(const Name& name);

}  // namespace shardwright::hub
