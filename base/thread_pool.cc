// Loops nest, and a caller that waits must help without taking on an outer iteration. The pools of
// Boost.Asio and Eigen block such a caller, and OpenMP gives each nested loop threads of its own.
#include "base/thread_pool.h"

#include <algorithm>
#include <utility>

namespace shardwright {
namespace {

// How many loops enclose the code that this thread is running.
thread_local int loop_depth = 0;

}  // namespace

struct ThreadPool::Loop {
  absl::FunctionRef<void(int)> body;
  int count;
  int depth;
  int started = 0;
  int ended = 0;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) {
    workers_.emplace_back([this] {
      std::unique_lock lock(mutex_);
      while (!closing_) {
        if (!RunOne(lock, 0)) changed_.wait(lock);
      }
    });
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

bool ThreadPool::RunOne(std::unique_lock<std::mutex>& lock, int min_depth) {
  const auto found = std::ranges::find_if(open_, [&](Loop* l) { return l->depth >= min_depth; });
  if (found == open_.end()) return false;
  Loop& loop = **found;
  const int index = loop.started++;
  if (loop.started == loop.count) open_.erase(found);
  lock.unlock();
  const int outer_depth = std::exchange(loop_depth, loop.depth + 1);
  loop.body(index);
  loop_depth = outer_depth;
  lock.lock();
  if (++loop.ended == loop.count) changed_.notify_all();
  return true;
}

void ThreadPool::ParallelFor(int count, absl::FunctionRef<void(int)> body) {
  if (count <= 1 || workers_.empty()) {
    for (int i = 0; i < count; ++i) body(i);
    return;
  }
  Loop loop{.body = body, .count = count, .depth = loop_depth};
  std::unique_lock lock(mutex_);
  open_.push_back(&loop);
  changed_.notify_all();
  // A waiting caller helps only with loops as deep as its own: an outer iteration is long, and
  // would hold up the one that is waiting here.
  while (loop.ended < count) {
    if (!RunOne(lock, loop.depth)) changed_.wait(lock);
  }
}

}  // namespace shardwright
