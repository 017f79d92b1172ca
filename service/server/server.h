#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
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

// Serves PlannerService, health and reflection from when it is started. Destroying it drains it:
// clients are sent away, running searches return their best, and other calls are refused.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  virtual ~Server() = default;

  // With the ports that were really bound.
  virtual const ServerOptions& options() const = 0;

  // Reads the certificates and tokens again.
  virtual void Refresh() = 0;

  // From now on health checks say that it is not ready, though it still takes calls.
  virtual void SetNotServing() = 0;
};

}  // namespace shardwright
