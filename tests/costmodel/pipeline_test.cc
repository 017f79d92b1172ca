// Pipelines and overlap, against closed forms.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "costmodel/step/peak_memory.h"
#include "tests/support/models.h"

namespace shardwright {
namespace {

using enum MemoryKind;

// Identical blocks, each a stage, that take 1 s forward and 2 s backward and hold 1 byte.
struct Uniform {
  Uniform(int ranks, int chunks, int64_t micro_batches)
      : pipeline{ranks, chunks}, blocks(pipeline.stages()) {
    model.micro_batches = micro_batches;
    for (BlockTrace& block : blocks) {
      block.forward.compute_seconds = 1;
      block.backward.compute_seconds = 2;
      block.held[kActivations] = block.forward.peak[kActivations] = 1;
      block.backward.peak[kActivations] = 1;
    }
    for (int cut = 0; cut <= pipeline.stages(); ++cut) cuts.push_back(cut);
  }

  StepTimes Times() const { return Timeline(job, Pointers(blocks), pipeline, cuts).Times(); }

  Model model;
  Cluster cluster = ShortCluster("64xH100");
  Job job{model, cluster};
  Pipeline pipeline;
  std::vector<BlockTrace> blocks;
  std::vector<int> cuts;
};

// Narayanan et al. 2021, section 2.2.
TEST(Pipeline, TheBubbleIsPMinusOneOverVM) {
  for (const int p : {2, 3, 4, 16}) {
    for (const int v : {1, 2, 5}) {
      for (const int64_t m : {p, 2 * p, 7 * p, 100'000 * p}) {
        const StepTimes times = Uniform(p, v, m).Times();
        const auto count = static_cast<double>(m);
        EXPECT_NEAR(times.compute_seconds, 3 * v * count, 1e-6);
        EXPECT_NEAR(times.bubble_seconds / times.compute_seconds, (p - 1) / (v * count), 1e-9)
            << p << " " << v << " " << m;
      }
    }
  }
  EXPECT_EQ(Uniform(8, 1, 3).Times().step_seconds(), 3 * (3 + 8 - 1));
}

// Korthikanti et al. 2022, section 4.2.3: the first rank holds all L layers' worth, and under
// interleaving 1 + (p - 1) / (p v) times that.
TEST(Pipeline, TheFirstRankHoldsTheActivationsOfTheWholeModel) {
  for (const int p : {2, 4, 8}) {
    for (const int v : {1, 2, 3}) {
      const Uniform own(p, v, int64_t{8} * p);
      const Peak peak = PeakOf(own.job, Pointers(own.blocks), own.pipeline, own.cuts);
      const double layers = p * v;
      EXPECT_DOUBLE_EQ(peak.bytes.total(), v == 1 ? layers : layers * (1 + (p - 1) / layers));
    }
  }
  const Uniform own(4, 1, 16);
  EXPECT_EQ(PeakOfRank(own.job, Pointers(own.blocks), own.pipeline, own.cuts, 2).bytes.total(), 2);
}

TEST(Pipeline, ThePeakOfTheFirstRoundsIsThatOfTheWholeStep) {
  Random random(1);
  const auto draw = [&](int most) { return random.Between(1, most); };
  const auto vary = [&](BlockTrace& block) {
    for (MemoryByKind* bytes : {&block.held, &block.forward.peak, &block.backward.peak}) {
      (*bytes)[kActivations] = draw(100);
    }
    block.forward.gathered_bytes = draw(50);
    block.backward.gathered_bytes = draw(50);
    block.backward.unreduced_bytes = draw(50);
    block.dropped_bytes = draw(10);
  };
  for (int trial = 0; trial < 500; ++trial) {
    Uniform own(1 + draw(4), draw(4), draw(40));
    if (!own.pipeline.CanRun(own.model.micro_batches)) continue;
    own.model.training = draw(5) > 1;
    own.blocks.resize(3 * own.blocks.size());
    for (int& cut : own.cuts) cut *= 3;
    for (BlockTrace& block : own.blocks) {
      vary(block);
      block.arriving_bytes = draw(20);
    }
    const std::vector<const BlockTrace*> traces = Pointers(own.blocks);
    const int rank = draw(own.pipeline.ranks) - 1;
    PeakTracker tracker(own.job, traces, own.pipeline, own.cuts, rank);
    for (int b = own.cuts[rank]; b < own.cuts[rank + 1]; ++b) {
      double most = 0;
      for (const BlockPeak& peak : BlockPeaksOfRank(own.job, traces, own.pipeline, own.cuts, rank,
                                                    own.model.micro_batches)) {
        most = std::max(most, peak.bytes.total());
      }
      EXPECT_EQ(PeakOfRank(own.job, traces, own.pipeline, own.cuts, rank).bytes.total(), most);
      EXPECT_EQ(tracker.Bytes(), most) << trial;
      vary(own.blocks[b]);
      tracker.Set(b, own.blocks[b]);
    }
  }
}

TEST(Pipeline, ARealModelFollowsBothForms) {
  const std::string config = R"({"model_type": "gpt2", "n_embd": 4096, "n_head": 32, "n_layer": 24,
                                 "vocab_size": 64})";
  const Model model = LanguageModel(config, 32, 1024);
  const Cluster cluster = ShortCluster("4xH100");
  for (const int v : {1, 3}) {
    const Evaluation cost = EvaluateListed({model, cluster}, absl::StrCat("pp=4,micro=1,vpp=", v));
    EXPECT_NEAR(cost.bubble_seconds / cost.compute_seconds, 3.0 / (32 * v), 0.005);
    const double expected = 34.0 * 1024 * 4096 * 24 * (v == 1 ? 1 : 1 + 3.0 / (4 * v));
    EXPECT_NEAR(cost.peak[kActivations] / expected, 1, 0.04);
  }
}

TEST(Pipeline, ATiedWeightIsKeptAtBothEndsAndItsGradientsAreAdded) {
  const Model model = LanguageModel(R"({"model_type": "gpt2", "n_layer": 4})", 8, 16);
  const Cluster cluster = ShortCluster("4xH100");
  const Evaluation cost = EvaluateListed({model, cluster}, "pp=4,micro=1");
  const double table = 2.0 * 50257 * 768;
  EXPECT_GT(cost.stages[0].peak_bytes, cost.stages[1].peak_bytes + 8 * table);
  EXPECT_GT(cost.stages[3].peak_bytes, cost.stages[1].peak_bytes + 7.9 * table);
  std::vector<int> stages;
  for (const CollectiveCalls& calls : cost.collectives) {
    if (calls.collective.axes == 0 && calls.collective.bytes == table) {
      stages.push_back(calls.stage);
    }
  }
  EXPECT_THAT(stages, ::testing::ElementsAre(0, 3));
}

TEST(Overlap, HidesWhatTheNeighbourLeavesRoomFor) {
  Uniform own(1, 1, 1);
  own.blocks.resize(3, own.blocks[0]);
  own.cuts = {0, 3};
  own.blocks[0].forward.gathers.in_node = 0.25;  // Nothing runs before it.
  own.blocks[1].forward.gathers.in_node = 0.5;   // Hidden.
  own.blocks[2].forward.gathers.in_node = 1.5;   // A third of it shows.
  own.blocks[2].backward.reductions.between_nodes = 1;
  const double slowdown = own.cluster.device.overlap_slowdown;
  EXPECT_DOUBLE_EQ(own.Times().exposed_seconds, 0.25 + 0.5 + slowdown * (0.5 + 1 + 1));
  EXPECT_DOUBLE_EQ(own.Times().communication_seconds, 3.25);
  // A collective that blocks takes the room on its own network, and not on the other.
  own.blocks[1].backward.blocking.between_nodes = 4;
  own.blocks[2].backward.reductions.between_nodes = 5;
  const double shared = own.Times().exposed_seconds;
  std::swap(own.blocks[1].backward.blocking.between_nodes, own.blocks[1].backward.blocking.in_node);
  EXPECT_DOUBLE_EQ(shared - own.Times().exposed_seconds, 3 * (1 - slowdown));
  own.job.overlap = false;
  EXPECT_DOUBLE_EQ(own.Times().exposed_seconds, own.Times().communication_seconds);
}

}  // namespace
}  // namespace shardwright
