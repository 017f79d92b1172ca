// The server's metrics, for Prometheus.
#pragma once

#include <memory>
#include <string>

#include "service/server/core/dispatcher.h"

namespace shardwright {

class Metrics {
 public:
  // The dispatcher must outlive this.
  explicit Metrics(const Dispatcher& dispatcher);
  ~Metrics();

  // Serves /metrics, and returns the port.
  absl::StatusOr<int> Listen(const std::string& address);

  // Thread-safe.
  void Count(const std::string& method, const std::string& code, std::string_view source,
             double seconds);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardwright
