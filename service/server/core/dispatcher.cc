#include "service/server/core/dispatcher.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace shardwright {
namespace {

using Clock = Dispatcher::Clock;
using std::chrono::milliseconds;

constexpr milliseconds kTick(10);
constexpr double kSoonestRetrySeconds = 0.05;
constexpr double kLatestRetrySeconds = 15;
constexpr double kWeightOfNewest = 0.2;

// What is left of the caller's time is for ending the search and sending its plan.
Clock::time_point DueTime(Clock::time_point arrival, Clock::time_point deadline) {
  if (deadline == Clock::time_point::max()) return deadline;
  const Clock::duration all = deadline - arrival;
  return deadline - std::min<Clock::duration>(all / 4, std::chrono::seconds(2) + all / 20);
}

Outcome Stopping() { return {.status = absl::UnavailableError("the server is stopping")}; }

void Deliver(std::vector<std::function<void()>>& deliveries) {
  for (const auto& delivery : std::exchange(deliveries, {})) delivery();
}

}  // namespace

Dispatcher::Dispatcher(const Capacity& capacity, StartWorker start)
    : capacity_(capacity), start_(std::move(start)), cache_(capacity.cache_bytes) {
  for (int i = 0; i < capacity.calls; ++i) threads_.emplace_back(&Dispatcher::Serve, this);
}

Dispatcher::~Dispatcher() {
  Drain();
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Dispatcher::Submit(Call call, const std::shared_ptr<CallObserver>& observer) {
  std::unique_lock lock(mutex_);
  std::optional<Outcome> outcome = Admit(call, observer);
  lock.unlock();
  if (outcome) observer->OnEnd(*std::move(outcome));
}

std::optional<Outcome> Dispatcher::Admit(Call& call,
                                         const std::shared_ptr<CallObserver>& observer) {
  if (draining_) return Stopping();
  const int64_t held = byte_counter_.total() - cache_.bytes();
  if (held > capacity_.held_bytes) return Refusal("its memory for messages is full");
  if (Bytes result = cache_.Find(call.key)) return Outcome{.bytes = result, .source = "cache"};
  const auto found = open_.find(call.key);
  const bool joined = found != open_.end();
  std::shared_ptr<SharedCall> shared = joined ? found->second : nullptr;
  if (!joined) {
    if (running_ + std::ssize(queue_) - capacity_.calls >= capacity_.queue) {
      return Refusal("its queue is full");
    }
    if (held + std::ssize(call.request) > capacity_.held_bytes) {
      return Refusal("its memory for messages is full");
    }
    shared = queue_.emplace_back(std::make_shared<SharedCall>());
    shared->order = {.method = call.method,
                     .request = byte_counter_.Hold(std::move(call.request)),
                     .memory_bytes = capacity_.call_bytes,
                     .message_bytes = capacity_.message_bytes};
    shared->key = call.key;
    if (!call.key.empty()) open_[call.key] = shared;
    queued_.notify_one();
  }
  shared->waiters[observer.get()] = {observer, joined ? "shared" : "worker", call.arrival,
                                     DueTime(call.arrival, call.deadline)};
  call_of_[observer.get()] = shared;
  return std::nullopt;
}

void Dispatcher::Leave(const CallObserver& observer) {
  const std::scoped_lock lock(mutex_);
  const auto node = call_of_.extract(&observer);
  if (!node) return;
  SharedCall& shared = *node.mapped();
  shared.waiters.erase(&observer);
  if (!shared.waiters.empty()) return;
  Close(shared);
  std::erase(queue_, node.mapped());
}

void Dispatcher::Drain() {
  Deliveries deliveries;
  {
    const std::scoped_lock lock(mutex_);
    draining_ = true;
    for (const auto& shared : std::exchange(queue_, {})) End(*shared, Stopping(), deliveries);
  }
  Deliver(deliveries);
}

Outcome Dispatcher::Busy(std::string_view reason) const {
  const std::scoped_lock lock(mutex_);
  return Refusal(reason);
}

// By then about half of the queue should have gone.
Outcome Dispatcher::Refusal(std::string_view reason) const {
  const double ahead = 1 + static_cast<double>(queue_.size()) / 2;
  const double seconds = std::clamp(usual_seconds_ * ahead / capacity_.calls, kSoonestRetrySeconds,
                                    kLatestRetrySeconds);
  return {.status = absl::ResourceExhaustedError(
              absl::StrCat("the server is busy: ", reason, "; retry in ", FormatSeconds(seconds))),
          .retry_after = milliseconds(static_cast<int64_t>(seconds * 1000))};
}

Dispatcher::Load Dispatcher::load() const {
  const std::scoped_lock lock(mutex_);
  return {running_,       std::ssize(queue_),  workers_started_, byte_counter_.total(),
          cache_.bytes(), std::ssize(call_of_)};
}

void Dispatcher::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (closing_) return;
    const std::shared_ptr<SharedCall> shared = queue_.front();
    const int64_t sharing = std::min<int64_t>(running_ + std::ssize(queue_), capacity_.calls);
    queue_.pop_front();
    ++running_;
    ++workers_started_;
    WorkOrder order = std::move(shared->order);
    // A plan does not depend on its threads. The answer of a call without a key may.
    order.threads = static_cast<int>(
        shared->key.empty() ? capacity_.cores : std::max<int64_t>(capacity_.cores / sharing, 1));
    lock.unlock();
    const Clock::time_point start = Clock::now();
    const Outcome outcome = RunWorker(*shared, std::move(order));
    const std::chrono::duration<double> taken = Clock::now() - start;
    lock.lock();
    --running_;
    usual_seconds_ += kWeightOfNewest * (taken.count() - usual_seconds_);
    if (outcome.status.ok() && !shared->hurried && !shared->key.empty()) {
      cache_.Add(shared->key, outcome.bytes);
    }
    Deliveries deliveries;
    End(*shared, outcome, deliveries);
    lock.unlock();
    Deliver(deliveries);
    lock.lock();
  }
}

Outcome Dispatcher::RunWorker(SharedCall& shared, WorkOrder order) {
  const absl::StatusOr<std::unique_ptr<Worker>> worker = start_(std::move(order));
  if (!worker.ok()) return {.status = worker.status()};
  for (Deliveries deliveries;; Deliver(deliveries)) {
    absl::StatusOr<std::optional<Worker::Output>> next = (*worker)->Next(kTick);
    if (!next.ok()) return {.status = next.status()};
    std::optional<Worker::Output>& output = *next;
    Bytes bytes = output ? byte_counter_.Hold(std::move(output->bytes)) : nullptr;
    if (output && output->kind == Frame::kResult) return {.bytes = std::move(bytes)};
    const std::scoped_lock lock(mutex_);
    if (closing_ || shared.waiters.empty()) return Stopping();
    if (output) {
      shared.updates[static_cast<int>(output->kind)] = std::move(bytes);
      ++shared.versions[static_cast<int>(output->kind)];
    }
    const bool hurried = shared.hurried;
    UpdateWaiters(shared, deliveries);
    if (shared.hurried && !hurried) (*worker)->Hurry();
  }
}

// When one caller's time is up, the search ends for all, so that a job's ranks get one plan. But if
// another has allowed more than twice as long, the first leaves with the best plan so far.
void Dispatcher::UpdateWaiters(SharedCall& shared, Deliveries& deliveries) {
  const Clock::time_point now = Clock::now();
  Clock::duration longest(0);
  for (auto& [id, waiter] : shared.waiters) {
    longest = std::max(longest, waiter.due - waiter.arrival);
    for (int kind = 0; kind < kUpdateKinds; ++kind) {
      if (std::exchange(waiter.seen[kind], shared.versions[kind]) == shared.versions[kind]) {
        continue;
      }
      deliveries.emplace_back([observer = waiter.observer, kind, bytes = shared.updates[kind]] {
        observer->OnUpdate(static_cast<Frame>(kind), bytes);
      });
    }
  }
  if (shared.hurried) return;
  const auto ends_all = [&](const auto& each) {
    return each.second.due <= now && each.second.due - each.second.arrival >= longest / 2;
  };
  const auto past = [&](const auto& each) { return each.second.due <= now; };
  // A call with no answer yet goes on, to end whole or be tried at another replica. Solve, which
  // has no key, always has one.
  const Bytes& best = shared.updates[static_cast<int>(Frame::kBestPlan)];
  if ((draining_ && (best || shared.key.empty())) ||
      std::ranges::any_of(shared.waiters, ends_all) || std::ranges::all_of(shared.waiters, past)) {
    shared.hurried = true;
    Close(shared);
    return;
  }
  absl::erase_if(shared.waiters, [&](const auto& each) {
    if (!best || !past(each)) return false;
    call_of_.erase(each.first);
    deliveries.emplace_back([waiter = each.second, best] {
      waiter.observer->OnEnd({.kind = Frame::kBestPlan, .bytes = best, .source = waiter.source});
    });
    return true;
  });
}

void Dispatcher::Close(SharedCall& shared) {
  const auto found = open_.find(shared.key);
  if (found != open_.end() && found->second.get() == &shared) open_.erase(found);
}

void Dispatcher::End(SharedCall& shared, const Outcome& outcome, Deliveries& deliveries) {
  Close(shared);
  for (auto& [id, waiter] : std::exchange(shared.waiters, {})) {
    call_of_.erase(id);
    Outcome own = outcome;
    own.source = waiter.source;
    deliveries.emplace_back([observer = waiter.observer, own] { observer->OnEnd(own); });
  }
}

}  // namespace shardwright
