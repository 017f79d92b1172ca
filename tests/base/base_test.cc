#include <atomic>

#include "base/text.h"
#include "base/thread_pool.h"
#include "tests/support/expect.h"

namespace shardwright {
namespace {

TEST(Text, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(Printable("a\x1b[2J\nb"), "a\\x1b[2J\\x0ab");
  EXPECT_EQ(Printable("caf\xC3\xA9 \xC2\x9B \xFF \xED\xA0\x80"),
            "caf\xC3\xA9 \\xc2\\x9b \\xff \\xed\\xa0\\x80");
}

TEST(Text, ReadsSizes) {
  EXPECT_EQ(Must(ParseBytes("80GiB")), int64_t{80} << 30);
  EXPECT_EQ(Must(ParseBytes(" 1.5 gb ")), 1'500'000'000);
  EXPECT_EQ(Must(ParseBytes("4096")), 4096);
  EXPECT_EQ(Must(ParseBytes("8e10")), 80'000'000'000);
  for (const char* bad : {"", "GiB", "-1GiB", "0", "80 gigs", "nan", "1e30"}) {
    EXPECT_THAT(ParseBytes(bad), IsBadInput("such as 80GiB")) << bad;
  }
}

TEST(Text, PrintsSizes) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1536), "1.50 KiB");
  EXPECT_EQ(FormatBytes(0x1p61), "2048.00 PiB");
}

TEST(Text, SuggestsOnlyCloseNames) {
  EXPECT_EQ(Suggestion("sofmax", {"matmul", "softmax"}), "; did you mean 'softmax'?");
  EXPECT_EQ(Suggestion("paln", {"help", "plan"}), "; did you mean 'plan'?");
  EXPECT_EQ(Suggestion("fourier", {"matmul", "softmax"}), "");
}

TEST(ThreadPool, RunsEveryIterationOfNestedLoopsOnce) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> counts(1200);
    pool.ParallelFor(30,
                     [&](int i) { pool.ParallelFor(40, [&](int j) { ++counts[40 * i + j]; }); });
    for (const std::atomic<int>& count : counts) ASSERT_EQ(count, 1);
  }
}

}  // namespace
}  // namespace shardwright
