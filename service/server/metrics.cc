#include "service/server/metrics.h"

#include "base/status.h"

namespace shardwright {
namespace {

class LoadGauges final : public prometheus::Collectable {
 public:
  explicit LoadGauges(const Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const Dispatcher::Load load = dispatcher_.load();
    return {
        Gauge("running_calls", "Workers at work.", load.running),
        Gauge("queued_calls", "Distinct calls that wait for a worker.", load.queued),
        Gauge("open_calls", "Callers who wait for an answer, identical ones too.", load.open),
        Gauge("workers_total", "Workers started.", load.workers_started),
        Gauge("held_bytes", "Requests and responses in memory, the cache's too.", load.held_bytes),
        Gauge("cache_bytes", "The size of the result cache.", load.cache_bytes)};
  }

 private:
  static prometheus::MetricFamily Gauge(const std::string& name, const char* help, int64_t value) {
    prometheus::ClientMetric metric;
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    using prometheus::MetricType;
    return {"shardwright_" + name,
            help,
            name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge,
            {metric}};
  }

  const Dispatcher& dispatcher_;
};

}  // namespace

Metrics::Metrics(const Dispatcher& dispatcher) : load_(std::make_shared<LoadGauges>(dispatcher)) {}

absl::StatusOr<int> Metrics::Listen(const std::string& address) try {
  // Its web server takes digits, and needs a plus sign to hear IPv4 beside IPv6.
  const std::string port = address.substr(address.rfind(':') + 1);
  std::string own = address.starts_with("localhost:") ? "127.0.0.1:" + port : address;
  if (address.starts_with("[::]:")) own = "+" + port;
  exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
      "listening_ports", own, "num_threads", "4", "request_timeout_ms", "5000"});
  exposer_->RegisterCollectable(registry_);
  exposer_->RegisterCollectable(load_);
  return exposer_->GetListeningPorts().at(0);
} catch (const std::exception& error) {
  return BadInput(error.what());
}

void Metrics::Count(const std::string& method, const std::string& code, std::string_view source,
                    double seconds) {
  calls_.Add({{"method", method}, {"code", code}, {"source", std::string(source)}}).Increment();
  seconds_.Add({{"method", method}}, buckets_).Observe(seconds);
}

}  // namespace shardwright
