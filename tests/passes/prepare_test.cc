#include "formats/text/warnings.h"
#include "tests/support/models.h"

namespace shardwright {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Shape ShapeOf(const Model& model, const std::string& name) {
  return model.graph.tensors[TensorNamed(model, name)].type.shape;
}

std::vector<int64_t> PartSizes(const Model& model, const std::string& name) {
  std::vector<int64_t> sizes;
  for (const TensorPart& own : model.parts[TensorNamed(model, name)]) {
    sizes.push_back(own.part.Size(ShapeOf(model, name)));
  }
  return sizes;
}

TEST(Prepare, SortsOperatorsAndNamesACycle) {
  Net net;
  net.Input("x", {4}).Op("b", "relu", {"a"}).Op("a", "relu", {"x"}).source.outputs = {"b"};
  EXPECT_EQ(Must(net.Build()).graph.ops[0].name, "a");
  net.source.ops[1].inputs = {"b"};
  EXPECT_THAT(net.Build(), IsBadInput("cycle through the operators 'b', 'a'"));
}

TEST(Prepare, WalksADeepGraphWithoutRecursion) {
  Net net;
  net.Input("0", {4});
  for (int i = 100'000; i > 0; --i) net.Op(std::to_string(i), "relu", {std::to_string(i - 1)});
  net.source.outputs = {"100000"};
  EXPECT_EQ(Must(net.Build()).op_count(), 100'000);
}

TEST(Prepare, ALongConcatenationHasFewFactors) {
  const Model model =
      Must(Net().Input("x", {4, 6}).Op("y", "concat", std::vector<std::string>(5000, "x")).Build());
  EXPECT_LE(model.rule(0).factors.size(), 2);
  EXPECT_THAT(ShapeOf(model, "y"), ElementsAre(20000, 6));
}

TEST(Prepare, FindsASymbolicBatchInAnyDimension) {
  Net net;
  net.Input("x", {}).Op("y", "relu", {"x"}).source.inputs[0].shape = {"seq", "batch"};
  const Model model = Must(net.Build({{4, 6}}));
  EXPECT_EQ(ArrivalLayout(model.graph.tensors[0], Mesh::Of({2}))[0].part.dim, 1);
  EXPECT_TRUE(model.rule(0).factors[1].batch);
}

TEST(Prepare, FoldsShapeArithmetic) {
  Net net;
  net.Input("x", {6, 5, 8})
      .Constant("first", {1}, {0})
      .Constant("rest", {1}, {-1})
      .Constant("two", {}, {2});
  net.Op("shape", "shape", {"x"})
      .Op("rows", "gather", {"shape", "first"})
      .Op("half", "div", {"rows", "two"});
  net.Op("target", "concat", {"half", "rest"}).Op("y", "reshape", {"x", "target"});
  const Model model = Must(net.Build());
  EXPECT_EQ(model.op_count(), 1);
  EXPECT_THAT(ShapeOf(model, "y"), ElementsAre(3, 80));
}

TEST(Prepare, RefusesShapesThatDependOnData) {
  EXPECT_THAT(
      Net().Input("x", {6}).Input("to", {2}, DType::kI64).Op("y", "reshape", {"x", "to"}).Build(),
      IsBadInput("must be a constant"));
}

TEST(Prepare, BindsSymbolsAndListsAllThatAreUnbound) {
  Net net;
  net.Input("x", {}).Op("y", "relu", {"x"}).source.inputs[0].shape = {
      "N", "(N*sequence_length)//N + 1", "width"};
  EXPECT_THAT(net.Build(),
              IsBadInput("'N', 'sequence_length', 'width'; give --batch N --seq N --dim width=N"));
  EXPECT_THAT(ShapeOf(Must(net.Build({{2, 7, {{"WIDTH", 3}}}})), "y"), ElementsAre(2, 8, 3));
  EXPECT_THAT(net.Build({{2, 7, {{"depth", 3}}}}), IsBadInput("no such dimension"));
}

TEST(Prepare, RebatchesReshapesAndClassTokens) {
  Net net;
  net.Input("x", {1, 6, 8})
      .Parameter("token", {1, 1, 8})
      .Op("all", "concat", {"token", "x"}, {{"axis", Numbers({1})}});
  net.Op("turned", "transpose", {"all"}, {{"perm", Numbers({1, 0, 2})}})
      .Op("heads", "reshape", {"turned"}, {{"shape", Numbers({7, 2, 4})}});
  net.Op("back", "reshape", {"heads"}, {{"shape", Numbers({7, 1, -1})}});
  const Model model = Must(net.Build({{.batch = 5}}));
  EXPECT_THAT(ShapeOf(model, "heads"), ElementsAre(7, 10, 4));
  EXPECT_THAT(ShapeOf(model, "back"), ElementsAre(7, 5, 8));
}

TEST(Prepare, RebatchesAConstantOnlyIfItIsAlikeForEverySample) {
  const auto build = [](std::vector<double> values) {
    Net net;
    net.Input("x", {2, 2}).Constant("c", {2, 2}, std::move(values));
    return net.Op("sum", "add", {"x", "c"}).Op("y", "matmul", {"sum", "c"}).Build({{.batch = 6}});
  };
  EXPECT_THAT(ShapeOf(Must(build({1, 1, 1, 1})), "y"), ElementsAre(6, 2));
  EXPECT_THAT(build({1, 1, 2, 2}), IsBadInput("changing the batch from 2 to 6"));
}

TEST(Prepare, RebatchesABatchThatIsInsideTheSequence) {
  for (const int saved : {1, 2}) {
    Net net;
    net.Input("x", {saved, 10, 8}).Op("turned", "transpose", {"x"}, {{"perm", Numbers({1, 0, 2})}});
    net.Op("rows", "reshape", {"turned"}, {{"shape", Numbers({10.0 * saved, 8})}})
        .Op("act", "relu", {"rows"});
    net.Op("back", "reshape", {"act"}, {{"shape", Numbers({10, 1.0 * saved, 8})}});
    const Model model = Must(net.Build({{.batch = 24}}));
    EXPECT_THAT(ShapeOf(model, "rows"), ElementsAre(240, 8));
    EXPECT_THAT(ShapeOf(model, "back"), ElementsAre(10, 24, 8));
  }
}

TEST(Prepare, RebatchesSlicesResizesAndUnknownResultsOrSaysThatItCannot) {
  Net net;
  net.Input("x", {2, 8}).Op("large", "resize", {"x"}, {{"sizes", Numbers({2, 16})}});
  net.Op("cut", "slice", {"large"}, {{"starts", Numbers({0, 0})}, {"ends", Numbers({2, 5})}})
      .Op("y", "Fourier", {"cut"});
  net.source.results.push_back({"y", {"5", "2"}, DType::kF32});
  EXPECT_THAT(ShapeOf(Must(net.Build({{.batch = 24}})), "y"), ElementsAre(5, 24));
  net.source.results[0].shape = {"10"};
  EXPECT_THAT(net.Build({{.batch = 24}}), IsBadInput("'y' keeps the old batch"));
}

TEST(Prepare, AnUnknownOperatorNeedsItsResultsDeclared) {
  Net net;
  net.Input("x", {4, 4}).Op("y", "Fourier", {"x"});
  EXPECT_THAT(net.Build(), IsBadInput("operator 'y' (Fourier): unknown operator type"));
  net.source.results.push_back({"y", {"4", "2"}, DType::kF32});
  const Model model = Must(net.Build());
  EXPECT_THAT(model.unknown_types, ElementsAre("Fourier"));
  EXPECT_THAT(WarningsOf(model), ElementsAre(HasSubstr("'Fourier' ('y') is replicated")));
  EXPECT_EQ(LegalChoices(model.rule(0)).size(), 1);
}

TEST(Prepare, WarnsOfWhatItLeavesOut) {
  const Model model = Must(Net()
                               .Input("x", {4, 4})
                               .Op("dead", "relu", {"x"})
                               .Op("y", "softmax", {"x"}, {{"axsi", Numbers({0})}})
                               .Build());
  EXPECT_THAT(WarningsOf(model), ElementsAre(HasSubstr("'dead'"), HasSubstr("'axsi'")));
}

TEST(Factorize, AFusedQkvWeightLearnsOfItsHeads) {
  const Model model = LanguageModel(R"({"model_type": "gpt2", "n_layer": 1})", 2, 16);
  EXPECT_THAT(PartSizes(model, "transformer.h.0.attn.c_attn.weight"), ElementsAre(768, 3, 12, 64));
}

TEST(Factorize, AFlattenedBatchAndSequenceStayApart) {
  Net net;
  net.Input("x", {2, 16, 8})
      .Parameter("w", {8, 4})
      .Op("flat", "reshape", {"x"}, {{"shape", Numbers({-1, 8})}})
      .Op("y", "matmul", {"flat", "w"});
  const Model model = Must(net.Build());
  EXPECT_THAT(PartSizes(model, "y"), ElementsAre(2, 16, 4));
  EXPECT_TRUE(model.is_view[OpNamed(model, "flat")]);
}

TEST(Dataflow, GradientsFlowOnlyBetweenParametersAndOutputs) {
  Net net;
  net.Input("x", {4, 4}).Parameter("w", {4, 4}).Parameter("mean", {4}).Parameter("scale", {4});
  net.Op("in", "relu", {"x"})
      .Op("h", "matmul", {"in", "w"})
      .Op("y", "batch_norm", {"h", "scale", "scale", "mean", "mean"});
  const Model model = Must(net.Build());
  EXPECT_FALSE(model.rule(OpNamed(model, "in")).has_backward());
  const Rule& product = model.rule(OpNamed(model, "h"));
  EXPECT_TRUE(product.operands[0].saved);
  EXPECT_FALSE(product.operands[1].saved);  // Only the input's gradient would need it.
  EXPECT_EQ(model.ParameterCount(), 16 + 4);
}

TEST(Llama, HasTheParametersAndFlopsOfItsClosedForm) {
  const Model model = Llama8B(2, 8192);
  EXPECT_EQ(model.ParameterCount(), 8'030'261'248);
  const double weights = 32.0 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096.0 * 128256;
  EXPECT_EQ(model.ForwardMatmulFlops(), 2 * 8192 * (2 * weights + 32.0 * 2 * 8192 * 4096));
  EXPECT_THAT(WarningsOf(model), Contains(HasSubstr("maximum of 2048")));
}

}  // namespace
}  // namespace shardwright
