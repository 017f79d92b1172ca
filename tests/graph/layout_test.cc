#include "graph/layout_text.h"
#include "tests/support/expect.h"

namespace shardwright {
namespace {

using ::testing::ElementsAre;

TEST(Layout, PrintsWhatItReads) {
  const Mesh mesh = Mesh::Of({2, 8});
  for (const char* text : {"I,R", "P,S(1)", "S(0),S(0)", "S(0,order=1),S(0,order=0)",
                           "I,S(1,outer=3)", "I,S(1,outer=3,inner=64)"}) {
    EXPECT_EQ(FormatLayout(Must(ParseLayout(text, {16, 2304}, mesh)), mesh), text);
  }
}

TEST(Layout, ReadsOtherSpellings) {
  const Mesh mesh = Mesh::Of({2, 4});
  EXPECT_EQ(FormatLayout(Must(ParseLayout("[Replicate(), Shard(dim=-1)]", {8, 8}, mesh)), mesh),
            "I,S(1)");
  EXPECT_EQ(Must(ParseLayout("Replicated", {8, 8}, mesh)), Layout{});
}

TEST(Layout, HeadsSplitEvenlyAreTheDimensionSplit) {
  const Mesh mesh = Mesh::Of({4});
  EXPECT_EQ(Must(ParseLayout("S(0,inner=64)", {768}, mesh)),
            Must(ParseLayout("S(0)", {768}, mesh)));
}

TEST(Layout, UnevenSplitsHaveTheLargestShard) {
  const Mesh mesh = Mesh::Of({8});
  const auto local = [&](const char* text, const Shape& shape) {
    return LocalShape(Must(ParseLayout(text, shape, mesh)), shape, mesh);
  };
  EXPECT_THAT(local("S(0)", {50257, 768}), ElementsAre(6283, 768));
  EXPECT_THAT(local("S(0,outer=3,inner=64)", {2304}), ElementsAre(3 * 2 * 64));  // 12 heads over 8.
}

TEST(Layout, TensorMapListsAxesMajorFirst) {
  const Mesh mesh{{2, 4}, {"dp", "tp"}};
  EXPECT_THAT(TensorMap(Must(ParseLayout("S(0,order=1),S(0,order=0)", {8, 8}, mesh)), {8, 8}, mesh),
              ElementsAre("tp*dp", ""));
}

TEST(Layout, RejectsWhatCannotBe) {
  const Mesh mesh = Mesh::Of({2, 2});
  EXPECT_THAT(ParseLayout("S(2),I", {8, 12}, mesh), IsBadInput("no dimension 2"));
  EXPECT_THAT(ParseLayout("S(0)", {8, 12}, mesh), IsBadInput("2 axes"));
  EXPECT_THAT(ParseLayout("S(1,outer=5),I", {8, 12}, mesh), IsBadInput("do not divide"));
  EXPECT_THAT(ParseLayout("S(1),S(1,outer=3)", {8, 12}, mesh), IsBadInput("overlap"));
  EXPECT_THAT(ParseLayout("S(1,order=1),I", {8, 12}, mesh), IsBadInput("orders"));
  EXPECT_THAT(ParseLayout("Q,I", {8, 12}, mesh), IsBadInput("not a placement"));
}

TEST(Mesh, EnforcesItsLimits) {
  EXPECT_TRUE(CheckMesh({2, 2, 2, 2, 2}, 32).ok());
  EXPECT_FALSE(CheckMesh({2, 2, 2, 2, 2, 2}, 64).ok());
  EXPECT_FALSE(CheckMesh({int64_t{1} << 62, 4}, 0).ok());
}

}  // namespace
}  // namespace shardwright
