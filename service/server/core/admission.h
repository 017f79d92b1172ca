// Takes requests in. A request's size is unknown until it has arrived, so only a few may be
// arriving at once; and large ones are worked on away from gRPC's threads.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

namespace shardwright {

// Called from any thread, with no lock held.
class RequestReader {
 public:
  virtual ~RequestReader() = default;
  virtual void OnTurn() = 0;
  // It has had its turn for too long while others wait, or has waited as long for one.
  virtual void OnTooSlow() = 0;
};

// Thread-safe.
class AdmissionQueue {
 public:
  // For calls that must be quick, however many have stalled before them. One who waits is then
  // refused only once so many have come after it. Once one has waited out the patience, turns are
  // cut short until none has.
  struct NewestFirst {
    int64_t most_waiting;
  };

  explicit AdmissionQueue(int64_t turns,
                          std::chrono::milliseconds patience = std::chrono::seconds(10),
                          std::optional<NewestFirst> newest_first = std::nullopt);
  ~AdmissionQueue() { Finish(); }

  void Enter(std::shared_ptr<RequestReader> reader);
  // Gives up its turn or its place, if it has one.
  void Exit(const RequestReader& reader);

  void RunInBackground(std::function<void()> task);
  // Waits for those tasks. No more may come.
  void Finish();

 private:
  struct Turn {
    std::shared_ptr<RequestReader> reader;
    std::chrono::steady_clock::time_point start;
  };

  std::shared_ptr<RequestReader> Overdue() const;  // Or null.
  void Run();

  const int64_t most_turns_;
  const std::chrono::milliseconds patience_;
  const std::optional<NewestFirst> newest_first_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Turn> turns_, waiting_;  // The oldest first.
  std::deque<std::function<void()>> tasks_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace shardwright
