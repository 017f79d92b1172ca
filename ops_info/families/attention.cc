// Fused attention, and the rotary embedding that goes with it.
#include <algorithm>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

// [batch, heads, sequence, size], also for an input that is packed as [batch, sequence, heads x
// size].
absl::StatusOr<Shape> Unpacked(OpBuilder& op, int input) {
  const int64_t heads = op.Int(input == 0 ? "q_num_heads" : "kv_num_heads", 0);
  const int rank = heads > 0 && op.rank(0) == 3 ? 3 : 4;
  SW_RETURN_IF_ERROR(op.NeedRank(input, rank, rank));
  const Shape& shape = op.shape(input);
  return rank == 4 ? shape : Shape{shape[0], heads, shape[1], shape[2] / heads};
}

// The attribute `window` or `chunk`, or 0 if it hides nothing of a sequence of that length.
int64_t Reach(OpBuilder& op, std::string_view name, int64_t length) {
  const int64_t reach = op.Int(name, 0);
  return reach > 0 && reach < length ? reach : 0;
}

// ONNX says how many keys a query sees to each side of itself, or -1 for all.
void ReadOnnxWindow(OpBuilder& op, int64_t length, Traits& traits) {
  traits.causal |= op.Int("right_window_size", -1) == 0;
  const int64_t left = op.Int("left_window_size", -1);
  if (traits.causal && left >= 0 && left + 1 < length) traits.window = left + 1;
}

// Key and value may have fewer heads than the query, each shared by a group of its heads. A fourth
// input is a mask or a bias on the scores. With `sinks`, the last one is a score for each head that
// joins every softmax.
//
// ONNX's has a cache instead. After the mask come earlier keys and values [batch, heads, past,
// size], or how many of each sample's keys are in use. After the result come all the keys, all the
// values, and the scores.
absl::Status Attention(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const Shape q, Unpacked(op, 0));
  SW_ASSIGN_OR_RETURN(const Shape k, Unpacked(op, 1));
  SW_ASSIGN_OR_RETURN(const Shape v, Unpacked(op, 2));
  if (k[1] == 0 || q[1] % k[1] != 0) {
    return BadInput("mismatched shapes: ", q[1], " query heads are not a multiple of ", k[1],
                    " key heads; inputs are [batch, heads, sequence, size]");
  }
  const Dim batch = op.NewDim(q[0]);
  const Dim kv_heads = op.NewDim(k[1]);
  const Dim members = op.NewDim(q[1] / k[1]);
  const Dim heads = Join(kv_heads, members);
  const Dim queries = op.NewDim(q[2]);
  const bool onnx = op.framework() == Framework::kOnnx;
  const int past_keys = onnx ? InputAt(op, 4) : kNone;
  const int lengths = onnx ? InputAt(op, 6) : kNone;
  if (past_keys != kNone) SW_RETURN_IF_ERROR(op.NeedRank(past_keys, 4, 4));
  const Dim past = past_keys == kNone ? Dim{} : op.Whole(op.shape(past_keys)[2]);
  const Dim given = op.Whole(k[2]);
  // The work tells a cache by the keys' having a factor other than that of the scores.
  const Dim keys = past_keys != kNone ? op.Whole(op.Size(past) + k[2])
                                      : (lengths != kNone ? op.Whole(k[2]) : given);
  const Dim key_size = op.Whole(q[3]);
  const Dim value_size = op.Whole(v[3]);
  const auto laid_out = [&](const Dim& own_heads, const Dim& sequence, const Dim& size) {
    return op.rank(0) == 4 ? Dims{batch, own_heads, sequence, size}
                           : Dims{batch, sequence, Join(own_heads, size)};
  };
  SW_RETURN_IF_ERROR(op.Bind(0, laid_out(heads, queries, key_size)));
  SW_RETURN_IF_ERROR(op.Bind(1, laid_out(kv_heads, given, key_size)));
  SW_RETURN_IF_ERROR(op.Bind(2, laid_out(kv_heads, given, value_size)));
  const bool sinks = !onnx && op.Int("sinks", 0) != 0;
  const int masks = onnx ? (InputAt(op, 3) == 3 ? 1 : 0) : op.input_count() - (sinks ? 4 : 3);
  if (masks < 0 || masks > 1) {
    return BadInput(
        "it has ", op.input_count(), " inputs, but takes ",
        sinks ? "4 or 5 with the attribute sinks" : "3 or 4 without the attribute sinks");
  }
  if (masks > 0) {
    // ONNX's mask may end early, which hides the later keys.
    const bool early = onnx && op.rank(3) > 0 && op.shape(3).back() < op.Size(keys);
    SW_RETURN_IF_ERROR(
        op.Broadcast(3, {batch, heads, queries, early ? op.Whole(op.shape(3).back()) : keys}));
  }
  if (onnx) {
    if ((past_keys == kNone) != (InputAt(op, 5) == kNone)) {
      return BadInput("it needs both earlier keys and earlier values, or neither");
    }
    SW_RETURN_IF_ERROR(BindIfGiven(op, 4, {batch, kv_heads, past, key_size}));
    SW_RETURN_IF_ERROR(BindIfGiven(op, 5, {batch, kv_heads, past, value_size}));
    SW_RETURN_IF_ERROR(BindIfGiven(op, 6, {batch}));
  }
  if (sinks) SW_RETURN_IF_ERROR(op.Bind(op.input_count() - 1, {heads}));
  const bool causal = op.Int("causal", 0) != 0;
  const int64_t window = Reach(op, "window", std::max(q[2], k[2]));
  const int64_t chunk = Reach(op, "chunk", std::max(q[2], k[2]));
  if (chunk > 0 && (!causal || window > 0)) {
    return BadInput("attribute chunk needs causal attention with no window");
  }
  const std::vector<double> softcap = op.Numbers("softcap");
  op.Set(Join(batch, heads), GemmRole::kBatch);
  op.Set(queries, GemmRole::kRows);
  op.Set(keys, GemmRole::kColumns);
  op.Set(op.Whole(q[3] + v[3]), GemmRole::kInner);  // Both products at once.
  const std::vector<double> dropout = op.Numbers("dropout_p");
  op.Has("enable_gqa");
  op.traits() = {.kernel = Kernel::kAttention,
                 .saves = Saves::kInputsAndResult,
                 .causal = causal,
                 .window = window,
                 .chunk = chunk,
                 .dropout = op.training() && !dropout.empty() && dropout[0] > 0,
                 .sinks = sinks,
                 .softcap = !softcap.empty() && softcap[0] > 0,
                 // Each query's log-sum-exp.
                 .extra_saved_bytes = 4 / std::max(1.0, static_cast<double>(q[3]))};
  op.Output(laid_out(heads, queries, value_size), op.dtype(0));
  if (!onnx) return absl::OkStatus();
  ReadOnnxWindow(op, std::max(q[2], op.Size(keys)), op.traits());
  for (const char* name : {"qk_matmul_output_mode", "softmax_precision"}) op.Has(name);
  // Ranks that share keys and values each make the same cache of them.
  if (op.output_count() > 1) op.Set(Join(members, queries), FactorKind::kStatistics);
  op.Output({batch, kv_heads, keys, key_size}, op.dtype(1));
  op.Output({batch, kv_heads, keys, value_size}, op.dtype(2));
  op.Output({batch, heads, queries, keys}, op.dtype(0));
  op.traits().unfused = op.output_count() > 3;
  return absl::OkStatus();
}

// Rotates pairs within the last dimension, by tables of cosines and sines that broadcast to it.
absl::Status Rotary(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  const Dims dims = op.Input(0);
  op.Set(dims.back(), FactorKind::kWhole);
  for (const int table : {1, 2}) {
    SW_RETURN_IF_ERROR(op.Broadcast(table, dims));
    op.NoGradient(table);
  }
  op.traits() = {.saves = Saves::kSelectors, .flops_per_element = 3};
  return Yield(op, dims);
}

// ONNX's, of [batch, heads, sequence, size] or [batch, sequence, heads x size]. Its tables have one
// number for each pair that turns. They are [batch, sequence, pairs]; or [positions, pairs], if a
// fourth input gives each token's position.
absl::Status RotaryLookup(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3, 4));
  const Shape& shape = op.shape(0);
  const bool packed = op.rank(0) == 3;
  const int64_t stated = op.Int("num_heads", 0);
  if (packed && stated < 1) return BadInput("an input of rank 3 needs the attribute 'num_heads'");
  const Dim batch = op.NewDim(shape[0]);
  const Dim heads = op.NewDim(packed ? stated : shape[1]);
  const Dim sequence = op.NewDim(shape[packed ? 1 : 2]);
  const Dim size = op.Whole(packed ? shape[2] / stated : shape[3]);
  const Dims dims =
      packed ? Dims{batch, sequence, Join(heads, size)} : Dims{batch, heads, sequence, size};
  SW_RETURN_IF_ERROR(op.Bind(0, dims));
  const int64_t turning = op.Int("rotary_embedding_dim", 0);
  const Dim pairs = op.Whole((turning > 0 ? turning : op.Size(size)) / 2);
  const bool looks_up = op.input_count() > 3;
  for (const int table : {1, 2}) {
    SW_RETURN_IF_ERROR(op.NeedRank(table, 2, looks_up ? 2 : 3));
    SW_RETURN_IF_ERROR(looks_up ? op.Bind(table, {op.Whole(op.shape(table)[0]), pairs})
                                : op.Broadcast(table, {batch, sequence, pairs}));
    op.NoGradient(table);
  }
  if (looks_up) SW_RETURN_IF_ERROR(op.Broadcast(3, {batch, sequence}));
  op.Has("interleaved");
  op.traits() = {.saves = Saves::kSelectors, .flops_per_element = 3};
  return Yield(op, dims);
}

}  // namespace

std::vector<OperatorInfo> AttentionOperators() {
  return {
      {"attention",
       "onnx:Attention aten:scaled_dot_product_attention mindspore:FlashAttentionScore",
       3,
       7,
       {},
       Attention},
      {"rotary_embedding", "mindspore:RotaryPositionEmbedding", 3, 3, {}, Rotary},
      {"rotary_lookup", "onnx:RotaryEmbedding", 3, 4, {}, RotaryLookup},
  };
}

}  // namespace shardwright
