#include "service/server/core/admission.h"

#include <algorithm>
#include <utility>

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kShortTurnsInPatience = 50;

}  // namespace

AdmissionQueue::AdmissionQueue(int64_t turns, std::chrono::milliseconds patience,
                               std::optional<NewestFirst> newest_first)
    : most_turns_(turns),
      patience_(patience),
      newest_first_(newest_first),
      thread_(&AdmissionQueue::Run, this) {}

void AdmissionQueue::Finish() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void AdmissionQueue::Enter(std::shared_ptr<RequestReader> reader) {
  std::unique_lock lock(mutex_);
  if (std::ssize(turns_) >= most_turns_) {
    waiting_.push_back({std::move(reader), Clock::now()});
    if (newest_first_ && std::ssize(waiting_) > newest_first_->most_waiting) changed_.notify_one();
    return;
  }
  turns_.push_back({reader, Clock::now()});
  lock.unlock();
  reader->OnTurn();
}

void AdmissionQueue::Exit(const RequestReader& reader) {
  std::unique_lock lock(mutex_);
  const auto own = [&](const Turn& each) { return each.reader.get() == &reader; };
  if (std::erase_if(turns_, own) == 0) {
    std::erase_if(waiting_, own);
    return;
  }
  if (waiting_.empty()) return;
  const auto first = newest_first_ ? waiting_.end() - 1 : waiting_.begin();
  const std::shared_ptr<RequestReader> next = first->reader;
  waiting_.erase(first);
  turns_.push_back({next, Clock::now()});
  lock.unlock();
  next->OnTurn();
}

void AdmissionQueue::RunInBackground(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

std::shared_ptr<RequestReader> AdmissionQueue::Overdue() const {
  if (waiting_.empty()) return nullptr;
  const Turn& waiter = waiting_.front();
  if (newest_first_ && std::ssize(waiting_) > newest_first_->most_waiting) return waiter.reader;
  const Turn& holder = turns_.front();
  const Clock::time_point now = Clock::now();
  if (now - std::min(holder.start, waiter.start) <= patience_) return nullptr;
  if (!newest_first_) return (holder.start <= waiter.start ? holder : waiter).reader;
  return now - holder.start > patience_ / kShortTurnsInPatience ? holder.reader : nullptr;
}

void AdmissionQueue::Run() {
  std::unique_lock lock(mutex_);
  while (!closing_ || !tasks_.empty()) {
    std::function<void()> task;
    if (!tasks_.empty()) {
      task = std::move(tasks_.front());
      tasks_.pop_front();
    } else if (const std::shared_ptr<RequestReader> slow = Overdue()) {
      task = [this, slow] {
        slow->OnTooSlow();
        Exit(*slow);
      };
    } else {
      const bool hurried = newest_first_ && !waiting_.empty();
      changed_.wait_for(lock, patience_ / (hurried ? kShortTurnsInPatience : 10));
      continue;
    }
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

}  // namespace shardwright
