// The mixers that carry a state along [batch, sequence, ...], and their short convolution. The
// sequence is never split: each step needs the state before it.
#include <algorithm>

#include "base/text.h"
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

// ONNX's causal convolution, of [batch, channels, sequence]. After the bias may come the steps that
// went before, and its second result is those for the next call.
absl::Status StatefulCausalConv(OpBuilder& op) {
  for (const int input : {0, 1}) SW_RETURN_IF_ERROR(op.NeedRank(input, 3, 3));
  const int64_t dilation = op.Int("dilation", 1);
  if (dilation < 1) return BadInput("attribute dilation is ", dilation, ", but needs 1 or more");
  const Dims x = op.Input(0);
  const Dim taps = op.Whole(op.shape(1)[2]);
  const Dims state = {x[0], x[1], op.Whole(SaturatingProduct(op.Size(taps) - 1, dilation))};
  op.Set(x[2], FactorKind::kWhole);
  SW_RETURN_IF_ERROR(op.Bind(1, {x[1], {}, taps}));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 2, {x[1]}));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 3, state));
  op.Has("activation");
  SW_RETURN_IF_ERROR(Scans(op, Scan::kConvolution, {x[0], x[2], x[1], taps}));
  op.Output(x, op.dtype(0));
  return Yield(op, state);
}

// ONNX's, of queries, keys and values [batch, sequence, heads x size]. Either the queries or the
// values may have several heads for each of the keys'. A first state, decays and rates of writing
// may follow. After the result come the last state, and that after each step.
absl::Status LinearAttention(OpBuilder& op) {
  for (const int input : {0, 1, 2}) SW_RETURN_IF_ERROR(op.NeedRank(input, 3, 3));
  const std::string rule = op.Text("update_rule", "gateddelta");
  if (rule != "linear" && rule != "gated" && rule != "delta" && rule != "gateddelta") {
    return BadInput("update_rule is ", Quote(rule), "; use linear, gated, delta or gated_delta");
  }
  const int64_t query_count = op.Int("q_num_heads", 0);
  const int64_t key_count = op.Int("kv_num_heads", 0);
  const int64_t value_count = op.Int("v_num_heads", 0);
  if (query_count < 1 || key_count < 1) {
    return BadInput("it needs the attributes 'q_num_heads' and 'kv_num_heads', of 1 or more");
  }
  const Dim batch = op.NewDim(op.shape(0)[0]);
  const Dim steps = op.Whole(op.shape(0)[1]);
  const Dim key_heads = op.NewDim(key_count);
  SW_ASSIGN_OR_RETURN(const Dim heads,
                      InGroups(op, value_count > 0 ? value_count : query_count, key_heads));
  const Dim& value_heads = value_count > 0 ? heads : key_heads;
  const Dim key_size = op.Whole(op.shape(1)[2] / key_count);
  const Dim value_size = op.Whole(op.shape(2)[2] / op.Size(value_heads));
  const Dims state = {batch, value_heads, key_size, value_size};
  SW_RETURN_IF_ERROR(
      op.Bind(0, {batch, steps, Join(value_count > 0 ? key_heads : heads, key_size)}));
  SW_RETURN_IF_ERROR(op.Bind(1, {batch, steps, Join(key_heads, key_size)}));
  SW_RETURN_IF_ERROR(op.Bind(2, {batch, steps, Join(value_heads, value_size)}));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 3, state));
  const int decay = InputAt(op, 4);
  const bool by_channel =
      decay != kNone && op.rank(decay) == 3 && op.shape(decay)[2] != op.Size(value_heads);
  SW_RETURN_IF_ERROR(
      BindIfGiven(op, 4, {batch, steps, by_channel ? Join(value_heads, key_size) : value_heads}));
  if (const int rate = InputAt(op, 5); rate != kNone) {
    SW_RETURN_IF_ERROR(op.Broadcast(rate, {batch, steps, value_heads}));
  }
  op.Has("chunk_size");
  const Scan kind =
      by_channel ? Scan::kChannelDelta : (rule.ends_with("delta") ? Scan::kDelta : Scan::kChunked);
  SW_RETURN_IF_ERROR(Scans(op, kind, {batch, steps, heads, key_size, value_size}, kDeltaRuleChunk));
  const DType kept = op.dtype(std::max(InputAt(op, 3), 0));
  op.Output({batch, steps, Join(heads, value_size)}, op.dtype(0));
  op.Output(state, kept);
  op.Output({batch, steps, value_heads, key_size, value_size}, kept);
  return absl::OkStatus();
}

}  // namespace

std::vector<OperatorInfo> ScanOperators() {
  return {
      {"causal_conv", "", 2, 3, {}, CausalConv},
      {"selective_scan", "", 7, 8, {}, SelectiveScan},
      {"chunked_scan", "", 7, 7, {}, ChunkedScan},
      {"gated_delta_rule", "", 5, 5, {}, GatedDeltaRule},
      {"stateful_causal_conv", "onnx:CausalConvWithState", 2, 4, {}, StatefulCausalConv},
      {"linear_attention", "onnx:LinearAttention", 3, 6, {}, LinearAttention},
  };
}

}  // namespace shardwright
