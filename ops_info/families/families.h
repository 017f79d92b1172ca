#pragma once

#include <vector>

#include "ops_info/operator_info.h"

namespace shardwright {

std::vector<OperatorInfo> AttentionOperators();
std::vector<OperatorInfo> ContractionOperators();
std::vector<OperatorInfo> GeneratorOperators();
std::vector<OperatorInfo> IndexingOperators();
std::vector<OperatorInfo> LossOperators();
std::vector<OperatorInfo> NormalizationOperators();
std::vector<OperatorInfo> PointwiseOperators();
std::vector<OperatorInfo> ProgramOperators();
std::vector<OperatorInfo> QuantizationOperators();
std::vector<OperatorInfo> RecurrentOperators();
std::vector<OperatorInfo> ReductionOperators();
std::vector<OperatorInfo> ResamplingOperators();
std::vector<OperatorInfo> ScanOperators();
std::vector<OperatorInfo> SequenceOperators();
std::vector<OperatorInfo> SlicingOperators();
std::vector<OperatorInfo> SpectralOperators();
std::vector<OperatorInfo> ViewOperators();
std::vector<OperatorInfo> WindowOperators();

// The traits of an operator that only moves or copies elements.
inline void MovesData(Traits& traits) {
  traits.linearity = Linearity::kJoint;
  traits.saves = Saves::kSelectors;
  traits.flops_per_element = 0;
}

// The input that the graph lists at `place`, counting those that it leaves out; or kNone.
int InputAt(OpBuilder& op, int place);
absl::Status BindIfGiven(OpBuilder& op, int place, const Dims& dims);

double ElementsOf(const OpBuilder& op, const Dims& dims);

// Sets `flops_per_element` from the operations of the whole operator, whose result has `dims`.
void SpreadFlops(OpBuilder& op, const Dims& dims, double flops);

// The description of an operator that gives its input as it is.
absl::Status Identity(OpBuilder& op);

// The ending of a description: one result, of the first input's element type.
inline absl::Status Yield(OpBuilder& op, const Dims& dims) {
  op.Output(dims, op.dtype(0));
  return absl::OkStatus();
}

}  // namespace shardwright
