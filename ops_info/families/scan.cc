// The mixers that carry a state along [batch, sequence, ...], and their short convolution. The
// sequence is never split: each step needs the state before it.
#include <algorithm>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

constexpr int64_t kMamba2Chunk = 256;
constexpr int64_t kDeltaRuleChunk = 64;

// In the product that estimates a scan, each of `heads` has a state of `inner` by `columns`.
struct ScanDims {
  Dim batch, steps, heads, inner, columns;
};

absl::Status Scans(OpBuilder& op, Scan kind, const ScanDims& dims, int64_t usual_chunk = 0) {
  const int64_t chunk = usual_chunk > 0 ? op.Int("chunk", usual_chunk) : 1;
  if (chunk < 1) return BadInput("attribute chunk is ", chunk, ", but needs 1 or more");
  op.Set(Join(dims.batch, dims.heads), GemmRole::kBatch);
  op.Set(dims.steps, GemmRole::kRows);
  op.Set(dims.inner, GemmRole::kInner);
  op.Set(dims.columns, GemmRole::kColumns);
  op.traits() = {.kernel = Kernel::kScan, .chunk = chunk, .scan = kind};
  return absl::OkStatus();
}

// `heads` as a number of groups, and the members of each.
absl::StatusOr<Dim> InGroups(OpBuilder& op, int64_t heads, const Dim& groups) {
  const int64_t count = op.Size(groups);
  if (count == 0 || heads % count != 0) {
    return BadInput("mismatched shapes: ", heads, " heads do not make ", count,
                    " equal groups; inputs are [batch, sequence, heads, size]");
  }
  return Join(groups, op.NewDim(heads / count));
}

// Each channel of x [batch, sequence, channels] through its own filter of [channels, 1, taps],
// which sees only the past; then a bias and an activation.
absl::Status CausalConv(OpBuilder& op) {
  for (const int input : {0, 1}) SW_RETURN_IF_ERROR(op.NeedRank(input, 3, 3));
  const Dims x = op.Input(0);
  const Dim taps = op.Whole(op.shape(1)[2]);
  op.Set(x[1], FactorKind::kWhole);
  SW_RETURN_IF_ERROR(op.Bind(1, {x[2], {}, taps}));
  if (op.input_count() > 2) SW_RETURN_IF_ERROR(op.Bind(2, {x[2]}));
  op.Has("activation");
  op.Has("dilation");
  SW_RETURN_IF_ERROR(Scans(op, Scan::kConvolution, {x[0], x[1], x[2], taps}));
  return Yield(op, x);
}

// Mamba (Gu and Dao 2023). Its inputs are x and the time steps [batch, sequence, channels], A
// [channels, state], B and C [batch, sequence, state], D and the steps' bias [channels], and
// perhaps a gate like x.
absl::Status SelectiveScan(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(2, 2, 2));
  const Dims x = op.Input(0);
  const Dim state = op.Whole(op.shape(2)[1]);
  op.Set(x[1], FactorKind::kWhole);
  const Dims projection = {x[0], x[1], state};
  const Dims inputs[] = {x, x, {x[2], state}, projection, projection, {x[2]}, {x[2]}, x};
  for (int i = 1; i < op.input_count(); ++i) SW_RETURN_IF_ERROR(op.Bind(i, inputs[i]));
  SW_RETURN_IF_ERROR(Scans(op, Scan::kSelective, {x[0], x[1], x[2], state}));
  return Yield(op, x);
}

// Mamba-2 (Dao and Gu 2024). Its inputs are x [batch, sequence, heads, size], the time steps
// [batch, sequence, heads], A [heads], B and C [batch, sequence, groups, state], and D and the
// steps' bias [heads].
absl::Status ChunkedScan(OpBuilder& op) {
  for (const int input : {0, 3}) SW_RETURN_IF_ERROR(op.NeedRank(input, 4, 4));
  const Dim batch = op.NewDim(op.shape(0)[0]);
  const Dim steps = op.Whole(op.shape(0)[1]);
  const Dim groups = op.NewDim(op.shape(3)[2]);
  SW_ASSIGN_OR_RETURN(const Dim heads, InGroups(op, op.shape(0)[2], groups));
  const Dim size = op.NewDim(op.shape(0)[3]);
  const Dim state = op.Whole(op.shape(3)[3]);
  const Dims x = {batch, steps, heads, size};
  const Dims projection = {batch, steps, groups, state};
  const Dims inputs[] = {x,      {batch, steps, heads}, {heads}, projection, projection, {heads},
                         {heads}};
  for (int i = 0; i < op.input_count(); ++i) SW_RETURN_IF_ERROR(op.Bind(i, inputs[i]));
  SW_RETURN_IF_ERROR(Scans(op, Scan::kChunked, {batch, steps, heads, state, size}, kMamba2Chunk));
  return Yield(op, x);
}

// Gated DeltaNet (Yang, Kautz and Hatamizadeh 2024). Its inputs are queries, keys and values
// [batch, sequence, heads, size], and for each of the values' heads the logarithm of its decay and
// its rate of writing. The decay may have a last dimension, of the keys' size.
absl::Status GatedDeltaRule(OpBuilder& op) {
  for (const int input : {0, 2}) SW_RETURN_IF_ERROR(op.NeedRank(input, 4, 4));
  const Dims keys = op.Input(0);
  op.Set(Join(keys[1], keys[3]), FactorKind::kWhole);
  SW_ASSIGN_OR_RETURN(const Dim heads, InGroups(op, op.shape(2)[2], keys[2]));
  const Dims values = {keys[0], keys[1], heads, op.NewDim(op.shape(2)[3])};
  const Dims rates = {keys[0], keys[1], heads};
  const bool by_channel = op.rank(3) == 4;
  const Dims inputs[] = {keys, keys, values,
                         by_channel ? Dims{keys[0], keys[1], heads, keys[3]} : rates, rates};
  for (int i = 1; i < op.input_count(); ++i) SW_RETURN_IF_ERROR(op.Bind(i, inputs[i]));
  SW_RETURN_IF_ERROR(Scans(op, by_channel ? Scan::kChannelDelta : Scan::kDelta,
                           {keys[0], keys[1], heads, keys[3], values[3]}, kDeltaRuleChunk));
  return Yield(op, values);
}

}  // namespace

std::vector<OperatorInfo> ScanOperators() {
  return {
      {"causal_conv", "", 2, 3, {}, CausalConv},
      {"selective_scan", "", 7, 8, {}, SelectiveScan},
      {"chunked_scan", "", 7, 7, {}, ChunkedScan},
      {"gated_delta_rule", "", 5, 5, {}, GatedDeltaRule},
  };
}

}  // namespace shardwright
