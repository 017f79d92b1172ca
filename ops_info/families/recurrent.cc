// Recurrent networks. Each step needs all of the state before it, so only the batch can be split.
// The steps are the batch of the product that estimates them, and run one after another.
#include <algorithm>

#include "base/text.h"
#include "ops_info/families/families.h"

namespace shardwright {
namespace {

// From the gates' inputs [batch, steps, gates x hidden], the weight [hidden, gates x hidden] and a
// bias, to the states [batch, steps, hidden].
absl::Status Recurrence(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(1, 2, 2));
  const Dims dims = op.Input(0, FactorKind::kWhole);
  const Dim hidden = op.Whole(op.shape(1)[0]);
  SW_RETURN_IF_ERROR(op.Bind(1, {hidden, dims[2]}));
  op.Set(dims[0], FactorKind::kFree);
  op.Set(dims[0], GemmRole::kRows);
  op.Set(dims[1], GemmRole::kBatch);
  op.Set(dims[2], GemmRole::kColumns);
  op.Set(hidden, GemmRole::kInner);
  op.IgnoreAttributes();
  op.traits() = {.kernel = Kernel::kMatmul,
                 .saves = Saves::kInputsAndResult,
                 .addend = 2,
                 .extra_saved_bytes = static_cast<double>(DTypeBytes(op.dtype(0)))};  // The gates.
  op.traits().recurrent_state = op.shape(1)[0];
  for (int i = 0; i < 2; ++i) op.Output({dims[0], dims[1], hidden}, op.dtype(0));
  return absl::OkStatus();
}

// Whole layers of recurrence. From [steps, batch, features], the first states [layers x directions,
// batch, hidden] and then the weights, to each step's last layer and the last states.
absl::Status RecurrentLayers(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 3, 3));
  SW_RETURN_IF_ERROR(op.NeedRank(1, 3, 3));
  const Dims dims = op.Input(0, FactorKind::kWhole);
  const Dims state = {op.Whole(op.shape(1)[0]), dims[1], op.Whole(op.shape(1)[2])};
  const int64_t hidden = std::max<int64_t>(op.shape(1)[2], 1);
  const int64_t directions = op.Int("is_bidirec", 0) != 0 ? 2 : 1;
  const int64_t layers = std::max<int64_t>(op.shape(1)[0] / directions, 1);
  op.Output({dims[0], dims[1], op.Whole(directions * hidden)}, op.dtype(0));
  int64_t weights = 0;
  for (int i = 1; i < op.input_count(); ++i) {
    if (op.rank(i) == 2) weights = SaturatingSum(weights, Elements(op.shape(i)));
    if (op.rank(i) != 3) continue;
    SW_RETURN_IF_ERROR(op.Bind(i, state));
    op.Output(state, op.dtype(0));
  }
  op.Set(Join(dims[0], op.Whole(layers)), GemmRole::kBatch);
  op.Set(dims[1], FactorKind::kFree);
  op.Set(dims[1], GemmRole::kRows);
  op.Set(state[2], GemmRole::kInner);
  op.Set(op.Whole(CeilDiv(weights, SaturatingProduct(hidden, layers))), GemmRole::kColumns);
  op.IgnoreAttributes();
  constexpr double kKeptForEachState = 6;  // An LSTM's four gates, its cell and its result.
  const double kept = kKeptForEachState * static_cast<double>(op.shape(1)[0]) *
                      static_cast<double>(hidden) * DTypeBytes(op.dtype(0));
  op.traits() = {.kernel = Kernel::kMatmul,
                 .extra_saved_bytes = kept / std::max(1.0, static_cast<double>(op.shape(0)[2]))};
  op.traits().recurrent_state = hidden;
  return absl::OkStatus();
}

struct RecurrentCell {
  int64_t gates;
  int states;   // An LSTM has its cell beside the hidden state.
  double kept;  // Numbers that backward needs for each one of the result, beside that itself.
};

// One of ONNX's layers. The inputs are x [steps, batch, features]; weights [directions, gates x
// hidden, ...] for x and for the state; and, if given, biases, the sequences' lengths, the first
// states [directions, batch, hidden], and an LSTM's peepholes. The results are [steps, directions,
// batch, hidden] and the last states. With `layout`, the batch comes first in all that have it.
absl::Status RecurrentLayer(OpBuilder& op, const RecurrentCell& cell) {
  for (const int input : {0, 1, 2}) SW_RETURN_IF_ERROR(op.NeedRank(input, 3, 3));
  const std::string direction = op.Text("direction", "forward");
  if (direction != "forward" && direction != "reverse" && direction != "bidirectional") {
    return BadInput("direction is ", Quote(direction), "; use forward, reverse or bidirectional");
  }
  const int64_t size = op.shape(2)[2];
  if (const int64_t stated = op.Int("hidden_size", size); stated != size) {
    return BadInput("mismatched shapes: hidden_size is ", stated, ", but the weights' is ", size);
  }
  const bool batch_first = op.Int("layout", 0) != 0;
  const Dims x = op.Input(0, FactorKind::kWhole);
  const Dim& batch = x[batch_first ? 0 : 1];
  const Dim& steps = x[batch_first ? 1 : 0];
  const Dim directions = op.Whole(direction == "bidirectional" ? 2 : 1);
  const Dim hidden = op.Whole(size);
  const Dim gates = op.Whole(cell.gates * size);
  const Dims state =
      batch_first ? Dims{batch, directions, hidden} : Dims{directions, batch, hidden};
  SW_RETURN_IF_ERROR(op.Bind(1, {directions, gates, x[2]}));
  SW_RETURN_IF_ERROR(op.Bind(2, {directions, gates, hidden}));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 3, {directions, op.Whole(2 * cell.gates * size)}));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 4, {batch}));
  for (int place = 5; place < 5 + cell.states; ++place) {
    const int first = InputAt(op, place);
    if (first != kNone) SW_RETURN_IF_ERROR(op.Broadcast(first, state));
  }
  SW_RETURN_IF_ERROR(BindIfGiven(op, 7, {directions, op.Whole(3 * size)}));
  op.Set(batch, FactorKind::kFree);
  op.Set(steps, GemmRole::kBatch);
  op.Set(batch, GemmRole::kRows);
  op.Set(Join(directions, gates), GemmRole::kColumns);
  op.Set(op.Whole(op.shape(0)[2] + size), GemmRole::kInner);
  for (const char* name : {"activations", "activation_alpha", "activation_beta", "clip",
                           "input_forget", "linear_before_reset", "output_sequence"}) {
    op.Has(name);
  }
  const double result_bytes = ElementsOf(op, {directions, hidden}) * DTypeBytes(op.dtype(0)) /
                              std::max(1.0, static_cast<double>(op.shape(0)[2]));
  op.traits() = {.kernel = Kernel::kMatmul,
                 .saves = Saves::kInputsAndResult,
                 .extra_saved_bytes = cell.kept * result_bytes,
                 .scratch_bytes = static_cast<double>(cell.gates) * result_bytes};
  op.traits().recurrent_state = size;
  op.Output(
      batch_first ? Dims{batch, steps, directions, hidden} : Dims{steps, directions, batch, hidden},
      op.dtype(0));
  for (int i = 0; i < cell.states; ++i) op.Output(state, op.dtype(0));
  return absl::OkStatus();
}

absl::Status RnnLayer(OpBuilder& op) { return RecurrentLayer(op, {1, 1, 0}); }
// It keeps its gates, and the state's share of the candidate.
absl::Status GruLayer(OpBuilder& op) { return RecurrentLayer(op, {3, 1, 4}); }
// It keeps its gates and its cell.
absl::Status LstmLayer(OpBuilder& op) { return RecurrentLayer(op, {4, 2, 5}); }

}  // namespace

std::vector<OperatorInfo> RecurrentOperators() {
  return {
      {"recurrence", "paddle:lstm paddle:gru", 2, 3, {}, Recurrence},
      {"recurrent_layers", "paddle:rnn", 3, kAnyCount, {}, RecurrentLayers},
      {"rnn_layer", "onnx:RNN", 3, 6, {}, RnnLayer},
      {"gru_layer", "onnx:GRU", 3, 6, {}, GruLayer},
      {"lstm_layer", "onnx:LSTM", 3, 8, {}, LstmLayer},
  };
}

}  // namespace shardwright
