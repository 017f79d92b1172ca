// Fused attention, and the rotary embedding that goes with it.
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

// Key and value may have fewer heads than the query, each shared by a group of its heads. A fourth
// input is a mask or a bias on the scores. With `sinks`, the last one is a score for each head that
// joins every softmax.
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
  const Dim heads = Join(kv_heads, op.NewDim(q[1] / k[1]));
  const Dim queries = op.NewDim(q[2]);
  const Dim keys = op.Whole(k[2]);
  const Dim key_size = op.Whole(q[3]);
  const Dim value_size = op.Whole(v[3]);
  const auto laid_out = [&](const Dim& own_heads, const Dim& sequence, const Dim& size) {
    return op.rank(0) == 4 ? Dims{batch, own_heads, sequence, size}
                           : Dims{batch, sequence, Join(own_heads, size)};
  };
  SW_RETURN_IF_ERROR(op.Bind(0, laid_out(heads, queries, key_size)));
  SW_RETURN_IF_ERROR(op.Bind(1, laid_out(kv_heads, keys, key_size)));
  SW_RETURN_IF_ERROR(op.Bind(2, laid_out(kv_heads, keys, value_size)));
  const bool sinks = op.Int("sinks", 0) != 0;
  const int masks = op.input_count() - (sinks ? 4 : 3);
  if (masks < 0 || masks > 1) {
    return BadInput(
        "it has ", op.input_count(), " inputs, but takes ",
        sinks ? "4 or 5 with the attribute sinks" : "3 or 4 without the attribute sinks");
  }
  if (masks > 0) SW_RETURN_IF_ERROR(op.Broadcast(3, {batch, heads, queries, keys}));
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
  return Yield(op, laid_out(heads, queries, value_size));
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

}  // namespace

std::vector<OperatorInfo> AttentionOperators() {
  return {
      {"attention",
       "onnx:Attention aten:scaled_dot_product_attention mindspore:FlashAttentionScore",
       3,
       5,
       {},
       Attention},
      {"rotary_embedding", "mindspore:RotaryPositionEmbedding", 3, 3, {}, Rotary},
  };
}

}  // namespace shardwright
