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
std::vector<OperatorInfo> ReductionOperators();
std::vector<OperatorInfo> ScanOperators();
std::vector<OperatorInfo> SequenceOperators();
std::vector<OperatorInfo> SlicingOperators();
std::vector<OperatorInfo> ViewOperators();
std::vector<OperatorInfo> WindowOperators();

// The traits of an operator that only moves or copies elements.
inline void MovesData(Traits& traits) {
  traits.linearity = Linearity::kJoint;
  traits.saves = Saves::kSelectors;
  traits.flops_per_element = 0;
}

// The description of an operator that gives its input as it is.
absl::Status Identity(OpBuilder& op);

// The ending of a description: one result, of the first input's element type.
inline absl::Status Yield(OpBuilder& op, const Dims& dims) {
  op.Output(dims, op.dtype(0));
  return absl::OkStatus();
}

}  // namespace shardwright
