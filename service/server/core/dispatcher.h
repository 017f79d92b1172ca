// Decides how each call is answered: from the cache, by the worker of an identical call, by a
// worker of its own once one may start, or not at all.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "service/server/core/capacity.h"
#include "service/server/core/result_cache.h"
#include "service/server/core/worker.h"

namespace shardwright {

struct Outcome {
  absl::Status status;
  Frame kind = Frame::kResult;  // Or kBestPlan, for a caller who cannot wait for the others.
  Bytes bytes;
  std::string_view source = "none";  // Or "worker", "shared" or "cache".
  std::optional<std::chrono::milliseconds> retry_after;
};

// Called from any thread, with no lock held. Either may still come just after Leave().
class CallObserver {
 public:
  virtual ~CallObserver() = default;
  virtual void OnUpdate(Frame kind, Bytes bytes) = 0;
  virtual void OnEnd(Outcome outcome) = 0;
};

// Thread-safe.
class Dispatcher {
 public:
  using Clock = std::chrono::steady_clock;
  using StartWorker = std::function<absl::StatusOr<std::unique_ptr<Worker>>(WorkOrder)>;

  struct Call {
    std::string method;
    std::string key;  // Equal for identical calls. Empty if the call is to be run alone.
    std::string request;
    Clock::time_point arrival = Clock::now(), deadline = Clock::time_point::max();
  };
  struct Load {
    int64_t running, queued, workers_started, held_bytes, cache_bytes, open;
  };

  explicit Dispatcher(const Capacity& capacity, StartWorker start = Worker::Start);
  ~Dispatcher();  // Ends what is left with UNAVAILABLE.

  void Submit(Call call, const std::shared_ptr<CallObserver>& observer);
  // The work stops when its last caller has left.
  void Leave(const CallObserver& observer);
  // Refuses the calls that wait and all later ones, and hurries those that run.
  void Drain();

  Outcome Busy(std::string_view reason) const;
  Load load() const;

 private:
  struct Waiter {
    std::shared_ptr<CallObserver> observer;
    std::string_view source;
    Clock::time_point arrival, due;  // When it must be given the best that there is.
    std::array<int, kUpdateKinds> seen = {};
  };
  struct SharedCall {
    WorkOrder order;
    std::string key;
    absl::flat_hash_map<const CallObserver*, Waiter> waiters;
    std::array<Bytes, kUpdateKinds> updates;
    std::array<int, kUpdateKinds> versions = {};
    bool hurried = false;
  };
  using Deliveries = std::vector<std::function<void()>>;

  void Serve();
  Outcome RunWorker(SharedCall& shared, WorkOrder order);

  // These need the lock.
  std::optional<Outcome> Admit(Call& call, const std::shared_ptr<CallObserver>& observer);
  Outcome Refusal(std::string_view reason) const;
  void UpdateWaiters(SharedCall& shared, Deliveries& deliveries);
  void Close(SharedCall& shared);
  void End(SharedCall& shared, const Outcome& outcome, Deliveries& deliveries);

  const Capacity capacity_;
  const StartWorker start_;
  const ByteCounter byte_counter_;
  mutable std::mutex mutex_;
  std::condition_variable queued_;
  ResultCache cache_;
  std::deque<std::shared_ptr<SharedCall>> queue_;
  absl::flat_hash_map<std::string, std::shared_ptr<SharedCall>> open_;  // Those that may be joined.
  absl::flat_hash_map<const CallObserver*, std::shared_ptr<SharedCall>> call_of_;
  int64_t running_ = 0, workers_started_ = 0;
  double usual_seconds_ = 1;  // Of recent work.
  bool draining_ = false, closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardwright
