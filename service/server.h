#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/limits.h"

namespace shardwright {

struct ServerOptions {
  std::string address;  // HOST:PORT. Port 0 takes a free one.
  int threads = 1;      // For each search.
  int max_message_bytes = kDefaultMessageBytes;
};

// Serves PlannerService from when it is started until it is destroyed, which cancels running calls.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  virtual ~Server() = default;

  // With the port that was really bound.
  virtual const std::string& address() const = 0;
};

}  // namespace shardwright
