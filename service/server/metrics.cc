#include "service/server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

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

struct Metrics::Impl {
  std::shared_ptr<LoadGauges> load;
  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Family<prometheus::Counter>& calls = prometheus::BuildCounter()
                                                       .Name("shardwright_calls_total")
                                                       .Help("Calls ended, by what answered them.")
                                                       .Register(*registry);
  prometheus::Family<prometheus::Histogram>& seconds = prometheus::BuildHistogram()
                                                           .Name("shardwright_call_seconds")
                                                           .Help("From arrival to the end.")
                                                           .Register(*registry);
  prometheus::Histogram::BucketBoundaries buckets = {0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300};
  std::unique_ptr<prometheus::Exposer> exposer;
};

Metrics::Metrics(const Dispatcher& dispatcher)
    : impl_(new Impl{.load = std::make_shared<LoadGauges>(dispatcher)}) {}

Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Listen(const std::string& address) try {
  // Its web server takes digits, and needs a plus sign to hear IPv4 beside IPv6.
  const std::string port = address.substr(address.rfind(':') + 1);
  std::string own = address.starts_with("localhost:") ? "127.0.0.1:" + port : address;
  if (address.starts_with("[::]:")) own = "+" + port;
  impl_->exposer = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
      "listening_ports", own, "num_threads", "4", "request_timeout_ms", "5000"});
  impl_->exposer->RegisterCollectable(impl_->registry);
  impl_->exposer->RegisterCollectable(impl_->load);
  return impl_->exposer->GetListeningPorts().at(0);
} catch (const std::exception& error) {
  return BadInput(error.what());
}

void Metrics::Count(const std::string& method, const std::string& code, std::string_view source,
                    double seconds) {
  impl_->calls.Add({{"method", method}, {"code", code}, {"source", std::string(source)}})
      .Increment();
  impl_->seconds.Add({{"method", method}}, impl_->buckets).Observe(seconds);
}

}  // namespace shardwright
