#include <google/protobuf/struct.pb.h>
#include <gtest/gtest.h>

#include <future>

#include "service/api/address.h"
#include "service/server/core/admission.h"
#include "service/server/core/capacity.h"
#include "service/server/core/result_cache.h"
#include "service/server/core/wire.h"

namespace shardwright {
namespace {

constexpr int64_t kMiB = 1 << 20;

std::string Field(int number, const std::string& value) {
  return FieldPrefix(number, value.size()) + value;
}

// Of a google.protobuf.Struct.
std::string TextEntry(const std::string& key, const std::string& text) {
  return Field(1, Field(1, key) + Field(2, Field(3, text)));
}

std::string KeyOf(std::string bytes) {
  return CallKey(*google::protobuf::Struct::descriptor(), bytes);
}

TEST(CallKey, IgnoresTheOrderOfAMapAtAnyDepth) {
  const std::string a = TextEntry("a", "1");
  const std::string b = TextEntry("b", "22");
  const auto within = [](const std::string& map) {
    return Field(1, Field(1, "c") + Field(2, Field(5, map)));
  };
  EXPECT_EQ(KeyOf(a + within(a + b)), KeyOf(within(b + a) + a));
  EXPECT_NE(KeyOf(a + within(a + b)), KeyOf(b + within(a + b)));
}

TEST(CallKey, KeepsTheLastOfTwoEntriesWithOneKey) {
  std::string bytes = TextEntry("b", "9") + TextEntry("a", "2") + TextEntry("a", "1");
  CallKey(*google::protobuf::Struct::descriptor(), bytes);
  EXPECT_EQ(bytes, TextEntry("a", "2") + TextEntry("a", "1") + TextEntry("b", "9"));
}

TEST(Wire, KeepsOneFieldAndRefusesDamage) {
  std::string bytes = Field(1, "ab") + Field(2, "other") + Field(1, std::string(200, 'c'));
  std::string cut = bytes.substr(0, bytes.size() - 1);
  ASSERT_TRUE(KeepField(1, bytes));
  EXPECT_EQ(bytes, "ab" + std::string(200, 'c'));
  EXPECT_FALSE(KeepField(1, cut));
}

TEST(ResultCache, DropsWhatWasUsedLongestAgo) {
  ResultCache cache(25'000);
  const ByteCounter byte_counter;
  for (const char* key : {"a", "b", "c"}) {
    cache.Add(key, byte_counter.Hold(std::string(10'000, *key)));
    EXPECT_NE(cache.Find("a"), nullptr);
  }
  cache.Add("huge", byte_counter.Hold(std::string(30'000, 'h')));
  EXPECT_EQ(cache.Find("b"), nullptr);
  EXPECT_EQ(cache.Find("huge"), nullptr);
  EXPECT_EQ(byte_counter.total(), 20'000);
}

TEST(Capacity, IsBoundByCoresOrByMemory) {
  const Capacity roomy = *Capacity::Of(4, 16'384 * kMiB, {});
  EXPECT_EQ(roomy.calls, 4);
  EXPECT_EQ(roomy.call_bytes, (16'384 - 5120 - 256 - 64) / 4 * kMiB);
  EXPECT_EQ(roomy.message_bytes, 256 * kMiB);
  const Capacity tight = *Capacity::Of(64, 2048 * kMiB, {});
  EXPECT_EQ(tight.calls, 1);
  EXPECT_EQ(tight.message_bytes, 128 * kMiB);
  EXPECT_EQ(tight.readers, 2);
  EXPECT_FALSE(Capacity::Of(64, 2048 * kMiB, {.calls = 64}).ok());
}

struct FakeSender final : RequestReader {
  void OnTurn() override { turn.set_value(); }
  void OnTooSlow() override { slow = true; }

  std::promise<void> turn;
  std::atomic<bool> slow = false;
};

TEST(AdmissionQueue, GivesTurnsInOrder) {
  AdmissionQueue admission(1, std::chrono::hours(1));
  const std::array senders = {std::make_shared<FakeSender>(), std::make_shared<FakeSender>(),
                              std::make_shared<FakeSender>()};
  const auto has_turn = [](const std::future<void>& turn) {
    return turn.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  const std::future<void> second = senders[1]->turn.get_future();
  const std::future<void> third = senders[2]->turn.get_future();
  for (const auto& sender : senders) admission.Enter(sender);
  admission.Exit(*senders[1]);
  EXPECT_FALSE(has_turn(third));
  admission.Exit(*senders[0]);
  EXPECT_TRUE(has_turn(third));
  EXPECT_FALSE(has_turn(second));
}

TEST(AdmissionQueue, TakesTheTurnOfASenderThatStalls) {
  AdmissionQueue admission(1, std::chrono::milliseconds(10));
  const auto stalled = std::make_shared<FakeSender>();
  const auto next = std::make_shared<FakeSender>();
  admission.Enter(stalled);
  admission.Enter(next);
  next->turn.get_future().wait();
  EXPECT_TRUE(stalled->slow);
}

TEST(AdmissionQueue, RefusesThoseWhoWaitBehindManyThatStall) {
  const std::array senders = {std::make_shared<FakeSender>(), std::make_shared<FakeSender>(),
                              std::make_shared<FakeSender>()};
  AdmissionQueue admission(1, std::chrono::milliseconds(200));
  const std::future<void> turn = senders[2]->turn.get_future();
  for (const auto& sender : senders) admission.Enter(sender);
  const auto has_turn = [&] {
    return turn.wait_for(std::chrono::milliseconds(1)) == std::future_status::ready;
  };
  while (!senders[2]->slow) ASSERT_FALSE(has_turn());
}

TEST(AdmissionQueue, ReachesOneWhoIsBuriedUnderStalledSendersThatKeepComing) {
  AdmissionQueue admission(1, std::chrono::milliseconds(100), AdmissionQueue::NewestFirst{1 << 20});
  const auto buried = std::make_shared<FakeSender>();
  const std::future<void> turn = buried->turn.get_future();
  admission.Enter(std::make_shared<FakeSender>());
  admission.Enter(buried);
  int later = 0;
  for (; later < 400; ++later) {
    admission.Enter(std::make_shared<FakeSender>());
    if (turn.wait_for(std::chrono::milliseconds(25)) == std::future_status::ready) break;
  }
  EXPECT_LT(later, 400);
}

TEST(AdmissionQueue, CanServeTheNewestFirstAndDropTheOldest) {
  const std::array senders = {std::make_shared<FakeSender>(), std::make_shared<FakeSender>(),
                              std::make_shared<FakeSender>(), std::make_shared<FakeSender>()};
  AdmissionQueue admission(1, std::chrono::hours(1), AdmissionQueue::NewestFirst{2});
  const std::future<void> third = senders[2]->turn.get_future();
  const std::future<void> fourth = senders[3]->turn.get_future();
  for (const auto& sender : senders) admission.Enter(sender);
  while (!senders[1]->slow) std::this_thread::yield();
  admission.Exit(*senders[0]);
  EXPECT_EQ(fourth.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  EXPECT_EQ(third.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  EXPECT_FALSE(senders[2]->slow);
}

TEST(AddressTest, NeedsAHostAndAPort) {
  EXPECT_TRUE(CheckAddress("--server", "planner:50051").ok());
  for (const char* bad : {"", "localhost", ":1", "127.0.0.1:65536", "http://127.0.0.1:1"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(CheckAddress("--server", bad))) << bad;
  }
}

TEST(AddressTest, ANameThatOnlyStartsLikeLoopbackIsNotLoopback) {
  for (const char* own : {"localhost:1", "127.0.0.2:1", "[::1]:1"}) EXPECT_TRUE(IsLoopback(own));
  for (const char* other : {"0.0.0.0:1", "127.0.0.1.test:1", "localhost.test:1"}) {
    EXPECT_FALSE(IsLoopback(other)) << other;
  }
}

}  // namespace
}  // namespace shardwright
