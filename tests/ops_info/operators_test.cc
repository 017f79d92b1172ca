#include "absl/strings/str_cat.h"
#include "graph/layout_text.h"
#include "ops_info/operator_info.h"
#include "ops_info/work.h"
#include "tests/support/models.h"

namespace shardwright {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;

struct Call {
  std::string type;
  std::vector<Shape> inputs;
  Attributes attrs;
  int indices = -1;  // The input that holds integers.
  int outputs = 1;
};

absl::StatusOr<Rule> RuleOf(const Call& call) {
  std::vector<Tensor> tensors(call.inputs.size());
  std::vector<const Tensor*> inputs;
  for (int i = 0; i < tensors.size(); ++i) {
    tensors[i].type = {call.inputs[i], i == call.indices ? DType::kI64 : DType::kF32};
    inputs.push_back(&tensors[i]);
  }
  const OperatorInfo& info =
      call.attrs.contains("rule") ? CustomOperator() : *FindOperator(call.type, inputs.size());
  SW_ASSIGN_OR_RETURN(
      OpBuilder::Result result,
      Describe(info, call.attrs, inputs, {call.outputs, true, info.FrameworkOf(call.type)}));
  SetGradients(result.rule, std::vector<bool>(inputs.size(), true));
  return result.rule;
}

// On one axis, without the two that replicate everything.
std::vector<std::string> Strategies(const Call& call, int64_t devices = 2) {
  const Rule rule = Must(RuleOf(call));
  const Mesh mesh = Mesh::Of({devices});
  std::vector<std::string> texts;
  for (const Strategy& strategy : EnumerateStrategies(LegalChoices(rule), mesh)) {
    if (strategy[0].kind == Choice::kInvariant || strategy[0].kind == Choice::kReplicated) continue;
    std::string& text = texts.emplace_back();
    for (int i = 0; i < rule.operands.size(); ++i) {
      absl::StrAppend(&text,
                      i == 0                  ? ""
                      : i == rule.input_count ? " -> "
                                              : " ",
                      FormatLayout(OperandLayout(rule, strategy, i, mesh), mesh));
    }
  }
  return texts;
}

TEST(Operators, InferShapes) {
  const std::vector<std::pair<Call, Shape>> cases = {
      {{"add", {{4, 1, 3}, {5, 1}}}, {4, 5, 3}},
      {{"where", {{2, 1}, {}, {3}}}, {2, 3}},
      {{"matmul", {{7, 1, 2, 3}, {5, 3, 4}}}, {7, 5, 2, 4}},
      {{"matmul", {{3}, {5, 3, 4}}}, {5, 4}},
      {{"onnx:Gemm", {{3, 2}, {4, 3}, {4}}, {{"transA", Numbers({1})}, {"transB", Numbers({1})}}},
       {2, 4}},
      {{"aten.addmm.default", {{4}, {2, 3}, {3, 4}}}, {2, 4}},
      {{"einsum", {{6, 2, 3}, {3, 4}}, {{"equation", "...ik, kj -> ...ji"}}}, {6, 4, 2}},
      {{"einsum", {{2, 3}, {3, 4}}, {{"equation", "bk,ka"}}}, {4, 2}},
      {{"reshape", {{2, 3, 4}}, {{"shape", Numbers({0, -1})}}}, {2, 12}},
      {{"squeeze", {{1, 3, 1}}}, {3}},
      {{"ExpandDims", {{3, 4}}, {{"axis", Numbers({-1})}}}, {3, 4, 1}},
      {{"transpose", {{2, 3, 4}}, {{"perm", Numbers({2, 0, 1})}}}, {4, 2, 3}},
      {{"expand", {{3, 1}}, {{"shape", Numbers({2, -1, 4})}}}, {2, 3, 4}},
      {{"concat", {{2, 3}, {2, 5}}, {{"axis", Numbers({-1})}}}, {2, 8}},
      {{"split", {{2, 7}}, {{"axis", Numbers({1})}}, -1, 2}, {2, 4}},
      {{"slice",
        {{10, 4}},
        {{"starts", Numbers({-1})}, {"ends", Numbers({-9e18})}, {"steps", Numbers({-3})}}},
       {4, 4}},
      {{"pad", {{2, 3}}, {{"pads", Numbers({0, 1, 0, 2})}}}, {2, 6}},
      {{"conv",
        {{1, 4, 9, 9}, {6, 2, 3, 3}},
        {{"group", Numbers({2})}, {"stride", Numbers({2})}, {"padding", Numbers({1})}}},
       {1, 6, 5, 5}},
      {{"conv_transpose",
        {{1, 4, 5}, {4, 3, 3}},
        {{"group", Numbers({2})}, {"strides", Numbers({2})}, {"output_padding", Numbers({1})}}},
       {1, 6, 12}},
      {{"max_pool",
        {{1, 2, 6, 6}},
        {{"kernel_shape", Numbers({3, 3})},
         {"strides", Numbers({2, 2})},
         {"ceil_mode", Numbers({1})}}},
       {1, 2, 3, 3}},
      {{"global_average_pool", {{1, 2, 6, 6}}}, {1, 2, 1, 1}},
      {{"sum", {{2, 3, 4}}, {{"dim", Numbers({0, -1})}}}, {3}},
      {{"sum", {{2, 3}, {3}}}, {2, 3}},
      {{"gather", {{2, 9, 4}, {5, 6}}, {{"axis", Numbers({1})}}, 1}, {2, 5, 6, 4}},
      {{"paddle:lookup_table_v2", {{5, 6}, {9, 4}}, {}, 0}, {5, 6, 4}},
      {{"gather_nd", {{2, 9, 4}, {7, 2}}, {}, 1}, {7, 4}},
      {{"attention", {{2, 8, 5, 16}, {2, 2, 7, 16}, {2, 2, 7, 32}}}, {2, 8, 5, 32}},
      {{"cross_entropy", {{2, 5, 9}, {2, 5}}, {}, 1}, {}},
  };
  for (const auto& [call, shape] : cases) {
    EXPECT_EQ(Must(RuleOf(call)).output(0).type.shape, shape) << call.type;
  }
}

TEST(Operators, FollowTheFrameworkThatNamesThem) {
  const std::vector<std::pair<Call, Shape>> cases = {
      {{"flatten", {{2, 3, 4, 5}}, {{"start_dim", Numbers({2})}}}, {2, 3, 20}},
      {{"onnx:Flatten", {{2, 3, 4, 5}}, {{"axis", Numbers({2})}}}, {6, 20}},
      {{"max_pool2d", {{1, 1, 8, 8}}, {{"kernel_size", Numbers({2})}}}, {1, 1, 4, 4}},
      {{"onnx:MaxPool", {{1, 1, 8, 8}}, {{"kernel_shape", Numbers({2, 2})}}}, {1, 1, 7, 7}},
      {{"paddle:conv2d", {{1, 1, 8, 8}, {1, 1, 3, 3}}, {{"paddings", Numbers({1, 1, 0, 0})}}},
       {1, 1, 8, 6}},
      {{"aten:argmax", {{2, 3}}}, {}},
      {{"onnx:ReduceSum", {{2, 3}}}, {1, 1}},
      {{"onnx:Resize",
        {{2, 2}},
        {{"sizes", Numbers({7, 8})}, {"keep_aspect_ratio_policy", "not_larger"}}},
       {7, 7}},
      {{"onnx:Attention",
        {{2, 5, 32}, {2, 7, 16}, {2, 7, 6}},
        {{"q_num_heads", Numbers({4})}, {"kv_num_heads", Numbers({2})}}},
       {2, 5, 12}},
  };
  for (const auto& [call, shape] : cases) {
    EXPECT_EQ(Must(RuleOf(call)).output(0).type.shape, shape) << call.type;
  }
  EXPECT_THAT(Strategies({"paddle:elementwise_add", {{2, 8, 8}, {8}}, {{"axis", Numbers({1})}}}),
              Contains("S(1) S(0) -> S(1)"));
  EXPECT_THAT(Strategies({"aten:cross_entropy_loss", {{2, 8, 8}, {2, 8}}, {}, 1}),
              Contains("S(1) I -> I"));
  EXPECT_EQ(Must(RuleOf({"layer_norm", {{2, 8, 8}}, {{"normalized_shape", Numbers({8, 8})}}}))
                .factors[1]
                .kind,
            FactorKind::kStatistics);
}

TEST(Operators, NameWhatIsWrong) {
  EXPECT_THAT(RuleOf({"matmul", {{2, 3}, {4, 5}}}), IsBadInput("inner sizes are 3 and 4"));
  EXPECT_THAT(RuleOf({"matmul", {{2, 3}}}), IsBadInput("takes 2 to 3"));
  EXPECT_THAT(RuleOf({"add", {{2, 3}, {4}}}), IsBadInput("do not broadcast"));
  EXPECT_THAT(RuleOf({"softmax", {{2, 3}}, {{"axis", Numbers({2})}}}), IsBadInput("use -2 to 1"));
  EXPECT_THAT(RuleOf({"softmax", {{2, 3}}, {{"axis", Numbers({0.5})}}}),
              IsBadInput("whole numbers"));
  EXPECT_THAT(RuleOf({"reshape", {{2, 3}}, {{"shape", Numbers({4, -1})}}}),
              IsBadInput("cannot reshape"));
  EXPECT_THAT(RuleOf({"matmul", {{1 << 30, 1}, {1, 1 << 30}}}), IsBadInput("2^56"));
  EXPECT_THAT(RuleOf({"embedding", {{9, 4}, {5}}}), IsBadInput("integer type"));
}

TEST(Strategies, MatmulSplitsEachFactorAndPassesOnePartialSum) {
  EXPECT_THAT(
      Strategies({"matmul", {{8, 8}, {8, 8}}}),
      ElementsAre("S(0) R -> S(0)", "R S(1) -> S(1)", "S(1) S(0) -> P", "P R -> P", "R P -> P"));
}

TEST(Strategies, ABiasIsAddedOnceAndStopsPartialSums) {
  EXPECT_THAT(Strategies({"linear", {{8, 8}, {8, 8}, {8}}}),
              ElementsAre("S(0) R R -> S(0)", "R S(0) S(0) -> S(1)", "S(1) S(1) I -> P"));
}

TEST(Strategies, ASumPassesPartialSumsOnlyFromEveryOperand) {
  EXPECT_THAT(Strategies({"add", {{8, 8}, {8}}}),
              ElementsAre("S(0) R -> S(0)", "S(1) S(0) -> S(1)", "P P -> P"));
  EXPECT_THAT(Strategies({"add", {{8}, {8}}, {}, 1}), ElementsAre("S(0) S(0) -> S(0)"));
  EXPECT_THAT(Strategies({"div", {{8}, {8}}}), ElementsAre("S(0) S(0) -> S(0)", "P R -> P"));
  EXPECT_THAT(Strategies({"relu", {{8}}}), ElementsAre("S(0) -> S(0)"));
}

TEST(Strategies, VocabulariesSplit) {
  EXPECT_THAT(Strategies({"embedding", {{9, 4}, {6}}, {}, 1}), Contains("S(0) I -> P"));
  EXPECT_THAT(Strategies({"cross_entropy", {{6, 9}, {6}}, {}, 1}),
              ElementsAre("S(0) S(0) -> P", "S(1) I -> I"));
}

TEST(Strategies, QueryHeadsOfOneGroupShareTheirKeys) {
  EXPECT_THAT(Strategies({"attention", {{1, 8, 6, 16}, {1, 2, 6, 16}, {1, 2, 6, 16}}}),
              ElementsAre("S(1) S(1) S(1) -> S(1)", "S(1,outer=2) R R -> S(1,outer=2)",
                          "S(2) R R -> S(2)"));
}

TEST(Strategies, WindowsAndCutsKeepTheirAxesWhole) {
  EXPECT_THAT(Strategies({"conv", {{1, 4, 8}, {6, 2, 3}}, {{"group", Numbers({2})}}}),
              ElementsAre("S(1) S(0) -> S(1)", "R S(0,outer=2) -> S(1,outer=2)",
                          "S(1,outer=2) S(1) -> P", "P R -> P", "R P -> P"));
  EXPECT_THAT(Strategies({"lrn", {{1, 8, 4}}}), ElementsAre("S(2) -> S(2)"));
  EXPECT_THAT(Strategies({"concat", {{4, 4}, {4, 4}}}),
              ElementsAre("S(1) S(1) -> S(1)", "P P -> P"));
  EXPECT_THAT(Strategies({"pad", {{4, 4}}, {{"pads", Numbers({0, 1, 0, 1})}}}),
              ElementsAre("S(0) -> S(0)"));
  EXPECT_THAT(Strategies({"einsum", {{4, 4}}, {{"equation", "ii->i"}}}),
              Not(Contains(::testing::HasSubstr("S("))));
}

// A reshape's strategy is right if both layouts give a rank the same flat indices.
TEST(Strategies, ReshapesSplitOnlyWhatBothSidesShare) {
  Random random(1);
  int splits = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::array<Shape, 2> shapes = {Shape(random.Between(1, 4), 1), Shape(random.Between(1, 4), 1)};
    for (int n = random.Between(1, 6); n > 0; --n) {
      const int prime = random.Pick<int>({2, 2, 3, 5});
      for (Shape& shape : shapes) {
        shape[random.Between(0, static_cast<int>(shape.size()) - 1)] *= prime;
      }
    }
    const Rule rule = Must(RuleOf(
        {"reshape", {shapes[0]}, {{"shape", Numbers({shapes[1].begin(), shapes[1].end()})}}}));
    for (const Factor& factor : rule.factors) {
      if (!factor.splittable()) continue;
      const auto stride = [&](int side) {
        const Part part = factor.parts[side].value_or(Part{.inner = 0});
        return part.inner *
               Elements(Shape(shapes[side].begin() + part.dim + 1, shapes[side].end()));
      };
      ASSERT_EQ(stride(0), stride(1)) << FormatShape(shapes[0]) << FormatShape(shapes[1]);
      ++splits;
    }
  }
  EXPECT_GT(splits, 2000);
}

TEST(Strategies, OfACustomRuleSplitOnlyWhatItAllows) {
  const auto custom = [](const std::string& rule, const std::vector<Shape>& inputs) {
    return Strategies({"mine", inputs, {{"rule", rule}}});
  };
  EXPECT_THAT(custom("bi,io->bo", {{4, 6}, {6, 8}}),
              ElementsAre("S(0) R -> S(0)", "R S(1) -> S(1)"));
  EXPECT_THAT(custom(" bi, io -> bo ; SUM = i; whole=b,o;", {{4, 6}, {6, 8}}),
              ElementsAre("S(1) S(0) -> P"));
  EXPECT_THAT(custom("...h,h->...h; whole=h", {{2, 4, 6}, {6}}),
              ElementsAre("S(0) R -> S(0)", "S(1) R -> S(1)"));
}

TEST(Strategies, OfGroupedLinearNeverSplitTheExperts) {
  EXPECT_THAT(Strategies({"grouped_linear", {{6, 1, 4}, {8, 10, 4}, {6, 2}}, {}, 2}),
              ElementsAre("S(0) R S(0) -> S(0)", "R R S(1) -> S(1)", "R S(1) I -> S(2)",
                          "S(2) S(2) I -> P", "P R I -> P", "R P I -> P"));
}

TEST(Strategies, PassAPartialSumThroughAScaleButNotAShift) {
  EXPECT_THAT(Strategies({"scale", {{4}}, {{"scale", Numbers({2})}}}), Contains("P -> P"));
  EXPECT_THAT(Strategies({"scale", {{4}}, {{"bias", Numbers({2})}}}), Not(Contains("P -> P")));
}

TEST(Strategies, AreRecoveredFromTheirLayouts) {
  const Rule rule = Must(RuleOf({"attention", {{3, 8, 6, 16}, {3, 2, 6, 16}, {3, 2, 6, 16}}}));
  const Mesh mesh = Mesh::Of({2, 3, 2});
  for (const Strategy& strategy : EnumerateStrategies(LegalChoices(rule), mesh)) {
    std::vector<Layout> layouts(4);
    for (int i = 0; i < 4; ++i) layouts[i] = OperandLayout(rule, strategy, i, mesh);
    ASSERT_EQ(StrategyFor(rule, layouts, mesh), strategy);
    layouts[3][0] = {State::kPartial};
    ASSERT_EQ(StrategyFor(rule, layouts, mesh), std::nullopt);
  }
}

TEST(Work, CausalAttentionSplitBySequenceIsBalanced) {
  const Shape shape = {1, 1, 8192, 128};
  const Rule rule = Must(RuleOf({"attention", {shape, shape, shape}, {{"causal", Numbers({1})}}}));
  const Mesh mesh = Mesh::Of({8});
  EXPECT_EQ(MatmulFlops(rule), 2.0 * 8192 * 8192 * 128);
  EXPECT_EQ(LocalWork(rule, {}, mesh).forward[0].flops, MatmulFlops(rule));
  EXPECT_DOUBLE_EQ(LocalWork(rule, {LegalChoices(rule)[0]}, mesh).forward[0].flops,
                   MatmulFlops(rule) / 8);
  // Also where a rank's two halves differ in length.
  const Shape odd = {1, 1, 8200, 128};
  const Rule uneven = Must(RuleOf({"attention", {odd, odd, odd}, {{"causal", Numbers({1})}}}));
  EXPECT_DOUBLE_EQ(LocalWork(uneven, {LegalChoices(uneven)[0]}, mesh).forward[0].flops,
                   MatmulFlops(uneven) / 8);
}

TEST(Work, ASlidingWindowSavesWork) {
  const Shape shape = {1, 1, 8192, 128};
  const Rule rule = Must(RuleOf({"attention",
                                 {shape, shape, shape},
                                 {{"causal", Numbers({1})}, {"window", Numbers({4096})}}}));
  EXPECT_DOUBLE_EQ(LocalWork(rule, {}, Mesh::Of({1})).forward[0].flops, 0.75 * MatmulFlops(rule));
}

}  // namespace
}  // namespace shardwright
