#include "service/handlers/search_thread.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <future>
#include <mutex>
#include <thread>

#include "strategy/allocation/allocate.h"
#include "strategy/trainer_search/trainer_search.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kLookingInterval{20};
constexpr std::chrono::milliseconds kTimeToStop{250};
// A search that was left pauses this long, so that writing its plan has the processors.
constexpr std::chrono::seconds kTimeToWrite{2};
// A larger model takes longer than that to evaluate once, so waiting would gain nothing.
constexpr int kMostOpsToWaitFor = 50000;

std::atomic<int> running_searches = 0;

struct Snapshot {
  int meshes_done, mesh_count;
  double best_seconds;
  std::shared_ptr<PlannerResult> best;  // The search does not read it again.
};

// What the two threads share.
struct Channel {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Snapshot> reports;
  std::optional<absl::StatusOr<PlannerResult>> result;
  std::optional<Clock::time_point> left;  // When the caller did.
};

absl::StatusOr<PlannerResult> Search(const PreparedJob& job, PlannerOptions options,
                                     std::optional<Trainer> trainer, Channel& channel) try {
  for (std::function<bool()>* asks : {&options.cancelled, &options.hurried}) {
    *asks = [&channel, given = std::move(*asks)] {
      std::unique_lock lock(channel.mutex);
      if (!channel.left) return given();
      const Clock::time_point written = *channel.left + kTimeToWrite;
      lock.unlock();
      std::this_thread::sleep_until(written);
      return true;
    };
  }
  Snapshot last{.best_seconds = kInfinity};
  options.on_progress = [&](const Progress& now) {
    const bool same = now.best_seconds == last.best_seconds && now.best_seconds < kInfinity &&
                      last.meshes_done > 0;
    last = {now.meshes_done, now.mesh_count, now.best_seconds,
            same ? last.best : std::make_shared<PlannerResult>(now.best())};
    const std::scoped_lock lock(channel.mutex);
    channel.reports.push_back(last);
    channel.changed.notify_one();
  };
  if (trainer) return FindTrainerPlan(*trainer, job.job(), job.Parts(), options);
  return FindAllocatedPlan(job.job(), job.Parts(), options);
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

}  // namespace

absl::StatusOr<PlannerResult> FindPlanOnTime(std::shared_ptr<const PreparedJob> job,
                                             const PlannerOptions& options,
                                             std::optional<Trainer> trainer) {
  const auto channel = std::make_shared<Channel>();
  const Clock::duration patience =
      job->model.op_count() > kMostOpsToWaitFor ? Clock::duration() : kTimeToStop;
  ++running_searches;
  std::thread thread([job = std::move(job), options, trainer, channel] {
    absl::StatusOr<PlannerResult> result = Search(*job, options, trainer, *channel);
    const std::scoped_lock lock(channel->mutex);
    channel->result = std::move(result);
    channel->changed.notify_one();
    --running_searches;
  });
  std::shared_ptr<PlannerResult> best;
  bool reported = false;
  Clock::time_point leaving = Clock::time_point::max();
  std::unique_lock lock(channel->mutex);
  while (!channel->result || !channel->reports.empty()) {
    if (!channel->reports.empty()) {
      const Snapshot report = std::move(channel->reports.front());
      channel->reports.pop_front();
      lock.unlock();
      options.on_progress({report.meshes_done, report.mesh_count, report.best_seconds,
                           [&] { return *report.best; }});
      // If the very first plan does not fit, the sweep may well have evaluated one that does.
      const bool first = !std::exchange(reported, true);
      if (!first || report.best->plan.evaluation.fits) best = report.best;
      lock.lock();
      continue;
    }
    if (options.OutOfTime()) leaving = std::min(leaving, Clock::now() + patience);
    if (Clock::now() >= leaving && (best != nullptr || (!reported && options.cancelled()))) {
      channel->left = Clock::now();
      thread.detach();
      if (best == nullptr) return absl::CancelledError("the search was cancelled");
      best->caveats.stopped = options.ReasonToStop();
      return std::move(*best);
    }
    channel->changed.wait_for(lock, kLookingInterval);
  }
  lock.unlock();
  thread.join();
  return *std::move(channel->result);
}

std::optional<absl::StatusOr<std::string>> WriteOnTime(
    std::function<absl::StatusOr<std::string>()> write, const StopCheck& out_of_time) {
  std::packaged_task<absl::StatusOr<std::string>()> task(std::move(write));
  std::future<absl::StatusOr<std::string>> text = task.get_future();
  ++running_searches;
  std::thread thread([task = std::move(task)]() mutable {
    task();
    --running_searches;
  });
  Clock::time_point leaving = Clock::time_point::max();
  while (text.wait_for(kLookingInterval) != std::future_status::ready) {
    if (out_of_time()) leaving = std::min(leaving, Clock::now() + kTimeToStop);
    if (Clock::now() < leaving) continue;
    thread.detach();
    return std::nullopt;
  }
  thread.join();
  return text.get();
}

bool SearchIsLeftRunning() { return running_searches > 0; }

}  // namespace shardwright
