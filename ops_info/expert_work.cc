#include "ops_info/expert_work.h"

#include <algorithm>
#include <cmath>

namespace shardwright {
namespace {

constexpr int kFirstWeights = 1, kSecondWeights = 2, kChoices = 3, kExpertsBias = 5;  // The inputs.
constexpr double kRowCountBytes = 8;
// A gate with limits keeps this many more tensors of its result's size, and passes over each.
constexpr double kClampedCopies = 3;

// The bytes of the rows that one device handles.
struct ExpertLoad {
  double sent;     // The device's own tokens, once for each choice.
  double outside;  // The rows that arrive.
  double inside;   // The gate's result.
};

// One grouped product, whose weights are input `weights`.
void AddGrouped(const Rule& rule, const Gemm& gemm, int weights, bool to_rows,
                const KernelOptions& options, Work& work) {
  const Product product{gemm, to_rows, rule.operands[weights].gradient, weights};
  if (rule.traits.recipe != Recipe::kWide) {
    AddNarrowProduct(rule, product, options, work);
    return;
  }
  const double elements = gemm.rows * (gemm.inner + gemm.columns) + gemm.inner * gemm.columns;
  AddProduct(product, gemm.batch * elements * DTypeBytes(rule.output(0).type.dtype), work);
}

// Each step is a kernel of its own. The results are weighted as they are added up.
void AddSeparateSteps(const Rule& rule, const ExpertLoad& load, Work& work) {
  const double halves = ExpertHalves(rule);
  const bool backward = rule.has_backward();
  const double clamped = rule.traits.clamps ? kClampedCopies * load.inside : 0;
  AddPass(2 * load.outside, 3 * load.outside, backward, work);  // Sorting the rows by expert.
  AddPass((3 * halves - 1) * load.inside + 2 * clamped,
          (6 * halves - 3) * load.inside + 3 * clamped, backward, work);
  work.activation = work.forward.back();
  if (rule.input_count > kExpertsBias) {  // Each row looks up two biases, and adds them.
    const double biased = halves * load.inside + load.outside;
    AddPass(4 * biased, biased, rule.operands[kExpertsBias].gradient, work);
  }
  AddPass(3 * load.sent, 4 * load.sent, backward, work);
  if (!backward) return;
  work.activation_bytes = (halves - 1) * load.inside + clamped;
  work.extra_saved_bytes = halves * load.inside + load.sent;
}

// One kernel sorts, one adds up, and one applies the bias, the gate and the router's weight.
void AddFusedSteps(const Rule& rule, const ExpertLoad& load, double choices, Work& work) {
  const double halves = ExpertHalves(rule);
  const bool backward = rule.has_backward();
  const double moved = load.outside * (1 + 1 / choices);
  AddPass(2 * moved, 2 * moved, backward, work);
  AddPass((halves + 1) * load.inside, (2 * halves + 1) * load.inside, backward, work);
  work.activation = work.forward.back();
  if (rule.input_count > kExpertsBias) {  // The second bias, and the sums for both gradients.
    AddPass(2 * load.outside, halves * load.inside + load.outside,
            rule.operands[kExpertsBias].gradient, work);
  }
  if (backward) work.extra_saved_bytes = halves * load.inside;
}

}  // namespace

double ExpertHalves(const Rule& rule) {
  const auto elements = [&](int input) { return Elements(rule.operands[input].type.shape); };
  return elements(kFirstWeights) == elements(kSecondWeights) ? 1 : 2;
}

void AddExperts(const Rule& rule, const Strategy& strategy, const Mesh& mesh, const Gemm& local,
                const KernelOptions& options, Work& work) {
  const AxisSet routed = RoutedAxes(strategy);
  const int64_t all = rule.experts()->size;
  const int64_t choices = rule.operands[kChoices].type.shape.back();
  const auto ways = static_cast<double>(mesh.GroupSize(routed));
  const auto own = static_cast<double>(CeilDiv(all, mesh.GroupSize(routed)));
  // At worst every token of the group chooses as many of this device's experts as it can.
  const double group = local.rows * ways;
  const double rows = std::min({group * own * options.expert_imbalance / static_cast<double>(all),
                                group * own / static_cast<double>(std::min(choices, all)), group});
  const double used = std::min(own, std::ceil(rows));
  const double width = DTypeBytes(rule.output(0).type.dtype);
  const ExpertLoad load{local.rows * local.inner * width, rows * local.inner * width,
                        rows * local.columns * width};
  const double halves = ExpertHalves(rule);
  const bool backward = rule.has_backward();
  AddGrouped(rule, {used, rows / used, halves * local.columns, local.inner}, kFirstWeights,
             rule.operands[0].gradient, options, work);
  AddGrouped(rule, {used, rows / used, local.inner, local.columns}, kSecondWeights, backward,
             options, work);
  // Plan.apply neither compiles the experts' steps, nor keeps their rows narrow.
  const bool fuses = options.fusion == Fusion::kFused;
  if (rule.traits.fused_experts && fuses) {
    AddFusedSteps(rule, load, static_cast<double>(choices), work);
  } else {
    AddSeparateSteps(rule, load, work);
  }
  // Only a weight's gradient needs the rows that go into it.
  const bool narrow = rule.traits.recipe != Recipe::kWide && fuses;
  const double kept = narrow ? FactsOf(rule.traits.recipe).bytes / width : 1;
  if (rule.operands[kFirstWeights].gradient) {
    if (routed != 0) work.extra_saved_bytes += kept * load.outside;
    work.deferred_bytes += kept * (load.outside + halves * load.inside);
  }
  if (rule.operands[kSecondWeights].gradient) {
    work.activation_bytes += kept * load.inside;
    work.deferred_bytes += kept * (load.inside + load.outside);
  }
  work.extra_saved_bytes += work.activation_bytes;
  work.scratch_bytes += halves * load.inside + load.outside;
  if (routed == 0) return;
  work.exchanges.push_back({routed, kRowCountBytes * own * ways, false, true});
  for (int way = 0; way < 2; ++way) {
    AddAllToAll(routed, std::max(load.sent, load.outside), backward, work, {choices, all});
  }
}

}  // namespace shardwright
