// The server's metrics, for Prometheus.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <memory>
#include <string>

#include "service/server/core/dispatcher.h"

namespace shardwright {

class Metrics {
 public:
  // The dispatcher must outlive this.
  explicit Metrics(const Dispatcher& dispatcher);

  // Serves /metrics, and returns the port.
  absl::StatusOr<int> Listen(const std::string& address);

  // Thread-safe.
  void Count(const std::string& method, const std::string& code, std::string_view source,
             double seconds);

 private:
  std::shared_ptr<prometheus::Collectable> load_;
  std::shared_ptr<prometheus::Registry> registry_ = std::make_shared<prometheus::Registry>();
  prometheus::Family<prometheus::Counter>& calls_ = prometheus::BuildCounter()
                                                        .Name("shardwright_calls_total")
                                                        .Help("Calls ended, by what answered them.")
                                                        .Register(*registry_);
  prometheus::Family<prometheus::Histogram>& seconds_ = prometheus::BuildHistogram()
                                                            .Name("shardwright_call_seconds")
                                                            .Help("From arrival to the end.")
                                                            .Register(*registry_);
  std::vector<double> buckets_ = {0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300};
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace shardwright
