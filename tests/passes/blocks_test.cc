// Blocks, micro-batches and folded models.
#include "costmodel/step/tracer.h"
#include "passes/folded_model.h"
#include "passes/kernel_choices.h"
#include "passes/micro_batch.h"
#include "passes/passes.h"
#include "strategy/baselines/conventional.h"
#include "tests/support/models.h"

namespace shardwright {
namespace {

using ::testing::ElementsAre;

constexpr const char* kMixed = R"({"model_type": "deepseek_v3", "num_hidden_layers": 9,
                                   "first_k_dense_replace": 4})";

std::vector<std::string> Starts(const Model& model) {
  std::vector<std::string> names;
  names.reserve(model.blocks.size());
  for (const Block& block : model.blocks) {
    names.push_back(model.graph.ops[block.ops.begin].name + (block.layer ? "" : "*"));
  }
  return names;
}

TEST(Blocks, AreTheEmbeddingTheLayersAndTheHead) {
  EXPECT_THAT(Starts(Llama8B(2, 16, 3)),
              ElementsAre("model.embed_tokens*", "model.layers.0.input_layernorm",
                          "model.layers.1.input_layernorm", "model.layers.2.input_layernorm",
                          "model.norm*"));
  EXPECT_EQ(LanguageModel(kMixed, 2, 16).LayerCount(), 9);
  EXPECT_EQ(LanguageModel(R"({"model_type": "gpt2", "n_layer": 2})", 2, 16).LayerCount(), 2);
}

TEST(Blocks, FollowEachListOfLayers) {
  const Model model =
      LanguageModel(R"({"model_type": "t5", "num_layers": 2, "num_decoder_layers": 1})", 2, 16);
  EXPECT_EQ(model.LayerCount(), 3);
  EXPECT_THAT(Starts(model),
              ElementsAre("encoder.embed_tokens*", ::testing::StartsWith("encoder.block.0."),
                          "encoder.block.1.layer.0.layer_norm", "encoder.final_layer_norm",
                          "decoder.final_layer_norm*"));
}

TEST(Blocks, OfAModelWithoutRepeatsHaveAProductEach) {
  EXPECT_THAT(Starts(Perceptron(4, {3, 5, 7, 9})), ElementsAre("product1", "product2", "product3"));
}

TEST(MicroBatches, CostWhatTheModelDoesAtThatBatch) {
  const Cluster cluster = ShortCluster("2x4xH100");
  for (const char* config : {kMixed, R"({"model_type": "gpt2", "n_layer": 2})"}) {
    for (const int64_t count : {3, 12}) {
      const Model whole = LanguageModel(config, 12, 64);
      Model part = MicroBatchOf(whole, Must(SeparateSamples(whole)), count);
      part.micro_batches = 1;
      const Model small = LanguageModel(config, 12 / count, 64);
      const LayoutSpec spec{
          .dp = 4 / (count == 12 ? 4 : 1), .tp = 2, .sp = true, .cp = count == 12 ? 4 : 1};
      const Evaluation own = Must(Evaluate({part, cluster}, ConventionalSharding(part, spec)));
      const Evaluation other = Must(Evaluate({small, cluster}, ConventionalSharding(small, spec)));
      EXPECT_DOUBLE_EQ(own.step_seconds(), other.step_seconds());
      EXPECT_EQ(own.peak.bytes, other.peak.bytes);
    }
  }
}

TEST(MicroBatches, AreRefusedWhereSamplesMeet) {
  Net net;
  net.Input("x", {8, 4}).Parameter("w", {4, 4}).Op("h", "matmul", {"x", "w"});
  Net summed = net;
  EXPECT_TRUE(SeparateSamples(Must(summed.Op("loss", "reduce_mean", {"h"}).Build())).ok());
  EXPECT_THAT(SeparateSamples(Must(summed.Op("root", "sqrt", {"loss"}).Build())),
              IsBadInput("'root' needs the whole batch"));
  EXPECT_THAT(
      SeparateSamples(Must(net.Op("p", "softmax", {"h"}, {{"axis", Numbers({0})}}).Build())),
      IsBadInput("'p' needs the whole batch"));
}

TEST(MicroBatches, OfAModuleMayEndInAnyFunctionOfSums) {
  Net net;
  net.source.outputs_like_inputs = true;
  net.Input("x", {8, 4}).Parameter("w", {4, 4}).Op("h", "matmul", {"x", "w"});
  net.Op("count", "reduce_sum", {"x"}).Op("sum", "reduce_sum", {"h"});
  const auto runs_twice = [](const Net& own) {
    const Model whole = Must(own.Build());
    return RunsForwardTwice(MicroBatchOf(whole, Must(SeparateSamples(whole)), 2), {});
  };
  EXPECT_FALSE(runs_twice(Net(net).Op("loss", "div", {"sum", "count"})));
  EXPECT_TRUE(runs_twice(Net(net).Op("loss", "div", {"count", "sum"})));
  EXPECT_TRUE(runs_twice(Net(net).Op("loss", "mul", {"sum", "sum"})));
  EXPECT_FALSE(runs_twice(Net(net).Op("y", "div", {"h", "count"}).Op("loss", "reduce_sum", {"y"})));
  EXPECT_THAT(SeparateSamples(Must(net.Op("y", "div", {"h", "sum"}).Build())),
              IsBadInput("'y' needs the whole batch"));
}

TEST(FoldedModels, HaveTheTracesOfTheWholeModel) {
  const Cluster cluster = ShortCluster("4x8xH100");
  std::array models = {
      LanguageModel(kMixed, 4, 256),
      LanguageModel(kMixed, 4, 256),
      LanguageModel(R"({"model_type": "gpt2", "n_layer": 7})", 4, 256),
      LanguageModel(R"({"model_type": "qwen3_next", "num_hidden_layers": 16})", 4, 256),
      LanguageModel(R"({"model_type": "llama4_text", "num_hidden_layers": 24,
                        "interleave_moe_layer_step": 2})",
                    4, 256),
      LanguageModel(R"({"model_type": "nemotron_h",
                        "hybrid_override_pattern": "MEMEM*EMEMEMEM*EMEM*EMEME"})",
                    4, 256)};
  ChooseKernels(models[1], {Recipe::kFp8, Chains::kAll, LossKernel::kInPlace});
  for (const Model& whole : models) {
    const FoldedModel folded = FoldRepeatedLayers(whole);
    EXPECT_LT(folded.model.op_count(), whole.op_count());
    for (const Recompute level : {Recompute::kNone, Recompute::kSelective, Recompute::kFull,
                                  Recompute::kPerOp, Recompute::kLayerNorm}) {
      const LayoutSpec spec{4, 2, true, 3, 2, 1, 2, 1, 1, 1, level};
      const auto trace = [&](const Model& model) {
        const Sharding sharding = ConventionalSharding(model, spec);
        return Must(Tracer({model, cluster}, sharding).Play(sharding));
      };
      const std::vector<BlockTrace> all = trace(whole);
      const std::vector<BlockTrace> few = trace(folded.model);
      for (size_t b = 0; b < all.size(); ++b) {
        const BlockTrace& own = few[folded.representative[b]];
        EXPECT_EQ(own.held.bytes, all[b].held.bytes) << b;
        EXPECT_EQ(own.backward.peak.total(), all[b].backward.peak.total()) << b;
        EXPECT_EQ(own.backward.busy_seconds(), all[b].backward.busy_seconds()) << b;
        EXPECT_EQ(own.per_step.resident.bytes, all[b].per_step.resident.bytes) << b;
      }
    }
  }
}

}  // namespace
}  // namespace shardwright
