// Operators on whole sequences, and those that decode them.
#include "base/text.h"
#include "ops_info/families/families.h"

namespace shardwright {
namespace {

// From [batch, steps, ...] to [batch, ...].
absl::Status SequencePool(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  const std::string type = op.Text("pooltype", "average");
  const bool sums = type == "average" || type == "sum" || type == "sqrt";
  if (!sums && type != "max" && type != "first" && type != "last") {
    return BadInput("pooltype is ", Quote(type), "; use AVERAGE, SUM, SQRT, MAX, FIRST or LAST");
  }
  Dims dims = op.Input(0);
  op.Set(dims[1], FactorKind::kWhole);  // Sequences differ in length.
  dims.erase(dims.begin() + 1);
  op.traits().saves = type == "max" ? Saves::kInputsAndResult : Saves::kNothing;
  return Yield(op, dims);
}

// It only says where the sequences start.
absl::Status Regroup(OpBuilder& op) {
  op.IgnoreAttributes();
  return Identity(op);
}

// From the beams' last ids and scores, and the ids (if given) and scores of their candidates, each
// [beams, ...], to the chosen ids, scores and parents. Beams compete, so nothing can be split.
absl::Status BeamSearch(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(op.input_count() - 1, 2));
  const Dim beams = op.Whole(op.shape(op.input_count() - 1)[0]);
  op.Output({beams, {}}, DType::kI64);
  op.Output({beams, {}}, op.dtype(op.input_count() - 1));
  op.Output({beams}, DType::kI32);
  for (int input = 0; input < op.input_count(); ++input) op.NoGradient(input);
  op.IgnoreAttributes();
  op.traits().flops_per_element = 2;  // An addition and a comparison.
  return absl::OkStatus();
}

// Follows each beam back through the steps' ids and scores.
absl::Status BeamSearchDecode(OpBuilder& op) {
  const Dims dims = op.Input(0, FactorKind::kWhole);
  SW_RETURN_IF_ERROR(op.Bind(1, dims));
  for (const int input : {0, 1}) {
    op.NoGradient(input);
    op.Output(dims, op.dtype(input));
  }
  op.IgnoreAttributes();
  return absl::OkStatus();
}

// Draws an index from each row of probabilities.
absl::Status Sample(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 1));
  Dims dims = op.Input(0);
  dims.pop_back();
  op.Output(dims, DType::kI64);
  op.IgnoreAttributes();
  op.traits().flops_per_element = 2;
  return absl::OkStatus();
}

}  // namespace

std::vector<OperatorInfo> SequenceOperators() {
  return {
      {"sequence_pool", "paddle:sequence_pool", 1, 1, {}, SequencePool},
      {"regroup", "paddle:lod_reset", 1, 1, {""}, Regroup},
      {"beam_search", "paddle:beam_search", 3, 4, {}, BeamSearch},
      {"beam_search_decode", "paddle:beam_search_decode", 2, 2, {}, BeamSearchDecode},
      {"sample", "paddle:sampling_id", 1, 1, {}, Sample},
  };
}

}  // namespace shardwright
