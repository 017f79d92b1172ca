#include "service/server/core/dispatcher.h"

#include <gtest/gtest.h>

#include <future>
#include <random>

namespace shardwright {
namespace {

using std::chrono::hours;
using std::chrono::milliseconds;

void Await(const std::function<bool()>& holds) {
  while (!holds()) std::this_thread::sleep_for(milliseconds(1));
}

class Waiter final : public CallObserver {
 public:
  void OnUpdate(Frame /*kind*/, Bytes /*bytes*/) override { ++updates; }
  void OnEnd(Outcome outcome) override { promise_.set_value(std::move(outcome)); }
  const Outcome& outcome() const { return future_.get(); }

  std::atomic<int> updates = 0;

 private:
  std::promise<Outcome> promise_;
  std::shared_future<Outcome> future_ = promise_.get_future();
};

// Gives a plan so far, and ends once it is released or hurried.
class FakeWorker final : public Worker {
 public:
  FakeWorker(std::string request, const std::atomic<bool>& released)
      : request_(std::move(request)), released_(released) {}

  absl::StatusOr<std::optional<Output>> Next(milliseconds /*wait*/) override {
    const Frame first = request_ == "nothing fits yet" ? Frame::kProgress : Frame::kBestPlan;
    if (!std::exchange(begun_, true)) return Output{first, "early " + request_};
    if (hurried_) return Output{Frame::kResult, "hurried " + request_};
    if (released_ && request_ == "bad") return absl::InvalidArgumentError("bad");
    if (released_) return Output{Frame::kResult, "whole " + request_};
    std::this_thread::sleep_for(milliseconds(1));
    return std::nullopt;
  }
  void Hurry() override { hurried_ = true; }

 private:
  std::string request_;
  const std::atomic<bool>& released_;
  bool begun_ = false, hurried_ = false;
};

class DispatcherTest : public testing::Test {
 protected:
  // With `allowed`, the call arrived that long ago, and its time is up.
  std::shared_ptr<Waiter> Call(const std::string& request, std::optional<hours> allowed = {}) {
    Dispatcher::Call call{.method = "Plan", .key = request, .request = request};
    if (allowed) {
      call.deadline = call.arrival;
      call.arrival -= *allowed;
    }
    return Submit(std::move(call));
  }

  std::shared_ptr<Waiter> Submit(Dispatcher::Call call) {
    auto waiter = std::make_shared<Waiter>();
    dispatcher_.Submit(std::move(call), waiter);
    return waiter;
  }

  std::shared_ptr<Waiter> Running(const std::string& request) {
    auto waiter = Call(request);
    Await([&] { return waiter->updates > 0; });
    return waiter;
  }

  std::atomic<bool> released_ = false;
  Dispatcher dispatcher_{{.calls = 2, .queue = 1, .cache_bytes = 1000, .held_bytes = 1000},
                         [this](const WorkOrder& order) {
                           return std::make_unique<FakeWorker>(*order.request, released_);
                         }};
};

TEST_F(DispatcherTest, IdenticalCallsShareOneWorkerEvenIfTheFirstLeaves) {
  const auto first = Running("a");
  const auto second = Running("a");
  dispatcher_.Leave(*first);
  released_ = true;
  EXPECT_EQ(*second->outcome().bytes, "whole a");
  EXPECT_EQ(second->outcome().source, "shared");
  EXPECT_EQ(Call("a")->outcome().source, "cache");
  EXPECT_EQ(dispatcher_.load().workers_started, 1);
}

TEST_F(DispatcherTest, WorkEndsWithItsLastCallerAndLeavesNothing) {
  dispatcher_.Leave(*Running("a"));
  Await([&] { return dispatcher_.load().running == 0 && dispatcher_.load().held_bytes == 0; });
  released_ = true;
  EXPECT_EQ(Call("a")->outcome().source, "worker");
}

TEST_F(DispatcherTest, AFullQueueRefusesOnlyNewWork) {
  const auto running = {Running("a"), Running("b")};
  const auto queued = Call("c");
  const auto refused = Call("d");
  EXPECT_TRUE(absl::IsResourceExhausted(refused->outcome().status));
  EXPECT_GT(refused->outcome().retry_after, milliseconds(0));
  const auto joined = Call("c");
  released_ = true;
  EXPECT_EQ(*joined->outcome().bytes, "whole c");
}

TEST_F(DispatcherTest, ACallThatLeavesTheQueueFreesItsPlace) {
  const auto running = {Running("a"), Running("b")};
  dispatcher_.Leave(*Call("c"));
  const auto next = Call("d");
  released_ = true;
  EXPECT_EQ(*next->outcome().bytes, "whole d");
  EXPECT_EQ(dispatcher_.load().workers_started, 3);
}

TEST_F(DispatcherTest, WaitingRequestsCountAgainstMemory) {
  const auto running = {Running("a"), Running("b")};
  EXPECT_TRUE(Call(std::string(1000, 'x'))->outcome().retry_after);
}

TEST_F(DispatcherTest, ErrorsAndHurriedResultsAreNotCached) {
  EXPECT_EQ(*Call("a", hours(1))->outcome().bytes, "hurried a");
  released_ = true;
  EXPECT_EQ(*Call("a")->outcome().bytes, "whole a");
  EXPECT_TRUE(absl::IsInvalidArgument(Call("bad")->outcome().status));
  EXPECT_EQ(Call("bad")->outcome().source, "worker");
}

TEST_F(DispatcherTest, CallersWithLikeDeadlinesGetOnePlan) {
  const auto now = Dispatcher::Clock::now();
  const auto later = Submit({.key = "a", .request = "a", .deadline = now + hours(1)});
  EXPECT_EQ(*Call("a", hours(1))->outcome().bytes, "hurried a");
  EXPECT_EQ(*later->outcome().bytes, "hurried a");
}

TEST_F(DispatcherTest, AnImpatientCallerDoesNotCutShortAPatientOne) {
  const auto patient = Running("a");
  const auto impatient = Call("a", hours(1));
  EXPECT_EQ(*impatient->outcome().bytes, "early a");
  EXPECT_EQ(impatient->outcome().kind, Frame::kBestPlan);
  released_ = true;
  EXPECT_EQ(*patient->outcome().bytes, "whole a");
}

TEST_F(DispatcherTest, DrainingHurriesWhatRunsAndRefusesTheRest) {
  const auto first = Running("a");
  const auto second = Running("b");
  const auto queued = Call("c");
  dispatcher_.Drain();
  EXPECT_EQ(*first->outcome().bytes, "hurried a");
  EXPECT_TRUE(absl::IsUnavailable(queued->outcome().status));
  EXPECT_TRUE(absl::IsUnavailable(Call("d")->outcome().status));
}

TEST_F(DispatcherTest, DrainingDoesNotHurryASearchThatHasNoPlanYet) {
  const auto waiter = Running("nothing fits yet");
  dispatcher_.Drain();
  std::this_thread::sleep_for(milliseconds(50));
  released_ = true;
  EXPECT_EQ(*waiter->outcome().bytes, "whole nothing fits yet");
}

TEST_F(DispatcherTest, UnderContentionEachCallerGetsItsOwnAnswerOrARefusal) {
  released_ = true;
  const auto client = [&](int seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 300; ++i) {
      const std::string request = std::to_string(random() % 12);
      const auto waiter = Call(request);
      if (random() % 3 == 0) {
        dispatcher_.Leave(*waiter);
      } else if (!waiter->outcome().retry_after) {
        EXPECT_EQ(*waiter->outcome().bytes, "whole " + request);
      }
    }
  };
  {
    const std::array clients = {std::jthread(client, 0), std::jthread(client, 1),
                                std::jthread(client, 2), std::jthread(client, 3)};
  }
  EXPECT_LE(dispatcher_.load().cache_bytes, 1000);
}

}  // namespace
}  // namespace shardwright
