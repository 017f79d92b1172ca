#pragma once

#include <optional>
#include <string>

#include "service/server/core/capacity.h"

namespace shardwright {

struct ServerOptions {
  // Paths. A certificate comes with a key, and authorities only with both.
  struct Secrets {
    std::optional<std::string> certificate, key, client_authorities, tokens;
  };

  // HOST:PORT. Port 0 takes a free one.
  std::string address;
  std::optional<std::string> health_address, metrics_address;
  Secrets secrets;
  Capacity capacity;
};

}  // namespace shardwright
